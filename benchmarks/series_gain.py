"""Measure how much of a whole table's gain a patch series keeps, on synthetic Q4_K_M models.

    gatetune export h100 h200 --format patch -o whole.patch
    gatetune export h100 h200 --format series --verified -o series
    python -m benchmarks.series_gain whole.patch series --device cuda:0

The unmodified build and the two patched ones take turns. A gain is a speedup minus 1. Applying the patches needs git.
"""

import argparse
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice, permutations
from pathlib import Path
from statistics import median

import numpy as np

from kernels.devices.selection import find_device
from kernels.llama import synthetic
from kernels.llama.building.model_builds import ModelBuilds
from kernels.llama.building.programs import Programs
from kernels.llama.building.toolkit import Cublas
from kernels.llama.source import CUDA, Tree, open_tree
from kernels.whole_model.targets import selecting
from search_spaces.models.dimensions import catalogue
from search_spaces.models.scenarios import Generation, Prompt, Scenario
from search_spaces.models.workloads import load_model
from tuner.cli.console import ConsoleListener
from tuner.optimizing.confirming import measured
from tuner.verifying.needed_kernels import needed_for
from tuner.verifying.verified_models import MAX_SYNTHETIC_BYTES, QuantizedModel

# The repetitions of each test in one turn. The MoE model's tests are short and its gains small, so it needs more.
REPETITIONS, QUANT = {"Llama-3.1-8B": 3, "Qwen3-30B-A3B": 15}, "Q4_K_M"
TESTS = {"Generation": Generation(), "Prompt, -ub 512": Prompt(512), "Prompt, -ub 2048": Prompt(2048)}


@dataclass(frozen=True, kw_only=True)
class Repeated(Scenario):
    test: Scenario
    repetitions: int

    def _test_flags(self) -> str:
        return f"{self.test._test_flags()} -r {self.repetitions}"


def edits_of(tree: Tree, patches: Sequence[Path]) -> dict[str, str]:
    """Apply the patches to a copy of the CUDA backend, and return the files that they change."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Tree(Path(folder))
        shutil.copytree(tree.root / CUDA, copy.root / CUDA)
        for patch in patches:
            subprocess.run(["git", "apply", patch.absolute()], cwd=folder, check=True)
        paths = [path.relative_to(copy.root).as_posix() for path in copy.root.rglob("*")]
        return {path: copy.read(path) for path in paths if copy.read(path) != tree.read(path)}


def cut_model(name: str) -> QuantizedModel:
    dimensions = synthetic.fitted(catalogue()[name], QUANT, MAX_SYNTHETIC_BYTES)
    return QuantizedModel.of_catalogue(load_model(name), QUANT, dimensions)


def compare(programs: Mapping[str, Programs], model: QuantizedModel, rounds: int) -> None:
    assert model.dimensions is not None
    tests = [Repeated(test=each, repetitions=REPETITIONS[model.model.name]) for each in TESTS.values()]
    log_times: dict[str, list[list[float]]] = {name: [] for name in programs}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        synthetic.write_model(path, model.dimensions, QUANT)
        for order in islice(cycle(permutations(programs)), rounds):
            for name in order:
                records = programs[name].time(path, None, tests)
                log_times[name].append([np.log(median(record["samples_ns"])) for record in records])
    print(f"\n{model}, {model.dimensions.layers} layers: speedups with 95% intervals")
    print(f"{'':<18}{'whole table':<26}{'series':<26}share of the gain kept")
    by_test = (np.subtract(log_times["unmodified"], log_times[name]).T.tolist() for name in ("whole", "series"))
    for title, *ratios in zip(TESTS, *by_test, strict=True):
        whole, series = map(measured, ratios)
        cells = "".join(f"{each.value:.3f} ({each.low:.3f} to {each.high:.3f})    " for each in (whole, series))
        print(f"{title:<18}{cells}{(series.value - 1) / (whole.value - 1):.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("whole", type=Path, help="The patch of the whole table.")
    parser.add_argument("series", type=Path, help="The folder of the series.")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--source", type=Path)
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    patches = {"whole": [arguments.whole], "series": sorted(arguments.series.glob("*.patch"))}
    if not patches["series"]:
        parser.error(f"{arguments.series} holds no patches; write them with `gatetune export --format series`")

    device, models = find_device(arguments.device), [cut_model(name) for name in REPETITIONS]
    with ConsoleListener() as listener:
        tree, building = open_tree(arguments.source, listener.say), partial(listener.advance, "Building")
        needed = needed_for(models, list(TESTS.values()), device.arch)
        pair = ModelBuilds(tree=tree, arch=device.arch, needed=needed, advance=building)
        builds = {"unmodified": pair.default()}
        builds |= {name: pair.patched(builds["unmodified"], edits_of(tree, own)) for name, own in patches.items()}
    environment = selecting(device) | {"LD_LIBRARY_PATH": Cublas.find().library_path()}
    programs = {name: Programs(build.folder, environment, flash_attention=True) for name, build in builds.items()}
    print(device.name)
    for model in models:
        compare(programs, model, arguments.rounds)


if __name__ == "__main__":
    main()
