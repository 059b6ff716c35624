"""Keep inputs out of the cache, as a model's weights are when it decodes."""

import zlib
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from kernels.opencl_queue import Queue

# The ring is filled by copying at most this much of its start, again and again.
_SEED_BYTES = 4 << 20


class Ring:
    """Copies of the cold inputs, enough to fill the cache four times over, handed out in turn."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._arrays: dict[tuple[int, int], NDArray[Any]] = {}
        self._memory: Any = None
        self._holds: list[int] = []
        self._offsets: dict[str, tuple[int, int]] = {}
        self._stride = self._written = self._next = 0

    def share(self, array: NDArray[Any]) -> NDArray[Any]:
        """One object for equal arrays, so that the ring is not filled again with what it holds."""
        array = np.ascontiguousarray(array)
        return self._arrays.setdefault((array.nbytes, zlib.crc32(array.data)), array)

    def place(self, arrays: dict[str, NDArray[Any]]) -> dict[str, Any]:
        """One copy, which may be in the cache."""
        if self._holds != [id(array) for array in arrays.values()]:
            self._holds, self._stride = [id(array) for array in arrays.values()], 0
            for name, array in arrays.items():
                self._offsets[name] = self._stride, array.nbytes
                self._stride += -(-array.nbytes // self._queue.alignment) * self._queue.alignment
            if self._memory is None or self._memory.size < self._stride:
                self._memory = self._queue.buffer(max(self._stride, self._queue.cold_bytes))
            for name, array in arrays.items():
                self._queue.write(self._memory, array, self._offsets[name][0])
            self._written = 1
        return self._copy(arrays, 0)

    def cold_copies(self, arrays: dict[str, NDArray[Any]], count: int) -> list[dict[str, Any]]:
        if not arrays:
            return [{}] * count
        self.place(arrays)
        copies = self._memory.size // self._stride
        if self._written < copies:
            while self._written < copies:
                more = min(self._written, copies - self._written, max(1, _SEED_BYTES // self._stride))
                offset, size = self._written * self._stride, more * self._stride
                cl.enqueue_copy(self._queue.queue, self._memory, self._memory, dst_offset=offset, byte_count=size)
                self._written += more
            self._queue.queue.finish()
            # The copies were made from the first few, which are therefore the warmest.
            self._next = min(copies - 1, max(1, _SEED_BYTES // self._stride))
        self._next += count
        return [self._copy(arrays, index % copies) for index in range(self._next - count, self._next)]

    def _copy(self, arrays: dict[str, NDArray[Any]], index: int) -> dict[str, Any]:
        spans = {name: self._offsets[name] for name in arrays}
        return {
            name: self._memory.get_sub_region(index * self._stride + at, size) for name, (at, size) in spans.items()
        }
