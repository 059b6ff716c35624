"""Check the default and the patched build on odd row counts, against the reference and under compute-sanitizer.

    python -m benchmarks.odd_shapes --device cuda:0 --type Q4_K --type Q4_0 --type Q2_K

It uses the device's table. The exit status is 1 if the patched build is wrong, or has a finding of its own.
"""

import argparse
import pickle
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernels.devices.selection import find_device
from kernels.llama.building.model_builds import ModelBuilds, Needed
from kernels.llama.building.toolkit import Cublas, find_program
from kernels.llama.cuda import job as cuda_job
from kernels.llama.cuda.bench import CudaSetup
from kernels.llama.sites.patch import patched_files
from kernels.llama.source import open_tree
from kernels.worker import Worker
from search_spaces.records.results import Check
from search_spaces.work import DEFAULT, EXPERT_OPS, Case
from tuner.cli.console import ConsoleListener
from tuner.results.lookup import load_table

# The first three are above the usual row thresholds: 5121 rows fill no block, and the next two fill blocks of 4 and 8
# rows but no tile. The last two are odd row counts below the thresholds, one of them on the kernel for few columns.
SHAPES = ((5121, 4608), (5124, 4608), (5128, 4608), (1001, 4608), (1001, 768))


def odd_cases(types: Sequence[str]) -> tuple[Case, ...]:
    return tuple(
        case
        for name in types
        for rows, cols in SHAPES
        for case in (
            *(Case("matmul", name, rows, cols, batch) for batch in range(1, 9)),
            *(Case(op, name, rows, cols, 1) for op in ("matmul_add", "glu")),
            *(Case(op, name, rows, cols, batch, 4, 2) for op in EXPERT_OPS for batch in (1, 3, 8)),
        )
    )


def check_all(setup: CudaSetup) -> dict[Case, Check]:
    with Worker(setup, 120) as bench:
        return {case: bench.check(DEFAULT, case) for case in setup.cases}


def sanitize(sanitizer: str, setup: CudaSetup) -> Counter[str]:
    """Count memcheck's errors by kind and kernel. Every matrix ends where its buffer does."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(replace(setup, at_end=True)))
        flags = ["--print-limit=0", "--show-backtrace=no", "--report-api-errors=no", "--destroy-on-device-error=kernel"]
        done = subprocess.run(
            [sanitizer, *flags, sys.executable, "-m", "benchmarks.odd_shapes", "--child", file.name],
            capture_output=True,
            text=True,
        )
    if f"ran {len(setup.cases)} cases" not in done.stdout or "ERROR SUMMARY" not in done.stdout:
        sys.exit(f"the run under compute-sanitizer did not finish:\n{done.stdout[-1500:]}{done.stderr[-1500:]}")
    errors = re.findall(
        r"^=+ (\S.*?)(?: of size \d+ bytes?)?\n=+ +at (?:.*\n=+ +.*?)??(?:void )?(\w+<.*>|\w+)\(", done.stdout, re.M
    )
    total = int(re.findall(r"ERROR SUMMARY: (\d+)", done.stdout)[0])
    if total and not errors:
        sys.exit(f"compute-sanitizer's {total} errors could not be read:\n{done.stdout[:3000]}")
    # The patch gives the default kernels two more template arguments, both 0.
    return Counter(f"{kind} in {kernel.replace(', (int)0, (int)0>', '>')}" for kind, kernel in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--source", type=Path)
    parser.add_argument("--type", action="append", default=[])
    parser.add_argument("--db")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        own: CudaSetup = pickle.loads(arguments.child.read_bytes())
        bench = own()
        print(f"ran {len([bench.check(DEFAULT, case) for case in own.cases])} cases")
        return

    sanitizer = find_program("compute-sanitizer") or sys.exit("compute-sanitizer is not on PATH")
    device = find_device(arguments.device)
    table = load_table(device.name, db=arguments.db)
    with ConsoleListener() as listener:
        tree, building = open_tree(arguments.source, listener.say), partial(listener.advance, "Building")
        types = cuda_job.chosen_types(tree, arguments.type, ())
        pair = ModelBuilds(tree=tree, arch=device.arch, needed=Needed(types=tuple(types)), advance=building)
        default, patched = pair.both(patched_files(tree, [table]))
    cases, space = odd_cases(types), cuda_job.space_for(tree, default.manifest.gates, False)
    setups = [
        CudaSetup(
            build=build.folder,
            device=device,
            space=space,
            cases=cases,
            preload=Cublas.find().libraries,
            weights_bytes=0,
        )
        for build in (default, patched)
    ]

    with ThreadPoolExecutor() as pool:
        before, after = pool.map(check_all, setups)
        changed = [case for case in cases if before[case].launches != after[case].launches]
        print(f"{device.name}: {len(cases)} cases, {len(changed)} launched differently by the patch")
        for name, checks in (("default", before), ("patched", after)):
            wrong = [case for case in cases if checks[case].status != "ok"]
            worst = max(checks[case].error or 0 for case in cases if case not in wrong)
            print(f"{name}: {len(cases) - len(wrong)} match the reference, with errors up to {worst:.2g}")
            print(
                *(f"  wrong: {case} ({checks[case].launches}): {checks[case].detail}\n" for case in wrong),
                sep="",
                end="",
                flush=True,
            )
        old, new = pool.map(partial(sanitize, sanitizer), setups)

    print(f"compute-sanitizer: {old.total()} errors in default, {new.total()} in patched")
    for finding in sorted(old | new):
        print(f"  {old[finding]:>6} {new[finding]:>6}  {finding}")
    faults = [case for case in cases if after[case].status != "ok"] + list(new.keys() - old.keys())
    print(f"wrong results and new findings in the patched build: {len(faults)}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
