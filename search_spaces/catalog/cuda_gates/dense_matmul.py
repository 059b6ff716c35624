"""The gates that choose a kernel for a dense matmul."""

from search_spaces.catalog.cuda_gates.declaration import (
    QUANTIZED,
    CudaGate,
    Cutoff,
    Default,
    LacksKernel,
    Marker,
)
from search_spaces.catalog.cuda_gates.families import CUBLAS_BATCHES
from search_spaces.catalog.cuda_gates.sites import Expression, PassIn, Return
from search_spaces.work import ALWAYS, DENSE_OPS

_WITH_MMQ = "Q1_0 Q2_0 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ1_S IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S"
_WITH_MMQ += " IQ4_NL IQ4_XS MXFP4 NVFP4"

GATES = (
    CudaGate(
        name="mmvq_max_batch",
        about="Largest batch on the vector kernel; above it, MMQ.",
        kind="max",
        values=(1, 2, 3, 4, 5, 6, 7, 8),
        site=Return(
            file="mmvq.cu",
            function="ggml_cuda_should_use_mmvq",
            checks_return="false",
            result="ne11 <= {}",
            spelled={8: "MMVQ_MAX_BATCH_SIZE"},
            parameters={"batch": "ne11"},
            switch_default="return ne11 <= MMVQ_MAX_BATCH_SIZE",
        ),
        shown_by=Cutoff("mmvq", DENSE_OPS),
        defaults=(
            Default(6, "Q2_K", on="sm_121"),
            Default(5, "Q2_K Q3_K Q4_K", on="sm_120"),
            Default(6, "Q5_K", on="sm_120"),
            Default(7, "Q6_K", on="sm_70 sm_120"),
            Default(4, "Q2_K", on="sm_70 sm_89"),
            Default(6, "Q3_K", on="sm_89"),
            Default(1, "Q2_K Q3_K Q4_K Q5_K Q6_K", on="sm_87"),
            Default(5, "Q4_K", on="sm_70"),
            Default(6, "Q3_K Q5_K", on="sm_70"),
            Default(8),
        ),
    ),
    CudaGate(
        name="mmq_few_min_batch",
        about="Smallest batch on few-row MMQ, which goes first in an unfused matmul that it fits; 0 for never.",
        kind="min",
        # Above 8 the kernel changes every eight columns, and both ends of each such range are timed.
        values=(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 17),
        rows="from",
        site=Return(
            file="mmq-few.cu",
            function="ggml_cuda_mmq_few_min_ncols",
            checks_return="0",
            only_if="!has_ids",
            parameters={"rows": "ne01"},
            pass_in=PassIn(
                dimension="rows",
                after_parameter="ne00",
                callers=("ggml_cuda_should_use_mmq_few",),
                after_argument=r"src0->ne\[0\]",
                argument="src0->ne[1]",
            ),
            other_arguments={"ne00": "4096", "has_ids": "false"},
            calls=("mmq_few_unit_size",),
            stand_ins="template <ggml_type> static constexpr int mmq_few_unit_size_of() { return 1; }",
        ),
        only_with=Marker("mmq_few", "this llama.cpp has no few-row MMQ"),
        shown_by=Cutoff("few", DENSE_OPS, larger_batches=(9, 16, 17, 24)),
        defaults=(
            Default(2, "Q8_0 Q3_K Q4_K Q5_K Q6_K IQ3_S", on="sm_121"),
            Default(8, "IQ4_NL IQ4_XS", on="sm_121"),
            Default(0, "Q8_0 Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ3_S IQ4_XS", on="sm_70 sm_75"),
            Default(3, "Q3_K Q5_K"),
            Default(4, "Q4_K Q6_K IQ4_NL"),
            Default(5, "Q8_0 IQ3_S"),
            Default(6, "IQ4_XS"),
            Default(0),
        ),
    ),
    CudaGate(
        name="mmq_max_batch",
        about=f"Largest batch on MMQ for a dense matmul, or {ALWAYS} for all; above it, cuBLAS.",
        kind="max",
        values=(*(batch - 1 for batch in CUBLAS_BATCHES), ALWAYS),
        site=Return(
            file="mmq.cu",
            function="ggml_cuda_should_use_mmq",
            before=r"^    if \(turing_mma_available\(cc\)\) \{",
            result="ne11 <= {}",
            parameters={"batch": "ne11"},
            # Without MMQ an expert matmul waits for the host.
            only_if="n_experts == 0",
            unless_defined="GGML_CUDA_FORCE_MMQ",
            switch_default="break",
            other_arguments={"n_experts": "0"},
            calls=("turing_mma_available", "fp16_mma_hardware_available", "amd_mfma_available", "amd_wmma_available"),
            stand_ins="struct device_list { struct { size_t smpbo = 48 << 10; } devices[1]; };\n"
            "static device_list ggml_cuda_info() { return {}; }\nstatic int ggml_cuda_get_device() { return 0; }",
        ),
        shown_by=Cutoff("mmq", DENSE_OPS, bisected=CUBLAS_BATCHES),
        defaults=(Default(63, _WITH_MMQ, on="sm_70"), Default(0, "IQ1_M"), Default(ALWAYS)),
    ),
    CudaGate(
        name="cublas_f32_output",
        about="Whether cuBLAS writes F32 directly when it computes in F16, instead of F16 that is then converted.",
        values=(False, True),
        routes=("cublas",),
        types=(QUANTIZED, "F16"),
        site=Expression(
            file="ggml-cuda.cu",
            within="ggml_cuda_mul_mat_cublas_impl",
            pattern=r"(?<=prefer_f32_output = )cc == GGML_CUDA_CC_VOLTA[^;]*",
            is_safety_check=False,
            function="ggml_cuda_cublas_prefers_f32_output",
            arguments={"type": "src0->type", "cc": "cc"},
        ),
        only_with=Marker("prefer_f32_output", "this llama.cpp has no choice of cuBLAS's output type"),
        shown_by=LacksKernel(r"convert_unary\w*<__half, float>", "f32-output"),
        defaults=(Default(True, on="sm_70"), Default(False)),
    ),
)
