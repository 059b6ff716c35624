"""The bench that times ggml-cuda itself."""

import ctypes
import math
import os
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernels.devices.cuda_card import GRAPH_US, LEAST_FLUSH_BYTES, Card
from kernels.devices.discovery import Device
from kernels.devices.memory import DeviceMemoryError
from kernels.llama.building.build_directory import BACKEND, BASE
from kernels.llama.building.toolkit import Cublas
from kernels.llama.cuda.ggml import Buffer, Ggml, declare
from kernels.llama.cuda.launches import Launched
from kernels.llama.ops.graphs import CaseGraph
from kernels.llama.ops.known import op_for
from kernels.llama.ops.operands import MAX_REPEATS, Operands, align
from kernels.llama.sites.overrides import overrides_for
from kernels.reference import COLD_FACTOR
from search_spaces.catalog.cuda_gates import GATES
from search_spaces.catalog.cuda_gates.declaration import FlippedCopy
from search_spaces.records.results import Check, Conditions, Timing
from search_spaces.space import Space
from search_spaces.work import EXPERT_OPS, Case, Variant

# A type's rounds go through several thousand graphs in turn, so keeping fewer means recording each one again.
# A graph takes some device memory, so a card keeps one for each so many free bytes, within these limits.
_FREE_BYTES_PER_GRAPH, _FEWEST_KEPT_GRAPHS, _MOST_KEPT_GRAPHS = 2 << 20, 1500, 6000
_LAUNCH_US = 4
_LARGEST_VECTOR_BATCH = 8
# The pool of temporary memory grows in these steps, and may take this share of the free memory.
_POOL_STEP_BYTES, _POOL_SHARE = 256 << 20, 0.9


@dataclass(frozen=True, kw_only=True)
class CudaSetup:
    """What the worker needs to open the bench."""

    build: Path
    device: Device
    space: Space
    cases: tuple[Case, ...]
    # Types that have no MMQ kernel, and would fall to cuBLAS.
    vector_only: tuple[str, ...] = ()
    # The cuBLAS libraries, which are loaded first.
    preload: tuple[Path, ...] = field(default_factory=lambda: Cublas.find().libraries)
    seed: int = 0
    # The weights to rotate through, if a quarter of the free memory holds them. The largest case always fits.
    weights_bytes: int = 2 << 30
    # Put each matrix at the very end of its buffer, for a memory checker.
    at_end: bool = False

    def __call__(self) -> "CudaBench":
        return CudaBench(self)


class _Recording(NamedTuple):
    graph: int
    launched: Launched
    scratch_bytes: int


class CudaBench:
    def __init__(self, setup: CudaSetup) -> None:
        self._setup = setup
        self._card = Card(setup.device.index)
        self._bandwidth_gb_s = self._card.copy_bandwidth_gb_s()

        # These variables would make the default something other than what users get.
        for name in [name for name in os.environ if name.startswith("GGML_CUDA_")]:
            del os.environ[name]
        os.environ |= {"GGML_CUDA_DISABLE_GRAPHS": "1", "GGML_NO_BACKTRACE": "1"}
        for library in setup.preload:
            ctypes.CDLL(str(library))
        self._ggml = Ggml(setup.build / BASE, setup.build / BACKEND, setup.device.index)
        driver = self._ggml.backend_library
        self._capture = declare(driver, "gatetune_capture", "pppppp")
        self._reserve = declare(driver, "gatetune_reserve", "vpz")
        self._discard = declare(driver, "gatetune_discard", "vp")
        self._instantiate = declare(driver, "gatetune_instantiate", "pp")
        self._release = declare(driver, "gatetune_release", "vp")
        self._time = declare(driver, "gatetune_time", "vpppzp")

        self._flush = Buffer(self._ggml, align(max(COLD_FACTOR * setup.device.cache_bytes, LEAST_FLUSH_BYTES)))
        self._flush.fill(0, self._flush.size, 0)
        needs = {case: op_for(case).needs() for case in setup.cases}
        declare(driver, "gatetune_start", "vp")(self._ggml.backend)
        self._pool_bytes = _POOL_STEP_BYTES
        self._reserve(self._ggml.backend, self._pool_bytes)
        weights_bytes = min(setup.weights_bytes, self._card.free_bytes() // 4)
        self._operands = Operands(self._ggml, needs, weights_bytes, setup.seed)
        room = self._card.free_bytes() // _FREE_BYTES_PER_GRAPH
        self._most_kept = min(max(room, _FEWEST_KEPT_GRAPHS), _MOST_KEPT_GRAPHS)
        self._type = ""
        self._graphs: dict[Case, CaseGraph] = {}
        self._kept: OrderedDict[tuple[Case, Variant], int] = OrderedDict()
        self._verdicts: dict[Launched, tuple[float, str]] = {}

    def check(self, variant: Variant, case: Case) -> Check:
        if case.type in self._setup.vector_only and (variant.family == "mmq" or needs_mmq(case)):
            return Check("ineligible", detail="this type has no MMQ kernel")
        graph = self._graph(case)
        recorded, launched, scratch_bytes = self._record(variant, case)
        if scratch_bytes > self._pool_bytes:
            self._discard(recorded)
            if variant.is_default:
                raise _no_room(scratch_bytes)
            return Check("ineligible", detail="its temporary buffer does not fit", scratch_bytes=scratch_bytes)
        if launched in self._verdicts:
            self._discard(recorded)  # The same launches were already checked on this case.
        else:
            graph.poison()
            self._keep(variant, case, recorded)
            self._verdicts[launched] = graph.verdict(self._setup.device.arch, launched.family)
        error, fault = self._verdicts[launched]
        ran = Check("ok", launched.family, launched.text, error, scratch_bytes=scratch_bytes)
        if not self._is_as_asked(variant, launched):
            ran = ran._replace(status="ineligible", detail=f"{launched.text} ran")
        return ran._replace(status="wrong", detail=fault) if fault else ran

    def time(self, case: Case, variants: Sequence[Variant]) -> list[Timing]:
        repeats = self._graph(case).repeats
        # A variant that makes the pool grow takes the other variants' graphs with it.
        while missing := [variant for variant in variants if (case, variant) not in self._kept]:
            recorded, _, scratch_bytes = self._record(missing[0], case)
            if scratch_bytes > self._pool_bytes:
                raise _no_room(scratch_bytes)
            self._keep(missing[0], case, recorded)
        for variant in variants:
            self._kept.move_to_end((case, variant))
        # Whichever launch came first after a pause would be slower, so that one is not counted.
        self._run(self._kept[case, variants[0]], flush=False)
        timings = [self._run(self._kept[case, variant], flush=True) for variant in variants]
        # Host and device work side by side in an engine, so the slower of the two sets the pace.
        return [Timing(max(host_us, device_us) / repeats, device_us / repeats) for host_us, device_us in timings]

    def telemetry(self) -> dict[str, float]:
        return self._card.telemetry()

    def conditions(self) -> Conditions:
        device = self._setup.device
        sizes = {"cache_mib": device.cache_bytes >> 20, "memory_mib": device.memory_bytes >> 20}
        return {"bandwidth_gb_s": round(self._bandwidth_gb_s), **sizes}

    def _graph(self, case: Case) -> CaseGraph:
        if case.type != self._type:
            self._forget(keep=0)
            while self._graphs:
                self._graphs.popitem()[1].close()
            self._type = case.type
        if case not in self._graphs:
            op, at_end = op_for(case), self._setup.at_end
            rough_us = _LAUNCH_US + op.traffic_bytes() / self._bandwidth_gb_s / 1e3
            repeats = 1 if at_end else min(MAX_REPEATS, math.ceil(GRAPH_US / rough_us))
            self._graphs[case] = CaseGraph(self._ggml, self._operands, op, repeats, at_end=at_end)
        return self._graphs[case]

    def _record(self, variant: Variant, case: Case) -> _Recording:
        """Capture what the backend launches for the variant as a CUDA graph, and list those launches.

        The pool grows to hold the graph's temporary memory. If the card has no room for that, the graph must not run.
        """
        listing, scratch = ctypes.c_char_p(), ctypes.c_size_t()
        fields = overrides_for(variant)
        overrides = (ctypes.c_int * len(fields))(*fields)
        handle = self._graph(case).handle
        recorded = self._capture(self._ggml.backend, handle, overrides, ctypes.byref(listing), ctypes.byref(scratch))
        wanted = align(scratch.value, _POOL_STEP_BYTES)
        if 0 < wanted - self._pool_bytes <= _POOL_SHARE * self._card.free_bytes():
            self._discard(recorded)
            self._forget(keep=0)
            self._reserve(self._ggml.backend, wanted)
            self._pool_bytes = wanted
            return self._record(variant, case)
        return _Recording(recorded, Launched.read((listing.value or b"").decode(), case), scratch.value)

    def _keep(self, variant: Variant, case: Case, recorded: int) -> None:
        """Make the graph ready to time. It runs once, since its first launch uploads it."""
        self._forget(keep=self._most_kept)
        self._kept[case, variant] = self._instantiate(recorded)
        self._run(self._kept[case, variant], flush=False)

    def _forget(self, keep: int) -> None:
        while len(self._kept) > keep:
            self._release(self._kept.popitem(last=False)[1])

    def _run(self, handle: int, flush: bool) -> tuple[float, float]:
        times_us = (ctypes.c_double * 2)()
        self._time(self._ggml.backend, handle, self._flush.base, self._flush.size * flush, times_us)
        return times_us[0], times_us[1]

    def _is_as_asked(self, variant: Variant, launched: Launched) -> bool:
        """Whether the launches show the variant's family, and each of its gates' values."""
        defaults = self._setup.space.default_values(launched.case)
        for name, value in variant.settings:
            wanted = value != defaults[name] if isinstance(GATES[name].shown_by, FlippedCopy) else value
            if launched.shows(GATES[name]) != wanted:
                return False
        return variant.is_default or launched.family == variant.family


def needs_mmq(case: Case) -> bool:
    """Return whether the case cannot be captured without MMQ, since ggml would then wait for the experts' ids."""
    return case.op in EXPERT_OPS and case.batch > _LARGEST_VECTOR_BATCH


def _no_room(scratch_bytes: int) -> DeviceMemoryError:
    return DeviceMemoryError(f"no room for a temporary buffer of {scratch_bytes >> 20} MiB")
