"""`verify` from end to end, with stand-ins for the card, the builds and their programs."""

import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

import tuner
from db.store import Store
from kernels.llama.builds import Build
from kernels.llama.cuda_job import workload_for
from kernels.llama.shipped import llama_cuda_space
from kernels.llama.toolkit import Cublas
from search_spaces.errors import GatetuneError
from search_spaces.models import load_models
from tests.stand_ins.nvidia import Card, install_cupy, install_driver, install_opencl
from tests.stand_ins.remote import write_program
from tests.stand_ins.scripted import SUBJECT, CudaLike, cuda_like_time, memory_store, run
from tests.stand_ins.toolchain import write_tree
from tuner import verifier, verifying
from tuner.holding import sole_use
from tuner.launch_check import Expectation

pytestmark = pytest.mark.slow

# It fails on a model for which there is a file fail-MODEL, with that file's text.
LLAMA_BENCH = """#!{python} -SE
import json, os, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
model = os.path.basename(flags["-m"])
assert os.path.isfile(flags["-m"])
print(model, file=open({folder!r} + "/runs", "a"))
if os.path.exists({folder!r} + "/fail-" + model):
    sys.exit(open({folder!r} + "/fail-" + model).read())
record = {{"backends": "CUDA", "gpu_info": "H100", "n_prompt": 1, "n_gen": 0, "samples_ns": [{ns}] * 3}}
print(json.dumps([record for _ in flags["-p"].split(",") for _ in flags["-ub"].split(",")]))
"""
LOGITS = """#!{python} -SE
import struct, sys
open("logits", "wb").write(struct.pack("f", 1) * 4 * sum(map(int, sys.argv[4:])))
print(0)
"""


@cache
def small_run():
    space = replace(llama_cuda_space(), options={"geometry": ((2, 4),)})
    workload = workload_for(space, ["Q4_0", "Q4_K"], load_models(["Llama-3.2-1B"]))
    workload = tuple(use for use in workload if use.case.batch == 2 and use.case.op == "glu")
    store, subject = memory_store(), replace(SUBJECT, device="NVIDIA H100", kernels="llama.cpp")
    table = run(CudaLike(space, cuda_like_time), store, workload, subject=subject)
    return store.recording(1), table


@pytest.fixture
def card(tmp_path, monkeypatch):
    card = Card(1)
    install_driver(monkeypatch, card)
    install_cupy(monkeypatch, card)
    install_opencl(monkeypatch, card)
    monkeypatch.setenv("GATETUNE_CACHE", str(tmp_path / "my cache"))
    monkeypatch.setenv("GATETUNE_LOCKS", str(tmp_path / "locks"))
    with Store() as store:
        store.add_recording("key", *small_run())

    def built(name, ns):
        fields = {"python": sys.executable, "folder": str(tmp_path), "ns": ns}
        write_program(tmp_path / name / "llama-bench", LLAMA_BENCH.format(**fields))
        write_program(tmp_path / name / "gatetune-logits", LOGITS.format(**fields))
        return lambda *_: Build(tmp_path / name, SimpleNamespace(gates=()))

    def launches(self, cases):
        return {case: Expectation("one", "another", frozenset({"mmvq_nwarps"})) for case in cases}

    monkeypatch.setattr(verifier.builds, "shipped_build", built("shipped build", 110))
    monkeypatch.setattr(verifier.builds, "patched_build", built("patched build", 100))
    monkeypatch.setattr(verifier.Verifier, "_confirm_launches", launches)
    monkeypatch.setattr(verifier.synthetic, "write_model", lambda path, *_: path.touch())
    monkeypatch.setattr(Cublas, "find", lambda: Cublas((tmp_path / "libcublas.so",)))
    monkeypatch.setattr(verifying.sites, "supported_types", lambda tree: ["Q4_0", "Q4_K"])
    for module, name in (
        (verifier, "patched_files"),
        (verifier, "confirm_states"),
        (verifying, "require_same_kernels"),
    ):
        monkeypatch.setattr(module, name, lambda *_: None)
    write_tree(tmp_path / "llama.cpp")
    return card


def verify(tmp_path, **options):
    return tuner.verify("cuda:0", source=str(tmp_path / "llama.cpp"), models="Llama-3.2-1B", **options)


def test_a_verify_that_fails_keeps_its_finished_models_and_resumes(card, tmp_path):
    fault = tmp_path / "fail-Llama-3.2-1B-Q4_K.gguf"
    for log, message in [
        ("cudaMalloc failed: out of memory", "too little memory .*; close other programs"),
        ("CUDA error: unspecified launch failure", r"llama-bench failed \(CUDA error: unspec.*same command again"),
    ]:
        fault.write_text(log)
        with pytest.raises(GatetuneError, match=message):
            verify(tmp_path)
        assert list((tmp_path / "my cache/models").iterdir()) == []
    fault.unlink()
    assert [each.quant for each in verify(tmp_path).whole_models] == ["Q4_0", "Q4_K"]
    assert (tmp_path / "runs").read_text().count("Q4_0") == 3 * 4


def test_verify_refuses_a_held_card_and_reports_a_busy_one(card, tmp_path):
    with sole_use("opencl:0"), pytest.raises(GatetuneError, match="another gatetune is timing cuda:0"):
        verify(tmp_path)
    card.pids, said, listener = [1 << 23], [], tuner.Listener()
    listener.say = said.append
    assert [each.quant for each in verify(tmp_path, types="Q4_K", listener=listener).whole_models] == ["Q4_K"]
    assert said[0].startswith("Another program is using cuda:0 (1 other process)")
