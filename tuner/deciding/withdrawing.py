"""Take back from the proposed changes as little as accounts for the slowdowns that whole models showed."""

from collections.abc import Sequence
from dataclasses import replace

from search_spaces.work import Value
from tuner.deciding.changes import Change, Changes, DispatchSimulation, Policy, Scope
from tuner.deciding.judge import Finding, judge
from tuner.deciding.propose import measured_cutoffs
from tuner.deciding.whole_models import Withdrawal


def judge_after_withdrawals(
    simulation: DispatchSimulation, proposed: Changes, withdrawn: Sequence[Withdrawal], policy: Policy
) -> dict[Change, Finding]:
    """Judge one type's changes. One that lost is refused, unless a cutoff or a row threshold can leave out the loss."""
    refused, moved = {}, {}
    for change in proposed:
        if losses := [each for each in withdrawn if _is_against(simulation, each, change)]:
            if nearer := _moved_cutoff(simulation, change, losses) or _raised_threshold(simulation, change, losses):
                moved[nearer] = losses[-1].reason
                proposed -= {change}
            else:
                refused[change] = Finding("kept", reason=losses[-1].reason, is_withdrawn=True)
    findings = judge(simulation, proposed.union(moved), policy, refused)
    for change, reason in moved.items():
        is_refused = findings[change].verdict != "changed"
        findings[change] = (
            Finding("kept", reason=reason, is_withdrawn=True)
            if is_refused
            else replace(findings[change], reason=reason.replace("withdrawn", "withdrawn in part", 1))
        )
    return findings


def _is_against(simulation: DispatchSimulation, loss: Withdrawal, change: Change) -> bool:
    group = simulation.groups[change.group]
    value = group.settings(change.option).get(loss.gate)
    if value is None:
        return False
    if loss.value is None:
        return dict(change.rule_range).get("batch", loss.at["batch"]) == loss.at["batch"]
    if "rows" in loss.at and change.rows and int(loss.at["rows"]) < (change.rows[0] or 0):
        return False
    if group.lead.kind == "choice":
        has_lost = value == loss.value
    else:
        has_lost = int(loss.at[group.lead.dimension]) in _moved_sizes(simulation, change, value, [loss])
    tuned = [dict(scope.rule_range) for scope in simulation.scopes_of(group)]
    is_near = (_is_next_to(at, loss.at[axis], [each[axis] for each in tuned]) for axis, at in change.rule_range)
    return has_lost and all(is_near)


def _is_next_to(own: int | str, lost: int | str, tuned: Sequence[int | str]) -> bool:
    """Whether `own` is the size that lost, or if that was not tuned, the nearest tuned one on either side."""
    if isinstance(own, str) or isinstance(lost, str):
        return own == lost
    return not any(size != own and min(own, lost) <= int(size) <= max(own, lost) for size in tuned)


def _moved_cutoff(simulation: DispatchSimulation, change: Change, losses: Sequence[Withdrawal]) -> Change | None:
    """Return the cutoff that keeps most of the change and leaves every size that lost alone, if there is one."""
    group = simulation.groups[change.group]
    if group.lead.kind == "choice" or any(each.value is None for each in losses):
        return None
    scope = _scope_of(simulation, change)
    lost = {int(each.at[group.lead.dimension]) for each in losses}
    allowed = _moved_sizes(simulation, change, change.option[0], losses) - lost
    sizes = {
        value: _moved_sizes(simulation, change, value, losses) for value in measured_cutoffs(simulation, group, scope)
    }
    values = [value for value, own in sizes.items() if own and own <= allowed]
    return change._replace(option=(max(values, key=lambda value: len(sizes[value])),)) if values else None


def _raised_threshold(simulation: DispatchSimulation, change: Change, losses: Sequence[Withdrawal]) -> Change | None:
    """Return the choice for only those matrices that have more rows than any that lost, if it may depend on that."""
    group = simulation.groups[change.group]
    if (group.lead.kind, group.lead.rows) != ("choice", "from") or any("rows" not in each.at for each in losses):
        return None
    scope = _scope_of(simulation, change)
    lost = max(int(each.at["rows"]) for each in losses)
    larger = [case.rows for case in simulation.reached(group, scope) if case.rows > lost]
    return change._replace(rows=(min(larger), None)) if larger else None


def _moved_sizes(
    simulation: DispatchSimulation, change: Change, value: Value, losses: Sequence[Withdrawal]
) -> set[int]:
    """Of the sizes that were tuned or that lost, return those that the value and the default send apart."""
    group = simulation.groups[change.group]
    scope = _scope_of(simulation, change)
    gate, cases = group.lead, simulation.reached(group, scope)
    default = simulation.space.default_values(cases[0])[gate.name]
    cases += [cases[0].with_dimensions(**{gate.dimension: each.at[gate.dimension]}) for each in losses]
    return {int(c.dimension(gate.dimension)) for c in cases if gate.admits(value, c) != gate.admits(default, c)}


def _scope_of(simulation: DispatchSimulation, change: Change) -> Scope:
    scopes = simulation.scopes_of(simulation.groups[change.group])
    return next(each for each in scopes if each.rule_range == change.rule_range)
