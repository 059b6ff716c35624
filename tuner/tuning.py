"""`tune` and `build`: choose the kernels for a device, build them, and run the search."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock, Timeout

from db.store import Store
from kernels.adreno.job import adreno_job, runs_unmodified
from kernels.bench import Job
from kernels.declared.job import declared_job
from kernels.devices import Device, find_device
from kernels.folders import cache_folder
from kernels.llama import cuda_job
from kernels.llama.source import open_tree
from kernels.llama.toolkit import compute_capability
from kernels.whole_model.job import Request, whole_model_job
from kernels.whole_model.targets import find_target, needs_llama_bench
from kernels.whole_model.thermal import Thermal
from kernels.worker import Worker
from search_spaces.errors import GatetuneError, InputError
from search_spaces.models import load_models
from search_spaces.space_file import BUILTIN, SpaceFile
from search_spaces.switches import KERNELS as SWITCH_KERNELS
from search_spaces.table import Table
from search_spaces.work import Workload
from tuner.deciding.plans import Policy
from tuner.progress import Listener
from tuner.running import run_job
from tuner.search import SearchOptions
from tuner.trials import DEFAULT, EXHAUSTIVE, QUICK, SPARING


def tune(
    device: str | None = None,
    *,
    kernels: str | Path | None = None,
    source: Path | None = None,
    gates: Sequence[str] = (),
    types: Sequence[str] = (),
    models: Sequence[str] = (),
    quick: bool = False,
    exhaustive: bool = False,
    all_variants: bool = False,
    llama_bench: Path | None = None,
    switches: Sequence[Path] = (),
    thermal: Thermal | None = None,
    flash_attention: bool = True,
    budget_s: float | None = None,
    seed: int = 0,
    fresh: bool = False,
    db: str | Path | None = None,
    listener: Listener | None = None,
) -> Table:
    """Time the kernels on a device, store the samples, and return its table. The same call again resumes."""
    listener = listener or Listener()
    if quick and exhaustive:
        raise InputError("--quick and --exhaustive contradict each other; give one of them")
    if budget_s is not None and not budget_s > 0:
        raise InputError(f"a budget of {budget_s:g} s leaves no time; give a positive number of seconds")
    if seed < 0:
        raise InputError(f"the seed {seed} is negative; give 0 or more")
    if thermal not in (None, "cold", "sustained"):
        raise InputError(f"there is no thermal mode {thermal!r}; give cold or sustained")
    whole_models = kernels == SWITCH_KERNELS or (kernels is None and (bool(llama_bench) or needs_llama_bench(device)))
    if not whole_models and (llama_bench or switches or thermal or not flash_attention):
        raise InputError("some of these options are for whole models alone; add --llama-bench PATH and drop --kernels")
    effort = QUICK if quick else EXHAUSTIVE if exhaustive else SPARING if whole_models else DEFAULT
    options = SearchOptions(effort=effort, policy=Policy(), seed=seed)

    with Store(db) as store, ExitStack() as stack:
        if whole_models:
            target = find_target(device, llama_bench is not None)
            if llama_bench is None:
                raise InputError(f"give a llama-bench that was built for {target.address}, with --llama-bench PATH")
            stack.enter_context(sole_use(target.address))
            request = Request(
                target=target, binary=llama_bench, switch_files=switches, gates=gates, types=types, models=models,
                thermal=thermal, flash_attention=flash_attention,
            )  # fmt: skip
            job = whole_model_job(request, listener.say)
        else:
            found = find_device(device or _only_api(kernels))
            job = make_job(found, kernels, source, gates, types, models, all_variants, seed, listener)
            stack.enter_context(sole_use(found.address))
        for gate, reason in job.space.skipped.items():
            listener.say(f"Skipping {gate}: {reason}")
        bench = stack.enter_context(Worker(job.open_bench, job.timeout_s))
        return run_job(job, bench, store, options, budget_s=budget_s, fresh=fresh, listener=listener)


def build(
    arch: str,
    *,
    source: Path | None = None,
    types: Sequence[str] = (),
    all_variants: bool = False,
    listener: Listener | None = None,
) -> Path:
    """Build llama.cpp's instrumented CUDA kernels into the cache, with no GPU, and return their folder."""
    listener = listener or Listener()
    compute_capability(arch)
    tree = open_tree(source, listener.say)
    chosen = cuda_job.chosen_types(tree, types, ())
    return cuda_job.build_for(tree, arch, chosen, all_variants, partial(listener.advance, "Building")).folder


def make_job(
    device: Device,
    kernels: str | Path | None,
    source: Path | None,
    gates: Sequence[str],
    types: Sequence[str],
    models: Sequence[str],
    all_variants: bool,
    seed: int,
    listener: Listener,
) -> Job:
    why = "as asked"
    if kernels is None:
        runs_llama = device.api == "cuda" or source is not None or runs_unmodified(device)
        kernels = cuda_job.KERNELS if runs_llama else "builtin"
        why = "which it can run" if runs_llama else "since llama.cpp's need CUDA or an Adreno"

    if kernels == cuda_job.KERNELS and device.api == "opencl":
        job = adreno_job(device, open_tree(source, listener.say), types, load_models(models) if models else (), seed)
        listener.say(f"Tuning {device.name} ({device.address}) with the kernels of {job.subject.kernels}, {why}")
    elif kernels == cuda_job.KERNELS:
        loaded = load_models(models)
        tree = open_tree(source, listener.say)
        chosen = cuda_job.chosen_types(tree, types, loaded)
        cuda_job.space_for(tree, (), all_variants).only(gates)
        listener.say(f"Tuning {device.name} ({device.address}) with llama.cpp's kernels at {tree.revision}, {why}")
        built = cuda_job.build_for(tree, device.arch, chosen, all_variants, partial(listener.advance, "Building"))
        job = cuda_job.cuda_job(device, tree, built, chosen, loaded, all_variants, seed)
    else:
        file = _space_file(kernels)
        if source is not None or all_variants:
            raise InputError("--source and --all-variants are for llama.cpp's kernels; leave them out")
        file.space.only(gates)
        job = declared_job(file, device, types, load_models(models) if models else (), seed)
        listener.say(f"Tuning {device.name} ({device.address}) with the {file.contents.name} kernels, {why}")

    job = replace(job, space=job.space.only(gates))
    return replace(job, workload=_reached(job))


def _space_file(kernels: str | Path) -> SpaceFile:
    if kernels != "builtin" and not Path(kernels).exists():
        raise InputError(
            f"there are no kernels {str(kernels)!r}; give llama.cpp, llama-bench, builtin or a search space file"
        )
    return SpaceFile.load(BUILTIN if kernels == "builtin" else Path(kernels))


def _only_api(kernels: str | Path | None) -> str | None:
    """The API of a search space file that has kernels for just one."""
    apis = _space_file(kernels).apis if kernels is not None and kernels != cuda_job.KERNELS else []
    return apis[0] if len(apis) == 1 else None


def _reached(job: Job) -> Workload:
    """The workload of the types on which some gate is left to tune."""
    space = job.space
    kinds = {(use.case.type, use.case.op) for use in job.workload}
    types = {name for name, op in kinds if any(space.reaches(knob.lead, op) for knob in space.knobs)}
    if not types:
        raise InputError("none of these gates reaches these models; name other gates, or a model that has such ops")
    return tuple(use for use in job.workload if use.case.type in types)


@contextmanager
def sole_use(address: str) -> Iterator[None]:
    """Two processes that time one device would spoil each other's samples."""
    try:
        with FileLock(cache_folder("locks") / f"{quote(address, safe='')}.lock", timeout=0):
            yield
    except Timeout:
        raise GatetuneError(f"another gatetune is timing {address}; wait until it has finished") from None
