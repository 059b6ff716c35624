"""The kernel families of llama.cpp's CUDA backend, in the order in which its dispatch tries them."""

from dataclasses import dataclass

from search_spaces.attention import ATTENTION_OP, DELTA_NET_OP, PROMPT_ATTENTION_OP
from search_spaces.work import DENSE_OPS, MATMUL_OPS, ROUTER_OP


@dataclass(frozen=True, kw_only=True)
class CudaFamily:
    name: str
    ops: tuple[str, ...]
    # Patterns for the names of the family's kernels, each with its short name. With none listed, every kernel belongs.
    kernels: dict[str, str]
    min_batch: int = 0


# The batches from which a dense matmul may go to cuBLAS. MMQ's tiles are full at each of them, so where cuBLAS wins at
# one it also wins at the batches that follow.
CUBLAS_BATCHES = (32, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
# cuBLAS's own kernels have other names on every card and in every version. The conversions before them do not.
_BEFORE_CUBLAS = r"(?:dequantize_block|convert_unary)\w*"

FAMILIES = (
    CudaFamily(name="few", ops=DENSE_OPS, kernels={"mul_mat_q_few": "few"}),
    CudaFamily(name="mmvq", ops=MATMUL_OPS, kernels={"mul_mat_vec_q": "mmvq", "mul_mat_vec_q_moe": "mmvq-moe"}),
    # Expert matmuls have no gate between the two MMQ kernels, and take the few-row one where it fits.
    CudaFamily(name="mmq", ops=MATMUL_OPS, kernels={"mul_mat_q": "mmq", "mul_mat_q_few": "few"}),
    CudaFamily(name="cublas", ops=DENSE_OPS, kernels={_BEFORE_CUBLAS: "cublas"}, min_batch=CUBLAS_BATCHES[0]),
    CudaFamily(name="topk", ops=(ROUTER_OP,), kernels={}),
    CudaFamily(name="attention", ops=(ATTENTION_OP,), kernels={}),
    CudaFamily(name="prompt-attention", ops=(PROMPT_ATTENTION_OP,), kernels={}),
    CudaFamily(name="delta-net", ops=(DELTA_NET_OP,), kernels={}),
)
