"""List the kernels that take a tuned model's time, in generation and in a prompt.

    python -m benchmarks.kernel_profile --device cuda:0

It patches llama.cpp with the device's table, and runs a synthetic model under Nsight Compute (`ncu`), which times each
kernel alone. The gaps between kernels, and their overlap, are therefore not counted. The card's clocks are left alone.
"""

import argparse
import io
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from kernels.devices.selection import find_device
from kernels.llama import synthetic
from kernels.llama.building.model_builds import ModelBuilds
from kernels.llama.building.toolkit import Cublas, find_program
from kernels.llama.sites.patch import patched_files
from kernels.llama.source import open_tree
from kernels.whole_model.targets import selecting
from search_spaces.models.dimensions import catalogue
from search_spaces.models.scenarios import Generation, Prompt
from search_spaces.models.workloads import load_model
from tuner.cli.console import ConsoleListener
from tuner.results.lookup import load_table
from tuner.verifying.needed_kernels import needed_for
from tuner.verifying.verified_models import QuantizedModel

QUANT = "Q4_K_M"
TESTS = {"One generated token": "-p 0 -n 1 -ub 8", "One micro-batch of 2048 tokens": "-p 2048 -n 0 -ub 2048"}
SCENARIOS = (Generation(), Prompt(2048))
_NCU_FLAGS = "--metrics gpu__time_duration.sum --clock-control none --cache-control none --csv --print-units base"
_LEAST_SHARE = 0.005


def kernel_times(log: str) -> pd.DataFrame:
    """Return each kernel's launches, microseconds and share of the total from ncu's CSV, the longest first."""
    rows = pd.read_csv(io.StringIO(log[log.index('"ID"') :]), thousands=",").dropna(subset="Metric Value")
    names = rows["Kernel Name"].str.extract(r"^(?:void )?([\w:]+)", expand=False).rename("kernel")
    by_name = (rows["Metric Value"] / 1000).groupby(names)
    times = pd.DataFrame({"launches": by_name.size(), "time_us": by_name.sum()})
    return times.assign(share=times.time_us / times.time_us.sum()).sort_values("share", ascending=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--source", type=Path)
    parser.add_argument("--model", default="Llama-3.1-8B", choices=catalogue())
    parser.add_argument("--layers", type=int, help="Cut the model to this many layers.")
    parser.add_argument("--db")
    arguments = parser.parse_args()

    ncu = find_program("ncu") or sys.exit("ncu is not on PATH; install Nsight Compute")
    device, dimensions = find_device(arguments.device), catalogue()[arguments.model]
    dimensions = replace(dimensions, layers=arguments.layers or dimensions.layers)
    quantized = QuantizedModel.of_catalogue(load_model(arguments.model), QUANT, dimensions)
    needed = needed_for([quantized], SCENARIOS, device.arch)
    with ConsoleListener() as listener:
        tree, building = open_tree(arguments.source, listener.say), partial(listener.advance, "Building")
        pair = ModelBuilds(tree=tree, arch=device.arch, needed=needed, advance=building)
        _, patched = pair.both(patched_files(tree, [load_table(device.name, db=arguments.db)]))
    environment = os.environ | selecting(device) | {"LD_LIBRARY_PATH": Cublas.find().library_path()}

    with tempfile.TemporaryDirectory() as folder:
        model, log = Path(folder) / "model.gguf", Path(folder) / "ncu.csv"
        synthetic.write_model(model, dimensions, QUANT)
        for title, flags in TESTS.items():
            bench = [patched.folder / "gatetune-bench", "-m", model, *f"{flags} -ngl 999 -r 1 --no-warmup".split()]
            command = [*map(str, (ncu, *_NCU_FLAGS.split(), "--log-file", log, *bench))]
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
            times = kernel_times(log.read_text())
            print(f"\n{title}: {times.launches.sum()} launches, {times.time_us.sum():.0f} us on {device.name}")
            print(times[times.share >= _LEAST_SHARE].round(3).to_string(), flush=True)


if __name__ == "__main__":
    main()
