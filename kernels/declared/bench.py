"""Check and time a search space file's kernels on an OpenCL device."""

import runpy
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from kernels.declared.ring import Rings
from kernels.devices import Device
from kernels.opencl_queue import BuildError, Call, Queue, check_of_failure, time_each
from kernels.reference import GUARD_BYTES, POISON, Expected, fault_of
from search_spaces.errors import GatetuneError
from search_spaces.results import Check, Conditions, Timing
from search_spaces.space_file import Launch, SpaceFile
from search_spaces.work import Arm, Case


@dataclass
class _Loaded:
    """A case's data. `buffers` holds all but the cold inputs, which come from a ring."""

    buffers: dict[str, Any]
    cold: dict[str, NDArray[Any]]
    expected: dict[str, Expected]


class DeclaredBench:
    def __init__(self, file: SpaceFile, device: Device, seed: int) -> None:
        self._file, self._seed = file, seed
        self._queue = Queue(device)
        self._python = runpy.run_path(str(file.beside(file.contents.python)))
        for name in ("inputs", "reference"):
            if not callable(self._python.get(name)):
                raise GatetuneError(f"{file.contents.python} has no function {name}; see docs/search-spaces.md")
        self._sources = {
            each.source: file.beside(each.source).read_text("utf-8-sig") for each in file.contents.launches
        }
        self._cases: dict[Case, _Loaded] = {}
        self._rings = Rings(self._queue)

    def check(self, arm: Arm, case: Case) -> Check:
        route, launches = self._launches(arm, case)
        if not launches:
            return Check("ineligible", detail="no launch takes this case")
        loaded, entries = self._load(case), self._file.contents.buffers
        for name, buffer in loaded.buffers.items():
            if entries[name].role != "input":
                self._queue.write(buffer, np.full(buffer.size, POISON, np.uint8))
        buffers = loaded.buffers | self._rings.of(loaded.cold).take()
        try:
            self._queue.run(self._calls(launches, buffers))
        except (BuildError, cl.Error) as failure:
            return check_of_failure(failure)

        worst, faults = 0.0, []
        for name, buffer in loaded.buffers.items():
            if entries[name].role != "input":
                raw = self._queue.read(buffer, buffer.size)
                expected = loaded.expected.get(name)
                error = expected.error(raw[:-GUARD_BYTES].view(entries[name].dtype)) if expected else 0.0
                faults.append(fault_of(error, self._file.contents.tolerance, raw[-GUARD_BYTES:]))
                worst = max(worst, error)
        fault = next(filter(None, faults), "")
        return Check("wrong" if fault else "ok", route, " + ".join(map(str, launches)), worst, fault)

    def time(self, case: Case, arms: Sequence[Arm]) -> list[Timing]:
        loaded = self._load(case)
        ring = self._rings.of(loaded.cold)

        def run(launches: Sequence[Launch], repeats: int) -> Timing:
            copies = [loaded.buffers | ring.take() for _ in range(repeats)]
            return self._queue.run([call for buffers in copies for call in self._calls(launches, buffers)], repeats)

        return time_each([self._launches(arm, case)[1] for arm in arms], run)

    def telemetry(self) -> dict[str, float]:
        return {}

    def conditions(self) -> Conditions:
        return self._queue.conditions()

    def _launches(self, arm: Arm, case: Case) -> tuple[str, list[Launch]]:
        """Shipped takes the first route that its cutoffs admit and that can run the case."""
        space = self._file.space
        arms = [Arm(route) for route in space.admitted(space.shipped_values(case), case)] if arm.is_shipped else [arm]
        return next(((each.route, found) for each in arms if (found := self._file.launches(each, case))), ("", []))

    def _calls(self, launches: Sequence[Launch], buffers: dict[str, Any]) -> list[Call]:
        return [
            Call(
                self._queue.program(self._sources[launch.source], [f"-D{k}={value}" for k, value in launch.defines]),
                launch.kernel,
                [buffers[each] if isinstance(each, str) else each for each in launch.args],
                launch.groups,
                launch.group_size,
            )
            for launch in launches
        ]

    def _load(self, case: Case) -> _Loaded:
        if case not in self._cases:
            # The batch is left out, so that the cases of one matrix share their cold inputs.
            rng = np.random.default_rng([self._seed, zlib.crc32(str(case._replace(batch=1)).encode())])
            arrays = self._python["inputs"](case, rng)
            results = self._python["reference"](case, arrays)
            loaded = _Loaded({}, {}, {})
            for name, entry in self._file.contents.buffers.items():
                if entry.role in ("input", "cold") and name not in arrays:
                    raise GatetuneError(f"inputs() in {self._file.contents.python} gives no {name!r}; return it too")
                if entry.role == "cold":
                    loaded.cold[name] = self._rings.share(arrays[name])
                elif entry.role == "input":
                    loaded.buffers[name] = self._queue.buffer(arrays[name].nbytes)
                    self._queue.write(loaded.buffers[name], arrays[name])
                else:
                    size = self._file.buffer_size(name, case)
                    loaded.buffers[name] = self._queue.buffer(size * np.dtype(entry.dtype).itemsize + GUARD_BYTES)
                    if entry.role == "output":
                        if np.size(results.get(name, ())) != size:
                            raise GatetuneError(
                                f"reference() must give {size} values for {name!r} on {case}; correct it"
                            )
                        loaded.expected[name] = Expected(np.asarray(results[name], np.float64))
            self._cases[case] = loaded
        return self._cases[case]
