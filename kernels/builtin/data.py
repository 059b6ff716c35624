"""Inputs and float64 results for the builtin kernels."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels.reference import DISTINCT_ROWS, Bytes, Floats, distinct_rows, repeated_products
from search_spaces.work import ROUTER_OP, Case

Arrays = dict[str, NDArray[Any]]

STRIP = 16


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
    x = (codes * steps).reshape(case.batch, -1)
    return {"y": repeated_products(case.type, arrays["weights"][:DISTINCT_ROWS], x, case.rows)}


def rounded(x: NDArray[np.float32]) -> tuple[Floats, Floats]:
    """The 8-bit codes of each strip of x, and its step. The kernels multiply these, as llama.cpp's do."""
    strips = x.astype(np.float64).reshape(len(x), -1, STRIP)
    steps = np.abs(strips).max(axis=2, keepdims=True) / 127
    return np.rint(strips / np.where(steps, steps, 1)), steps


@lru_cache(maxsize=16)
def _weights(weight_type: str, rows: int, cols: int) -> Bytes:
    return distinct_rows(weight_type, cols, np.random.default_rng([rows, cols]))[np.arange(rows) % DISTINCT_ROWS]
