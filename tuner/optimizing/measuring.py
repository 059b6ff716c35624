"""Share the time between searching the options and confirming the best, and store each timing as it ends."""

import math
import random
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import optuna

from db.store import Store
from kernels.devices.memory import is_out_of_memory
from kernels.serving.build import ServerBuild
from kernels.serving.server import ServerError, ServerTimeoutError
from search_spaces.errors import GatetuneError
from search_spaces.formats import from_data, to_data
from search_spaces.records.verification import BuildName
from tuner.optimizing.budget import Budget
from tuner.optimizing.confirming import FEWEST_ROUNDS, Candidate
from tuner.optimizing.memory import Demand, Room
from tuner.optimizing.options import OptionSpace, all_experts_on_cpu
from tuner.optimizing.search import OptionSearch, Tried
from tuner.optimizing.timing import Choice, Plan, Timer, Timing
from tuner.progress import Listener

_TASK = "Timing llama-server"
# The scenarios are sized so that this many timings fit in the time. With no budget they take at least the usual time.
_TIMINGS, _USUAL_S = 24, 120.0
# A model that runs wholly on a GPU, with no draft, has few options. With no budget it gets only this many timings.
_GPU_TIMINGS = 18
_USUAL_ROUNDS, _MOST_ROUNDS = 4, 10
_SEARCH_SHARE = 0.6
# A trial is given up once it has taken this many times as long as the defaults do, and these seconds more.
_PATIENCE, _PATIENCE_S = 3, 2.0
# The confirming rounds' prompts differ from that of the trials.
_TRIAL_SEED = 0


@dataclass
class Progress:
    """What a study holds beside its trials."""

    plan: Plan | None = None
    # The options that the search ended with, and how many rounds are to confirm them.
    chosen: dict[str, str] | None = None
    wanted_rounds: int = 0
    rounds: list[dict[Candidate, Timing]] = field(default_factory=list)


def open_study(store: Store, name: str, *, fresh: bool) -> optuna.Study:
    """Open the latest study of this name, or with `fresh` start the next one."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    storage = store.optuna_storage
    with store.lock(name):
        earlier = sum(each.startswith(f"{name}/") for each in optuna.get_all_study_names(storage))
        numbered = f"{name}/{earlier + 1 if fresh else max(earlier, 1)}"
        return optuna.create_study(storage=storage, study_name=numbered, direction="maximize", load_if_exists=True)


class Measurer:
    """Times one usage until it has all its rounds or the budget is spent. Another on the same study goes on."""

    def __init__(
        self, study: optuna.Study, timer: Timer, budget: Budget, listener: Listener, *, is_patched: bool
    ) -> None:
        self._study, self._timer, self._budget, self._listener = study, timer, budget, listener
        self._build: BuildName = "patched" if is_patched else "shipped"
        stored = study.user_attrs.get("progress", {})
        self.progress = from_data(Progress, stored, study.study_name, "start again with --fresh")
        self.space: OptionSpace | None = None
        self.tried: list[Tried] = []
        self._start_s = budget.spent_s
        self._allowed_s = budget.planned_left_s

    def run(self, demand: Demand, room: Room, build: ServerBuild) -> None:
        if self.progress.plan:
            self._listener.say("Going on from the timings in the database; --fresh would start again")
        self._listener.advance(_TASK, 0, 1)
        # When the budget ends a timing, what was stored before it stands.
        with suppress(ServerTimeoutError):
            plan = self.progress.plan = self.progress.plan or self._plan(demand, build)
            self._save()
            self.space = OptionSpace(demand, room, build, plan)
            search = OptionSearch(self._study, self.space.options)
            self.tried = search.tried
            if self.progress.chosen is None:
                self._search(search, self.space)
            self._confirm(self.space, search.timing_s)
        self._listener.advance(_TASK, 1, 1)

    def _plan(self, demand: Demand, build: ServerBuild) -> Plan:
        seconds = min(self._allowed_s, _USUAL_S) / _TIMINGS
        try:
            try:
                return self._timer.plan({}, seconds, self._budget.latest_left_s)
            except ServerError as error:
                if not (is_out_of_memory(str(error)) and (needed := all_experts_on_cpu(demand.headers[0], build))):
                    raise
                return self._timer.plan(needed, seconds, self._budget.latest_left_s)
        except ServerTimeoutError:
            raise
        except ServerError as error:
            raise GatetuneError(f"{error}; check that this llama.cpp can serve {demand.usage.model.name}") from None

    def _search(self, search: OptionSearch, space: OptionSpace) -> None:
        time = partial(self._trial, search, space)
        if not search.tried:
            search.run_trial(time)
        if self._budget.seconds is None:
            timings = _TIMINGS if space.uses_cpu or space.plan.can_speculate else _GPU_TIMINGS
            self._allowed_s = max(_USUAL_S, timings * search.timing_s) - search.spent_s
        total_s = search.spent_s + self._left_s
        while space.options and not search.is_exhausted and search.spent_s < _SEARCH_SHARE * total_s:
            # A search that has found nothing yet may use the time of the last confirming round.
            rounds = _USUAL_ROUNDS if search.best else FEWEST_ROUNDS
            if self._left_s < (1 + rounds * len(self._candidates(has_options=True))) * search.timing_s:
                break
            search.run_trial(time)
            self._listener.advance(_TASK, self._elapsed_s, self._allowed_s)
        # The number of rounds is set before any of them is timed, so that their intervals hold.
        candidates = self._candidates(has_options=bool(search.best))
        affordable = math.floor(self._left_s / (len(candidates) * search.timing_s))
        most = _MOST_ROUNDS if len(candidates) > 1 else _USUAL_ROUNDS
        self.progress.chosen = space.completed(search.best)
        self.progress.wanted_rounds = min(max(affordable, FEWEST_ROUNDS), most)
        self._save()

    def _trial(self, search: OptionSearch, space: OptionSpace, choice: Choice) -> Timing | str:
        """Time a choice, or say why it is ineligible. The defaults must work."""
        if not choice:
            return self._required(space.plan, self._build, {}, _TRIAL_SEED)
        if why := space.why_not_started(choice):
            return why
        timeout_s = min(_PATIENCE * search.timing_s + _PATIENCE_S, self._budget.latest_left_s)
        try:
            timing = self._timer.time(space.plan, self._build, space.completed(choice), _TRIAL_SEED, timeout_s)
        except ServerTimeoutError:
            if self._budget.latest_left_s <= 0:
                raise
            return "it was far slower"
        except ServerError as error:
            return "it ran out of memory" if is_out_of_memory(str(error)) else str(error)
        return space.why_ineligible(choice, timing.footprint) or timing

    def _confirm(self, space: OptionSpace, timing_s: float) -> None:
        progress, chosen = self.progress, self.progress.chosen or {}
        candidates = self._candidates(has_options=bool(chosen))
        while (done := len(progress.rounds)) < progress.wanted_rounds:
            if done >= FEWEST_ROUNDS and self._budget.latest_left_s < len(candidates) * timing_s:
                return
            timed: dict[Candidate, Timing] = {}
            # Each pair of rounds has a new order and its reverse, which cancels a steady drift.
            order = random.Random(done // 2).sample(candidates, len(candidates))
            for each in reversed(order) if done % 2 else order:
                build: BuildName = "shipped" if each == "shipped" else self._build
                timed[each] = self._required(space.plan, build, chosen if each == "tuned" else {}, done + 1)
                left_s = ((progress.wanted_rounds - done) * len(candidates) - len(timed)) * timing_s
                self._listener.advance(_TASK, self._elapsed_s, self._elapsed_s + left_s)
            progress.rounds.append(timed)
            self._save()

    def _required(self, plan: Plan, build: BuildName, choice: Choice, seed: int) -> Timing:
        try:
            return self._timer.time(plan, build, choice, seed, self._budget.latest_left_s)
        except ServerTimeoutError:
            raise
        except ServerError as error:
            remedy = "run the same command again, or add --fresh if the machine has changed"
            raise GatetuneError(f"the {build} {error}; {remedy}") from None

    def _candidates(self, *, has_options: bool) -> list[Candidate]:
        builds: list[Candidate] = ["shipped", "patched"] if self._build == "patched" else ["shipped"]
        return [*builds, "tuned"] if has_options else builds

    @property
    def _elapsed_s(self) -> float:
        return self._budget.spent_s - self._start_s

    @property
    def _left_s(self) -> float:
        return self._allowed_s - self._elapsed_s

    def _save(self) -> None:
        self._study.set_user_attr("progress", to_data(self.progress))
