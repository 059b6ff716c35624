"""The random data on the device that all ops share.

The weights repeat one short period of random blocks. Any part of them is then a valid matrix whose product follows
from a small one, so gigabytes of cold weights need no large matmul for their reference.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kernels.llama.cuda.ggml import Buffer, Ggml, dequantizer
from kernels.reference import Floats, random_blocks
from search_spaces.weight_types import WEIGHT_TYPES
from search_spaces.work import Case

# This is a prime, so that rows of any length start at every block of the period before a row repeats.
PERIOD_BLOCKS = 251
MAX_REPEATS = 32
ALIGNMENT = 256
# The host keeps this many input values for an op whose inputs may repeat. It is a prime, so that no two vectors agree.
_INPUT_PERIOD = 1_048_583
_ROUTED_TOKENS = 1024


def align(size: int, step: int = ALIGNMENT) -> int:
    return -(-size // step) * step


class Needs(NamedTuple):
    """How much of each buffer an op uses. `output_values` is its largest result, and it has at most `results`."""

    output_values: int
    input_values: int = 0
    weights_bytes: int = 0
    # Input values that it reads through `Operands.vectors`, and that the host therefore need not hold.
    repeating_values: int = 0
    results: int = 8
    router_logits: int = 0


class Operands:
    """Weights, inputs and room for outputs, large enough for any one of the cases."""

    def __init__(self, ggml: Ggml, needs: Mapping[Case, Needs], weights_bytes: int, seed: int) -> None:
        self._ggml = ggml
        self._seed = seed
        self._type = ""
        self._period = np.empty(0)
        self._products: dict[tuple[int, bytes], Floats] = {}

        largest = Needs(*map(max, zip(*needs.values(), strict=True)))
        self.weights = Buffer(ggml, max(largest.weights_bytes, weights_bytes, ALIGNMENT), weights=True)
        result_bytes = (each.results * (align(4 * each.output_values) + (64 << 10)) for each in needs.values())
        self.outputs = Buffer(ggml, max(result_bytes))

        rng = np.random.default_rng(seed)
        self.values = rng.standard_normal(max(_INPUT_PERIOD, largest.input_values) | 1, dtype=np.float32)
        # The logits are rounded to halves, so that the router has ties to break.
        self.logits = np.round(2 * rng.standard_normal(align(largest.router_logits + 1), dtype=np.float32)) / 2
        input_bytes = max(self.values.nbytes, 4 * largest.repeating_values)
        self.logits_at = align(input_bytes)
        self._free = self.logits_at + self.logits.nbytes
        self._ids: dict[tuple[int, int, int], tuple[int, NDArray[np.int32]]] = {}
        routings = {(case.experts, case.used, case.batch) for case in needs}
        ids_bytes = sum(align(4 * _routed_repeats(batch) * used * batch) for _, used, batch in routings)
        self.inputs = Buffer(ggml, self._free + ids_bytes)
        for offset in range(0, input_bytes, self.values.nbytes):
            self.inputs.write(offset, self.values[: (input_bytes - offset) // 4])
        self.inputs.write(self.logits_at, self.logits)

    def load(self, weight_type: str) -> None:
        """Fill the weights with blocks of the type, unless they already hold that type."""
        if weight_type == self._type:
            return
        dequantize = dequantizer(weight_type, self._ggml.base_path)
        blocks = random_blocks(weight_type, PERIOD_BLOCKS, np.random.default_rng(self._seed), dequantize)
        piece = np.tile(blocks.ravel(), (32 << 20) // blocks.size)
        for offset in range(0, self.weights.size, piece.size):
            self.weights.write(offset, piece[: self.weights.size - offset])
        self._type, self._period, self._products = weight_type, dequantize(blocks).astype(np.float64), {}

    def expert_ids(self, case: Case) -> tuple[int, NDArray[np.int32]]:
        """Return the offset in the inputs of a random choice of experts, and their ids as [repeat, token, rank]."""
        key = case.experts, case.used, case.batch
        if key not in self._ids:
            shape = _routed_repeats(case.batch), case.batch, case.experts
            draws = np.random.default_rng([self._seed, *key]).random(shape)
            ids = np.argsort(draws, axis=2)[:, :, : case.used].astype(np.int32)
            self.inputs.write(self._free, ids)
            self._ids[key] = self._free, ids
            self._free += align(ids.nbytes)
        return self._ids[key]

    def vectors(self, length: int, indexes: NDArray[np.intp]) -> NDArray[np.float32]:
        """Return some of the vectors of this length that lie one after another in the inputs."""
        return self.values[(indexes[:, None] * length + np.arange(length)) % len(self.values)]

    def row_products(self, cols: int, indexes: NDArray[np.intp]) -> Floats:
        """Return each of these input vectors times a row that starts at each block of the period: [vector, block]."""
        key = cols, indexes.tobytes()
        if key not in self._products:
            weights = np.resize(self._period, self._period.size + cols)
            rows = sliding_window_view(weights, cols)[:: WEIGHT_TYPES[self._type].block_values][:PERIOD_BLOCKS]
            self._products[key] = self.vectors(cols, indexes).astype(np.float64) @ np.ascontiguousarray(rows).T
        return self._products[key]


def _routed_repeats(batch: int) -> int:
    """Return how many repeats have a choice of experts of their own. A large batch reaches every expert anyway."""
    return min(MAX_REPEATS, -(-_ROUTED_TOKENS // batch))
