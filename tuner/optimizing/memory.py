"""Work out whether a server fits in this machine's memory: from the files before it starts, and from its log after."""

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from kernels.serving.footprint import Footprint
from search_spaces.errors import InputError
from search_spaces.models.gguf_header import Header, parts_of, read_header
from search_spaces.models.kv_cache import cache_bytes
from search_spaces.models.scenarios import USUAL_MICRO_BATCH, USUAL_SLOTS
from search_spaces.records.optimization import Usage
from tuner.optimizing.usage import LEAST_SLOT_CONTEXT, vocabulary_of

# Kernels take scratch memory as the context fills, beyond the buffers that a server reserves when it starts.
MARGIN_BYTES = 768 << 20
# With no context given, the KV cache may take these shares of what the weights leave. A slot gets at least 4096 tokens.
_GPU_SHARE, _HOST_SHARE = 1 / 2, 1 / 8
_USUAL_SLOT_CONTEXT = 4096
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Room:
    """The bytes of host memory, those of them that other programs leave, and those free on the GPUs."""

    host: int
    host_free: int
    gpu_free: int
    # Whether Linux gives huge pages to a program that asks for them, and to no other.
    has_huge_pages_on_request: bool = False

    @classmethod
    def here(cls, gpu_free: int) -> Self:
        sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
        for limit in _CGROUP_LIMITS:
            with suppress(OSError, ValueError):
                sizes.append(int(limit.read_text()))
        host = min(sizes)
        with suppress(OSError):
            sizes += [
                int(each) << 10 for each in re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())
            ]
        return cls(host, min(sizes), gpu_free, _HUGE_PAGES.is_file() and "[madvise]" in _HUGE_PAGES.read_text())

    @property
    def free(self) -> int:
        # A Mac's GPU has no memory of its own.
        return self.host_free + (0 if sys.platform == "darwin" else self.gpu_free)


@dataclass(frozen=True)
class Demand:
    """What a server for a usage needs, by the headers of its model and then of its draft model."""

    usage: Usage
    headers: tuple[Header, ...]
    weights: int

    @classmethod
    def of(cls, usage: Usage) -> Self:
        weights = sum(part.stat().st_size for path in usage.files for part in parts_of(path))
        return cls(usage, tuple(map(read_header, usage.files)), weights)

    @property
    def trained_context(self) -> int:
        return max(self.headers[0].number("context_length", default=_USUAL_SLOT_CONTEXT), LEAST_SLOT_CONTEXT)

    def cache(self, context: int) -> int:
        # The KV type is not passed on to the draft model.
        # The slots that llama-server makes unasked share one cache.
        types, slots = (self.usage.kv_type or "f16", "f16"), self.usage.slots or USUAL_SLOTS
        return sum(cache_bytes(each, context, name, slots) for each, name in zip(self.headers, types, strict=False))

    def buffers(self, context: int, micro_batch: int = USUAL_MICRO_BATCH, *, flash_attention: bool = True) -> int:
        """Estimate the compute buffers from their largest tensors: the mask, and the logits or the attention scores."""
        depth = context // (self.usage.slots or 1)
        scores = 0 if flash_attention else depth * self.headers[0].number("attention.head_count")
        return sum(micro_batch * (6 * depth + 4 * max(scores, vocabulary_of(each))) for each in self.headers)

    def total(self, context: int, micro_batch: int = USUAL_MICRO_BATCH, *, flash_attention: bool = True) -> int:
        return self.weights + self.cache(context) + self.buffers(context, micro_batch, flash_attention=flash_attention)


def context_for(demand: Demand, room: Room) -> int:
    """Return the user's context or choose one, and refuse a model or a context that the free memory cannot hold.

    Left to itself, llama-server would give the KV cache nearly all the memory that there is.
    """
    has = f"this machine has {gibibytes(room.free)} of memory free{', with the GPU' * bool(room.gpu_free)}"
    if demand.weights > room.free:
        raise InputError(
            f"{demand.usage.model} is too large: its weights take {gibibytes(demand.weights)}, and {has}; "
            "choose a smaller model or quantization, or close other programs"
        )
    context = demand.usage.context or _usual_context(demand, room)
    if (beside := demand.total(context) - demand.weights) > room.free - demand.weights:
        raise InputError(
            f"a context of {context} tokens is too large: it takes {gibibytes(beside)} beside "
            f"{gibibytes(demand.weights)} of weights, and {has}; give a smaller --context or fewer --slots"
        )
    return context


def _usual_context(demand: Demand, room: Room) -> int:
    memory, share = (room.gpu_free, _GPU_SHARE) if room.gpu_free else (room.host, _HOST_SHARE)
    tokens, slots = demand.trained_context, demand.usage.slots or 1
    while tokens > _USUAL_SLOT_CONTEXT and demand.cache(tokens * slots) > share * (memory - demand.weights):
        tokens = max(tokens // 2, _USUAL_SLOT_CONTEXT)
    return tokens * slots


def why_too_large(footprint: Footprint, default: Footprint, room: Room) -> str:
    """Say why a server that did start would not last at its full context, or return an empty string if it would."""
    if footprint.device_bytes > max(default.device_bytes, room.gpu_free - MARGIN_BYTES):
        return "it leaves too little GPU memory free"
    if footprint.host_bytes > max(default.host_bytes, room.host_free - MARGIN_BYTES):
        return "it leaves too little memory free"
    return ""


def gibibytes(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
