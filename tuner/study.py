"""One type's Optuna study, which workers on identical cards may share."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import optuna
from optuna.trial import TrialState

from db.store import Store
from search_spaces.work import Arm
from tuner.arms import Arms
from tuner.trials import Result


class Tally(NamedTuple):
    results: dict[Arm, Result]
    # The arms that other workers are timing now.
    busy: set[Arm]
    asked: int


class Study:
    """A trial's worker holds a lock for as long as it runs, which is how the others can tell that it has died."""

    def __init__(
        self, store: Store, name: str, arms: Arms, sampler: optuna.samplers.BaseSampler | None, seed: int
    ) -> None:
        self._store, self._name, self._arms = store, name, arms
        storage = store.optuna_storage
        with store.lock(name):
            self._study = optuna.create_study(
                storage=storage, study_name=name, direction="maximize", load_if_exists=True
            )
        # Workers that join later, and resumed ones, must not draw the same points again.
        self._study.sampler = sampler or optuna.samplers.TPESampler(
            seed=seed + len(self._study.get_trials(deepcopy=False))
        )
        self._running = ExitStack()

    @contextmanager
    def turn(self) -> Iterator[Tally]:
        """Keep other workers from asking for a trial. One whose worker died is failed here, so its arm runs again."""
        with self._store.lock(self._name):
            results, busy, asked = {}, set(), 0
            for trial in self._study.get_trials(deepcopy=False):
                notes = trial.user_attrs
                if trial.state == TrialState.RUNNING:
                    with self._store.lock(f"{self._name}/{trial.number}", wait=False) as is_abandoned:
                        if is_abandoned:
                            self._study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
                        else:
                            busy.add(Arm.parse(notes["arm"]))
                            continue
                if "state" in notes:
                    results[Arm.parse(notes["arm"])] = Result(
                        notes["state"], trial.value or 0.0, notes.get("detail", "")
                    )
                    asked += 1
            yield Tally(results, busy, asked + len(busy))

    def ask(self, wanted: Arm | None) -> tuple[optuna.Trial, Arm]:
        """Within a turn, start a trial of the wanted arm, or of the sampler's choice."""
        if wanted is not None and not self._study.get_trials(deepcopy=False, states=[TrialState.WAITING]):
            self._study.enqueue_trial(self._arms.parameters(wanted))
        trial = self._study.ask()
        arm = self._arms.suggest(trial)
        trial.set_user_attr("arm", arm.text)
        self._running.enter_context(self._store.lock(f"{self._name}/{trial.number}"))
        return trial, arm

    def tell(self, trial: optuna.Trial, result: Result | None, *, is_sampled: bool) -> None:
        """With no result, the trial turned out to repeat one that another worker is running."""
        with self._store.lock(self._name), self._running:
            if result is None:
                self._study.tell(trial, state=TrialState.FAIL)
                return
            if result.detail:
                trial.set_user_attr("detail", result.detail)
            trial.set_user_attr("state", result.state)
            if result.state == "pruned":
                trial.report(result.gain, 0)
                self._study.tell(trial, state=TrialState.PRUNED)
            elif result.state == "failed" and not is_sampled:
                self._study.tell(trial, state=TrialState.FAIL)
            else:
                # TPE learns nothing from a failed trial, so there a failure counts as a gain of 0.
                self._study.tell(trial, result.gain)

    def abandon(self) -> None:
        """Let go of a trial that an error cut short."""
        self._running.close()
