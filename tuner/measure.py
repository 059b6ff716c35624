"""Check arms and time them in paired, shuffled rounds. Every round is committed as it ends."""

import random
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

from db.writing import RunWriter
from kernels.bench import Bench
from kernels.worker import KernelError
from search_spaces.results import Check, Recording, Stage, Timing
from search_spaces.work import SHIPPED, SHIPPED_AGAIN, Arm, Case
from tuner.evidence import Evidence, from_recording
from tuner.stats import has_drifted

DRIFT_LIMIT = 0.1
# Drift is judged against this many of a case's latest timings.
_RECENT_ROUNDS = 5
# So many rounds may be repeated, and this share of the rounds that counted.
_FREE_REPEATS, _REPEAT_SHARE = 4, 0.1
_FOLDERS = re.compile(r"(?<![\w.])(?:[A-Za-z]:)?(?:[/\\][^/\\:\n]+)+[/\\]")

Lineup = Mapping[Case, Sequence[Arm]]


class Meter:
    """Measures one type's cases, keeping its evidence and the store in step."""

    def __init__(
        self,
        bench: Bench,
        evidence: Evidence,
        stored: Callable[[], Recording],
        writer: RunWriter,
        rng: random.Random,
        cool_downs_s: Sequence[float],
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.evidence = evidence
        self._bench, self._writer, self._rng, self._sleep = bench, writer, rng, sleep
        # After these the device is taken to have settled at a new speed, which pairing cancels.
        self._cool_downs_s = cool_downs_s
        self._counted = self._set_aside = 0
        self._stored, self._seen_of_others = stored, 0
        self._recent_us = {case: each.shipped_us[-_RECENT_ROUNDS:] for case, each in evidence.cases.items()}

    def check(self, arm: Arm, case: Case) -> Check:
        if (case, arm) not in self.evidence.checks:
            try:
                self._note(case, arm, self._bench.check(arm, case))
            except KernelError as error:
                self._note(case, arm, Check(error.status, detail=error.detail))
        return self.evidence.checks[case, arm]

    def catch_up(self) -> None:
        """Take in what other workers have stored for this type. Their rounds were paired on their own cards."""
        self.commit()
        if (written := self._writer.written_by_others()) != self._seen_of_others:
            self._seen_of_others = written
            (whole,) = from_recording(self._stored()).values()
            self.evidence.cases, self.evidence.checks, self.evidence.failed = whole.cases, whole.checks, whole.failed

    def commit(self) -> None:
        self._writer.commit_checks()

    def run_round(self, lineup: Lineup, stage: Stage, trial: int | None = None) -> None:
        """Time the arms of each case together with shipped, twice. If shipped has drifted, cool down and repeat."""
        for pause_s in (*self._cool_downs_s, None):
            timings = {case: self._time(case, arms) for case, arms in lineup.items()}
            timings = {case: each for case, each in timings.items() if each}
            now_us = {case: min(each[SHIPPED].time_us, each[SHIPPED_AGAIN].time_us) for case, each in timings.items()}
            known = [case for case in now_us if self._recent_us[case]]
            usual_us = [sorted(self._recent_us[case])[(len(self._recent_us[case]) - 1) // 2] for case in known]
            drifted = has_drifted([now_us[case] for case in known], usual_us, DRIFT_LIMIT)
            # On a device that never holds still, repeating rounds would only double the time.
            is_patient = self._set_aside < _FREE_REPEATS + self._counted * _REPEAT_SHARE
            set_aside = drifted and is_patient and pause_s is not None
            self._writer.add_round(stage, trial, set_aside, self._bench.telemetry(), timings)
            if pause_s is None or not set_aside:
                break
            self._set_aside += 1
            self._sleep(pause_s)
        self._counted += 1
        for case, each in timings.items():
            self._recent_us[case] = [*([] if drifted else self._recent_us[case]), now_us[case]][-_RECENT_ROUNDS:]
            self.evidence.add_times(stage, case, {arm: timing.time_us for arm, timing in each.items()})

    def _time(self, case: Case, arms: Iterable[Arm]) -> dict[Arm, Timing]:
        wanted = list(arms)
        others = [arm for arm in wanted if arm not in self.evidence.failed]
        if wanted and not others:
            return {}
        order = [SHIPPED, SHIPPED_AGAIN, *others]
        self._rng.shuffle(order)
        try:
            return dict(zip(order, map(_stored, self._bench.time(case, order)), strict=True))
        except KernelError as error:
            self._blame(case, others, error)
            return {}

    def _blame(self, case: Case, arms: Sequence[Arm], error: KernelError) -> None:
        """Find which arms fail alone. If shipped does, the device is lost and the error ends the tune."""
        self._bench.time(case, [SHIPPED])
        for arm in arms:
            try:
                if len(arms) > 1:
                    self._bench.time(case, [arm])
                    continue
            except KernelError as own:
                error = own
            self._note(case, arm, self.evidence.checks[case, arm]._replace(status=error.status, detail=error.detail))

    def _note(self, case: Case, arm: Arm, check: Check) -> None:
        error = None if check.error is None else float(f"{min(check.error, 1e30):.2g}")
        # A crash may name files, and their folders may name the user.
        check = check._replace(error=error, detail=_FOLDERS.sub("", check.detail))
        self.evidence.add_check(case, arm, check)
        self._writer.add_check(case, arm, check)


def _stored(timing: Timing) -> Timing:
    """Whole nanoseconds, as a bundle holds them, so that a table is the same wherever it is decided."""
    device_us = None if timing.device_us is None else round(timing.device_us, 3)
    return Timing(max(round(timing.time_us, 3), 0.001), device_us)
