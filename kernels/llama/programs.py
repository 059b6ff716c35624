"""Run a build's llama-bench and logits program on a CUDA card."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernels.memory import is_out_of_memory
from kernels.processes import finished
from search_spaces.errors import GatetuneError
from search_spaces.verification import Test

PROMPT_TOKENS = 128
GENERATED_TOKENS = 64
# How many batches of each size native/logits.cpp decodes.
_LOGIT_BATCHES = 4
_TIMEOUT_S = 3600


def flags_for(test: Test, batches: Sequence[int]) -> list[str]:
    sizes = ",".join(map(str, batches))
    if test == "prompt":
        return ["-p", str(PROMPT_TOKENS), "-n", "0", "-ub", sizes, "-r", "3"]
    if test == "generation":
        return ["-p", "0", "-n", str(GENERATED_TOKENS), "-ub", "8", "-r", "3"]
    # A prompt runs lm_head for its last token alone, unless embeddings are asked for. Each repetition is then one
    # decode, and the first few are slow while ggml captures its CUDA graph.
    return ["-p", sizes, "-n", "0", "-ub", "32", "-embd", "1", "-r", "15"]


def cause_in(log: str) -> str:
    """The line of a llama.cpp program's log that best says why it failed."""
    lines = log.strip().splitlines()
    telling = [line for line in lines if re.search("error|failed|assert|gatetune built", line, re.IGNORECASE)]
    return "".join([*filter(is_out_of_memory, telling), *telling, *lines[-1:]][:1]).strip()[-200:]


@dataclass(frozen=True)
class Programs:
    folder: Path
    environment: Mapping[str, str]
    flash_attention: bool

    def bench(self, model: Path, test: Test, batches: Sequence[int]) -> list[dict[str, Any]]:
        """llama-bench's records, one for each batch, with no folder left in the model's name."""
        with tempfile.TemporaryDirectory() as folder:
            # llama-bench splits its arguments at commas, so it gets a path that has none.
            (Path(folder) / "models").symlink_to(model.resolve().parent)
            name = model.resolve().name
            if "," in name:
                (Path(folder) / "model.gguf").symlink_to(model.resolve())
            flags = ["-m", "model.gguf" if "," in name else f"models/{name}", "-o", "json", "-ngl", "999"]
            attention = [] if self.flash_attention else ["-fa", "0"]
            output = self._run("llama-bench", [*flags, *attention, *flags_for(test, batches)], Path(folder))
        try:
            records: list[dict[str, Any]] = json.loads(output[output.index("[") :], strict=False)
        except ValueError:
            raise GatetuneError(f"llama-bench printed no JSON for {model.name}; run it in {self.folder}") from None
        if len(records) != len(batches):
            raise GatetuneError(
                f"llama-bench ran {len(records)} of {len(batches)} tests on {model.name}; check the file"
            )
        return [record | {"model_filename": model.name} for record in records]

    def logits(self, model: Path, batches: Sequence[int]) -> tuple[dict[int, NDArray[np.float32]], int]:
        """[token, vocabulary] for each batch size, and how many experts the routers used."""
        with tempfile.TemporaryDirectory(dir=model.parent) as folder:
            arguments = [str(model), "logits", str(int(self.flash_attention)), *map(str, batches)]
            experts = int(self._run("gatetune-logits", arguments, Path(folder)).split()[-1])
            values = np.fromfile(Path(folder) / "logits", np.float32).reshape(_LOGIT_BATCHES * sum(batches), -1)
        return dict(zip(batches, np.split(values, _LOGIT_BATCHES * np.cumsum(batches)[:-1]), strict=True)), experts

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
