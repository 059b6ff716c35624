"""Run `optimize` on a synthetic model with 4 slots, then time its run.sh against the shipped llama-server through HTTP.

    python -m benchmarks.serving_speed --device cuda:0

Both servers get the same slots and context, and take turns. The shipped one otherwise has its default options.
With an empty GATETUNE_CACHE, the first line gives the time from an empty cache, and the part of it that was not builds.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

import tuner
from kernels.devices.selection import find_device
from kernels.llama import synthetic
from kernels.llama.source import open_tree
from kernels.serving.build import ServerBuild, server_beside
from kernels.serving.requests import USUAL_PROMPT, Requests, tokens_per_second
from kernels.serving.server import Server, serving
from search_spaces.models.dimensions import catalogue
from tuner.cli.console import ConsoleListener
from tuner.optimizing.confirming import measured
from tuner.optimizing.gates import complete_servers
from tuner.optimizing.usage import usage_flags

QUANT, SLOTS = "Q4_K_M", 4
DRAFT = "Llama-3.2-1B"
# Random weights predict nothing, so the server is told how many tokens a step of speculative decoding yields.
ACCEPTED = ("--spec-synth-len", "2.5")
OPENING = 48
TIMEOUT_S = 1800

Speeds = dict[str, float]


def plain_speeds(server: Server, prompt: int, generated: int, seed: int) -> Speeds:
    scenarios = [Requests(OPENING, generated), Requests(OPENING, generated, SLOTS), Requests(prompt)]
    scenarios.append(Requests(prompt, follows_another=True))
    return {each.title: tokens_per_second(server, each, seed) for each in scenarios}


def speeds_under(
    command: Sequence[str | Path], env: dict[str, str], draft_flags: list[str], sizes: tuple[int, int], seed: int
) -> Speeds:
    with serving(command, env, TIMEOUT_S) as server:
        speeds = plain_speeds(server, *sizes, seed)
    if draft_flags:
        with serving([*command, *draft_flags], env, TIMEOUT_S) as server:
            speeds["Speculative decoding"] = tokens_per_second(server, Requests(OPENING, sizes[1]), seed)
    return speeds


def shipped_build(arguments: argparse.Namespace) -> ServerBuild:
    if arguments.llama_bench:
        return ServerBuild(server_beside(arguments.llama_bench), {})
    card, tree = find_device(arguments.device), open_tree(arguments.source, print)
    return complete_servers(card, tree, None, tuner.Listener())["shipped"]


def written(folder: Path, name: str, layers: int | None) -> Path:
    dimensions, path = catalogue()[name], folder / f"{name}.gguf"
    synthetic.write_model(path, replace(dimensions, layers=layers or dimensions.layers), QUANT)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--source", type=Path)
    parser.add_argument("--llama-bench", type=Path, help="Tune the options alone, on this build.")
    parser.add_argument("--model", default="Llama-3.1-8B", choices=catalogue())
    parser.add_argument("--layers", type=int, help="Cut the models to this many layers.")
    parser.add_argument("--context", type=int)
    parser.add_argument("--budget", type=float)
    parser.add_argument("--prompt", type=int, default=USUAL_PROMPT)
    parser.add_argument("--generated", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--db")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary, ConsoleListener() as listener:
        folder = Path(temporary)
        model, start = written(folder, arguments.model, arguments.layers), time.monotonic()
        result = tuner.optimize(
            model, folder / "fast", device=arguments.device, slots=SLOTS, context=arguments.context,
            source=arguments.source, llama_bench=arguments.llama_bench, budget_s=arguments.budget, db=arguments.db,
            listener=listener,
        )  # fmt: skip
        print(f"optimize took {time.monotonic() - start:.0f} s, and {result.spent_s:.0f} s without its builds\n")
        print((folder / "fast/report.md").read_text(), flush=True)

        shipped = shipped_build(arguments)
        can_draft = (
            shipped.describe(ACCEPTED[0]) and catalogue()[DRAFT].vocabulary == catalogue()[arguments.model].vocabulary
        )
        draft_flags = [*shipped.draft_flags(written(folder, DRAFT, arguments.layers)), *ACCEPTED] if can_draft else []
        sides: dict[str, tuple[list[str | Path], dict[str, str]]] = {
            "shipped": ([shipped.program, *usage_flags(result.usage, shipped)], dict(shipped.env)),
            "run.sh": ([folder / "fast/run.sh"], {}),
        }
        rounds: dict[str, list[Speeds]] = {name: [] for name in sides}
        for seed in range(arguments.rounds):
            for name in sorted(sides, reverse=bool(seed % 2)):
                sizes = (arguments.prompt, arguments.generated)
                rounds[name].append(speeds_under(*sides[name], draft_flags, sizes, seed))

    print(f"{'tokens per second':<38}{'shipped':>10}{'run.sh':>10}  speedup (95% interval)")
    for scenario in rounds["shipped"][0]:
        before, after = ([each[scenario] for each in rounds[name]] for name in sides)
        gain = measured([math.log(new / old) for old, new in zip(before, after, strict=True)])
        speeds = f"{geometric_mean(before):>10.1f}{geometric_mean(after):>10.1f}"
        print(f"{scenario:<38}{speeds}  {gain.value:.3f} ({gain.low:.3f} to {gain.high:.3f})")
    if not can_draft:
        print(f"Speculative decoding was not timed: it needs {ACCEPTED[0]} and a model with {DRAFT}'s vocabulary.")


if __name__ == "__main__":
    main()
