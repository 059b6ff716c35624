"""For a CUDA card: tune the gates that the user's files reach, build llama.cpp with them, and verify that build."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from db.store import Store
from kernels.devices.discovery import Device
from kernels.llama.building.model_builds import ModelBuilds, programs_in
from kernels.llama.building.toolkit import Cublas, nvcc_version
from kernels.llama.cuda import job as cuda_job
from kernels.llama.sites.lookup import supported_types
from kernels.llama.sites.patch import patched_files, unified_diff
from kernels.llama.source import Tree, open_tree
from kernels.serving.build import SERVER, ServerBuild
from kernels.whole_model.targets import selecting
from search_spaces.models.scenarios import USUAL_KV_TYPE
from search_spaces.models.workloads import Model, load_model
from search_spaces.records.optimization import Usage
from search_spaces.records.table import Table
from search_spaces.records.verification import BuildName
from tuner.optimizing.devices import placement_among
from tuner.optimizing.gate_choice import choose_gates
from tuner.optimizing.servers import Request, Servers, library_path
from tuner.progress import Listener
from tuner.tuning.api import tune
from tuner.verifying import api as verifying
from tuner.verifying.model_tests import KV_TYPES, Serving
from tuner.verifying.verified_models import QuantizedModel

# The disk space for the builds with their object files, and for the files that go into the output folder.
_BUILD_BYTES, _OUTPUT_BYTES = 4 << 30, 1 << 30
# The shares of the budget for tuning, and then of what is left for verifying. The runtime options get the rest.
_TUNE_SHARE, _VERIFY_SHARE = 0.25, 0.45
_USUAL_VERIFY_S = 75.0
# The first rounds of tuning and verifying cannot be cut short, so a smaller budget goes to the options alone.
_LEAST_BUDGET_S = 180


def cuda_servers(request: Request, card: Device) -> Servers:
    demand, _ = request.fitted(card.memory_bytes)
    request.require_disk(_BUILD_BYTES, _OUTPUT_BYTES)
    nvcc_version(card.arch)
    with request.budget.building():
        tree = open_tree(request.source, request.listener.say)
    table, notes = _verified_table(request, card, tree, demand.usage)
    with request.budget.building():
        builds = complete_servers(card, tree, table, request.listener)
    builds["shipped"].require_runs()
    placement = placement_among(builds["shipped"].gpus, None)
    demand, room = request.fitted(placement.free_bytes)
    cublas = Cublas.find()
    # A cuBLAS that pip installed goes when gatetune's environment does.
    copied = list(cublas.libraries) if "site-packages" in cublas.libraries[0].parts else []
    patch = unified_diff(tree, patched_files(tree, [table])) if table else ""
    return Servers(
        builds=builds, version=tree.revision, demand=demand, room=room, placement=placement, address=card.address,
        env=selecting(card) | ({} if copied else {"LD_LIBRARY_PATH": str(cublas.libraries[0].parent)}),
        rules=table.changed if table else (), patch=patch.encode("utf-8", "surrogateescape"),
        files_for=lambda is_patched: [*_served_files(builds["patched" if is_patched else "shipped"]), *copied],
        notes=tuple(notes),
    )  # fmt: skip


def complete_servers(card: Device, tree: Tree, table: Table | None, listener: Listener) -> dict[BuildName, ServerBuild]:
    """Return the complete unpatched build, and with a table the patched one too."""
    pair = ModelBuilds(
        tree=tree, arch=card.arch, needed=None, advance=partial(listener.advance, "Building"), say=listener.say
    )
    names: tuple[BuildName, ...] = ("shipped", "patched")
    builds = pair.both(patched_files(tree, [table])) if table else [pair.default()]
    cublas = str(Cublas.find().libraries[0].parent)
    return {
        name: ServerBuild(each.folder / SERVER, selecting(card) | library_path(each.folder, cublas))
        for name, each in zip(names, builds, strict=False)
    }


def _served_files(build: ServerBuild) -> list[Path]:
    return [path for path in programs_in(build.program.parent) if not path.name.startswith("gatetune")]


def _verified_table(request: Request, card: Device, tree: Tree, usage: Usage) -> tuple[Table | None, list[str]]:
    """Return the rules for the user's files, if any, and sentences that say why gates were left alone."""
    budget, listener, supported = request.budget, request.listener, supported_types(tree)
    models = [load_model(str(path)) for path in usage.files]
    files = [QuantizedModel.of_file(model, supported) for model in models]
    if not files[0].types:
        return None, ["The gates: they choose among kernels for quantized weights, and this model has none."]
    if request.fitted(card.memory_bytes)[0].weights > card.memory_bytes:
        return None, ["The gates: they can be verified only on a model that fits on the card."]
    if budget.seconds is not None and budget.seconds < _LEAST_BUDGET_S:
        return None, [f"The gates: tuning and verifying them needs a --budget of at least {_LEAST_BUDGET_S} s."]

    tuned, notes = _tuned(request, card, tree, models)
    table = verifying.for_models(tuned, files)
    if not table.changed:
        return None, ["The gates: no other value was clearly faster for this model.", *notes]
    with budget.building():
        complete_servers(card, tree, table, listener)
    kv_type = (usage.kv_type or USUAL_KV_TYPE).upper()
    serving = Serving(
        slots=usage.slots or 1, context=(usage.context or 0) // (usage.slots or 1),
        kv_type=kv_type if kv_type in KV_TYPES else USUAL_KV_TYPE, draft=models[1] if models[1:] else None,
    )  # fmt: skip
    seconds = _USUAL_VERIFY_S if budget.seconds is None else max(_VERIFY_SHARE * budget.planned_left_s, 1)
    asked = verifying.Request(
        card=card, source=tree.root, models=models[:1], serving=serving, budget_s=seconds, fresh=request.fresh,
        listener=listener, is_complete=True,
    )  # fmt: skip
    with Store(request.db) as store:
        table = verifying.for_models(verifying.run_request(store, asked), files)
    if not table.changed:
        return None, ["The gates: the whole model ran slower with their new values."]
    if not any(each.model == models[0].name for each in table.whole_models):
        return None, ["The gates: a rule was withdrawn, and no time was left to verify the rest. Run optimize again."]
    return table, notes


def _tuned(request: Request, card: Device, tree: Tree, models: Sequence[Model]) -> tuple[Table, list[str]]:
    """Return the tuned table, and sentences about the gates that were not tuned."""
    budget, listener = request.budget, request.listener
    types = cuda_job.chosen_types(tree, (), models)
    space = cuda_job.space_for(tree, (), False, card.arch)
    files = [QuantizedModel.of_file(model, types) for model in models]
    gates, notes = choose_gates(space, files, request.usage, budget.seconds)
    plan = cuda_job.Plan.of(space, types, models, gates)
    with budget.building():
        cuda_job.build_for(
            tree, card.arch, types, False, plan.cases, partial(listener.advance, "Building"), listener.say
        )
    table = tune(
        card.address, kernels=cuda_job.KERNELS, source=tree.root, gates=gates, models=request.usage.files,
        budget_s=None if budget.seconds is None else _TUNE_SHARE * budget.seconds, fresh=request.fresh, db=request.db,
        listener=listener,
    )  # fmt: skip
    return table, notes
