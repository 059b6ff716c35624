"""Time models in blocks of turns, within verify's budget."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from db.store import Store
from kernels.devices.other_programs import GpuProcessMonitor
from search_spaces.records.verification import ModelRun, ModelSetup
from tuner.deciding.changes import Policy
from tuner.deciding.whole_models import open_tests, unconfirmed_slowdowns
from tuner.progress import Listener
from tuner.verifying.verified_models import QuantizedModel
from tuner.verifying.verifier import Verifier

# With no budget, an undecided test is repeated only if all models can end within the first time. Every model that was
# named is timed, but a default one begins only if it can end within the second.
_USUAL_TIME_S, _DEFAULT_MODELS_S = 240, 280


class Budget:
    """Shares out the time after the first builds, so that no repeated timing keeps a model from being timed once."""

    def __init__(self, seconds: float | None, *, are_models_named: bool) -> None:
        self._blocks_s = seconds or _USUAL_TIME_S
        self._models_s = seconds or (math.inf if are_models_named else _DEFAULT_MODELS_S)
        self._start = self._block_start = 0.0
        # These are the seconds that each model took up to the end of its first block, its checks included.
        self._first_blocks_s: list[float] = []

    def start(self) -> None:
        """Begin to time a block, and the budget itself on the first call."""
        self._block_start = time.monotonic()
        self._start = self._start or self._block_start

    def end_block(self, is_first: bool) -> None:
        if is_first:
            self._first_blocks_s.append(time.monotonic() - self._block_start)
        self.start()

    def allows_model(self) -> bool:
        """Whether another model may begin. The first always may."""
        return not self._first_blocks_s or self._end_after(1) <= self._models_s

    def allows_block(self, models_left: int) -> bool:
        """Whether a further block still leaves time for the models that have not begun."""
        return self._end_after(1 + models_left) <= self._blocks_s

    def _end_after(self, blocks: int) -> float:
        return time.monotonic() - self._start + blocks * fmean(self._first_blocks_s)


@dataclass(frozen=True)
class ModelTimer:
    """Times models in blocks of four llama-bench runs, and stores each block as it ends."""

    store: Store
    run: int
    monitor: GpuProcessMonitor
    listener: Listener
    budget: Budget

    def time_models(
        self, verifier: Verifier, todo: Sequence[tuple[QuantizedModel, ModelSetup]], earlier: Sequence[ModelRun]
    ) -> None:
        self.budget.start()
        verifier.confirm_launches([quantized for quantized, _ in todo])
        self.budget.start()
        runs = list(earlier)
        for index, (quantized, setup) in enumerate(todo):
            if not self.budget.allows_model():
                return
            self.listener.say(f"Verifying {quantized}")
            self.listener.advance("Verifying", index, len(todo))
            others = [run for run in runs if run.setup != setup]
            begun = next((run for run in runs if run.setup == setup), None)
            model_run = begun or verifier.check(quantized, setup)
            runs = [*others, self._time_model(verifier, quantized, model_run, others, len(todo) - index - 1)]
        self.listener.advance("Verifying", len(todo), len(todo))

    def _time_model(
        self, verifier: Verifier, model: QuantizedModel, model_run: ModelRun, others: list[ModelRun], models_left: int
    ) -> ModelRun:
        tests = [test for test in model_run.cells if not test.turns] or open_tests(model_run, others, Policy())
        is_first, is_slow = True, False
        with verifier.model_files(model, model_run) as paths:
            # A slowdown is confirmed whatever the budget, since withdrawing its rules would take longer.
            while tests and (is_first or is_slow or self.budget.allows_block(models_left)):
                model_run = verifier.time(paths, model_run, tests, self.monitor)
                self.store.add_verification(self.run, model_run)
                self.budget.end_block(is_first)
                tests, is_first = open_tests(model_run, others, Policy()), False
                is_slow = bool(unconfirmed_slowdowns(model_run, [*others, model_run], Policy()))
        return model_run
