"""What llama-bench's samples say about a table's rules."""

import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from search_spaces.space import Setting, Space, When, holds
from search_spaces.table import Rule
from search_spaces.verification import TURNS, ModelCell, ModelResult, ModelRun, Speedup
from search_spaces.work import Case
from tuner.deciding.plans import Policy
from tuner.stats import Estimate

_CONFIDENCE = 0.95
# A test's other cells count as at most this many degrees of freedom beside a cell's own two.
_SHARED_DEGREES = 4


class Withdrawal(NamedTuple):
    type: str
    gate: str
    batch: int
    reason: str


def latest_series(runs: Sequence[ModelRun]) -> list[ModelRun]:
    return [run for run in runs if run.setup.series == runs[-1].setup.series]


def cell_gains(run: ModelRun) -> list[Estimate]:
    """Each turn counts as its median. Noise is how far two turns of one build lie apart."""
    medians = [[math.log(median(record["samples_ns"])) for record in cell.records] for cell in run.cells]
    spreads = [((a1 - a2) ** 2 + (b1 - b2) ** 2) / 4 for a1, b1, b2, a2 in medians]
    gains = []
    for cell, (a1, b1, b2, a2), own in zip(run.cells, medians, spreads, strict=True):
        alike = [spread for other, spread in zip(run.cells, spreads, strict=True) if other.test == cell.test]
        shared = fmean(alike if len(alike) > 1 else spreads)
        variance = (2 * own + _SHARED_DEGREES * shared) / (2 + _SHARED_DEGREES)
        gains.append(Estimate((a1 + a2 - b1 - b2) / 2, variance, 2 + _SHARED_DEGREES))
    return gains


def withdrawals(runs: Sequence[ModelRun], space: Space, policy: Policy) -> Iterator[Withdrawal]:
    """The rules that lost. Where several change a losing cell, the narrowest goes, and the rest are tried again."""
    for run in runs:
        name = f"{run.setup.model} {run.setup.quant}"
        for cell, gain in zip(run.cells, cell_gains(run), strict=True):
            if gain.bounds(_CONFIDENCE)[1] < policy.no_harm:
                narrow = [(kind, gate) for kind, gate in cell.gates if space.by_name[gate].per]
                reason = f"withdrawn: whole {name} ran at {math.exp(gain.value):.3f} ({cell.test}, batch {cell.batch})"
                yield from (Withdrawal(kind, gate, cell.batch, reason) for kind, gate in narrow or cell.gates)
    for rule in {repr(rule): rule for run in runs for rule in run.setup.rules}.values():
        cells = list(_cells_of(rule, [run for run in runs if rule in run.setup.rules]))
        if cells and (pooled := _pooled(gain for _, gain in cells)).bounds(_CONFIDENCE)[1] < 1:
            reason = f"withdrawn: whole models ran at {math.exp(pooled.value):.3f} where it applies"
            yield from (Withdrawal(str(rule.type), rule.gate, cell.batch, reason) for cell, _ in cells)


def as_setting(rule: Rule) -> Setting:
    return Setting(gate=rule.gate, type=rule.type, when=rule.when, value=rule.value)


def current_runs(runs: Sequence[ModelRun], changed: Sequence[Rule]) -> list[ModelRun]:
    """The runs whose types still have exactly the rules that they were patched with."""

    def is_current(run: ModelRun) -> bool:
        types = {rule.type for rule in run.setup.rules} | {run.setup.quant}
        return list(run.setup.rules) == [as_setting(rule) for rule in changed if rule.type in types]

    return [run for run in runs if is_current(run)]


def is_verified(rule: Rule, runs: Sequence[ModelRun]) -> bool:
    """Whether it changed some whole model's launches, and those cells gained together."""
    gains = [gain for _, gain in _cells_of(rule, runs)]
    return bool(gains) and _pooled(gains).value > 0


def result_of(run: ModelRun) -> ModelResult:
    speedups = []
    for cell, gain in zip(run.cells, cell_gains(run), strict=True):
        low, high = gain.bounds()
        speedups.append(
            Speedup(
                test=cell.test, batch=cell.batch, shipped=_speed(cell, "shipped"), patched=_speed(cell, "patched"),
                gain=round(math.exp(gain.value), 4), interval=(round(low, 4), round(high, 4)), control=not cell.gates,
            )
        )  # fmt: skip
    setup = run.setup
    return ModelResult(
        model=setup.model, quant=setup.quant, layers=setup.layers, flash_attention=setup.flash_attention, date=run.date,
        launches_confirmed=run.launches_confirmed, logits_error=run.logits_error, speedups=tuple(speedups),
    )  # fmt: skip


def _speed(cell: ModelCell, build: str) -> float:
    records = [record for turn, record in zip(TURNS, cell.records, strict=True) if turn == build]
    tokens = records[0]["n_prompt"] + records[0]["n_gen"]
    return round(float(tokens * 1e9 / math.exp(fmean(math.log(median(each["samples_ns"])) for each in records))), 2)


def _cells_of(rule: Setting, runs: Sequence[ModelRun]) -> Iterator[tuple[ModelCell, Estimate]]:
    batches: When = {axis: span for axis, span in rule.when.items() if axis == "batch"}
    for run in runs:
        for cell, gain in zip(run.cells, cell_gains(run), strict=True):
            if (rule.type, rule.gate) in cell.gates and holds(batches, Case("", "", 0, 0, cell.batch)):
                yield cell, gain


def _pooled(gains: Iterable[Estimate]) -> Estimate:
    """Cells of one process err together, so pooling them does not narrow the interval."""
    cells = list(gains)
    return Estimate(fmean(c.value for c in cells), fmean(c.variance for c in cells), min(c.degrees for c in cells))
