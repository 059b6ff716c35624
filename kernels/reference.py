"""Make random quantized weights, and compare a kernel's output with its float64 reference."""

from collections.abc import Callable
from functools import cache
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from search_spaces.records.results import Check
from search_spaces.weight_types import WEIGHT_TYPES

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float64]
Dequantize = Callable[[Bytes], NDArray[np.float32]]

# Outputs are filled with this byte first. It reads as NaN or as -1, so an unwritten output cannot pass by chance.
POISON = 0xFF
GUARD_BYTES = 4096
WEIGHT_RMS = 0.03
# A matrix's rows repeat with this prime period, which keeps its reference small.
DISTINCT_ROWS = 251
_DISTINCT_BLOCKS = 1024
_BLOCKS_PER_DRAW, _DISTINCT_SCALES, _SCALE_BYTES = 1024, 32, 4
# To keep weights out of the cache, this many times its size is read between two uses of them.
COLD_FACTOR = 4


class BuildError(Exception):
    """A kernel does not compile. Its text is the first error in the compiler's log."""

    def __init__(self, log: str) -> None:
        lines = [line.strip() for line in log.strip().splitlines()] or [""]
        super().__init__(next((line for line in lines if "error" in line), lines[0])[:300])

    @property
    def check(self) -> Check:
        return Check("crashed", detail=f"it does not compile: {self}")


def gguf_dequantizer(weight_type: str) -> Dequantize | None:
    """Return the `gguf` package's dequantizer, which shares no code with any kernel, or None if it lacks the type."""

    def dequantize(blocks: Bytes) -> NDArray[np.float32]:
        with np.errstate(all="ignore"):
            # One long row is much faster, since the package works through 16 rows at a time.
            values = gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType[weight_type])
        return np.asarray(values, np.float32).reshape(len(blocks), -1)

    try:
        dequantize(np.zeros((1, WEIGHT_TYPES[weight_type].block_bytes), np.uint8))
    except (KeyError, NotImplementedError):
        return None
    return dequantize


def random_blocks(weight_type: str, count: int, rng: np.random.Generator, dequantize: Dequantize) -> Bytes:
    """Return blocks of random bytes, keeping only those that decode to finite weights of a usual size."""
    block_bytes = WEIGHT_TYPES[weight_type].block_bytes
    kept = np.empty((0, block_bytes), np.uint8)
    while len(kept) < count:
        blocks = rng.integers(0, 256, (_BLOCKS_PER_DRAW, block_bytes), dtype=np.uint8)
        if len(kept) >= _DISTINCT_SCALES:
            # Few random scales are usable. Every type has them at one end of its block, so new blocks reuse the ends.
            ends = np.r_[:_SCALE_BYTES, -_SCALE_BYTES:0]
            blocks[:, ends] = rng.choice(kept[:, ends], _BLOCKS_PER_DRAW)
        if weight_type == "NVFP4":
            # Its four scales are unsigned, and 0x7F is NaN. The dequantizers ignore a top bit; CUDA reads a sign.
            blocks[:, :4] %= 0x7F
        with np.errstate(all="ignore"):
            values = dequantize(blocks).astype(np.float64)
            spread = values.std(axis=1)
            usual = (spread > WEIGHT_RMS / 2) & (spread < WEIGHT_RMS * 2) & (np.abs(values.mean(axis=1)) < spread)
        kept = np.concatenate([kept, blocks[usual]])
    return kept[:count]


@cache
def _usual_blocks(weight_type: str) -> Bytes:
    dequantize = gguf_dequantizer(weight_type)
    assert dequantize is not None
    return random_blocks(weight_type, _DISTINCT_BLOCKS, np.random.default_rng(0), dequantize)


def distinct_rows(weight_type: str, cols: int, rng: np.random.Generator) -> Bytes:
    """Return `DISTINCT_ROWS` random rows, for a matrix to repeat."""
    picks = rng.integers(_DISTINCT_BLOCKS, size=(DISTINCT_ROWS, cols // WEIGHT_TYPES[weight_type].block_values))
    return _usual_blocks(weight_type)[picks].reshape(DISTINCT_ROWS, -1)


def repeated_products(weight_type: str, distinct: Bytes, x: NDArray[Any], rows: int) -> Floats:
    """Return the vectors `x` times a matrix of `rows` rows that repeats the distinct ones, as [vector, row]."""
    dequantize = gguf_dequantizer(weight_type)
    assert dequantize is not None
    products: Floats = np.einsum("bk,rk->br", x.astype(np.float64), dequantize(distinct).astype(np.float64))
    return products[:, np.arange(rows) % DISTINCT_ROWS]


class Expected:
    """A reference output, ready to be compared with the outputs of many variants."""

    def __init__(self, values: NDArray[Any], dtype: str = "float32") -> None:
        """`dtype` is the type of the outputs. An integer output must match exactly, and so must an infinity."""
        self._is_exact = np.dtype(dtype).kind != "f"
        self._values = values.astype(np.float32 if dtype == "float16" else dtype).ravel()
        self._infinite = np.flatnonzero(np.isinf(self._values))
        self._infinities = self._values[self._infinite]
        if self._infinite.size:
            self._values, values = np.delete(self._values, self._infinite), np.delete(values, self._infinite)
        squares = np.square(values, dtype=np.float64)
        self._norm = float(np.sqrt(squares.sum() / max(squares.size, 1))) or 1.0

    def has_infinities_of(self, output: NDArray[np.generic]) -> bool:
        return np.array_equal(output.ravel()[self._infinite], self._infinities)

    def error(self, output: NDArray[np.generic]) -> float:
        """Return the relative RMS error, or an eighth of the worst element's if that is more, so one bad row shows."""
        if self._is_exact:
            return float((output.ravel() != self._values).any())
        if self._infinite.size:
            if not self.has_infinities_of(output):
                return float("inf")
            if not (output := np.delete(output, self._infinite)).size:
                return 0.0
        with np.errstate(all="ignore"):
            distance = output.astype(self._values.dtype, copy=False).ravel() - self._values
            squares = np.square(distance, out=distance)
            overall, largest = np.sqrt([squares.mean(), squares.max()]) / self._norm
            if not np.isfinite(overall):
                return float("inf")
            # Usually no element is far enough off to count, whatever its size, which saves four passes.
            if largest <= 8 * overall:
                return float(overall)
            return float(max(overall, np.max(np.sqrt(squares) / (np.abs(self._values) + self._norm)) / 8))


def fault_of(error: float, tolerance: float, guard: Bytes) -> str:
    """Say what is wrong with an output, or return an empty string if it is right."""
    if (guard != POISON).any():
        return "it wrote past the end of its output"
    if not np.isfinite(error):
        return "its output is unwritten or not finite"
    return f"its error is {error:.2g}, over {tolerance:g}" if error > tolerance else ""
