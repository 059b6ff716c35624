"""Keep inputs out of the cache, as a model's weights are when it decodes."""

import zlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from kernels.opencl_queue import Queue

Arrays = Mapping[str, NDArray[Any]]

# A ring is filled by copying at most this much of its start, again and again.
_SEED_BYTES = 4 << 20


class Ring:
    """Copies of some arrays, enough to fill the cache four times over, handed out in turn."""

    def __init__(self, queue: Queue, arrays: Arrays) -> None:
        self._spans, self._stride = {}, 0
        for name, array in arrays.items():
            self._spans[name] = self._stride, array.nbytes
            self._stride += -(-array.nbytes // queue.alignment) * queue.alignment
        self._count = -(-queue.cold_bytes // self._stride) if arrays else 1
        self.size = self._count * self._stride
        self._memory = queue.buffer(max(self.size, 1))
        for name, array in arrays.items():
            queue.write(self._memory, array, self._spans[name][0])

        # The copies are made from the first few, which are therefore the warmest and are used last.
        self._next = seeds = max(1, _SEED_BYTES // max(self._stride, 1))
        written = 1
        while written < self._count:
            more = min(written, self._count - written, seeds)
            start, size = written * self._stride, more * self._stride
            cl.enqueue_copy(queue.queue, self._memory, self._memory, dst_offset=start, byte_count=size)
            written += more
        queue.queue.finish()

    def take(self) -> dict[str, Any]:
        """The copy that has gone unused longest, as a buffer for each array."""
        start = self._next % self._count * self._stride
        self._next += 1
        return {name: self._memory.get_sub_region(start + at, size) for name, (at, size) in self._spans.items()}


class Rings:
    """The rings that were used last, as many as a quarter of the device's memory holds."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._limit = queue.kept_bytes
        self._arrays: dict[tuple[int, int], NDArray[Any]] = {}
        self._rings: OrderedDict[tuple[int, ...], Ring] = OrderedDict()

    def share(self, array: NDArray[Any]) -> NDArray[Any]:
        """One object for equal arrays, so that the cases that have them share a ring."""
        array = np.ascontiguousarray(array)
        return self._arrays.setdefault((array.nbytes, zlib.crc32(array.data)), array)

    def of(self, shared: Arrays) -> Ring:
        key = tuple(map(id, shared.values()))
        if key not in self._rings:
            while self._rings and sum(r.size for r in self._rings.values()) + self._queue.cold_bytes > self._limit:
                self._rings.popitem(last=False)
            self._rings[key] = Ring(self._queue, shared)
        self._rings.move_to_end(key)
        return self._rings[key]
