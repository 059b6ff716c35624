"""Changes to gates, and a simulation of dispatch that tells which kernels each case launches under them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from search_spaces.space import Gate, GateGroup, Range, Space, When, holds
from search_spaces.work import Case, Value, Variant
from tuner.deciding.dispatch import checked_variant, is_refused, variants_in_order
from tuner.statistics.estimates import Estimate, rounds_to_trust
from tuner.statistics.measurements import Measurements
from tuner.statistics.prediction import DEFAULT_LAUNCHES, UNKNOWN, Launches, Mask, Prediction


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The thresholds that a change must pass, as ratios of the default time to the tuned time."""

    no_harm: float = 0.99
    worth_it: float = 1.02
    # A further condition in a rule must gain this much more, or stop a model from slowing down.
    condition_worth: float = 1.02
    # A gain that is under its threshold needs no more rounds once its interval is this narrow.
    settled: float = 1.01
    # A ratio whose interval is this narrow and still includes its threshold has failed.
    finest: float = 1.003
    # While a gain as large as this is not ruled out, it is worth more rounds than usual.
    large_gain: float = 1.1
    # A rule's further temporary memory may take at most this share of the card's memory.
    scratch_share: float = 0.05

    def of(self, group: GateGroup, option: tuple[Value, ...]) -> "Policy":
        """Return one option's thresholds. An optimisation that is certain to lose is turned off, however little."""
        if group.lead.least_gain > self.worth_it:
            return replace(self, worth_it=group.lead.least_gain)
        return replace(self, worth_it=1.0, settled=self.finest) if option == (group.lead.plain,) else self

    def is_harmless(self, launches: Launches, prediction: Prediction) -> bool:
        """Return whether the launches were all timed, and slow no model even if they are one standard error slower."""
        cautious = prediction.log_gains(launches) - prediction.errors(launches)
        return not prediction.untimed(launches).any() and bool((cautious >= np.log(self.no_harm)).all())


# The cases that a rule cannot tell apart: one value of each dimension that it may depend on. Empty means all cases.
RuleRange = tuple[tuple[str, int | str], ...]


class Change(NamedTuple):
    """A gate group's new values in one rule range, perhaps only for some row counts."""

    group: str
    option: tuple[Value, ...]
    rows: Range | None = None
    rule_range: RuleRange = ()

    @property
    def when(self) -> When:
        return {name: (value, value) for name, value in self.rule_range} | ({"rows": self.rows} if self.rows else {})


Changes = frozenset[Change]


def rule_dimensions(gate: Gate) -> tuple[str, ...]:
    """Return the gate's `per`, ordered so that the dimension along which neighbouring rules are joined comes last."""
    return tuple(sorted(gate.per, key=lambda name: (name in gate.categorical, name == "experts")))[::-1]


def tested_dimensions(groups: Collection[GateGroup]) -> tuple[str, ...]:
    """Return every dimension that a rule or a cutoff of these groups tests."""
    cutoffs = {group.lead.dimension for group in groups if group.lead.kind != "choice"}
    return tuple(sorted(cutoffs.union(*((*group.lead.per, *group.lead.within) for group in groups))))


def split(cases: Iterable[Case], dimensions: Sequence[str]) -> dict[RuleRange, list[int]]:
    """Group the indexes of the cases by their values of the dimensions, in ascending order."""
    indexes: dict[RuleRange, list[int]] = {}
    for index, case in enumerate(cases):
        indexes.setdefault(tuple((name, case.dimension(name)) for name in dimensions), []).append(index)
    # A case that lacks a categorical dimension has 0 there, which cannot be compared with a name.
    return dict(sorted(indexes.items(), key=lambda item: [(isinstance(value, str), value) for _, value in item[0]]))


@dataclass(frozen=True, eq=False)
class Scope:
    """The cases of one rule range. `columns` holds their indexes among all the cases of the simulation."""

    rule_range: RuleRange
    columns: NDArray[np.intp]
    prediction: Prediction

    @cached_property
    def cases(self) -> list[Case]:
        return [each.case for each in self.prediction.cases]

    @cached_property
    def rows(self) -> NDArray[np.intp]:
        return np.array([case.rows for case in self.cases])

    def has_rows(self, rows: Range | None) -> Mask:
        low, high = rows or (None, None)
        return np.asarray((self.rows >= (low or 0)) & (self.rows <= (high or self.rows)))


# What some changes do, as pairs of a point and a change that is reduced to what it does there.
Effects = frozenset[tuple[Scope, Change]]


class DispatchSimulation:
    """Tells which kernels one type's cases launch under some changes, from the checks made on one or more cards."""

    def __init__(self, space: Space, cards: Sequence[Measurements], prediction: Prediction) -> None:
        self.space = space
        self.prediction = prediction
        self.whole = Scope((), np.arange(len(prediction.cases)), prediction)
        self.groups = {group.name: group for group in space.groups_for(self.whole.cases)}
        # It takes this many rounds to show that a variant is slow. An import's repetitions are taken as they come.
        self.trusted_rounds = max(1 if card.is_imported else rounds_to_trust(card.self_log_ratios()) for card in cards)
        self.failed = {variant: failure for card in cards for variant, failure in card.failed.items()}

        self.memory_bytes = min(card.memory_bytes for card in cards)
        # Proposing asks the same questions many thousands of times.
        self.scopes_by, self.points_in = cache(self._scopes_by), cache(self._points_in)
        self._effect, self._point_launches = cache(self._find_effect), cache(self._find_point_launches)
        self._effects_in, self._is_reached = cache(self._find_effects_in), cache(self._find_is_reached)
        self._alike, self._alike_launches = cache(self._find_alike), cache(self._find_alike_launches)
        # A point is a scope whose cases agree in every dimension that a rule or a cutoff tests.
        self.points = self.scopes_by(tested_dimensions(self.groups.values()))

    def scopes_of(self, group: GateGroup) -> list[Scope]:
        """Return the scopes in each of which the group can take a value of its own."""
        return [scope for scope in self.scopes_by(rule_dimensions(group.lead)) if self.reached(group, scope)]

    def reached(self, group: GateGroup, scope: Scope) -> list[Case]:
        """Return the scope's cases that the group can affect."""
        return [case for case in scope.cases if self.space.reaches_case(group.lead, case)]

    @cached_property
    def neighbours(self) -> list[tuple[Scope, Scope]]:
        """The pairs of scopes that one rule may span. They differ only in one step of an ordered dimension."""
        return [
            (low, high)
            for names in dict.fromkeys(rule_dimensions(group.lead) for group in self.groups.values())
            for low, high in pairwise(self.scopes_by(names))
            if low.rule_range[:-1] == high.rule_range[:-1] and isinstance(high.rule_range[-1][1], int)
        ]

    @cached_property
    def distinct_options(self) -> dict[str, list[tuple[Value, ...]]]:
        """Each group's default and checked options, and one unchecked option that stands for all the others."""
        cases = self.prediction.cases
        settings = [dict(variant.settings) for variant in {variant for each in cases for variant in each.checks}]
        settings += [dict(self.space.default_values(each.case)) for each in cases]
        options = {}
        for name, group in self.groups.items():
            known = {tuple(each.get(gate.name) for gate in group.gates) for each in settings}
            other = next((option for option in group.options if option not in known), None)
            options[name] = [option for option in group.options if option in known or option == other]
        return options

    def launches(self, changes: Changes, scope: Scope) -> Launches:
        """Return what each case of the scope launches under the changes."""
        launches = self.prediction.default_launches()
        effects: dict[Scope, list[Change]] = {}
        for change in changes:
            for point, effect in self._effects_in(scope, change):
                effects.setdefault(point, []).append(effect)
        for point, own in effects.items():
            launches[point.columns] = self._point_launches(point, frozenset(own))
        return launches[scope.columns]

    def added_scratch_bytes(self, new: Launches, old: Launches) -> int:
        """Return the most temporary memory that any case needs with the new launches beyond that of the old ones."""

        def scratch_bytes(column: int, launched: int) -> int:
            checks, numbers = self.prediction.cases[column].checks.values(), self.prediction.numbers[column]
            return max((each.scratch_bytes for each in checks if numbers.get(each.launches) == launched), default=0)

        columns = np.flatnonzero(new != old).tolist()
        return max(
            [0, *(scratch_bytes(column, new[column]) - scratch_bytes(column, old[column]) for column in columns)]
        )

    def gain_of(self, rule: Changes, changes: Changes) -> Estimate:
        """Estimate what a rule adds to the other changes, in the models and scenarios that it affects."""
        prediction = self.prediction
        new, old = self.launches(changes, self.whole), self.launches(changes - rule, self.whole)
        touched = prediction.touched(new != old)
        # Where the other changes were not timed without this rule, the gain is counted from the default.
        gain = prediction.gain(new, np.where(prediction.untimed(old), DEFAULT_LAUNCHES, old), touched)
        if not self.space.is_declared:
            return gain
        # Gates that pay only together are each credited with their joint gain, and not with the loss that they avoid.
        return min(gain, prediction.gain(new, prediction.default_launches(), touched))

    def in_effect(self, changes: Changes, point: Scope) -> Changes:
        """Reduce the changes to what they do at one point, so that changes which do the same there become equal."""
        return frozenset(effect for change in changes if (effect := self._effect(point, change)))

    def effects_in(self, changes: Changes, scope: Scope) -> Effects:
        """Do as `in_effect` does, for all the points of a scope."""
        return frozenset(effect for change in changes for effect in self._effects_in(scope, change))

    def affected(self, change: Change) -> Mask:
        """Mark the cases of every point at which the change differs from the default."""
        columns = [column for point in self.points if self._effect(point, change) for column in point.columns]
        return np.isin(self.whole.columns, columns)

    def values_of(self, changes: Changes) -> dict[str, Value]:
        """Return the value of each gate that the changes set."""
        return {k: v for each in changes for k, v in self.groups[each.group].settings(each.option).items()}

    def values_at(self, changes: Changes, case: Case) -> dict[str, Value]:
        """Return the value of each gate that the changes set on one case."""
        return self.values_of(frozenset(each for each in changes if holds(each.when, case)))

    def refusal(self, changes: Changes, column: int) -> str:
        """Say why a case cannot run the variant that the changes ask for, or return an empty string if it can."""
        each = self.prediction.cases[column]
        for variant in variants_in_order(self.space, self.values_at(changes, each.case), each.case) or ():
            # A family that cannot run the case whatever its settings passes it to the next.
            if not is_refused(each.checks.get(Variant(variant.family))):
                return each.checks[variant].detail if is_refused(each.checks.get(variant)) else ""
        return ""

    def variant_of(self, column: int, launched: int) -> Variant:
        """Return a variant that launches the given kernels on the case."""
        each, numbers = self.prediction.cases[column], self.prediction.numbers[column]
        launching = (variant for variant, check in each.checks.items() if numbers.get(check.launches) == launched)
        variants = [variant for variant in launching if variant not in self.failed]
        return min(variants, key=lambda variant: each.checks[variant].status != "ok")

    def _scopes_by(self, dimensions: tuple[str, ...]) -> list[Scope]:
        columns = {rule_range: np.array(each) for rule_range, each in split(self.whole.cases, dimensions).items()}
        return [Scope(*each, self.prediction.part(each[1])) for each in columns.items()] if dimensions else [self.whole]

    def _points_in(self, scope: Scope) -> list[Scope]:
        columns = set(scope.columns.tolist())
        return [point for point in self.points if point.columns[0] in columns]

    def _find_is_reached(self, point: Scope, group: str) -> bool:
        return any(self.space.reaches_case(self.groups[group].lead, case) for case in point.cases)

    def _find_effects_in(self, scope: Scope, change: Change) -> list[tuple[Scope, Change]]:
        return [(point, effect) for point in self.points_in(scope) if (effect := self._effect(point, change))]

    def _find_effect(self, point: Scope, change: Change) -> Change | None:
        if not all(each in point.rule_range for each in change.rule_range):
            return None
        group, option, case = self.groups[change.group], change.option, point.cases[0]
        gate, defaults = group.lead, map(self.space.certain_defaults, point.cases)
        if not self._is_reached(point, change.group):
            return None
        if gate.kind == "choice":
            is_default = all(group.settings(option).items() <= values.items() for values in defaults)
        else:
            admits = gate.admits(option[0], case)
            is_default = all(gate.admits(values[gate.name], case) == admits for values in defaults)
            option = (next(value for value in gate.values if gate.admits(value, case) == admits),)
        return None if is_default else Change(change.group, option, change.rows)

    def _find_point_launches(self, point: Scope, changes: Changes) -> Launches:
        if limited := next((change for change in changes if change.rows), None):
            rest = changes - {limited}
            everywhere = self._point_launches(point, rest | {limited._replace(rows=None)})
            return np.where(point.has_rows(limited.rows), everywhere, self._point_launches(point, rest))
        values, launches = self.values_of(changes), self.prediction.default_launches()
        for columns in self._alike(point):
            variants = variants_in_order(self.space, values, self.whole.cases[columns[0]])
            launches[list(columns)] = self._alike_launches(columns, variants)
        return launches[point.columns]

    def _find_alike(self, point: Scope) -> list[tuple[int, ...]]:
        """Group the point's columns by all that decides which variants dispatch tries on a case."""
        columns: dict[object, list[int]] = {}
        for column, case in zip(point.columns.tolist(), point.cases, strict=True):
            sizes = (case.dimension(gate.dimension) for gate in self.space.gates)
            columns.setdefault((case.op, *sizes, *self.space.default_values(case).values()), []).append(column)
        return list(map(tuple, columns.values()))

    def _find_alike_launches(self, columns: tuple[int, ...], variants: tuple[Variant, ...] | None) -> list[int]:
        launches = []
        for column in columns:
            checks = self.prediction.cases[column].checks
            variant = checked_variant(self.space, variants, checks.get)
            launched = self.prediction.numbers[column][checks[variant].launches] if variant else UNKNOWN
            # A variant that failed on any case is not trusted on others, unless it launches the default's kernels.
            launches.append(UNKNOWN if variant in self.failed and launched != DEFAULT_LAUNCHES else launched)
        return launches
