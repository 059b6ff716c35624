"""Stand-ins for a build of llama-server and for its timings, and model files that are only a header."""

import math
import random
import shlex
from dataclasses import dataclass, field

import gguf
import numpy as np

from kernels.serving.footprint import Footprint
from kernels.serving.requests import Requests
from kernels.serving.server import ServerError, ServerTimeoutError
from tests.stand_ins.remote import write_program
from tuner.optimizing import api, chain
from tuner.optimizing.budget import Budget
from tuner.optimizing.memory import Room
from tuner.optimizing.timing import Plan, Timing

GIB = 1 << 30
HELP = """-t,    --threads N          number of CPU threads (default: -1)
-tb,   --threads-batch N    threads for prompts (default:
                            same as --threads)
-b,    --batch-size N       logical batch (default: 2048)
-ub,   --ubatch-size N      physical batch (default: 512)
-fa,   --flash-attn [on|off|auto]
-ctk,  --cache-type-k TYPE  allowed values: f32, f16, q8_0
-ncmoe, --n-cpu-moe N       layers whose experts stay on the CPU
--spec-draft-n-max N        tokens to draft (default: 3)
--spec-type none,draft-simple,draft-mtp
--port PORT
"""
# Started as a server, it prints its folder's name, the card that it may use and its arguments.
_PROGRAM = """#!/bin/sh
case $1 in
--help) printf %s {help};;
--version) echo "version: 1234 (abcdef)";;
--list-devices) printf 'Available devices:\\n%s' {devices};;
*) printf '%s\\0' {label} "$CUDA_VISIBLE_DEVICES" "$@";;
esac
"""
SCENARIOS = (Requests(48, 128), Requests(48, 128, 4), Requests(2048), Requests(4096), Requests(4096, 128))


def server_build(folder, gpu_mib=0, label="own", help=HELP):
    """Write a build's programs, and return the path of its llama-bench."""
    devices = f"  CUDA0: NVIDIA H100 ({gpu_mib} MiB, {gpu_mib} MiB free)\n" if gpu_mib else "  (none)\n"
    texts = {"help": help, "devices": devices, "label": label}
    write_program(folder / "llama-server", _PROGRAM.format(**{k: shlex.quote(v) for k, v in texts.items()}))
    return write_program(folder / "llama-bench", "#!/bin/sh\n")


def sparse_model(path, *, layers=32, experts=0, vocabulary=128256, weight_type="Q4_K", tokenizer="llama", keys=()):
    """Write a model of Llama-3.1-8B's shape, whose tensor data is a hole in the file that takes no disk."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model(tokenizer)
    sizes = {"block_count": layers, "context_length": 131072, "embedding_length": 4096, "attention.head_count": 32}
    for key, value in (sizes | {"attention.head_count_kv": 8, "expert_used_count": 2} | dict(keys)).items():
        writer.add_uint32(f"llama.{key}", value)
    suffix, stack = ("_exps", (experts,)) if experts else ("", ())
    layer = {"attn_q": (4096, 4096), "attn_k": (1024, 4096), "attn_v": (1024, 4096), "attn_output": (4096, 4096)}
    layer |= {f"ffn_{name}{suffix}": (*stack, 14336, 4096) for name in ("gate", "up")}
    layer[f"ffn_down{suffix}"] = (*stack, 4096, 14336)
    shapes = {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("token_embd", "output"), (vocabulary, 4096))
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[weight_type]]
    data_bytes = 0
    for name, shape in shapes.items():
        size = math.prod(shape) // block_values * block_bytes
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), size, gguf.GGMLQuantizationType[weight_type])
        data_bytes += size
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("ab") as file:
        file.truncate(file.tell() + 32 + data_bytes)
    return path


def prompts_gain_with(flag, value, gain):
    """Return speeds under which one option's value changes the speed of prompts and of nothing else."""
    return lambda build, choice, scenario: gain if choice.get(flag) == value and not scenario.generated else 1


@dataclass
class ScriptedServers:
    """Takes the place of `ServerTimer`, of the clock and of the machine's memory.

    `speed` gives a scenario's speed over that of the defaults, or an error to raise.
    """

    speed: object = lambda build, choice, scenario: 1
    noise: float = 0.002
    timing_s: float = 5.0
    host_bytes: int = 64 * GIB
    has_huge_pages_on_request: bool = False
    # This gives the bytes on the GPU for a choice, and how many of those are weights.
    device_bytes: object = lambda choice: (0, 0)
    now: float = 0.0
    timed: list = field(default_factory=list)
    rng: random.Random = field(default_factory=lambda: random.Random(0))

    def install(self, monkeypatch):
        monkeypatch.setattr(chain, "ServerTimer", self._timer)
        monkeypatch.setattr(api, "Budget", lambda seconds: Budget(seconds, lambda: self.now))
        host = (self.host_bytes, self.host_bytes)
        monkeypatch.setattr(Room, "here", lambda gpu_free: Room(*host, gpu_free, self.has_huge_pages_on_request))
        monkeypatch.setattr("tuner.tuning.exclusive_use.identities_at", lambda address: [address])
        return self

    def _timer(self, *, builds, flags, slots, monitor):
        self.flags = flags
        return self

    def plan(self, needed, seconds, timeout_s):
        self._run("shipped", needed, timeout_s)
        footprint, has_draft = self._footprint(needed), "-md" in self.flags
        return Plan(scenarios=SCENARIOS, footprint=footprint, can_speculate=has_draft, needed=dict(needed))

    def time(self, plan, build, choice, seed, timeout_s):
        choice = {**plan.needed, **choice}
        speeds = self._run(build, choice, timeout_s)
        self.timed.append((build, choice, seed))
        return Timing(speeds=speeds, footprint=self._footprint(choice), seconds=self.timing_s)

    def _run(self, build, choice, timeout_s):
        self.now += min(self.timing_s, max(timeout_s, 0))
        if timeout_s < self.timing_s:
            raise ServerTimeoutError("no answer")
        speeds = [self.speed(build, choice, scenario) for scenario in SCENARIOS]
        if isinstance(speeds[0], str):
            raise ServerError(speeds[0])
        return tuple(100 * speed * math.exp(self.rng.gauss(0, self.noise)) for speed in speeds)

    def _footprint(self, choice):
        total, weights = self.device_bytes(choice)
        host = int(choice.get("-ub", 512)) << 18
        return Footprint(device_bytes=total, device_weights_bytes=weights, host_bytes=host, context=8192, threads=8)
