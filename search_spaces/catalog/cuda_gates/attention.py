"""The gates that choose a kernel for attention and for gated delta net."""

from search_spaces.attention import (
    ATTENTION_OP,
    CACHE_STEP,
    DELTA_NET_OP,
    INPUT_TYPE,
    MAX_DEPTH,
    MAX_GQA_RATIO,
    PROMPT_ATTENTION_OP,
)
from search_spaces.catalog.cuda_gates.declaration import CudaGate, Default, HasKernel, KernelOf, LacksKernel, Marker
from search_spaces.catalog.cuda_gates.sites import AttentionChoice, Expression

_FLOAT_TYPES = ("F16", "BF16", "F32", "F8_E4M3")
_BEFORE_ADA = "sm_75 sm_80 sm_86 sm_87"
# Where the default is MMA for an unquantized cache. At a depth of 7936 the cache is padded to 8192 tokens.
_FLOATS_ON_MMA = (
    {"batch": (2, 2)},
    {"gqa_ratio": (5, None), "head_size": (256, 256)},
    {"gqa_ratio": (5, None), "depth": (7936, None)},
)

GATES = (
    CudaGate(
        name="fattn_kernel",
        about="The flash attention kernel for one sequence, from Turing on. The depth is the KV cache's padded "
        f"length less {CACHE_STEP}, and gqa_ratio the heads per KV head.",
        values=("vector", "mma"),
        per=("depth", "batch", "head_size", "gqa_ratio", "kv_type"),
        categorical=("kv_type",),
        ops=(ATTENTION_OP,),
        types=(INPUT_TYPE,),
        from_arch=75,
        # In a whole model on an H200, the MMA kernel cost up to 5 us more than it did here. That is 9% of a case.
        least_gain=1.1,
        site=AttentionChoice(
            file="fattn.cu",
            function="ggml_cuda_get_best_fattn_kernel",
            after=r"^    const bool can_use_vector_kernel = [^;]*;\n",
            # Beyond what the kernels need, this leaves out what is never timed: several sequences, keys and values
            # of different types, ALiBi and sparse masks.
            only_if=(
                "turing_mma_available(cc) && can_use_vector_kernel && Q->ne[3] == 1 && K->type == V->type",
                "(gqa_opt_applies || gqa_ratio == 1) && ggml_get_op_params_i32(KQV, 4) == 0",
            ),
            spelled={"vector": "BEST_FATTN_KERNEL_VEC", "mma": "BEST_FATTN_KERNEL_MMA_F16"},
            parameters={
                "batch": "Q->ne[1]",
                "depth": "K->ne[1] - FATTN_KQ_STRIDE",
                "head_size": "Q->ne[0]",
                "kv_type": "K->type",
            },
            starts={
                "head_size": (1, 64, 65, 128, 129, 256, 257),
                "batch": range(1, 6),
                "gqa_ratio": range(1, MAX_GQA_RATIO + 2),
                "depth": range(0, MAX_DEPTH + 2 * CACHE_STEP, CACHE_STEP),
            },
        ),
        only_with=Marker("can_use_vector_kernel", "this llama.cpp chooses its attention kernel in another way"),
        shown_by=KernelOf(
            {"vector": "flash_attn_ext_vec", "mma": "flash_attn_ext_f16"}, {"vector": "vector", "mma": "mma"}
        ),
        defaults=(
            Default("mma", on=_BEFORE_ADA, when={"batch": (2, None)}),
            *(Default("mma", on=_BEFORE_ADA, when={"gqa_ratio": (2, None), "kv_type": (t, t)}) for t in _FLOAT_TYPES),
            Default("mma", when={"batch": (3, None)}),
            *(Default("mma", when=when | {"kv_type": (t, t)}) for t in _FLOAT_TYPES for when in _FLOATS_ON_MMA),
            *(Default("vector", when={"head_size": (size, size)}) for size in (64, 128, 256)),
            Default("mma"),
        ),
    ),
    CudaGate(
        name="fattn_whole_tiles",
        about="Whether flash attention on a large batch of one sequence gives each block a whole tile. Stream-k "
        "otherwise shares out the work evenly, including the part that the causal mask skips.",
        values=(False, True),
        per=("depth",),
        ops=(PROMPT_ATTENTION_OP,),
        types=(INPUT_TYPE,),
        from_arch=89,
        # The function's own checks stay: the mask must be scanned, and the tiles must nearly fill the card.
        site=Expression(
            file="fattn-common.cuh",
            within="launch_fattn",
            pattern=r"(?<=prefer_whole_tiles = )GGML_CUDA_CC_IS_NVIDIA\(cc\) && cc == GGML_CUDA_CC_GB10",
            is_safety_check=False,
            function="ggml_cuda_fattn_prefers_whole_tiles",
            arguments={
                "cc": "cc",
                "depth": "n_kv_cols - FATTN_KQ_STRIDE",
                "n_seqs": "Q->ne[3]",
                "has_kv_rows": "kv_rows != nullptr",
            },
            parameters={"depth": "depth"},
            # A unified KV cache is read through a list of rows, which is never timed.
            only_at={"n_seqs": "1", "has_kv_rows": "false"},
        ),
        only_with=Marker("prefer_whole_tiles", "this llama.cpp has no choice between whole tiles and stream-k"),
        shown_by=LacksKernel("stream_k_fixup", "whole-tiles"),
        defaults=(Default(True, on="sm_121"), Default(False)),
    ),
    CudaGate(
        name="gdn_mma",
        about="Whether gated delta net takes its tensor-core kernel for one sequence, where that kernel can run.",
        values=(False, True),
        per=("batch",),
        ops=(DELTA_NET_OP,),
        types=(INPUT_TYPE,),
        from_arch=80,
        # The function's checks of the shape and of the card's tensor cores stay in front of this expression.
        site=Expression(
            file="gated-delta-net-mma.cu",
            within="select_gdn_mma_path",
            pattern=r"\(info\.cc != \w+(?: &&\s+info\.cc != \w+)*\)",
            is_safety_check=False,
            is_refusal=True,
            function="ggml_cuda_should_use_gdn_mma",
            arguments={"cc": "info.cc", "n_tokens": "a.n_tokens", "n_seqs": "a.n_seqs"},
            parameters={"batch": "n_tokens"},
            only_at={"n_seqs": "1"},
        ),
        only_with=Marker("select_gdn_mma_path", "this llama.cpp has no tensor-core kernel for gated delta net"),
        shown_by=HasKernel("gdn_single", "mma"),
        defaults=(Default(True, on="sm_86 sm_89 sm_120 sm_121"), Default(False)),
    ),
)
