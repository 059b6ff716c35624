"""The cases of the two ops through which a token sees earlier ones: attention and gated delta net.

Neither has weights, so their type is that of their inputs, and they have no rows or cols.
"""

from search_spaces.work import Case

ATTENTION_OP = "attention"
# From this batch on, attention skips what the mask hides, and has other gates. It then counts as an op of its own.
PROMPT_ATTENTION_OP, PROMPT_ATTENTION_BATCH = "prompt_attention", 1024
DELTA_NET_OP = "gated_delta_net"
INPUT_TYPE = "F32"
FLASH_ATTENTION_OPS = (ATTENTION_OP, PROMPT_ATTENTION_OP)
ATTENTION_OPS = (*FLASH_ATTENTION_OPS, DELTA_NET_OP)

# llama.cpp pads the KV cache to a multiple of this many tokens. A case's depth is the padded length less one step.
CACHE_STEP = 256
MAX_DEPTH = 32768
# Only these head sizes have a vector kernel. It reads the cache again for every two tokens, so it can win only on few.
VECTOR_HEAD_SIZES = (64, 128, 256)
MAX_ATTENTION_BATCH = 4
MAX_GQA_RATIO = 32
# What the tensor-core kernel of gated delta net takes.
DELTA_MMA_HEADS, DELTA_MMA_KEY_HEADS, DELTA_MMA_HEAD_SIZE, DELTA_MMA_MIN_BATCH = (16, 32, 48, 64), 16, 128, 64
# The cache of a layer with a sliding window has room for the window and one micro-batch, by default of this size.
_MICRO_BATCH = 512


def attention_case(*, head_size: int, heads: int, kv_heads: int, window: int = 0) -> Case:
    """Return a model's attention for one token. Its depth is the sliding window, or 0 if there is none."""
    shape = {"head_size": head_size, "gqa_ratio": heads // kv_heads, "kv_heads": kv_heads}
    return Case(ATTENTION_OP, INPUT_TYPE, 0, 0, 1).with_dimensions(depth=window, kv_type="F16", **shape)


def delta_net_case(*, head_size: int, heads: int, key_heads: int) -> Case:
    """Return a model's gated delta net for one token. `heads` counts the value heads."""
    return Case(DELTA_NET_OP, INPUT_TYPE, 0, 0, 1).with_dimensions(
        head_size=head_size, heads=heads, key_heads=key_heads
    )


def at_step(case: Case, batch: int, depth: int, kv_type: str) -> Case:
    """Return a model's case as it runs on `batch` tokens, with `depth` tokens already in a cache of `kv_type`."""
    if case.op != ATTENTION_OP:
        return case._replace(batch=batch)
    window = int(case.dimension("depth"))
    length = min(depth + batch, window + max(batch, _MICRO_BATCH)) if window else depth + batch
    case = case._replace(op=PROMPT_ATTENTION_OP) if batch >= PROMPT_ATTENTION_BATCH else case
    return case.with_dimensions(batch=batch, depth=(length - 1) // CACHE_STEP * CACHE_STEP, kv_type=kv_type)


def has_two_kernels(case: Case) -> bool:
    """Return whether the case is of one of these ops, and a gate chooses between two kernels for it."""
    size = case.dimension("head_size")
    if case.op == ATTENTION_OP:
        is_small = case.batch <= MAX_ATTENTION_BATCH and 0 < int(case.dimension("gqa_ratio")) <= MAX_GQA_RATIO
        return is_small and size in VECTOR_HEAD_SIZES
    if case.op == PROMPT_ATTENTION_OP:
        # The kernel loads the cache ahead only if several heads share it, and the gate has a say only then.
        return 1 < int(case.dimension("gqa_ratio")) <= MAX_GQA_RATIO and size in VECTOR_HEAD_SIZES
    fits = (size, case.dimension("key_heads")) == (DELTA_MMA_HEAD_SIZE, DELTA_MMA_KEY_HEADS)
    return fits and case.dimension("heads") in DELTA_MMA_HEADS and case.batch >= DELTA_MMA_MIN_BATCH
