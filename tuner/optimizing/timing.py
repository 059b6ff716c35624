"""Time one way of starting llama-server. Every timing has a server of its own, so it meets all the noise of a start."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kernels.devices import nvml
from kernels.devices.other_programs import GpuProcessMonitor
from kernels.serving.build import ServerBuild
from kernels.serving.footprint import Footprint, footprint_of
from kernels.serving.requests import Requests, sized_scenarios, tokens_per_second
from kernels.serving.server import Server, serving
from search_spaces.records.optimization import is_flag
from search_spaces.records.verification import BuildName

# The runtime options that differ from llama-server's defaults, by flag or by environment variable. A flag that takes
# no value has an empty one.
Choice = Mapping[str, str]

# From this level on, the log has the sizes of the buffers.
_LOG_LEVEL = "4"
# Each request is sent twice and there are several scenarios, so the longest takes this share of a timing.
_REQUEST_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the first server showed, with default options."""

    scenarios: tuple[Requests, ...]
    footprint: Footprint
    # False if the server has no draft model, or cannot use it.
    can_speculate: bool
    # The options without which the model does not load. Every timing starts from them.
    needed: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Timing:
    # Tokens per second, in the order of the plan's scenarios.
    speeds: tuple[float, ...]
    footprint: Footprint
    # What NVIDIA's driver counts after the requests, which includes cuBLAS's buffers. It is 0 without that driver.
    card_bytes: int = 0
    # The time of all of it, with the server's start.
    seconds: float


class Timer(Protocol):
    def plan(self, needed: Choice, seconds: float, timeout_s: float) -> Plan:
        """Start the shipped build, and size the scenarios so that a timing takes about `seconds`."""

    def time(self, plan: Plan, build: BuildName, choice: Choice, seed: int, timeout_s: float) -> Timing:
        """Start a build with the options and time every scenario, or raise a `ServerError`."""


def flags_of(choice: Choice) -> list[str]:
    return [word for pair in choice.items() if is_flag(pair[0]) for word in pair if word]


def variables_of(choice: Choice) -> dict[str, str]:
    return {name: value for name, value in choice.items() if not is_flag(name)}


@dataclass(frozen=True, kw_only=True)
class ServerTimer:
    builds: Mapping[BuildName, ServerBuild]
    # The flags that state the user's own choices.
    flags: Sequence[str]
    slots: int
    monitor: GpuProcessMonitor

    def plan(self, needed: Choice, seconds: float, timeout_s: float) -> Plan:
        start = time.monotonic()
        with self._serving("shipped", needed, timeout_s) as server:
            # Where a start takes longer than a timing should, short requests would save little.
            request_s = _REQUEST_SHARE * max(seconds, time.monotonic() - start)
            footprint = footprint_of(server)
            scenarios = sized_scenarios(server, footprint, self.slots, request_s)
            can_speculate = "-md" in self.flags and server.ask("/slots")[0].get("speculative", True)
        return Plan(scenarios=tuple(scenarios), footprint=footprint, can_speculate=can_speculate, needed=dict(needed))

    def time(self, plan: Plan, build: BuildName, choice: Choice, seed: int, timeout_s: float) -> Timing:
        self.monitor.count()
        start, idle_bytes = time.monotonic(), _card_bytes()
        with self._serving(build, {**plan.needed, **choice}, timeout_s) as server:
            footprint = footprint_of(server)
            speeds = tuple(tokens_per_second(server, requests, seed) for requests in plan.scenarios)
            card_bytes = max(_card_bytes() - idle_bytes, 0) if footprint.device_bytes else 0
        return Timing(speeds=speeds, footprint=footprint, card_bytes=card_bytes, seconds=time.monotonic() - start)

    def _serving(self, name: BuildName, choice: Choice, timeout_s: float) -> AbstractContextManager[Server]:
        build = self.builds[name]
        logging = ["-lv", _LOG_LEVEL] if f"{_LOG_LEVEL}: trace" in self.builds["shipped"].describe("-lv") else []
        command: list[str | Path] = [build.program, *self.flags, *flags_of(choice), *logging]
        return serving(command, {**build.env, **variables_of(choice)}, timeout_s)


def _card_bytes() -> int:
    return sum(nvml.usage(card).used_bytes for card in nvml.cards())
