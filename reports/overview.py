"""The answer that a report opens with: the gain in each scenario, the rules worth most, and what to do next."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import NamedTuple

from reports.summary import HEADLINE_BATCH, is_other_ops, model_gains, rule_status
from reports.text import counted, joined
from reports.whole_models import name_model
from search_spaces.catalog.profiles import short_name
from search_spaces.models.scenarios import LONG_PROMPT, USUAL_MICRO_BATCH
from search_spaces.records.table import Rule, Table, describe_value, describe_when

Rows = list[list[str]]
_MOST_MODELS, _MOST_BATCHES = 6, 8
_COLUMNS = ("generation", f"batch 2-{HEADLINE_BATCH}", f"prompt {USUAL_MICRO_BATCH}", f"prompt {LONG_PROMPT}")


class Change(NamedTuple):
    """One change to a gate group, which has a rule for each of its gates that differs."""

    group: str
    rules: list[Rule]

    def cells(self, table: Table) -> list[str]:
        first, gates = self.rules[0], [gate.name for gate in table.gates if gate.knob == self.group]
        own = {rule.gate: rule for rule in self.rules}
        default, tuned = (
            "x".join(text(own[name]) if name in own else "=" for name in gates or own) for text in (_default, _tuned)
        )
        gain = "" if first.gain is None else f"{first.gain:.3f}"
        cells = [self.group, first.type or "all", describe_when(first.when), default, tuned, gain]
        return [*cells, rule_status(first)] if table.is_llama else cells


def _default(rule: Rule) -> str:
    return describe_value(rule.shipped)


def _tuned(rule: Rule) -> str:
    return describe_value(rule.value)


def changes_by_worth(table: Table) -> list[Change]:
    """Order the changes by their gain where they apply."""
    groups = {gate.name: gate.knob or gate.name for gate in table.gates}
    changes: dict[str, Change] = {}
    for rule in table.changed:
        changes.setdefault(repr((groups[rule.gate], rule.type, rule.when)), Change(groups[rule.gate], [])).rules.append(
            rule
        )
    return sorted(changes.values(), key=lambda change: -(change.rules[0].gain or 0))


def change_titles(table: Table) -> list[str]:
    return ["gate", "type", "when", "default", "tuned", "gain", *["status"] * table.is_llama]


def gain_tables(table: Table) -> Iterator[tuple[str, Rows]]:
    """Yield titled tables of gains: those measured on whole models, and then those of the timed ops."""
    if table.whole_models:
        gains = defaultdict(list)
        for result in table.whole_models:
            for each in (each for each in result.speedups if not each.depth):
                if each.test == ("generation" if each.batch == 1 else "prompt"):
                    gains[name_model(result), _column(each.batch)].append(each.gain)
        yield "Speedup of whole models", _rows(gains.items())
    if (
        table.backend == "llama-cuda"
        and table.origin == "measured"
        and (own := [g for g in table.gains if not is_other_ops(table, g.quant)])
    ):
        gains = defaultdict(list)
        for gain in own:
            gains[gain.model, _column(gain.batch)].append(gain.gain)
        yield "Gain in the timed ops, as a geometric mean over types", _rows(gains.items())
    elif summaries := model_gains(table):
        batches = sorted({batch for each in summaries for batch in each.by_batch})
        batches = batches if len(batches) <= _MOST_BATCHES else []
        rows = [
            [
                each.model,
                *(_figure([each.by_batch[b]] if b in each.by_batch else []) for b in batches),
                f"{each.overall:.3f}",
                f"{each.worst.gain:.3f}",
            ]
            for each in summaries
        ]
        yield "Gain by batch", [["model", *map(str, batches), "all", "worst"], *_shortened(rows)]


def _column(batch: int) -> str:
    return _COLUMNS[0] if batch == 1 else _COLUMNS[1] if batch <= HEADLINE_BATCH else f"prompt {batch}"


def _rows(gains: Iterable[tuple[tuple[str, str], list[float]]]) -> Rows:
    by_model: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for (model, column), own in gains:
        by_model[model][column] = own
    columns = [column for column in _COLUMNS if any(column in own for own in by_model.values())]
    rows = [[model, *(_figure(own.get(column, [])) for column in columns)] for model, own in by_model.items()]
    return [["model", *columns], *_shortened(rows)]


def _figure(gains: Sequence[float]) -> str:
    return f"{geometric_mean(gains):.2f}" if gains else ""


def _shortened(rows: Rows) -> Rows:
    rest = len(rows) - _MOST_MODELS
    return rows if rest <= 1 else [*rows[:_MOST_MODELS], [f"and {rest} more", *[""] * (len(rows[0]) - 1)]]


def status(table: Table) -> str:
    """Count the rules by what is known of them."""
    if table.origin == "shipped":
        return "Nothing was measured on this device, so it has llama.cpp's defaults."
    verified = sum(rule.verified for rule in table.changed)
    counts = {
        "verified on whole models": verified,
        "kernel-only": (len(table.changed) - verified) * table.is_llama,
    }
    others = {
        "withdrawn": sum(rule.reason.startswith("withdrawn:") for rule in table.rules),
        "undecided": sum(rule.verdict == "undecided" for rule in table.rules),
    }
    changed = joined(
        ": ",
        f"{counted(len(table.changed), 'rule')} changed",
        ", ".join(f"{n} {what}" for what, n in counts.items() if n),
    )
    sentences = [changed, *(f"{n} {what}" for what, n in others.items() if n)]
    sentences += [f"{counted(len(table.failures), 'variant')} failed"] * bool(table.failures)
    sentences += [f"{counted(len(table.skipped), 'gate')} skipped"] * bool(table.skipped)
    return ". ".join(sentences) + "."


def next_step(table: Table, db: str | None = None) -> tuple[str, str]:
    """Return what to do next, and the command that does it."""
    name, options = short_name(table.device), ["--db", db] if db else []
    can_patch = table.backend == "llama-cuda" or table.is_real_opencl
    if table.origin == "shipped" or (table.origin == "imported" and table.is_llama):
        what, words = "Tune the device", ["tune", "--device", name]
    elif table.is_virtual or not table.changed:
        what, words = "See why each gate keeps its value", ["report", name, "--full"]
    elif table.backend == "llama-cuda" and not table.whole_models:
        what, words = "Confirm the rules on whole models", ["verify"]
    elif can_patch:
        verified = ["--verified"] * any(rule.verified for rule in table.changed)
        what, words = "Write patches for upstream", ["export", name, "--format", "series", *verified, "-o", "series"]
    elif table.switches:
        what, words = "Write the variables", ["export", name, "--format", "env"]
    else:
        what, words = "Write the table as C", ["export", name, "--format", "header", "-o", "gates.h"]
    return what, shlex.join(["gatetune", *words, *options])
