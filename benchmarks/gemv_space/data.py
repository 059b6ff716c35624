"""The builtin kernels' data, with x already as quantize.c leaves it for Q4_K."""

import numpy as np

from kernels.builtin import data
from search_spaces.work import Case

reference = data.reference


def inputs(case: Case, rng: np.random.Generator) -> data.Arrays:
    arrays = data.inputs(case, rng)
    codes, steps = data.rounded(arrays["x"])
    piece, side = np.ogrid[: case.cols // 32, :2]
    strips = 4 * (piece // 2) + 2 * side + piece % 2
    units = np.concatenate([steps, steps * codes.sum(axis=2, keepdims=True)], axis=2)
    return arrays | {"codes": codes[:, strips.T].astype(np.int8), "units": units[:, strips].astype(np.float32)}
