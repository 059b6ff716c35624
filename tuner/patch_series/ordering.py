"""Choose and order the patches of a series. Each is judged with only the patches before it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from search_spaces.records.table import Rule, Table
from tuner.deciding.by_type import Decision
from tuner.deciding.changes import Changes
from tuner.deciding.decide import table_of
from tuner.deciding.judge import judge
from tuner.deciding.propose import rules_of
from tuner.patch_series.worth import Use, Worth
from tuner.results.cards import Cards
from tuner.results.selecting import Selection

# A rule that takes several lines must save this share of some model's time in some use.
LEAST_SHARE = 0.01
MOST_LINES = 80


@dataclass(frozen=True, eq=False)
class Unit:
    """Changes that are taken or left together, and the rules of a table that state them."""

    table: Table
    rules: tuple[Rule, ...]
    group: str
    decision: Decision
    changes: Changes
    worth: Worth

    def shares(self, beside: Sequence["Unit"]) -> dict[Use, float]:
        return self.worth.shares(self.decision, self.changes, _changes(beside, self.decision))


class Step(NamedTuple):
    units: tuple[Unit, ...]
    added_lines: int
    # The share of the time that it saves in each use, after the steps before it.
    shares: dict[Use, float]

    @property
    def gain_per_line(self) -> float:
        worths = {id(unit.worth): unit.worth for unit in self.units}
        return sum(worth.overall(self.shares) for worth in worths.values()) / self.added_lines


class Plan(NamedTuple):
    steps: list[Step]
    left_out: dict[Unit, str]


# This gives the lines that the units add to the tree.
CountLines = Callable[[tuple[Unit, ...]], int]


def units_of(cards: Cards, selection: Selection) -> Iterator[Unit]:
    # A stored table may not say which gates each whole-model test reaches, so that part is decided again.
    table = (
        cards.table
        if cards.found[1:]
        else replace(cards.table, whole_models=table_of(cards.stored_runs, cards.results).whole_models)
    )
    chosen = {result.name: cards.chosen(result, selection) for result in cards.results}
    worth = Worth(cards.results, [name for name, changes in chosen.items() if changes])
    groups = {gate.name: gate.knob or gate.name for gate in table.gates}
    for result in cards.results:
        if decision := result.decision:
            for changes in rules_of(chosen[result.name], decision.simulation):
                rules = {repr(rule): rule for change in sorted(changes) for rule in cards.rules_of(result, change)}
                own = tuple(rules.values())
                yield Unit(table, own, groups[own[0].gate], decision, changes, worth)


def tables_of(units: Sequence[Unit]) -> list[Table]:
    """Return each table with only the units' rules."""
    tables = {id(unit.table): unit.table for unit in units}
    rules = {id(rule) for unit in units for rule in unit.rules}
    return [replace(table, rules=tuple(rule for rule in table.rules if id(rule) in rules)) for table in tables.values()]


def plan_series(units: Sequence[Unit], count_lines: CountLines, *, keeps_all: bool) -> Plan:
    """Take one gate group after another, each time the one that then saves most for each added line."""
    count_lines, plan = cache(count_lines), Plan([], {})
    waiting = {
        group: [unit for unit in units if unit.group == group] for group in dict.fromkeys(u.group for u in units)
    }
    for own in waiting.values() if not keeps_all else ():
        plan.left_out.update(_too_small(own, units, count_lines))
    taken: tuple[Unit, ...] = ()
    while True:
        steps = {}
        for group, own in waiting.items():
            if sound := _sound([unit for unit in own if unit not in plan.left_out], taken):
                steps[group] = Step(sound, count_lines(sound), _shares(sound, taken))
        if not (useful := {group: step for group, step in steps.items() if step.added_lines}):
            break
        group = max(useful, key=lambda each: useful[each].gain_per_line)
        plan.steps.append(useful[group])
        taken += useful[group].units
        del waiting[group]
    unsound = (unit for unit in units if unit not in taken and unit not in plan.left_out)
    why = "with only the patches before it, it gains too little or slows a model, or this tree lacks it"
    plan.left_out.update(dict.fromkeys(unsound, why))
    return plan


def _too_small(own: Sequence[Unit], every: Sequence[Unit], count_lines: CountLines) -> dict[Unit, str]:
    """Find the units of one group that do not earn their lines, and the least of the rest while the patch is long."""
    shares = {unit: unit.shares(every).values() for unit in own}
    kept = tuple(unit for unit in own if max(shares[unit]) >= LEAST_SHARE)
    left_out = {}
    for unit in (unit for unit in own if unit not in kept):
        if kept and count_lines((*kept, unit)) - count_lines(kept) <= 1:
            kept += (unit,)
        else:
            left_out[unit] = f"it saves at most {max(shares[unit]):.1%} of a model's time"
    while kept[1:] and count_lines(kept) > MOST_LINES:
        least = min(kept, key=lambda unit: (max(shares[unit]), sum(shares[unit])))
        kept = tuple(unit for unit in kept if unit is not least)
        left_out[least] = f"with it the patch would add over {MOST_LINES} lines"
    return left_out


def _sound(own: Sequence[Unit], taken: Sequence[Unit]) -> tuple[Unit, ...]:
    """Return the units that are worth making, and slow no model, when only the taken ones are made too."""
    sound: list[Unit] = []
    for decision in {id(unit.decision): unit.decision for unit in own}.values():
        left = [unit for unit in own if unit.decision is decision]
        while left:
            findings = judge(
                decision.simulation, _changes(left, decision), decision.policy, given=_changes(taken, decision)
            )
            passed = [unit for unit in left if all(findings[each].verdict == "changed" for each in unit.changes)]
            if passed == left:
                break
            left = passed
        sound += left
    return tuple(sound)


def _shares(own: Sequence[Unit], taken: Sequence[Unit]) -> dict[Use, float]:
    shares: dict[Use, float] = {}
    for unit in {id(unit.decision): unit for unit in own}.values():
        of_type = unit.worth.shares(unit.decision, _changes(own, unit.decision), _changes(taken, unit.decision))
        shares |= {use: shares.get(use, 0) + share for use, share in of_type.items()}
    return shares


def _changes(units: Sequence[Unit], decision: Decision) -> Changes:
    return frozenset(change for unit in units if unit.decision is decision for change in unit.changes)
