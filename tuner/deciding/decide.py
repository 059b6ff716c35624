"""Decide a table from stored runs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

import numpy as np

from search_spaces.records.results import StoredRun
from search_spaces.records.table import Crossover, Failure, Gain, Interval, Rule, Table
from search_spaces.space import Space
from search_spaces.weight_types import mmq_rounds_to_4_bits
from search_spaces.work import Variant
from tuner.deciding import switch_rules, whole_models
from tuner.deciding.by_type import TypeResult, decide_types, gates_that_some_lack
from tuner.deciding.changes import Policy, RuleRange, split
from tuner.deciding.rules import rounded
from tuner.statistics.estimates import Estimate
from tuner.statistics.importances import gate_importances
from tuner.statistics.measurements import CHOOSING, JUDGING, TUNED, Measurements
from tuner.statistics.prediction import UNKNOWN, Launches, ModelScenario, Prediction

# For each model and scenario, the default time and the gain of its cases of each type.
_Parts = defaultdict[ModelScenario, list[tuple[float, Estimate]]]


def decide(*stored_runs: StoredRun, policy: Policy | None = None) -> Table:
    """Decide the table of one card, or one table for several cards that share an architecture and kernels."""
    return table_of(stored_runs, decide_types(stored_runs, policy or Policy()))


def table_of(stored_runs: Sequence[StoredRun], results: Iterable[TypeResult]) -> Table:
    """Write the table for the runs from what was decided for each of their types."""
    first, together = stored_runs[0], len(stored_runs) > 1
    model_runs = [whole_models.latest_series(each.verifications) for each in stored_runs]

    rules: list[Rule] = []
    crossovers: list[Crossover] = []
    noise: list[float] = []
    measured: list[Measurements] = []
    parts: _Parts = defaultdict(list)
    importances: dict[str, dict[str, float]] = {}
    for result in results:
        cards, decision = result.cards, result.decision
        measured += cards
        if not result.is_usable:
            rules += _unmeasured(first.space.for_type(result.name), cards[0], together)
            continue
        if decision is None:
            prediction = Prediction.of(cards, CHOOSING + JUDGING)
            _add_gains(parts, prediction, np.array([each.get(TUNED.family, UNKNOWN) for each in prediction.numbers]))
            continue
        rules += decision.rules()
        if first.space.is_declared and (
            shares := gate_importances(first.space, decision.proposer.simulation.prediction)
        ):
            importances[result.name] = shares
        _add_gains(parts, decision.simulation.prediction, decision.launches)
        overall = Prediction.of(cards, CHOOSING + JUDGING)
        crossovers += _crossovers(first.space, overall)
        noise += np.abs(overall.log_gains_at(overall.self_log_ratio)).tolist()

    exact = {ModelScenario.of(each.card, use) for each in measured if each.exact for use in each.workload}
    order = list(first.space.by_name)
    rules.sort(key=lambda rule: order.index(rule.gate))
    changed = [rule for rule in rules if rule.verdict == "changed"]
    current = [whole_models.current_runs(runs, changed) for runs in model_runs]
    verified = [rule for rule in changed if all(whole_models.is_verified(rule, runs) for runs in current)]
    notes = ["One number per case: decided on point estimates, with no intervals."] if exact else []
    notes += ["Decided for these cards together; gains come from the rounds that chose the rules."] * together
    notes += _accuracy_notes(first, changed)
    lacking = {
        gate: f"the tune of {card} is from before this gate; tune that card again"
        for gate, card in gates_that_some_lack(stored_runs).items()
    }
    devices = " + ".join(each.device_and_source.device for each in stored_runs)
    table = Table(
        **asdict(replace(first.device_and_source, device=devices)),
        origin=first.origin,
        date=max(each.date for each in stored_runs),
        rules=tuple(replace(rule, verified=rule in verified) for rule in rules),
        gates=first.space.gates,
        types=first.space.types,
        shipped=first.space.shipped,
        generic=first.space.generic,
        gains=tuple(_gains(parts, exact)),
        crossovers=tuple(crossovers),
        failures=tuple(_failures(measured)),
        whole_models=tuple(
            whole_models.result_of(run, runs, card.device_and_source.device if together else "")
            for card, runs in zip(stored_runs, current, strict=True)
            for run in runs
        ),
        skipped=first.space.skipped | lacking,
        noise_floor=round(float(np.median(noise)), 5) if any(noise) else None,
        conditions={} if together else _conditions(first),
        switches=first.space.switches,
        notes=tuple(notes),
        importances=importances,
    )
    return switch_rules.in_public_gates(table) if table.switches else table


def _accuracy_notes(run: StoredRun, changed: Sequence[Rule]) -> Iterator[str]:
    """Say where a lower cutoff sends a type to a kernel that rounds more coarsely."""
    for rule in changed if run.device_and_source.kernels == "llama.cpp" else ():
        is_lowered = run.space.by_name[rule.gate].kind == "max" and int(rule.value) < int(rule.shipped)
        families = [family.name for family in run.space.routes if family.cutoff == rule.gate]
        if is_lowered and "mmvq" in families and mmq_rounds_to_4_bits(str(rule.type), run.device_and_source.arch):
            yield (
                f"{rule.gate} for {rule.type} costs accuracy: on this card MMQ rounds the activations to 4 bits, "
                "which moves a matmul's result by about 12%."
            )


def _unmeasured(space: Space, measurements: Measurements, together: bool) -> Iterator[Rule]:
    reason = "not measured on every card" if together else "shipped failed or was not measured"
    for gate in (gate for group in space.groups for gate in group.gates):
        cases = [case for case in measurements.cases if space.reaches(gate, case.op)]
        by_value = defaultdict(list)
        for case in cases:
            by_value[space.default_values(case)[gate.name]].append(case.batch)
        for value, batches in by_value.items():
            yield Rule(
                gate=gate.name, type=cases[0].type, value=value, shipped=value, verdict="undecided", reason=reason,
                when={"batch": (min(batches), max(batches))} if len(by_value) > 1 else {},
            )  # fmt: skip


def _add_gains(parts: _Parts, prediction: Prediction, launches: Launches) -> None:
    gains = prediction.scenario_gains(launches)
    for index, where in enumerate(prediction.model_scenarios):
        parts[where].append((float(prediction.default_us[index]), gains.at(index)))


def _gains(parts: _Parts, exact: set[ModelScenario]) -> Iterator[Gain]:
    """Yield each model's gain in each scenario. The time of a model with several types is the sum over its types."""
    for where, by_type in sorted(parts.items()):
        times = [time_us * math.exp(-gain.value) for time_us, gain in by_type]
        variance = sum((time / sum(times)) ** 2 * gain.variance for time, (_, gain) in zip(times, by_type, strict=True))
        value = math.log(sum(time_us for time_us, _ in by_type) / sum(times))
        degrees, share = min(gain.degrees for _, gain in by_type), min(gain.error_share for _, gain in by_type)
        gain, interval = rounded(Estimate(value, variance, degrees, share), where in exact)
        card, model, quant, batch, scenario = where
        model = f"{model} on {card}" if card else model
        yield Gain(model=model, quant=quant, batch=batch, scenario=scenario, gain=gain or 1.0, interval=interval)


def _crossovers(space: Space, prediction: Prediction) -> Iterator[Crossover]:
    """Compare each cutoff's kernel family with the next family, on the cases that both can run."""
    cases = [each.case for each in prediction.cases]
    for family, gate in ((family, space.by_name[family.cutoff]) for family in space.routes if family.cutoff):
        sides = np.full((2, len(cases)), UNKNOWN, np.intp)
        other = ""
        for column, each in enumerate(prediction.cases):
            families = space.families_for(each.case.op)
            if family in families[:-1]:
                other = families[families.index(family) + 1].name
                for side, name in enumerate((family.name, other)):
                    check = each.checks.get(Variant(name))
                    if check and check.status == "ok":
                        sides[side, column] = prediction.numbers[column][check.launches]
        both = np.flatnonzero(~prediction.untimed(sides).any(axis=0))
        by_range: dict[RuleRange, dict[int, tuple[float | None, Interval | None]]] = defaultdict(dict)
        for (*rule_range, (_, size)), indexes in split([cases[i] for i in both], (*gate.per, gate.dimension)).items():
            # The speedup is that of these cases alone, so the rest of each model's time is left out.
            part = replace(prediction.part(both[indexes]), other_share=0.0)
            ours, theirs = sides[:, both[indexes]]
            speedup = part.gain(ours, theirs, np.ones(len(part.model_scenarios), bool))
            by_range[tuple(rule_range)][int(size)] = rounded(speedup, prediction.exact)
        for limits, stated in by_range.items():
            yield Crossover(
                gate=gate.name, type=cases[0].type, route=family.name, other=other,
                speedup={size: speedup for size, (speedup, _) in stated.items() if speedup is not None},
                intervals={size: interval for size, (_, interval) in stated.items() if interval},
                dimension=gate.dimension, when={axis: (value, value) for axis, value in limits},
            )  # fmt: skip


def _failures(measurements: Sequence[Measurements]) -> Iterator[Failure]:
    for each in measurements:
        for variant, (case, check) in each.failed.items():
            yield Failure(type=case.type, arm=str(variant), status=check.status, detail=f"{case}: {check.detail}")


def _conditions(run: StoredRun) -> dict[str, str | int | float]:
    """Return the bench's own conditions, the median of each reading, and how much was measured."""
    conditions = dict(run.conditions)
    for name in dict.fromkeys(name for each in run.rounds for name in each.telemetry):
        readings = [each.telemetry[name] for each in run.rounds if name in each.telemetry]
        conditions[name] = round(float(np.median(readings)))
    discarded = sum(each.set_aside for each in run.rounds)
    return conditions | {"checks": len(run.checks), "samples": len(run.samples), "rounds_set_aside": discarded}
