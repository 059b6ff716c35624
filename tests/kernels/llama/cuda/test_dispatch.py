"""ggml-cuda's own host code, built with nvcc and run on a stand-in runtime that records what it launches."""

from dataclasses import replace
from functools import cache, partial

import pytest

from kernels.llama.building import builds
from kernels.llama.building.attention_kernels import attention_kernels, with_kernels
from kernels.llama.building.build_directory import BACKEND, BuildDirectory, cuda_options
from kernels.llama.building.model_builds import ModelBuilds, Needed
from kernels.llama.building.trimming import tile_widths, trimmed
from kernels.llama.cuda import job as cuda_job
from kernels.llama.cuda.bench import CudaSetup
from kernels.llama.cuda.launches import summary_in_any_build
from kernels.llama.cuda.workload import workload_for
from kernels.llama.sites.editor import KernelCopy
from kernels.llama.sites.patch import patched_files
from kernels.llama.source import PINNED, release_tree
from kernels.system.folders import cache_folder
from kernels.worker import Worker
from search_spaces.attention import at_step, attention_case, delta_net_case
from search_spaces.models.workloads import load_models
from search_spaces.work import DEFAULT, Case, Variant, cases_of
from tests.stand_ins.no_gpu import DEVICE, OpenWithoutGpu, build_runtime
from tests.stand_ins.nvcc import needs_nvcc, without_device_code
from tests.stand_ins.tables import every_gate
from tuner.deciding.dispatch import first_to_run
from tuner.verifying import launch_check

pytestmark = needs_nvcc

OLDER_RELEASES = [pytest.param(version, marks=pytest.mark.matrix) for version in ("0.3.35", "0.3.36")]
WIDE = Variant.of("mmvq", {"mmvq_nwarps": 2, "mmvq_rows_per_block": 4})
F32_OUTPUT = Variant.of("cublas", {"cublas_f32_output": True})
TWO_BLOCKS = Variant.of("mmq", {"mmq_occupancy": 2})
WHOLE_TILES = Variant.of("prompt-attention", {"fattn_whole_tiles": True})
BATCHES = (*range(1, 10), 32, 512)
matmul = partial(Case, "matmul", "Q4_K")


def attention(depth, kv_type="F16", batch=1):
    return at_step(attention_case(head_size=128, heads=32, kv_heads=8), batch, depth, kv_type)


def delta_net(batch):
    return delta_net_case(head_size=128, heads=32, key_heads=16)._replace(batch=batch)


def quietly(done, total):
    pass


@cache
def cases_for(tree):
    """The matmuls of two models, and few enough cases of the other ops that their kernels compile quickly."""
    space, models = cuda_job.space_for(tree, (), False), load_models(["Llama-3.1-8B", "Qwen3-30B-A3B"])
    matmuls = [case for case in cases_of(workload_for(space, ["Q4_K"], models)) if case.batch in BATCHES]
    others = [attention(512), attention(16384), attention(512, "Q8_0"), attention(0, batch=1024), delta_net(128)]
    return matmuls + [case for case in others if space.groups_for([case])]


def instrumented(tree, arch="sm_90"):
    return builds.bench_build(tree, arch, ["Q4_K"], [KernelCopy(2, 4, False)], cases_for(tree), quietly)


def edited(tree, arch, edits, sources, name):
    directory = BuildDirectory(cache_folder("work", f"test-{name}-{tree.revision}-{arch}"), quietly)
    files, kernels = (
        trimmed(edits, tree, ["Q4_K"], tile_widths(cases_for(tree), arch)),
        attention_kernels(cases_for(tree)),
    )
    directory.lay_out(tree, ["ggml"], with_kernels(files, tree, kernels))
    directory.configure(
        cuda_options(tree, arch, "|".join([sources, *(each.stem for each in kernels)])) | {"GGML_CPU": "OFF"}
    )
    directory.make("ggml-cuda")
    directory.close_backend()
    return directory.output


def opened(tree, folder, scratch):
    space = cuda_job.space_for(tree, instrumented(tree).manifest.gates, False)
    cases = cases_for(tree)
    setup = CudaSetup(build=folder, device=DEVICE, space=space, cases=tuple(cases), weights_bytes=0)
    return Worker(OpenWithoutGpu(setup, build_runtime(scratch, folder / BACKEND)), 60), space, cases


def expected_launches(tree, scratch, withdrawn=()):
    """Return a table that changes the tree's gates, its space, and what each case launches with and without it."""
    worker, space, cases = opened(tree, instrumented(tree).folder, scratch)
    table = every_gate(shipped=space.shipped)
    # The instrumented build holds the geometry with the default prefetch alone.
    gates = space.by_name.keys() - {"mmvq_prefetch", *withdrawn}
    table = replace(table, rules=tuple(rule for rule in table.rules if rule.gate in gates))
    with worker:
        expected = launch_check.expectations(table, space, cases, lambda case, variant: worker.check(variant, case))
    return table, space, expected


def launches_of(tree, folder, scratch):
    worker, _, cases = opened(tree, folder, scratch)
    with worker:
        return {case: summary_in_any_build(worker.check(DEFAULT, case).launches) for case in cases}


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    tree = release_tree(PINNED, print)
    with pytest.MonkeyPatch.context() as monkeypatch:
        without_device_code(monkeypatch)
        worker, _, _ = opened(tree, instrumented(tree).folder, tmp_path_factory.mktemp("runtime"))
    with worker:
        yield worker


@pytest.mark.parametrize("version", [pytest.param(PINNED, marks=pytest.mark.slow), *OLDER_RELEASES])
def test_with_no_overrides_each_case_takes_the_family_that_the_untouched_gates_give(version, tmp_path, monkeypatch):
    without_device_code(monkeypatch)
    tree = release_tree(version, print)
    worker, space, cases = opened(tree, instrumented(tree).folder, tmp_path)
    with worker:
        for case in cases:
            variants = [Variant(family) for family in space.admitted(space.default_values(case), case)]
            expected = first_to_run(variants, partial(worker.check, case=case))
            assert worker.check(DEFAULT, case).launches == worker.check(expected, case).launches, case
        assert worker.check(WIDE, matmul(4096, 4096, 3)).launches.startswith("mmvq w2 r4 #")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "case", "status", "summary"),
    [
        (Variant("few"), matmul(4096, 4096, 1), "ok", "few"),
        (Variant("few"), matmul(4096, 1024, 4), "ineligible", "mmvq w4 r2"),
        (Variant("few"), Case("glu", "Q4_K", 4096, 4096, 1), "ineligible", "mmvq w4 r1 fused"),
        (Variant("mmq"), matmul(4096, 4096, 2), "ok", "mmq"),
        (WIDE, Case("matmul_add", "Q4_K", 4096, 4096, 1), "ok", "mmvq w2 r4 fused"),
        (WIDE, matmul(4098, 4096, 2), "ineligible", "mmvq w4 r2"),
        (WIDE, matmul(4096, 1024, 1), "ineligible", "mmvq w4 r4"),
        (WIDE, Case("expert_matmul", "Q4_K", 2048, 768, 2, 128, 8), "ineligible", "mmvq-moe"),
        (
            Variant.of("mmvq", {"mmvq_nwarps": 8, "mmvq_rows_per_block": 8}),
            matmul(4096, 4096, 2),
            "ineligible",
            "mmvq w4 r2",
        ),
        (Variant.of("mmvq", {"mmvq_prefetch": True}), matmul(4096, 4096, 2), "ok", "mmvq w4 r2 other-prefetch"),
        (Variant.of("mmvq", {"fuse_mm_glu": False}), Case("glu", "Q4_K", 4096, 4096, 1), "ok", "mmvq w4 r1"),
        (
            Variant.of("mmvq", {"fuse_mm_glu": False}),
            Case("matmul_add", "Q4_K", 4096, 4096, 1),
            "ineligible",
            "mmvq w4 r1 fused",
        ),
        (DEFAULT, matmul(4096, 4096, 512), "ok", "mmq"),
        (Variant("cublas"), Case("glu", "Q4_K", 4096, 4096, 512), "ok", "cublas"),
        (F32_OUTPUT, Case("matmul_add", "Q4_K", 4096, 4096, 512), "ok", "cublas f32-output"),
        (Variant("cublas"), Case("expert_glu", "Q4_K", 768, 2048, 512, 128, 8), "ineligible", "mmq fused"),
        (TWO_BLOCKS, matmul(4096, 4096, 32), "ok", "mmq occupancy-2"),
        (TWO_BLOCKS, Case("expert_glu", "Q4_K", 768, 2048, 512, 128, 8), "ok", "mmq fused occupancy-2"),
        (TWO_BLOCKS, matmul(4096, 4096, 8), "ineligible", "mmq"),
        (TWO_BLOCKS, matmul(4096, 4096, 512), "ineligible", "mmq"),
        (DEFAULT, attention(16384), "ok", "attention vector"),
        (Variant.of("attention", {"fattn_kernel": "mma"}), attention(16384), "ok", "attention mma"),
        (Variant.of("attention", {"fattn_kernel": "mma"}), attention(512, "Q8_0"), "ok", "attention mma"),
        (DEFAULT, attention(0, batch=1024), "ok", "prompt-attention"),
        (WHOLE_TILES, attention(0, batch=1024), "ok", "prompt-attention whole-tiles"),
        (DEFAULT, delta_net(128), "ok", "delta-net"),
        (Variant.of("delta-net", {"gdn_mma": True}), delta_net(128), "ok", "delta-net mma"),
        (Variant.of("delta-net", {"gdn_mma": True}), delta_net(63), "ineligible", "delta-net"),
        (DEFAULT, Case("topk", "F32", 0, 0, 2, 128, 8), "ok", "topk fused"),
        (Variant.of("topk", {"fuse_topk_moe": False}), Case("topk", "F32", 0, 0, 2, 128, 8), "ok", "topk"),
    ],
    ids=str,
)
def test_a_variant_is_judged_by_what_it_launches(pinned, variant, case, status, summary):
    check = pinned.check(variant, case)
    assert (check.status, check.launches.partition(" #")[0]) == (status, summary)


@pytest.mark.slow
def test_the_temporary_buffer_of_cublas_holds_the_weights_the_inputs_and_any_f16_output(pinned):
    rows, cols, batch = 14336, 4096, 512
    operands = 2 * cols * (rows + batch)
    assert pinned.check(F32_OUTPUT, matmul(rows, cols, batch)).scratch_bytes == operands
    assert pinned.check(Variant("cublas"), matmul(rows, cols, batch)).scratch_bytes == operands + 2 * rows * batch
    assert 0 < pinned.check(DEFAULT, matmul(rows, cols, batch)).scratch_bytes < operands / 8


@pytest.mark.slow
def test_variants_that_run_the_same_kernels_share_their_launches_and_so_one_timing(pinned):
    settings = [{}, {"fuse_mm_glu": False}, {"mmvq_prefetch": True}, dict(WIDE.settings)]
    variants = [DEFAULT, Variant("few"), Variant("mmq"), *(Variant.of("mmvq", each) for each in settings)]
    for case in (
        matmul(4096, 4096, 2),
        Case("glu", "Q4_K", 4096, 4096, 3),
        Case("expert_glu", "Q4_K", 768, 2048, 2, 128, 8),
    ):
        texts = {pinned.check(variant, case).launches for variant in variants}
        assert len(texts) == len({text.partition(" #")[0] for text in texts}) > 1


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["0.3.35", "0.3.36", PINNED])
def test_the_patched_backend_launches_what_the_table_says(version, tmp_path, monkeypatch):
    without_device_code(monkeypatch)
    tree = release_tree(version, print)
    table, space, expected = expected_launches(tree, tmp_path)
    folder = edited(
        tree, "sm_90", patched_files(tree, [table]), f"{builds.BENCH_SOURCES}|mmq-instance-q4_k", "launches"
    )
    launched = launches_of(tree, folder, tmp_path)
    assert launched == {case: summary_in_any_build(each.patched) for case, each in expected.items()}
    assert {gate for each in expected.values() for gate in each.gates} >= {
        "mmvq_nwarps",
        "fuse_mm_glu",
        "fuse_topk_moe",
        *space.by_name.keys() & {"mmq_max_batch", "cublas_f32_output", "mmq_occupancy"},
        *space.by_name.keys() & {"fattn_kernel", "fattn_whole_tiles", "gdn_mma"},
    }


@pytest.mark.matrix
def test_the_two_builds_that_verify_compares_launch_what_the_table_says(tmp_path, monkeypatch):
    without_device_code(monkeypatch)
    tree = release_tree(PINNED, print)
    table, _, expected = expected_launches(tree, tmp_path)
    widths = tile_widths(cases_for(tree), "sm_90")
    needed = Needed(types=("Q4_K",), tile_widths=widths, kv_types=("F16", "Q8_0"), head_sizes=(128,), has_server=True)
    model_builds = ModelBuilds(tree=tree, arch="sm_90", needed=needed, advance=quietly)
    default, patched = model_builds.both(patched_files(tree, [table]))
    for side, build in (("default", default), ("patched", patched)):
        assert all((build.folder / name).exists() for name in ("gatetune-bench", "gatetune-logits", "llama-server"))
        launched = launches_of(tree, build.folder, tmp_path)
        assert launched == {case: summary_in_any_build(getattr(each, side)) for case, each in expected.items()}

    fewer, _, expected = expected_launches(tree, tmp_path, withdrawn=["mmq_occupancy"])
    second = model_builds.patched(default, patched_files(tree, [fewer])).folder
    assert launched != {case: summary_in_any_build(each.patched) for case, each in expected.items()}
    assert launches_of(tree, second, tmp_path) == {
        case: summary_in_any_build(each.patched) for case, each in expected.items()
    }
    compiled = {path.name for path in second.glob("objects/*")}
    assert compiled and not any(name.startswith(("fattn", "mmq-instance")) for name in compiled)


@pytest.mark.matrix
@pytest.mark.parametrize("arch", ["sm_89", "sm_120", "sm_121"])
def test_the_instrumented_and_the_patched_source_compile(arch):
    tree = release_tree(PINNED, print)
    build = instrumented(tree, arch)
    edits = patched_files(tree, [every_gate(arch, shipped=build.manifest.gates)])
    patched = edited(tree, arch, edits, "mmvq|mmq|mmq-few|mmq-instance-q4_k|ggml-cuda", "compiles")
    assert b"gatetune_flipped" in (build.folder / BACKEND).read_bytes()
    # The mangled arguments of the kernel for batch 2 with two warps of four rows.
    assert b"ggml_type12ELi2ELb0ELb0ELb0ELi2ELi4EE" in (patched / BACKEND).read_bytes()
