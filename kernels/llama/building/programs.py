"""Run a build's programs on a CUDA card: those that time a whole model, and the one that gives its logits."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kernels.devices.memory import is_out_of_memory
from kernels.serving.build import ServerBuild
from kernels.serving.server import serving
from kernels.system.processes import finished
from search_spaces.errors import GatetuneError
from search_spaces.models.scenarios import Scenario, Slots, Speculation
from search_spaces.weight_types import WEIGHT_TYPES

_TIMEOUT_S = 3600
# Up to this batch, four steps give every token's logits. A larger batch gives those of a few tokens of one step.
_SMALL_BATCH, _SMALL_STEPS, _SAMPLED_TOKENS = 32, 4, 16
_SPECULATED_TOKENS = 96


class LogitsTest(NamedTuple):
    """The arguments of one test of native/logits.cpp."""

    batch: int
    steps: int
    outputs: int
    depth: int
    kv_type: str

    @classmethod
    def of(cls, scenario: Scenario) -> Self:
        steps, outputs = (_SMALL_STEPS, scenario.batch) if scenario.batch <= _SMALL_BATCH else (1, _SAMPLED_TOKENS)
        return cls(scenario.batch, steps, outputs, scenario.depth, scenario.kv_type)

    @property
    def positions(self) -> list[int]:
        """The place in the token sequence of each token whose logits the test gives."""
        own = [i for i in range(self.batch) if (i + 1) * self.outputs // self.batch > i * self.outputs // self.batch]
        return [self.depth + step * self.batch + each for step in range(self.steps) for each in own]


def cause_in(log: str) -> str:
    """Return the line of a llama.cpp program's log that best says why it failed."""
    lines = log.strip().splitlines()
    telling = [line for line in lines if re.search("error|failed|assert|gatetune built", line, re.IGNORECASE)]
    return "".join([*filter(is_out_of_memory, telling), *telling, *lines[-1:]][:1]).strip()[-200:]


@dataclass(frozen=True)
class Programs:
    """The programs in one build's folder."""

    folder: Path
    environment: Mapping[str, str]
    flash_attention: bool

    def time(self, model: Path, draft: Path | None, scenarios: Sequence[Scenario]) -> list[dict[str, Any]]:
        """Time the scenarios, each with its own program, and return a record in llama-bench's keys for each."""
        own = [scenario for scenario in scenarios if scenario.program == Scenario.program]
        records = dict(zip(own, self._bench(model, own) if own else (), strict=True))
        for scenario in (scenario for scenario in scenarios if scenario not in records):
            flags = ["-m", str(model.absolute()), "-ngl", "999", *scenario.flags()]
            flags += [] if self.flash_attention else ["-fa", "off"]
            tokens, seconds = self._speculate(flags, draft) if isinstance(scenario, Speculation) else self._slots(flags)
            record = {"program": scenario.program, "model_filename": model.name, "n_prompt": 0, "n_gen": tokens}
            records[scenario] = record | {"samples_ns": [round(1e9 * each) for each in seconds]}
        return [records[scenario] for scenario in scenarios]

    def _slots(self, flags: Sequence[str]) -> tuple[int, list[float]]:
        output = self._run(Slots.program, [*flags, "--output-format", "jsonl"], self.folder)
        tests = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        if not tests:
            raise GatetuneError(f"{Slots.program} ran no test; give fewer slots, or a model with a longer context")
        return tests[0]["tg"] * tests[0]["pl"], [test["t_tg"] for test in tests]

    def _speculate(self, flags: Sequence[str], draft: Path | None) -> tuple[int, list[float]]:
        assert draft is not None
        build = ServerBuild(self.folder / Speculation.program, self.environment)
        with serving([build.program, *flags, *build.draft_flags(draft)], build.env, _TIMEOUT_S) as server:
            # The first request captures the CUDA graphs. The second can be slow too, which a median leaves out.
            _, *timed = (server.complete([1, 2, 3], _SPECULATED_TOKENS, seed=0, temperature=0) for _ in range(4))
        if any(each.timings and not each.timings.get("draft_n") for each in timed):
            raise GatetuneError(f"llama-server drafted nothing with {draft.name}; give another draft model")
        return _SPECULATED_TOKENS, [each.seconds for each in timed]

    def _bench(self, model: Path, scenarios: Sequence[Scenario]) -> list[dict[str, Any]]:
        """Time the scenarios in one process, and return llama-bench's records without the model's folder."""
        with tempfile.TemporaryDirectory() as folder:
            # llama-bench splits its arguments at commas, so it gets a path that has none.
            (Path(folder) / "models").symlink_to(model.resolve().parent)
            name = model.resolve().name
            if "," in name:
                (Path(folder) / "model.gguf").symlink_to(model.resolve())
            flags = ["-m", "model.gguf" if "," in name else f"models/{name}", "-o", "jsonl", "-ngl", "999"]
            flags += [] if self.flash_attention else ["-fa", "0"]
            commands = [word for scenario in scenarios for word in (*flags, *scenario.flags(), "--")]
            output = self._run("gatetune-bench", commands[:-1], Path(folder))
        try:
            records = [json.loads(line, strict=False) for line in output.splitlines() if line.startswith("{")]
        except ValueError:
            raise GatetuneError(f"llama-bench printed no JSON for {model.name}; give the file a plainer name") from None
        if len(records) != (wanted := len(scenarios)):
            raise GatetuneError(f"llama-bench ran {len(records)} of {wanted} tests on {model.name}; check the file")
        return [record | {"model_filename": model.name} for record in records]

    def logits(self, model: Path, tests: Sequence[LogitsTest]) -> tuple[dict[LogitsTest, NDArray[np.float32]], int]:
        """Return each test's logits as [token, vocabulary], and how many experts the routers chose."""
        listed = (",".join(map(str, (*test[:-1], WEIGHT_TYPES[test.kv_type].number))) for test in tests)
        counts = [len(test.positions) for test in tests]
        with tempfile.TemporaryDirectory() as folder:
            arguments = [str(model.absolute()), "logits", str(int(self.flash_attention)), *listed]
            experts = int(self._run("gatetune-logits", arguments, Path(folder)).split()[-1])
            values = np.fromfile(Path(folder) / "logits", np.float32).reshape(sum(counts), -1)
        return dict(zip(tests, np.split(values, np.cumsum(counts)[:-1]), strict=True)), experts

    def _run(self, program: str, arguments: Sequence[str], folder: Path) -> str:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("GGML_", "LLAMA_ARG_"))}
        environment = {**inherited, "GGML_NO_BACKTRACE": "1", **self.environment}
        try:
            done = finished([self.folder / program, *arguments], _TIMEOUT_S, cwd=folder, env=environment)
        except subprocess.TimeoutExpired:
            raise GatetuneError(f"{program} gave no result in {_TIMEOUT_S} s; try a smaller model") from None
        if done.returncode:
            cause = cause_in(done.stderr) or f"exit status {done.returncode}"
            raise GatetuneError(
                f"{program} failed ({cause}); check the model, the card's free memory and `gatetune doctor`, "
                "and run the same command again"
            )
        return done.stdout
