"""Decide from whole-model speedups which rules are verified, which are withdrawn, and which need more timings."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from statistics import fmean
from typing import NamedTuple

from search_spaces.records.table import Rule
from search_spaces.records.verification import TURNS, BuildName, ModelResult, ModelRun, ModelTest, Reach, Speedup
from search_spaces.space import Axis, Setting, Space, When, holds
from search_spaces.work import Case, Value
from tuner.deciding.changes import Policy
from tuner.deciding.model_speedups import log_times, speedups_of
from tuner.statistics.estimates import Estimate

# A turn is one run of llama-bench on one build. An undecided test is timed again, up to this many turns.
MAX_TURNS = 3 * len(TURNS)
# A busy host can make one of a model's thirty tests look slow in one block, so a slow test gets a second block.
_CONFIRMING_TURNS = 2 * len(TURNS)
# The gain is tested after each block of turns, so the 2.5% chance of a false "verified" is divided among the blocks.
_GAIN_CONFIDENCE = 1 - 0.025 * len(TURNS) / MAX_TURNS
_HARM_CONFIDENCE = 0.95


class Withdrawal(NamedTuple):
    """A gate's value lost at some sizes. Earlier releases stored no value, and theirs count against every value."""

    type: str
    gate: str
    value: Value | None
    at: dict[Axis, int | str]
    reason: str

    @classmethod
    def of(cls, reach: Reach, reason: str) -> "Withdrawal":
        return cls(reach.type, reach.gate, reach.value, reach.at, reason)


def latest_series(runs: Sequence[ModelRun]) -> list[ModelRun]:
    """Return the runs since the last `verify --fresh`. A run that was continued replaces its earlier part."""
    latest = {repr(run.setup): run for run in runs if run.setup.series == runs[-1].setup.series}
    return list(latest.values())


def withdrawals(runs: Sequence[ModelRun], space: Space, policy: Policy) -> Iterator[Withdrawal]:
    """Yield the rules that slowed models down, in one test or in all of a rule's tests together."""
    for run in runs:
        name, timed = f"{run.setup.model} {run.setup.quant}", _timed(run, runs)
        gaining = [each for test, gain in timed if gain.bounds(_HARM_CONFIDENCE)[0] > 1 for each in test.reached]
        for test, gain in timed:
            if _is_slow(test, gain, policy):
                where = f"{test.test}, batch {test.batch}" + (f", depth {test.depth}" if test.depth else "")
                reason = f"withdrawn: whole {name} ran at {math.exp(gain.value):.3f} ({where})"
                yield from _blamed(test, gaining, space, reason)
    for rule in {repr(rule): rule for run in runs for rule in run.setup.rules}.values():
        tests = list(_tests_of(rule, [run for run in runs if rule in run.setup.rules]))
        if tests and (pooled := _pooled(gain for _, gain in tests)).bounds(_HARM_CONFIDENCE)[1] < 1:
            reason = f"withdrawn: whole models ran at {math.exp(pooled.value):.3f} where it applies"
            for test, _ in tests:
                yield from (Withdrawal.of(each, reason) for each in test.reached if each.is_under(rule))
                if not test.reached:
                    yield Withdrawal(str(rule.type), rule.gate, None, {"batch": test.batch}, reason)


def _blamed(test: ModelTest, gaining: Sequence[Reach], space: Space, reason: str) -> list[Withdrawal]:
    """Of the rules in a slow test, those that are in no faster test go first, and of these the narrowest."""
    if not test.reached:
        gates = [(kind, gate) for kind, gate in test.gates if space.by_name[gate].per] or test.gates
        return [Withdrawal(kind, gate, None, {"batch": test.batch}, reason) for kind, gate in gates]
    suspects = [each for each in test.reached if each not in gaining] or test.reached
    return [Withdrawal.of(each, reason) for each in [each for each in suspects if each.at] or suspects]


def as_setting(rule: Rule) -> Setting:
    return Setting(gate=rule.gate, type=rule.type, when=rule.when, value=rule.value)


def current_runs(runs: Sequence[ModelRun], changed: Sequence[Rule]) -> list[ModelRun]:
    """Return the runs whose types still have exactly the rules that they were patched with."""
    current = []
    for run in runs:
        types = {rule.type for rule in run.setup.rules} | {run.setup.quant, *run.setup.types}
        if list(run.setup.rules) == [as_setting(rule) for rule in changed if rule.type in types]:
            current.append(run)
    return current


def is_verified(rule: Setting, runs: Sequence[ModelRun]) -> bool:
    """Whether the tests whose launches the rule changes gained together, with a lower bound above 1."""
    gains = [gain for _, gain in _tests_of(rule, runs)]
    return bool(gains) and _pooled(gains).bounds(_GAIN_CONFIDENCE)[0] > 1


def unconfirmed_slowdowns(run: ModelRun, runs: Sequence[ModelRun], policy: Policy) -> list[ModelTest]:
    """Return the run's slow tests if none of them has had a second block. Their rules are withdrawn meanwhile."""
    slow = [test for test, gain in _timed(run, runs) if _is_slow(test, gain, policy)]
    return slow if all(len(test.turns) < _CONFIRMING_TURNS for test in slow) else []


def _timed(run: ModelRun, runs: Sequence[ModelRun]) -> list[tuple[ModelTest, Estimate]]:
    return list(zip(run.cells, speedups_of(run, runs), strict=True))


def _is_slow(test: ModelTest, gain: Estimate, policy: Policy) -> bool:
    return bool(test.gates) and gain.bounds(_HARM_CONFIDENCE)[1] < policy.no_harm


def open_tests(run: ModelRun, others: Sequence[ModelRun], policy: Policy) -> list[ModelTest]:
    """Return the tests that more turns could decide, where a slowdown or a rule's gain is still in doubt."""
    runs = [*others, run]
    timed = _timed(run, runs)
    if any(_is_slow(test, gain, policy) for test, gain in timed):
        # The other tests wait, since after a withdrawal the model is timed again under the rules that remain.
        return unconfirmed_slowdowns(run, runs, policy)
    unsettled = [test for test, gain in timed if test.gates and gain.bounds(_HARM_CONFIDENCE)[0] < policy.no_harm]
    for rule in run.setup.rules:
        tests = list(_tests_of(rule, [run]))
        could_gain = tests and _pooled(gain for _, gain in tests).bounds()[1] > policy.settled
        if could_gain and not is_verified(rule, runs):
            unsettled += [test for test, _ in tests]
    return [test for test in run.cells if test in unsettled and len(test.turns) < MAX_TURNS]


def result_of(run: ModelRun, runs: Sequence[ModelRun], device: str = "") -> ModelResult:
    speedups = []
    for test, gain in _timed(run, runs):
        low, high = gain.bounds()
        speedups.append(
            Speedup(
                test=test.test, batch=test.batch, depth=test.depth, kv_type=test.kv_type,
                shipped=_speed(test, "shipped"), patched=_speed(test, "patched"),
                gain=round(math.exp(gain.value), 4), interval=(round(low, 4), round(high, 4)),
                control=not test.gates, tokens=test.tokens, gates=tuple(sorted({gate for _, gate in test.gates})),
            )
        )  # fmt: skip
    setup = run.setup
    return ModelResult(
        model=setup.model, quant=setup.quant, layers=setup.layers, flash_attention=setup.flash_attention, date=run.date,
        launches_confirmed=run.launches_confirmed, logits_error=run.logits_error, speedups=tuple(speedups),
        device=device,
    )  # fmt: skip


def _speed(test: ModelTest, build: BuildName) -> float:
    return round(test.tokens * 1e9 / math.exp(fmean(log_times(test, build))), 2)


def _tests_of(rule: Setting, runs: Sequence[ModelRun]) -> Iterator[tuple[ModelTest, Estimate]]:
    for run in runs:
        if any(is_own := [_is_changed_by(test, rule) for test in run.cells]):
            yield from compress(_timed(run, runs), is_own)


def _is_changed_by(test: ModelTest, rule: Setting) -> bool:
    if (rule.type, rule.gate) not in test.gates:
        return False
    if test.reached:
        return any(each.is_under(rule) for each in test.reached)
    batches: When = {axis: span for axis, span in rule.when.items() if axis == "batch"}
    return holds(batches, Case("", "", 0, 0, test.batch))


def _pooled(gains: Iterable[Estimate]) -> Estimate:
    """Average the estimates. Tests of one process err together, so this does not narrow the interval."""
    values, variances, degrees, _ = zip(*gains, strict=True)
    return Estimate(fmean(values), fmean(variances), min(degrees))
