"""Inputs and float64 results for the builtin kernels."""

from functools import cache, lru_cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from kernels.reference import Bytes, Floats, gguf_dequantizer, random_blocks
from search_spaces.weight_types import WEIGHT_TYPES
from search_spaces.work import ROUTER_OP, Case

Arrays = dict[str, NDArray[Any]]

STRIP = 16
_DISTINCT_BLOCKS = 1024
_DISTINCT_ROWS = 251


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    if case.op == ROUTER_OP:
        # On a coarse grid many logits tie. The last of several tokens has nothing but ties.
        logits = np.round(4 * rng.standard_normal((case.batch, case.experts))) / 2
        logits[max(case.batch - 1, 1) :] = 100
        return {"logits": logits.astype(np.float32)}
    # No value lies near the middle of two codes, where float32 might round the other way.
    shape = case.batch, case.cols // STRIP
    codes = rng.integers(-126, 127, (*shape, STRIP)) + rng.uniform(-0.4, 0.4, (*shape, STRIP))
    np.put_along_axis(codes, rng.integers(STRIP, size=(*shape, 1)), rng.choice([-127, 127], (*shape, 1)), axis=2)
    x = codes * rng.uniform(0.005, 0.02, (*shape, 1))
    x[:, 1] = 0
    return {"weights": _weights(case.type, case.rows, case.cols), "x": x.reshape(case.batch, -1).astype(np.float32)}


def reference(case: Case, arrays: Arrays) -> Arrays:
    if case.op == ROUTER_OP:
        logits = arrays["logits"].astype(np.float64)
        ids = np.argsort(-logits, axis=1, kind="stable")[:, : case.used]
        powers = np.exp(np.take_along_axis(logits, ids, axis=1) - logits.max(axis=1, keepdims=True))
        return {"ids": ids, "shares": powers / powers.sum(axis=1, keepdims=True)}
    codes, steps = rounded(arrays["x"])
    rows = gguf.dequantize(arrays["weights"][:_DISTINCT_ROWS].reshape(1, -1), gguf.GGMLQuantizationType[case.type])
    x = (codes * steps).reshape(case.batch, -1)
    products = np.einsum("bk,rk->br", x, rows.reshape(-1, case.cols).astype(np.float64))
    return {"y": products[:, np.arange(case.rows) % _DISTINCT_ROWS]}


def rounded(x: NDArray[np.float32]) -> tuple[Floats, Floats]:
    """The 8-bit codes of each strip of x, and its step. The kernels multiply these, as llama.cpp's do."""
    strips = x.astype(np.float64).reshape(len(x), -1, STRIP)
    steps = np.abs(strips).max(axis=2, keepdims=True) / 127
    return np.rint(strips / np.where(steps, steps, 1)), steps


@cache
def _blocks(weight_type: str) -> Bytes:
    dequantize = gguf_dequantizer(weight_type)
    assert dequantize is not None
    return random_blocks(weight_type, _DISTINCT_BLOCKS, np.random.default_rng(0), dequantize)


@lru_cache(maxsize=16)
def _weights(weight_type: str, rows: int, cols: int) -> Bytes:
    """The rows repeat with a prime period, which keeps the reference small."""
    size = _DISTINCT_ROWS, cols // WEIGHT_TYPES[weight_type].block_values
    distinct = _blocks(weight_type)[np.random.default_rng([rows, cols]).integers(_DISTINCT_BLOCKS, size=size)]
    return distinct.reshape(_DISTINCT_ROWS, -1)[np.arange(rows) % _DISTINCT_ROWS]
