"""Tune one type: an Optuna study of trials, the finals, and fresh rounds for the plan that they give."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import optuna

from db.store import Store
from search_spaces.space import Space
from search_spaces.work import SHIPPED, Arm, Case, Value
from tuner.arms import Arms
from tuner.deciding.decide import board_of
from tuner.deciding.judge import judge, paths_to_time
from tuner.deciding.plans import Board, Plan, Policy
from tuner.deciding.propose import Proposer
from tuner.evidence import CHOOSING, JUDGING
from tuner.measure import Meter
from tuner.study import Study
from tuner.trials import Effort, Result, Trials

# Spaces up to this size are enumerated. Larger ones get this many trials when there is no budget.
SMALL_SPACE = 64
# Finalists are timed until their gains are known to this standard error.
_CLOSE_ENOUGH = 0.003
_FRESH_STEP = 3
# A switch that gains this much over all tests, some of which it may not reach, is tried with the others.
_WINNER = 1.003
# What the finals and the fresh rounds weigh in the progress bar, in trials.
CLOSING_STEPS = 8


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    effort: Effort
    policy: Policy
    seed: int = 0
    # Chooses the trials after the plain routes. By default small spaces are enumerated and large ones use TPE.
    sampler: optuna.samplers.BaseSampler | None = None


class Search:
    """Every stage works out from the evidence what is still to do, so a second call resumes the first."""

    def __init__(self, space: Space, meter: Meter, ragged: Sequence[Case], options: SearchOptions) -> None:
        self._space, self._meter, self._options = space, meter, options
        self._evidence = meter.evidence
        self.arms = Arms(space, list(self._evidence.cases))
        self._trials = Trials(meter, self.arms, ragged, options.effort, options.policy)
        self._sampled = options.sampler is not None or (self.arms.count() > SMALL_SPACE and options.effort.prunes)
        if space.switches:
            self._listed, self._sampled = self.arms.singles(), False
        else:
            self._listed = self.arms.plain() if self._sampled else self.arms.every()
        self.steps = (SMALL_SPACE if self._sampled else len(self._listed)) + CLOSING_STEPS

    def run(self, store: Store, name: str, deadline: float, step: Callable[[int], None]) -> bool:
        """Do all that no other worker is doing, and say whether the type is finished.

        `deadline`, on the monotonic clock, ends the trials; what they found is still timed to the end.
        """
        with store.lock(f"{name}/shipped"):
            self._meter.catch_up()
            is_usable = self._time_shipped()
        if is_usable:
            study = Study(store, name, self.arms, self._options.sampler, self._options.seed)
            try:
                if not self._run_trials(study, deadline, step):
                    return False
            finally:
                study.abandon()
            with store.lock(f"{name}/closing", wait=False) as is_ours:
                if not is_ours:
                    return False
                self._meter.catch_up()
                self._run_finals()
                step(self.steps - CLOSING_STEPS // 2)
                self._run_fresh_rounds()
        step(self.steps)
        return True

    def _time_shipped(self) -> bool:
        cases = self._evidence.cases
        sound = all(self._meter.check(SHIPPED, case).status == "ok" for case in cases)
        self._meter.commit()
        if sound and not self._evidence.is_usable:
            self._meter.run_round(dict.fromkeys(cases, ()), "search")
        return self._evidence.is_usable

    def _run_trials(self, study: Study, deadline: float, step: Callable[[int], None]) -> bool:
        """Run trials until none is left to start, and say whether all have ended."""
        limit = SMALL_SPACE if math.isinf(deadline) else 4 * self.arms.count()
        samples = self._sampled or (bool(self._space.switches) and math.isfinite(deadline))
        while True:
            with study.turn() as (results, busy, asked):
                self._trials.tried = [arm for arm, result in results.items() if result.state != "failed"]
                listed = chain(self._listed, self._winners_together(results))
                arm = next((arm for arm in listed if arm not in results and arm not in busy), None)
                more = samples and asked < limit and len(results.keys() | busy) < self.arms.count()
                # The plain routes are timed whatever the budget, since every cutoff rests on them.
                if (arm is None and not more) or ((arm is None or arm.settings) and time.monotonic() > deadline):
                    return not busy
                trial, arm = study.ask(arm)
            self._meter.catch_up()
            result = None if arm in busy else results.get(arm) or self._trials.run(arm, trial.number)
            study.tell(trial, result, is_sampled=self._sampled)
            step(min(asked + 1, self.steps - CLOSING_STEPS))

    def _winners_together(self, results: dict[Arm, Result]) -> Iterator[Arm]:
        """For switches: each gate's best value, added to the others' one at a time, the largest gain first."""
        singles = [arm for arm in self._listed if arm.settings and self._space.switches]
        settings: dict[str, Value] = {}
        for arm in sorted(singles, key=lambda arm: -results[arm].gain) if results.keys() >= set(singles) else ():
            if results[arm].gain > _WINNER and not settings.keys() & dict(arm.settings).keys():
                settings |= dict(arm.settings)
                yield Arm.of(arm.route, settings)

    def _check_parts(self, board: Board, plan: Plan) -> None:
        """Judging times the plan without each of its rules, which for switches no trial may have tried."""
        for choice in plan if self._space.switches else ():
            rest = {k: v for each in plan - {choice} for k, v in board.knobs[each.knob].settings(each.option).items()}
            for case in self._evidence.cases:
                self._meter.check(self._space.arm_for(self.arms.routes[0], rest, case), case)

    def _run_finals(self) -> None:
        least, most = self._options.effort.finals
        batches = self._trials.batches
        while batches:
            lineup: dict[Case, list[Arm]] = {}
            for standings in map(self._trials.standings, batches):
                wanted: dict[tuple[int, int], Arm] = {}
                for arm in standings.finalists():
                    paths = standings.paths(arm)
                    rounds = most if standings.error(paths) > _CLOSE_ENOUGH else least
                    for column in paths.nonzero()[0].tolist():
                        each = standings.forecast.cases[column]
                        seen = self.arms.on(arm, each.case)
                        is_sound = seen not in self._evidence.failed
                        if seen and is_sound and len(each.rounds(each.checks[seen].path, ["finals"])) < rounds:
                            wanted.setdefault((column, paths[column]), seen)
                for (column, _), arm in wanted.items():
                    lineup.setdefault(standings.forecast.cases[column].case, []).append(arm)
            batches = sorted({case.batch for case in lineup})
            if lineup:
                self._meter.run_round(lineup, "finals")

    def _run_fresh_rounds(self) -> None:
        """Time the plan until each of its rules is settled. An arm that fails now calls for a new plan."""
        cards, policy = [self._evidence], self._options.policy
        least, most = self._options.effort.fresh
        failures = len(self._evidence.failed)
        board = board_of(self._space, cards, CHOOSING)
        plan = unsettled = Proposer(board, policy).propose()
        self._check_parts(board, plan)
        board = board_of(self._space, cards, CHOOSING)
        for rounds in range(least, most + 1, _FRESH_STEP):
            batches = {slot.batch for slot in board.scopes if board.in_effect(unsettled, slot)}
            needed = [
                (board.forecast.cases[column], board.arm_of(column, path))
                for column, paths in paths_to_time(board, plan).items()
                for path in sorted(paths)
                if board.forecast.cases[column].case.batch in batches
            ]
            for _ in range(rounds):
                lineup: dict[Case, list[Arm]] = {}
                for each, arm in needed:
                    if len(each.rounds(each.checks[arm].path, JUDGING)) < rounds:
                        lineup.setdefault(each.case, []).append(arm)
                if lineup:
                    self._meter.run_round(lineup, "fresh")
            if len(self._evidence.failed) > failures:
                return self._run_fresh_rounds()
            findings = judge(board_of(self._space, cards, JUDGING), plan, policy)
            unsettled = frozenset(choice for choice, finding in findings.items() if finding.verdict == "undecided")
            if not unsettled:
                break
        return None
