"""The runtime options of llama-server that are searched. None of them changes the quality of its output."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from kernels.serving.build import ServerBuild
from kernels.serving.footprint import Footprint
from kernels.system.child import CORES
from search_spaces.models.gguf_header import Header, Tensor
from search_spaces.weight_types import WEIGHT_TYPES, size_bytes
from tuner.optimizing.memory import MARGIN_BYTES, Demand, Room, gibibytes, why_too_large
from tuner.optimizing.timing import Choice, Plan

_CPU_EXPERTS, _MALLOC_SETTINGS = "-ncmoe", "GLIBC_TUNABLES"
# The values of each option are in the order in which they are tried.
MICRO_BATCHES = (2048, 1024, 4096, 256, 128, 64, 512)
_BATCHES = (4096, 512, 2048)
DRAFT_LENGTHS = (6, 2, 4, 8, 3, 12, 16)
# The name of the draft length's flag, and the one that it had before.
_DRAFT_FLAGS = ("--spec-draft-n-max", "--draft-max")
_UNQUANTIZED_KV = (None, "f32", "f16", "bf16")
# A server that fits itself to the GPU moves weights to the CPU to make room. Rounding explains less than this.
_MOVED_BYTES = 16 << 20


class Option(NamedTuple):
    about: str
    # A name with no dash is that of an environment variable.
    flag: str
    # They leave out the default. A flag that takes no value has one empty value.
    values: tuple[str, ...]


@dataclass(frozen=True)
class OptionSpace:
    """The options of one build for one usage, given what its first server showed."""

    demand: Demand
    room: Room
    build: ServerBuild
    plan: Plan

    @cached_property
    def options(self) -> list[Option]:
        """The options that the build has and that could change a scenario's speed, the most promising first."""
        threads = self.plan.footprint.threads
        counts = [count for count in (CORES, threads // 2, threads * 3 // 4, threads - 1, threads // 4) if count > 0]
        counts = counts if self.uses_cpu else []
        draft_flags = [flag for flag in _DRAFT_FLAGS if self.plan.can_speculate and self.build.describe(flag)]
        options = [
            self._option("expert layers on the CPU", _CPU_EXPERTS, self._cpu_expert_counts()),
            self._option("threads for generation", "-t", counts, threads),
            self._option("threads for prompts", "-tb", counts, threads),
            self._option("micro-batch", "-ub", self._told_apart("-ub", MICRO_BATCHES)),
            *(self._option("draft length", flag, DRAFT_LENGTHS) for flag in draft_flags[:1]),
            Option("huge pages", _MALLOC_SETTINGS, self._huge_pages()),
            self._option("flash attention", "-fa", self._flash_attention()),
            self._option("fusion across devices", "-fcd", [""] if self._overflow_bytes > 0 else []),
            self._option("batch", "-b", self._told_apart("-b", _BATCHES)),
        ]
        return [each for each in options if each.values]

    @property
    def uses_cpu(self) -> bool:
        return not self.room.gpu_free or self._overflow_bytes > 0

    def completed(self, choice: Choice) -> dict[str, str]:
        """Add what keeps one option from changing or cancelling another."""
        options = dict(choice)
        # Without -tb, the threads for prompts would follow those for generation.
        if "-t" in choice and self.plan.footprint.threads:
            options.setdefault("-tb", str(self.plan.footprint.threads))
        # llama.cpp cuts the micro-batch down to the batch.
        if int(choice.get("-ub", 0)) > self._size("-b", choice):
            options["-b"] = choice["-ub"]
        return options

    def why_not_started(self, choice: Choice) -> str:
        """Say why a server with these options cannot fit at its full context, or return an empty string."""
        context = self.demand.usage.context or 0
        needed = self.demand.total(context, self._size("-ub", choice), flash_attention=choice.get("-fa") != "off")
        is_too_large = needed > max(self.room.free, self.demand.total(context))
        return f"it would need {gibibytes(needed)} of memory" if is_too_large else ""

    def why_ineligible(self, choice: Choice, footprint: Footprint) -> str:
        """Say why a server that did start with these options is too large, or return an empty string."""
        default = self.plan.footprint
        if self._overflow_bytes <= 0 and footprint.device_weights_bytes < default.device_weights_bytes - _MOVED_BYTES:
            return "it leaves too little GPU memory for the weights"
        return why_too_large(footprint, default, self.room) if choice else ""

    def _option(self, about: str, flag: str, values: Iterable[object], default: int | None = None) -> Option:
        default = default or self.build.default_of(flag)
        texts = dict.fromkeys(str(value) for value in values if value != default)
        return Option(about, flag, tuple(texts) if self.build.describe(flag) else ())

    def _size(self, flag: str, choice: Choice) -> int:
        return int(choice.get(flag) or self.build.default_of(flag) or 0)

    def _told_apart(self, flag: str, sizes: Iterable[int]) -> list[int]:
        """Keep the sizes that cut the longest prompt otherwise than the default does, and than any smaller size."""
        longest, default = max(each.prompt for each in self.plan.scenarios), self._size(flag, {})
        return [size for size in sizes if size < 2 * longest and min(size, default) < longest]

    def _huge_pages(self) -> tuple[str, ...]:
        """Return glibc's setting for huge pages. Without them, most of a copy of a KV cache goes into page faults."""
        is_ours_to_set = self.room.has_huge_pages_on_request and _MALLOC_SETTINGS not in os.environ
        return ("glibc.malloc.hugetlb=1",) if is_ours_to_set else ()

    def _flash_attention(self) -> tuple[str, ...]:
        """Return the values of `-fa`. A quantized V cache needs it on, and in old releases it takes no value."""
        if "on|off" not in self.build.describe("-fa"):
            return ("",)
        return ("off", "on") if self.demand.usage.kv_type in _UNQUANTIZED_KV else ()

    @cached_property
    def _overflow_bytes(self) -> int:
        """How many bytes of the weights the GPUs have no room for. The token embeddings never go there."""
        if not self.room.gpu_free:
            return 0
        tensors = (tensor for header in self.demand.headers for tensor in header.tensors)
        weights = _bytes_of(tensor for tensor in tensors if tensor.name != "token_embd.weight")
        buffers = self.plan.footprint.device_bytes - self.plan.footprint.device_weights_bytes
        return weights + buffers + MARGIN_BYTES - self.room.gpu_free

    def _cpu_expert_counts(self) -> list[int]:
        """Return counts near the least number of layers whose experts must stay on the CPU."""
        layers = _expert_bytes(self.demand.headers[0])
        if self._overflow_bytes <= 0 or not layers.total():
            return []
        # The flag counts all layers from the first, also those with no experts.
        least = min(layers) + math.ceil(self._overflow_bytes * len(layers) / layers.total())
        return [min(least + more, max(layers) + 1) for more in (0, 1, -1, 2, 4, 8) if least + more > min(layers)]


def all_experts_on_cpu(header: Header, build: ServerBuild) -> dict[str, str]:
    """Return the option with which a model takes the least GPU memory, if the model and the build allow it."""
    layers = _expert_bytes(header)
    return {_CPU_EXPERTS: str(max(layers) + 1)} if layers and build.describe(_CPU_EXPERTS) else {}


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(size_bytes(each.type, math.prod(each.shape)) for each in tensors if each.type in WEIGHT_TYPES)


def _expert_bytes(header: Header) -> Counter[int]:
    """Return the bytes of the experts in each layer that has some."""
    layers: Counter[int] = Counter()
    for tensor in header.tensors:
        if layer := re.match(r"blk\.(\d{1,9})\.ffn_\w+_(?:ch)?exps\.", tensor.name):
            layers[int(layer[1])] += _bytes_of([tensor])
    return layers
