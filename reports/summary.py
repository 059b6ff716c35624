"""Summaries and descriptions that several reports and exports share."""

from collections.abc import Iterable, Mapping
from statistics import geometric_mean
from typing import NamedTuple

from search_spaces.records.table import Crossover, Gain, Rule, Table, describe_value, describe_when
from search_spaces.weight_types import WEIGHT_TYPES
from search_spaces.work import ROUTER_TYPE

# llama.cpp's mean gains cover the batches used in decoding. Larger ones are timed only so that no rule slows them.
HEADLINE_BATCH = 8


class ModelGain(NamedTuple):
    model: str
    # The geometric mean over all types and batches, and over the types at each batch.
    overall: float
    by_batch: dict[int, float]
    worst: Gain


def is_quantized(weight_type: str) -> bool:
    return weight_type in WEIGHT_TYPES and weight_type not in ("F32", "F16", "BF16")


def is_other_ops(table: Table, weight_type: str) -> bool:
    """Return whether the type's gains are those of a language model's routers and attention, not of its matmuls."""
    return weight_type == ROUTER_TYPE and (table.is_llama or any(is_quantized(gain.quant) for gain in table.gains))


def rule_status(rule: Rule) -> str:
    return "verified" if rule.verified else "kernel-only"


def describe_verdict(table: Table, rule: Rule) -> str:
    """Return the verdict in words. A change to llama.cpp also says whether whole models have confirmed it."""
    if rule.verdict == "changed" and table.is_llama:
        return f"changed, {rule_status(rule)}"
    return "never reached" if rule.verdict == "masked" else rule.verdict


def describe_memory(rule: Rule) -> str:
    return f"it needs up to {rule.extra_mib} MiB more temporary memory" if rule.extra_mib else ""


def rule_cells(rule: Rule) -> list[str]:
    """Return a rule's type, condition, default value, tuned value and gain as text."""
    gain = describe_gain(rule.gain, rule.interval)
    tuned = describe_value(rule.value) if rule.verdict == "changed" or rule.by_cols is None else "same"
    return [rule.type or "all", describe_when(rule.when), rule.default_text, tuned, gain]


def describe_undecided(table: Table) -> list[str]:
    """If any rules are undecided, return a sentence that counts them and one that says how to settle them."""
    count = sum(rule.verdict == "undecided" for rule in table.rules)
    if not count or table.origin == "shipped":
        return []
    rules, them = ("1 rule is", "it") if count == 1 else (f"{count} rules are", "them")
    if table.origin == "imported":
        remedy = "import more repetitions, or run `gatetune tune` on the device."
    else:
        remedy = "run the same tune again, without --fresh, on an idle device. Each such run adds rounds."
    return [f"{rules} undecided, so another value may be faster than the default.", f"To settle {them}, {remedy}"]


def model_gains(table: Table) -> list[ModelGain]:
    """Summarize each model's gains. Those of routers and attention count only if there are none for matmuls."""
    gains = [gain for gain in table.gains if not is_other_ops(table, gain.quant)] or list(table.gains)
    summaries = []
    for name, scenario in dict.fromkeys((gain.model, gain.scenario) for gain in gains):
        own = [gain for gain in gains if (gain.model, gain.scenario) == (name, scenario)]
        model = f"{name} ({scenario})" if scenario else name
        small = [gain for gain in own if gain.batch <= HEADLINE_BATCH or not table.is_llama] or own
        by_batch = {batch: _mean(g for g in small if g.batch == batch) for batch in sorted({g.batch for g in small})}
        summaries.append(ModelGain(model, _mean(small), by_batch, min(own, key=lambda gain: gain.gain)))
    return summaries


def _mean(gains: Iterable[Gain]) -> float:
    return geometric_mean(gain.gain for gain in gains)


def grouped_crossovers(tables: Mapping[str, Table]) -> dict[tuple[str, str, str], list[tuple[str, Crossover]]]:
    """Group the crossovers by gate and pair of kernel families. Each comes with the name of its table."""
    groups: dict[tuple[str, str, str], list[tuple[str, Crossover]]] = {}
    for name, table in tables.items():
        for each in table.crossovers:
            groups.setdefault((each.gate, each.route, each.other), []).append((name, each))
    return groups


def describe_gain(gain: float | None, interval: tuple[float, float] | None = None) -> str:
    return "" if gain is None else f"{gain:.3f}" + (" ({:.3f}-{:.3f})".format(*interval) if interval else "")
