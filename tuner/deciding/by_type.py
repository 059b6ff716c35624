"""Propose and judge the changes for each weight type. Types are decided separately, since a rule is for one type."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from search_spaces.records.results import Stage, StoredRun
from search_spaces.records.table import Rule
from search_spaces.space import Space
from search_spaces.weight_types import in_ggml_order
from tuner.deciding.changes import Change, Changes, DispatchSimulation, Policy
from tuner.deciding.judge import Finding, judge
from tuner.deciding.propose import Proposer
from tuner.deciding.refusals import with_exceptions
from tuner.deciding.regions.rules import with_regions
from tuner.deciding.rules import write_rules
from tuner.deciding.whole_models import Withdrawal, latest_series, withdrawals
from tuner.deciding.withdrawing import judge_after_withdrawals
from tuner.statistics.measurements import CHOOSING, JUDGING, TUNED, Measurements, from_stored_run
from tuner.statistics.prediction import Launches, Prediction

_LEFT_OUT = Finding("kept", reason="it was left out of this export", is_withdrawn=True)


@dataclass(frozen=True)
class Decision:
    """The finding on each change that was proposed for one type. `simulation` holds the rounds that judged them."""

    proposer: Proposer
    proposed: Changes
    simulation: DispatchSimulation
    findings: dict[Change, Finding]
    policy: Policy

    @cached_property
    def accepted(self) -> Changes:
        return frozenset(change for change, finding in self.findings.items() if finding.verdict == "changed")

    @cached_property
    def launches(self) -> Launches:
        """What each case launches under the accepted changes."""
        return self.simulation.launches(self.accepted, self.simulation.whole)

    def keeping(self, changes: Changes) -> "Decision":
        """Judge some of the accepted changes again without the others, on which their gains may have depended."""
        if self.accepted <= changes:
            return self
        refused = {each: finding for each, finding in self.findings.items() if each not in self.accepted}
        refused |= dict.fromkeys(self.accepted - changes, _LEFT_OUT)
        return replace(self, findings=judge(self.simulation, changes & self.accepted, self.policy, refused))

    def rules(self, groups: Collection[str] | None = None) -> list[Rule]:
        """Return the rules of the named gate groups, or of all."""
        rules = write_rules(self.proposer, self.findings, self.policy, groups)
        rules = with_regions(rules, self.proposer.simulation, self.simulation, self.accepted, self.policy)
        return with_exceptions(rules, self.simulation, self.accepted)


@dataclass(frozen=True)
class TypeResult:
    """One type's measurements on each card that has any. Without a decision, they cannot support rules."""

    name: str
    cards: list[Measurements]
    is_usable: bool
    decision: Decision | None = None


def decide_types(stored_runs: Sequence[StoredRun], policy: Policy) -> Iterator[TypeResult]:
    """Decide each type of one card's run, or of the runs of several cards that share an architecture and kernels."""
    first, together = stored_runs[0], len(stored_runs) > 1
    by_card = [from_stored_run(each, each.device_and_source.device if together else "") for each in stored_runs]
    # Confirmation rounds cover only one card's own changes, and imports have none. Then all rounds choose and judge.
    has_confirmation = first.origin == "measured" and not together
    choosing, judging = (CHOOSING, JUDGING) if has_confirmation else (CHOOSING + JUDGING,) * 2
    withdrawn = _withdrawals_by_type(stored_runs, policy)

    for name in in_ggml_order(name for card in by_card for name in card):
        cards = [card[name] for card in by_card if name in card]
        is_usable = len(cards) == len(by_card) and all(card.is_usable for card in cards)
        # An imported build has gains and no rules, since nothing says which gates it changed.
        if not is_usable or any(variant == TUNED for _, variant in cards[0].checks):
            yield TypeResult(name, cards, is_usable)
            continue
        space = first.space.for_type(name)
        space = replace(space, fixed=(*space.fixed, *gates_that_some_lack(stored_runs)))
        proposer = Proposer(simulation_of(space, cards, choosing), policy)
        proposed, simulation = proposer.propose(), simulation_of(space, cards, judging)
        findings = judge_after_withdrawals(simulation, proposed, withdrawn[name], policy)
        yield TypeResult(name, cards, is_usable, Decision(proposer, proposed, simulation, findings, policy))


def judged_again(
    results: Iterable[TypeResult], stored_runs: Sequence[StoredRun], policy: Policy
) -> Iterator[TypeResult]:
    """Decide runs that have gained only whole-model results. Those change no proposal, and proposing takes longest."""
    withdrawn = _withdrawals_by_type(stored_runs, policy)
    for result in results:
        if decision := result.decision:
            findings = judge_after_withdrawals(decision.simulation, decision.proposed, withdrawn[result.name], policy)
            decision = replace(decision, findings=findings)
        yield replace(result, decision=decision)


def _withdrawals_by_type(stored_runs: Sequence[StoredRun], policy: Policy) -> defaultdict[str, list[Withdrawal]]:
    by_type = defaultdict(list)
    for run in stored_runs:
        for each in withdrawals(latest_series(run.verifications), stored_runs[0].space, policy):
            by_type[each.type].append(each)
    return by_type


def gates_that_some_lack(stored_runs: Sequence[StoredRun]) -> dict[str, str]:
    """Name a card for each gate that only other cards' runs have. A joint table leaves such a gate alone."""
    names = dict.fromkeys(name for each in stored_runs for name in each.space.by_name)
    lacking = ((name, each) for name in names for each in stored_runs if name not in each.space.by_name)
    return {name: each.device_and_source.device for name, each in lacking}


def simulation_of(space: Space, cards: Sequence[Measurements], stages: Sequence[Stage]) -> DispatchSimulation:
    return DispatchSimulation(space, cards, Prediction.of(cards, stages))
