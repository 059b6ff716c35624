"""Propose the best changes that the rounds of the search support.

Gate groups that depend on the type alone are changed one at a time, the largest gain first, until nothing improves.
Each such step is scored with the groups that depend on further dimensions chosen anew. That is how a kernel family
and the settings of its kernel are decided together.

For a search space file's kernels, a step may also give several groups the values of one of the fastest variants.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from search_spaces.space import GateGroup, Range
from search_spaces.work import Value
from tuner.deciding.changes import Change, Changes, DispatchSimulation, Effects, Policy, Scope, tested_dimensions
from tuner.deciding.joint_steps import GroupScopes, JointSteps
from tuner.deciding.regions.covering import with_few_combinations
from tuner.statistics.prediction import Floats, Launches, Mask, Prediction

# A step must add this much to the sum of log gains, so that a tie changes nothing.
_EPSILON = 1e-9
# A rule grows into a neighbouring range if it gains this much there.
_LEAST_EXTENSION = math.log(1.003)


@dataclass(frozen=True)
class Candidates:
    """Every way to change one gate group, compared with `base`, where the group has its default."""

    alternatives: list[Change]
    prediction: Prediction
    launches: Launches
    base: Launches
    # [alternative, scenario]: log gains over the default, the same less one standard error, and log gains over `base`.
    gains: Floats
    cautious: Floats
    added: Floats
    touched: Mask
    untimed: Mask

    @classmethod
    def of(cls, alternatives: list[Change], prediction: Prediction, launches: Launches, base: Launches) -> "Candidates":
        gains, untimed = prediction.log_gains(launches), prediction.untimed(launches)
        # Untimed cases count as unchanged, so that the timed ones still show how good the alternative is.
        known = np.where(untimed, base, launches)
        added = prediction.log_gains(known) - prediction.log_gains(base)
        cautious = gains - prediction.errors(launches)
        touched, is_untimed = prediction.touched(known != base), np.asarray(untimed.any(axis=1))
        return cls(alternatives, prediction, known, base, gains, cautious, added, touched, is_untimed)

    def pooled(self, log_gains: Floats) -> Floats:
        return np.asarray((log_gains * self.touched).sum(axis=1) / np.maximum(self.touched.sum(axis=1), 1))

    def harmed(self, policy: Policy) -> Mask:
        return np.asarray(self.touched & (self.cautious < math.log(policy.no_harm)))

    def least_gains(self, group: GateGroup, policy: Policy) -> Floats:
        """Return the log gain that each alternative needs in order to be worth making."""
        return np.log([policy.of(group, change.option).worth_it for change in self.alternatives])

    def best(self, group: GateGroup, policy: Policy) -> int | None:
        """Return the index of the allowed alternative that gains most."""
        vetoed = self.harmed(policy).any(axis=1) | self.untimed
        allowed = ~vetoed & (self.pooled(self.added) >= np.maximum(self.least_gains(group, policy), _EPSILON))
        # In a tie, an alternative with no row condition wins, and then the one that is listed first.
        order = np.lexsort(([bool(change.rows) for change in self.alternatives], -self.added.sum(axis=1).round(9)))
        for index in order[allowed[order]]:
            if not self.alternatives[index].rows or self._earns_condition(int(index), vetoed, policy):
                return int(index)
        return None

    def _earns_condition(self, index: int, vetoed: Mask, policy: Policy) -> bool:
        option = self.alternatives[index].option
        same_option = [other for other, change in enumerate(self.alternatives) if change.option == option]
        unconditional = same_option[-1]
        earned = self.added - self.added[unconditional]
        is_needed = bool(vetoed[unconditional] or self.pooled(earned)[index] >= math.log(policy.condition_worth))
        return is_needed and self._holds_left_out(earned[index], same_option, policy)

    def _holds_left_out(self, earned: Floats, same_option: list[int], policy: Policy) -> bool:
        """Choose the row threshold without each model in turn, and return whether it never slows that model down.

        `earned` is each scenario's log gain from the proposed threshold. If most other models lose nothing by that,
        a slowdown does not count: the model only has more of the matrices that lose in all of them.
        """
        models = np.array([each.model for each in self.prediction.model_scenarios])
        harmed, added = self.harmed(policy)[same_option], self.added[same_option]
        for model in set(models):
            others = models != model
            if not others.any():
                return False
            vetoed = harmed[:, others].any(axis=1) | self.untimed[same_option]
            scores = np.where(vetoed, -np.inf, added[:, others].sum(axis=1))
            fitted = int(np.argmax(scores.round(9)))
            is_slowed = scores[fitted] > _EPSILON and harmed[fitted, ~others].any()
            if is_slowed and np.median(earned[others & self.touched[same_option[-1]]]) < 0:
                return False
        return True


class Proposer:
    def __init__(self, simulation: DispatchSimulation, policy: Policy) -> None:
        self.simulation = simulation
        self._policy = policy
        self._alternatives = cache(self._list_alternatives)
        self._joint_steps = JointSteps(simulation, policy)
        groups = simulation.groups.values()
        self._per_type = [(group, simulation.whole) for group in groups if not group.lead.per]
        per_range = [group for group in groups if group.lead.per]
        pairs = [(group, scope) for group in per_range for scope in simulation.scopes_of(group)]
        self._parts = _independent_parts(simulation, pairs)
        self._solved: dict[tuple[Scope, Effects], tuple[Changes, Launches]] = {}
        self._best: dict[tuple[str, Scope, Effects], Changes] = {}

    def propose(self) -> Changes:
        changes = self._improve(frozenset(), self._per_type, self.simulation.whole, self._best_launches)
        changes = changes.union(*(self._solve(changes, part)[0] for part in self._parts))
        return self._extended(with_few_combinations(self.simulation, changes, self._policy))

    def candidates(self, changes: Changes, group: GateGroup, scope: Scope) -> Candidates:
        """Return the ways to change the group in the scope, given the other changes."""
        rest = _without(changes, group, scope)
        alternatives, has_rows = self._alternatives(group.name, scope)
        if group.lead.per:
            base = self.simulation.launches(rest, scope)
            everywhere = {c.option: self.simulation.launches(rest | {c}, scope) for c in alternatives if not c.rows}
            launches = np.where(has_rows, [everywhere[change.option] for change in alternatives], base)
        else:
            rest = per_type(rest)
            base = self._best_launches(rest)
            launches = np.array([self._best_launches(rest | {change}) for change in alternatives])
        return Candidates.of(alternatives, scope.prediction, launches, base)

    def _best_launches(self, changes: Changes) -> Launches:
        launches = self.simulation.prediction.default_launches()
        for part in self._parts:
            launches[part.columns] = self._solve(changes, part)[1]
        return launches

    def _solve(self, changes: Changes, part: Scope) -> tuple[Changes, Launches]:
        """Return the best changes to add in one part, given those that hold for the whole type, and the launches."""
        key = part, self.simulation.effects_in(changes, part)
        if key not in self._solved:
            launches_of = partial(self.simulation.launches, scope=part)
            best = self._improve(changes, self._parts[part], part, launches_of)
            self._solved[key] = best - changes, launches_of(best)
        return self._solved[key]

    def _improve(
        self, changes: Changes, group_scopes: GroupScopes, part: Scope, launches_of: Callable[[Changes], Launches]
    ) -> Changes:
        """Give one group at a time its best value in one scope, until no such step improves the part's gain."""
        # Dropping a change may lower the gain, so the steps could otherwise go round in a circle.
        seen, last, best_score = {changes}, None, 0.0
        prediction, is_declared = part.prediction, self.simulation.space.is_declared
        while True:
            now = launches_of(changes)
            score = float(prediction.log_gains(now).sum())
            best_score = max(best_score, score)
            steps = []
            for pair, step in self._steps(changes, group_scopes, last):
                if step not in seen and self._policy.is_harmless(launches := launches_of(step), prediction):
                    gains, touched = prediction.log_gains(launches), prediction.touched(launches != now)
                    new_score, margin = float(gains.sum()), math.log(self._policy.settled) * touched.sum() + _EPSILON
                    if pair is None:
                        is_better = new_score > score + margin and gains[touched].mean() >= math.log(
                            self._policy.worth_it
                        )
                    else:
                        # A change that later ones have made too small to be worth it is dropped. Where there may be
                        # many such changes, that stops before their losses add up.
                        may_drop = not is_declared or new_score >= best_score - margin
                        is_better = new_score > score + _EPSILON or (step < changes and may_drop)
                    steps += [(new_score, pair, step)] * bool(is_better)
            if not steps:
                return changes
            _, last, changes = max(steps, key=lambda step: step[0])
            seen.add(changes)

    def _steps(
        self, changes: Changes, group_scopes: GroupScopes, last: object
    ) -> Iterator[tuple[tuple[GateGroup, Scope] | None, Changes]]:
        """Yield the changes after each possible step, with the group and scope that it changes if there is only one."""
        for pair in (pair for pair in group_scopes if pair is not last):
            rest = _without(changes, *pair)
            yield pair, rest | self._best_change(rest, *pair)
        if self.simulation.space.is_declared:
            cutoffs = [(group, scope) for group, scope in group_scopes if group.lead.kind != "choice"]
            for step in self._joint_steps.after(changes, group_scopes):
                # The variant may be of a kernel family that is only worth its cases with these values.
                moved = (_without(step, *at) | {c} for at in cutoffs for c in self._alternatives(at[0].name, at[1])[0])
                for each in (step, *moved):
                    if len({(change.group, change.rule_range) for change in each ^ changes}) > 1:
                        yield None, each

    def _best_change(self, rest: Changes, group: GateGroup, scope: Scope) -> Changes:
        """Return the group's best change in the scope, or none. Most steps leave what it depends on as it was."""
        key = group.name, scope, self.simulation.effects_in(rest, scope)
        if key not in self._best:
            found = self.candidates(rest, group, scope)
            best = found.best(group, self._policy)
            self._best[key] = frozenset(() if best is None else [found.alternatives[best]])
        return self._best[key]

    def _list_alternatives(self, name: str, scope: Scope) -> tuple[list[Change], Mask]:
        """List each option under each row condition and then under none, and mark the cases that each covers."""
        group, options = self.simulation.groups[name], self.simulation.distinct_options[name]
        if group.lead.kind != "choice":
            options = [(value,) for value in measured_cutoffs(self.simulation, group, scope)]
        # The condition that covers the fewest cases comes first.
        counts = sorted({case.rows for case in self.simulation.reached(group, scope)})
        conditions: dict[str | None, list[Range]] = {
            "from": [(low, None) for low in reversed(counts[1:])],
            "up_to": [(None, high) for high in counts[:-1]],
        }
        rows = [*conditions.get(group.lead.rows, ()), None]
        alternatives = [Change(name, option, each, scope.rule_range) for option in options for each in rows]
        return alternatives, np.array([scope.has_rows(change.rows) for change in alternatives])

    def _extended(self, changes: Changes) -> Changes:
        """Let a rule grow into a neighbouring range that gains too little alone, if the rule stays worth making."""
        simulation, whole, pairs = self.simulation, self.simulation.whole, self.simulation.neighbours
        for source, target in pairs + [(high, low) for low, high in reversed(pairs)]:
            for change in sorted(each for each in changes if each.rule_range == source.rule_range):
                is_taken = any(each.rule_range == target.rule_range for each in changes)
                if is_taken or simulation.groups[change.group].lead.least_gain:
                    continue
                grown, prediction = changes | {change._replace(rule_range=target.rule_range)}, target.prediction
                launches = simulation.launches(grown, target)
                added = prediction.log_gains(launches) - prediction.log_gains(simulation.launches(changes, target))
                if added.mean() >= _LEAST_EXTENSION and self._policy.is_harmless(launches, prediction):
                    rule = next(rule for rule in rules_of(grown, simulation) if change in rule)
                    new, old = simulation.launches(grown, whole), simulation.launches(grown - rule, whole)
                    pooled = whole.prediction.gain(new, old, whole.prediction.touched(new != old))
                    changes = grown if pooled.bounds()[0] >= self._policy.worth_it else changes
        return changes


def _independent_parts(simulation: DispatchSimulation, pairs: GroupScopes) -> dict[Scope, GroupScopes]:
    """Split the cases into parts that no rule crosses, so that each part can be solved by itself.

    The cases of one scenario stay together too, unless they differ in a dimension that every rule depends on.
    """
    points, dimensions = simulation.points, tested_dimensions(simulation.groups.values())
    shared = {name for name in dimensions if all(name in {*each.lead.per, *each.lead.within} for each, _ in pairs)}
    number_of = {case: number for number, point in enumerate(points) for case in point.cases}
    of_pairs = [[number_of[case] for case in simulation.reached(*pair)] for pair in pairs]
    of_scenarios: dict[object, list[int]] = {}
    for number, point in enumerate(points):
        sizes = tuple(each for each in point.rule_range if each[0] in shared)
        for scenario in point.prediction.model_scenarios:
            of_scenarios.setdefault((sizes, scenario), []).append(number)
    joined = DisjointSet(range(len(points)))
    for numbers in {*map(frozenset, (*of_pairs, *of_scenarios.values()))}:
        for number in numbers:
            joined.merge(min(numbers), number)
    parts: dict[Scope, GroupScopes] = {}
    for subset in sorted(joined.subsets(), key=min):
        columns = np.sort(np.concatenate([points[number].columns for number in subset]))
        part = points[min(subset)] if len(subset) == 1 else Scope((), columns, simulation.prediction.part(columns))
        parts[part] = [pair for pair, numbers in zip(pairs, of_pairs, strict=True) if numbers[0] in subset]
    return parts


def rules_of(changes: Changes, simulation: DispatchSimulation) -> list[Changes]:
    """Group the changes into rules. Equal changes in neighbouring ranges make one rule."""
    rules: list[list[Change]] = []
    before = {high.rule_range: low.rule_range for low, high in simulation.neighbours}
    for change in sorted(changes, key=lambda each: (each.group, each.rule_range)):
        previous = before.get(change.rule_range)
        if rules and previous and rules[-1][-1] == change._replace(rule_range=previous):
            rules[-1].append(change)
        else:
            rules.append([change])
    return [frozenset(rule) for rule in rules]


def per_type(changes: Changes) -> Changes:
    return frozenset(change for change in changes if not change.rule_range)


def _without(changes: Changes, group: GateGroup, scope: Scope) -> Changes:
    return frozenset(each for each in changes if (each.group, each.rule_range) != (group.name, scope.rule_range))


def measured_cutoffs(simulation: DispatchSimulation, group: GateGroup, scope: Scope) -> list[int]:
    """Return the default and each value that the measured sizes support, the nearest to the default first.

    A value moves a range of sizes to another kernel family. Both ends of that range must have been measured, as
    finely as the gate's own values go.
    """
    gate = group.lead
    default = int(simulation.space.default_values(simulation.reached(group, scope)[0])[gate.name])
    sizes = {int(case.dimension(gate.dimension)) for case in scope.cases}
    top = max(sizes) + 1

    def first_above(cutoff: Value) -> int:
        return int(cutoff) + 1 if gate.kind == "max" else int(cutoff) or top

    def is_measured(value: int) -> bool:
        low, high = sorted((first_above(value), first_above(default)))
        inner = [each for each in map(first_above, gate.values) if low < each < high]
        first, last = range(low, min(inner, default=high)), range(max(inner, default=low), high)
        # If the size just below a `min` cutoff was measured, the sizes are dense enough to require the cutoff's own.
        first = first[:1] if gate.kind == "min" and low - 1 in sizes else first
        # One wide step past the largest measured size stands for all larger sizes.
        is_open = last.start == top and len(last) > 1
        return any(size in first for size in sizes) and (is_open or any(size in last for size in sizes))

    values = (int(value) for (value,) in group.options)
    return sorted((each for each in values if each == default or is_measured(each)), key=lambda v: abs(v - default))
