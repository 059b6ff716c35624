"""Inputs and float64 results for the builtin kernels."""

from functools import cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from kernels.reference import Bytes, gguf_dequantizer, random_blocks
from search_spaces.weight_types import WEIGHT_TYPES
from search_spaces.work import Case

Arrays = dict[str, NDArray[Any]]

_DISTINCT_BLOCKS = 1024
_DISTINCT_ROWS = 251


@cache
def _blocks(weight_type: str) -> Bytes:
    dequantize = gguf_dequantizer(weight_type)
    assert dequantize is not None
    return random_blocks(weight_type, _DISTINCT_BLOCKS, np.random.default_rng(0), dequantize)


def inputs(case: Case, rng: np.random.Generator) -> Arrays:
    """The rows repeat with a prime period, which keeps the reference small."""
    per_row = case.cols // WEIGHT_TYPES[case.type].block_values
    rows = _blocks(case.type)[rng.integers(_DISTINCT_BLOCKS, size=(_DISTINCT_ROWS, per_row))].reshape(
        _DISTINCT_ROWS, -1
    )
    return {
        "weights": rows[np.arange(case.rows) % _DISTINCT_ROWS],
        "x": rng.standard_normal((case.batch, case.cols), dtype=np.float32),
    }


def reference(case: Case, arrays: Arrays) -> Arrays:
    rows = gguf.dequantize(arrays["weights"][:_DISTINCT_ROWS], gguf.GGMLQuantizationType[case.type])
    products = np.einsum("bk,rk->br", arrays["x"].astype(np.float64), rows.astype(np.float64))
    return {"y": products[:, np.arange(case.rows) % _DISTINCT_ROWS]}
