"""Tables made up for tests."""

from search_spaces.catalog.cuda_gates import llama_cuda_space
from search_spaces.records.table import Rule, Table
from search_spaces.work import ALWAYS

ONE_TOKEN = {"batch": (1, 1), "head_size": (128, 128), "gqa_ratio": (4, 4), "kv_type": ("F16", "F16")}


def changed(gate, weight_type, value, default, **when):
    return Rule(gate=gate, type=weight_type, when=when, value=value, shipped=default, verdict="changed", gain=1.1)


def cuda_table(rules, device="NVIDIA H100", arch="sm_90", **fields):
    space = llama_cuda_space()
    return Table(
        device=device, arch=arch, kernels="llama.cpp", revision="abc", origin="measured", date="2026-01-01",
        rules=tuple(rules), gates=space.gates, generic=space.generic, **fields,
    )  # fmt: skip


def every_gate(arch="sm_90", device="NVIDIA H100", **fields):
    """Return a table that changes each CUDA gate, with each kind of condition."""
    rules = [
        changed("mmvq_max_batch", "Q2_K", 3, 8),
        changed("mmvq_max_batch", "Q4_K", 7, 8),
        changed("mmq_few_min_batch", "Q4_K", 3, 4, rows=(2048, None)),
        changed("mmq_few_min_batch", "Q6_K", 0, 4),
        changed("mmvq_prefetch", "Q2_K", True, False),
        changed("mmvq_prefetch", "Q4_K", arch != "sm_121", arch == "sm_121"),
        changed("mmvq_nwarps", "Q4_K", 2, 4, batch=(1, 2), rows=(4096, None)),
        changed("mmvq_rows_per_block", "Q4_K", 4, 2, batch=(1, 2), rows=(4096, None)),
        changed("mmvq_rows_per_block", "Q4_0", 4, 2, batch=(5, 8)),
        changed("moe_mmvq_max_batch", "Q4_K", 5, 8),
        changed("fuse_mm_glu", "Q4_K", False, True, batch=(1, 4)),
        changed("fuse_topk_moe", "F32", False, True, batch=(3, 3), experts=(128, 128)),
        changed("mmq_max_batch", "Q4_K", 255, ALWAYS),
        changed("cublas_f32_output", "Q4_K", True, False),
        changed("mmq_occupancy", "Q4_K", 2, 1, tile_width=(8, 32), is_expert=(1, 1)),
        changed("mmq_occupancy", "Q4_K", 2, 1, tile_width=(32, 32), is_expert=(0, 0)),
        changed("fattn_kernel", "F32", "mma", "vector", depth=(16384, 32768), **ONE_TOKEN),
        changed("fattn_whole_tiles", "F32", arch != "sm_121", arch == "sm_121", depth=(768, 3840)),
        changed("gdn_mma", "F32", arch == "sm_90", arch != "sm_90", batch=(128, 512)),
    ]
    return cuda_table(rules, device, arch, **fields)
