"""Rehearse a tune: make its job, then check and time one other value of each gate. Nothing is stored."""

import random
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path

from kernels.adreno.sites import LOG_VARIABLE
from kernels.bench import Bench, Job
from kernels.devices.selection import find_device
from kernels.system.child import KernelError
from kernels.whole_model.binary import Binary
from kernels.whole_model.job import Request, whole_model_job
from kernels.whole_model.launches import sets_opencl_gate
from kernels.whole_model.targets import find_target, needs_llama_bench
from kernels.worker import Worker
from search_spaces.errors import GatetuneError, InputError
from search_spaces.records.results import FAILURES, Check
from search_spaces.space import GateGroup
from search_spaces.work import DEFAULT, Case, Value, Variant, cases_of, show
from tuner.deciding.dispatch import first_to_run, variants_in_order
from tuner.diagnosing.finding import Finding
from tuner.progress import Listener
from tuner.tuning.exclusive_use import sole_use
from tuner.tuning.jobs import make_job

# A gate is tried on this many cases of each type until it changes one.
_CASES_PER_TYPE = 24
_REPORT = "report this, with the file that --report writes"


def rehearse(
    device: str | None, source: Path | None, types: Sequence[str], llama_bench: Path | None, listener: Listener
) -> Iterator[Finding]:
    """Yield a finding for each gate. Whatever would end a tune ends the findings with a fault."""
    try:
        if llama_bench or needs_llama_bench(device):
            yield from _rehearse_switches(device, types, llama_bench, listener)
        else:
            found = find_device(device, listener.say)
            with sole_use(found.address, listener.say):
                job = make_job(found, None, source, (), types, (), False, 0, listener)
                with Worker(job.open_bench, job.timeout_s) as bench:
                    yield from rehearse_gates(job, bench, listener)
    except GatetuneError as error:
        yield Finding("rehearsal", "fault", str(error))


def rehearse_gates(job: Job, bench: Bench, listener: Listener) -> Iterator[Finding]:
    yield from _about(job)
    trial, cases = _Trial(job, bench), cases_of(job.workload)
    groups = job.space.groups_for(cases)
    findings: dict[str, Finding] = {}
    # A bench holds the weights of one type at a time, so each type is visited once.
    for weight_type in dict.fromkeys(case.type for case in cases):
        of_type = [case for case in cases if case.type == weight_type]
        random.Random(0).shuffle(of_type)
        for group in (group for group in groups if group.name not in findings):
            if finding := trial.of(group, of_type):
                findings[group.name] = finding
                listener.advance("Rehearsing", len(findings), len(groups))
    for group in job.space.groups:
        if group not in groups:
            yield Finding(_name(group), "untried", "no case of these types reaches it")
        else:
            no_effect = f"no value of {_name(group)} changed what was launched; {_REPORT}"
            yield findings.get(group.name) or Finding(_name(group), "fault", no_effect)


def _about(job: Job) -> Iterator[Finding]:
    about = job.device_and_source
    kernels = " ".join(filter(None, [about.kernels, about.revision, about.compiler]))
    yield Finding("kernels", "ok", f"{kernels} on {about.device} ({about.arch}), driver {about.driver or 'unknown'}")
    yield from (Finding(gate, "missing", why) for gate, why in job.space.skipped.items())


def _name(group: GateGroup) -> str:
    return " and ".join(gate.name for gate in group.gates)


class _VariantError(Exception):
    """A variant was wrong, crashed or hung, or the default is not what its gates say."""


class _Trial:
    """Looks for a case on which another value of a gate group launches other kernels than the default."""

    def __init__(self, job: Job, bench: Bench) -> None:
        self._space, self._bench = job.space, bench
        self._check = cache(self._checked)

    def of(self, group: GateGroup, cases: Sequence[Case]) -> Finding | None:
        try:
            shown = next(filter(None, chain(self._on_default(group, cases), self._on_forced(group, cases))), None)
        except _VariantError as error:
            return Finding(_name(group), "fault", str(error))
        return Finding(_name(group), "ok", shown) if shown else None

    def _on_default(self, group: GateGroup, cases: Sequence[Case]) -> Iterator[str]:
        """Describe the effect of each other value on a few cases, with all other gates at their defaults."""
        options, tried = [group.settings(option) for option in group.options], 0
        for case in (case for case in cases if self._space.reaches(group.lead, case.op)):
            # Many values of a cutoff send a case to the same kernel families.
            changes = {variants: each for each in options if (variants := variants_in_order(self._space, each, case))}
            if changes and self._has_sound_default(case):
                for variants, settings in changes.items():
                    yield self._effect(case, DEFAULT, first_to_run(variants, partial(self._check, case)), settings)
            if (tried := tried + bool(changes)) == _CASES_PER_TYPE:
                return

    def _on_forced(self, group: GateGroup, cases: Sequence[Case]) -> Iterator[str]:
        """Do the same with the gate's kernel family forced, since the default cutoffs may send no case to it."""
        own = ((case, family) for case in cases for family in self._space.families_for(case.op))
        own = ((case, family) for case, family in own if family.name in group.lead.routes)
        for case, family in islice(filter(lambda each: self._space.may_take(each[1], each[0]), own), _CASES_PER_TYPE):
            for settings in map(group.settings, group.options):
                variant = self._space.variant_for(family.name, settings, case)
                yield self._effect(case, Variant(family.name), variant, settings)

    def _has_sound_default(self, case: Case) -> bool:
        default = self._check(case, DEFAULT)
        if default.status != "ok":
            return False
        families = self._space.admitted(self._space.default_values(case), case)
        predicted = first_to_run(map(Variant, families), partial(self._check, case))
        if predicted and self._check(case, predicted).launches != default.launches:
            raise _VariantError(f"the default launches {default.launches} on {case}, not {predicted}; {_REPORT}")
        return True

    def _effect(self, case: Case, before: Variant, after: Variant | None, settings: dict[str, Value]) -> str:
        """Describe how the settings change what the case launches. The text is empty if they do not."""
        if after is None:
            return ""
        checks = self._check(case, after), self._check(case, before)
        if any(each.status != "ok" for each in checks) or checks[0].launches == checks[1].launches:
            return ""
        self._bench.time(case, [before, after])
        values = " and ".join(map(show, settings.values()))
        new, old = (each.launches.partition(" #")[0] for each in checks)
        return f"{values} on {case} launches {new}, not {old}; its error is {checks[0].error or 0:.1g}"

    def _checked(self, case: Case, variant: Variant) -> Check:
        try:
            check = self._bench.check(variant, case)
        except KernelError as error:
            check = Check(error.status, detail=error.detail)
        if check.status in FAILURES:
            raise _VariantError(f"{variant} on {case}: {check.status}, {check.detail}; {_REPORT}")
        return check


def _rehearse_switches(
    device: str | None, types: Sequence[str], llama_bench: Path | None, listener: Listener
) -> Iterator[Finding]:
    """Run each switch's second variant once. Making the job has left out those that launch nothing new."""
    target = find_target(device, llama_bench is not None)
    if llama_bench is None:
        raise InputError(f"give a llama-bench that was built for {target.address}, with --llama-bench PATH")
    with sole_use(target.address, listener.say):
        job = whole_model_job(Request(target=target, binary=llama_bench.expanduser(), types=types), listener.say)
        yield from _about(job)
        has_log = Binary(llama_bench.expanduser()).knows(LOG_VARIABLE)
        with Worker(job.open_bench, job.timeout_s) as bench:
            for switch, gate in zip(job.space.switches, job.space.gates, strict=True):
                case = next(c for c in cases_of(job.workload) if c.op in gate.ops and c.batch in switch.batches)
                try:
                    bench.time(case, [Variant.of(job.space.routes[0].name, {gate.name: gate.values[1]})])
                except KernelError as error:
                    yield Finding(gate.name, "fault", f"{gate.name} = {gate.values[1]} {error.status}: {error.detail}")
                    continue
                is_logged = has_log and sets_opencl_gate(switch)
                effect = "and its log shows other launches" if is_logged else "but the build does not log its launches"
                yield Finding(gate.name, "ok", f"{gate.values[1]} runs, {effect}; llama-bench has no output to check")
