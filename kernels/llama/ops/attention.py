"""Flash attention over the KV cache of one sequence, of a few tokens or of a prompt's micro-batch.

The cache repeats a short period of rows, so the reference needs only each row's total weight, whatever the depth.
With a causal mask alone, a kernel that skipped a part of such a cache would still be nearly right. The mask therefore
adds a random bias at each visible position, which costs a kernel the same as adding zero.

Each repeat has neighbours like those in a model, and their time counts: small kernels on both sides, which overlap with
its launch, and a matmul that reads as much as a layer's weights, which empties the L2. The MMA kernel loses more by
them than the vector kernel does, so it would win too often if it were repeated alone.
"""

import math
from functools import cache
from typing import ClassVar

import gguf
import numpy as np
from numpy.typing import NDArray

from kernels.llama.cuda.ggml import F32, Buffer, Ggml
from kernels.llama.ops.op import GraphBuilder, Op
from kernels.llama.ops.operands import PERIOD_BLOCKS, Needs, align
from kernels.llama.ops.repeating import repeating
from kernels.reference import Expected, Floats
from search_spaces.attention import CACHE_STEP, FLASH_ATTENTION_OPS, PROMPT_ATTENTION_BATCH
from search_spaces.weight_types import WEIGHT_TYPES, size_bytes
from search_spaces.work import Case

# The period is a whole number of rows for each head size that has a vector kernel.
_PERIOD_SHAPE = PERIOD_BLOCKS, 256
_BIAS_SPREAD = 2
# Of a larger batch, about this many tokens are compared with the reference.
_CHECKED_TOKENS = 32
# The MMA kernel takes about as long for this many products as reading one byte does.
_PRODUCTS_PER_BYTE = 30
# The MMA kernel sums in F16, and the vector kernel rounds the queries to 8 bits for a quantized cache.
_TOLERANCE = 0.05
# The F16 matrix that follows, as columns and rows. It is about as large as a layer of an 8B model with 4-bit weights.
_LAYER_SHAPE = 4096, 16384


class Attention(Op):
    names = FLASH_ATTENTION_OPS
    dimensions = ("depth", "gqa_ratio", "head_size", "kv_heads", "kv_type")
    ggml_functions: ClassVar = {"permute": "pppiiii", "flash_attn_ext": "ppppppfff", "mul_mat": "pppp", "neg": "ppp"}

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._depth, gqa_ratio, self._head_size, self._kv_heads = (int(case.dimension(d)) for d in self.dimensions[:-1])
        self._kv_type, self._heads = str(case.dimension("kv_type")), gqa_ratio * self._kv_heads
        self._positions = self._depth + CACHE_STEP
        # An odd step reaches every place in a tile. The last token is always among those checked.
        self._tokens = slice(None, None, -(case.batch // _CHECKED_TOKENS | 1))
        # These are the values and the bytes of the keys. The cache holds as many again for the values.
        self._cache_values = self._positions * self._kv_heads * self._head_size
        self._cache_bytes = size_bytes(self._kv_type, self._cache_values)
        # The MMA kernel first converts any other type of cache to F16.
        self.bytes_after_output = 0 if self._kv_type == "F16" else 2 * size_bytes("F16", self._cache_values)

    def odd_variations(self) -> tuple[Case, ...]:
        """Three KV heads and a cache of seven steps do not divide evenly among the kernels' blocks."""
        batch = min(self.case.batch, PROMPT_ATTENTION_BATCH + 5)
        return (self.case.with_dimensions(batch=batch, kv_heads=3, depth=6 * CACHE_STEP),)

    def needs(self) -> Needs:
        values = self.case.batch * self._heads * self._head_size
        output_values = 3 * values + self.bytes_after_output // 4 + sum(_LAYER_SHAPE)
        return Needs(output_values=output_values, repeating_values=values, results=1)

    def build(self, graph: GraphBuilder, repeat: int) -> int:
        ggml, context, batch = graph.ggml, graph.context, self.case.batch
        # The two negations stand for the small kernels that rotate the queries and fill the cache.
        tensors = [ggml.neg(context, ggml.neg(context, graph.input(F32, 0, self._head_size, self._heads, batch)))]
        for index in self._indexes(graph, repeat):
            shape = self._head_size, self._kv_heads, self._positions
            tensor = ggml.new_tensor_3d(context, WEIGHT_TYPES[self._kv_type].number, *shape)
            tensors.append(self._cache(graph).place(tensor, index * self._cache_bytes))
        queries, keys, values = (ggml.permute(context, each, 0, 2, 1, 3) for each in tensors)
        mask = ggml.new_tensor_3d(context, WEIGHT_TYPES["F16"].number, self._positions, batch, 1)
        _mask(ggml, self._depth, batch)[0].place(mask, 0)
        return int(ggml.flash_attn_ext(context, queries, keys, values, mask, self._head_size**-0.5, 0, 0))

    def build_following(self, graph: GraphBuilder) -> tuple[int, ...]:
        ggml, size = graph.ggml, _layer_bytes()
        weights = ggml.new_tensor_3d(graph.context, WEIGHT_TYPES["F16"].number, *_LAYER_SHAPE, 1)
        repeating(ggml, size, size, _layer_period).place(weights, 0)
        vector = ggml.neg(graph.context, graph.input(F32, 0, _LAYER_SHAPE[0], 1, 1))
        return (int(ggml.mul_mat(graph.context, weights, vector)),)

    def error(self, graph: GraphBuilder, output: NDArray[np.float32]) -> float:
        if not np.isfinite(output).all():
            return float("inf")
        return Expected(self._reference(graph)).error(output.reshape(self.case.batch, -1)[self._tokens])

    def tolerance(self, arch: str, family: str) -> float:
        return _TOLERANCE

    def traffic_bytes(self) -> float:
        """The kernels reach about half of the bandwidth on an F16 cache, and are no faster on a smaller type."""
        products = self.case.batch * self._positions * self._heads * self._head_size
        return max(4 * size_bytes("F16", self._cache_values), products / _PRODUCTS_PER_BYTE) + _layer_bytes()

    def _cache(self, graph: GraphBuilder) -> Buffer:
        return repeating(graph.ggml, 2 * self._cache_bytes, graph.operands.weights.size // 4, _period, self._kv_type)

    def _indexes(self, graph: GraphBuilder, repeat: int) -> tuple[int, int]:
        """Number the parts of the buffer that hold the keys and the values. Each repeat reads other, cold ones."""
        first = 2 * (repeat % (self._cache(graph).size // (2 * self._cache_bytes)))
        return first, first + 1

    def _reference(self, graph: GraphBuilder) -> Floats:
        """Return the last repeat's result as [checked token, KV head, query head of that KV head, value]."""
        batch, kv_heads, size = self.case.batch, self._kv_heads, self._head_size
        rows = _period_values(self._kv_type).reshape(-1, size)
        # Positions that are a multiple of `len(rows)` apart hold the same keys and values, so they count as one.
        in_part = np.arange(len(rows)) * kv_heads + np.arange(kv_heads)[:, None]
        keys, values = (
            rows[(index * self._positions * kv_heads + in_part) % len(rows)]
            for index in self._indexes(graph, graph.repeats - 1)
        )
        biases = _mask(graph.ggml, self._depth, batch)[1][self._tokens].astype(np.float64)
        phases = np.arange(self._positions) % len(rows)
        totals = np.array([np.bincount(phases, np.exp(each), len(rows)) for each in biases])
        tokens = np.arange(batch)[self._tokens]
        queries = graph.operands.vectors(self._heads * size, tokens).reshape(len(tokens), kv_heads, -1, size)
        weights = np.exp(queries @ keys.swapaxes(1, 2) * size**-0.5) * totals[:, None, None]
        return np.asarray(weights @ values / weights.sum(axis=3, keepdims=True))


def _layer_bytes() -> int:
    return size_bytes("F16", math.prod(_LAYER_SHAPE))


def _layer_period() -> NDArray[np.generic]:
    """The values of an F16 cache. A function of its own gives the matrix a buffer of its own."""
    return _period("F16")


@cache
def _period(kv_type: str) -> NDArray[np.generic]:
    values = np.random.default_rng(0).standard_normal(_PERIOD_SHAPE, dtype=np.float32)
    return np.asarray(gguf.quantize(values, gguf.GGMLQuantizationType[kv_type]))


@cache
def _period_values(kv_type: str) -> Floats:
    return np.asarray(gguf.dequantize(_period(kv_type), gguf.GGMLQuantizationType[kv_type]), np.float64)


@cache
def _mask(ggml: Ggml, depth: int, batch: int) -> tuple[Buffer, NDArray[np.float16]]:
    """Return the mask on the device and as [token, position]. Each token sees the cache and the tokens up to itself."""
    positions = np.arange(depth + CACHE_STEP)
    first = len(positions) - align(batch, CACHE_STEP)
    biases = np.random.default_rng([depth, batch]).standard_normal((batch, len(positions)), dtype=np.float32)
    mask = np.where(positions <= first + np.arange(batch)[:, None], _BIAS_SPREAD * biases, -np.inf).astype(np.float16)
    buffer = Buffer(ggml, mask.nbytes)
    buffer.write(0, mask)
    return buffer, mask
