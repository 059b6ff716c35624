"""Put together a tune of the kernels in a search space file."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from functools import partial

from kernels.bench import Bench, Job
from kernels.devices import Device
from search_spaces.errors import InputError
from search_spaces.models import Model, uses_of
from search_spaces.results import Subject
from search_spaces.space_file import SpaceFile
from search_spaces.weight_types import WEIGHT_TYPES, choose_types
from search_spaces.work import DENSE_OPS, Arm, Case, Use, Workload, cases_of


def declared_job(file: SpaceFile, device: Device, types: Sequence[str], models: Sequence[Model], seed: int) -> Job:
    contents = file.contents
    if device.api != "opencl":
        raise InputError(
            f"{contents.name} has OpenCL kernels and {device.address} is not OpenCL; pass --device opencl:N"
        )
    types = choose_types(types or ["all"], contents.types)
    workload = _of_models(file, types, models) if models else file.workload(types)
    # Every expression is tried now, so that a mistake costs no device time.
    for case in cases_of(workload):
        for route in file.space.routes_for(case.op):
            file.launches(Arm(route.name), case)
    digest = hashlib.sha256(b"\0".join(path.read_bytes().replace(b"\r\n", b"\n") for path in file.files())).hexdigest()
    return Job(
        subject=Subject(
            device=device.name,
            arch=device.arch,
            driver=device.driver,
            kernels=contents.name,
            revision=digest[:9],
            digest=digest[:16],
        ),
        space=file.space,
        models=tuple(model.name for model in models),
        workload=workload,
        ragged={name: tuple(case for each in contents.ragged for case in file.cases(each, name)) for name in types},
        open_bench=partial(_open, file, device, seed),
    )


def _open(file: SpaceFile, device: Device, seed: int) -> Bench:
    from kernels.declared.bench import DeclaredBench

    return DeclaredBench(file, device, seed)


def _of_models(file: SpaceFile, types: Sequence[str], models: Sequence[Model]) -> Workload:
    """The models' dense matrices, for kernels that know `matmul` and `lm_head` and fuse nothing."""
    if {entry.op for entry in file.contents.cases} != {"matmul", "lm_head"} or not set(types) <= set(WEIGHT_TYPES):
        raise InputError(f"{file.contents.name} does not run a language model's matmuls; leave out --model")
    counts: Counter[tuple[str, str, Case]] = Counter()
    for use in (use for name in types for model in models for use in uses_of(model, name, file.contents.batches)):
        if use.case.op in DENSE_OPS:
            case = use.case._replace(op="lm_head" if use.case.op == "lm_head" else "matmul")
            counts[use.model, use.quant, case] += int(use.per_step) * (2 if use.case.op == "glu" else 1)
    if not counts:
        raise InputError(f"the models hold no dense {' or '.join(types)} matrices; give another model")
    return tuple(Use(*key, count) for key, count in counts.items())
