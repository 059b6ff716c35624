"""`verify` from end to end, with stand-ins for the card, the builds and their programs."""

import sys
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

import tuner
from db.store import Store
from kernels.devices.selection import find_device
from kernels.llama.building.builds import Build
from kernels.llama.building.toolkit import Cublas
from kernels.llama.cuda.workload import workload_for
from kernels.llama.synthetic import write_model
from search_spaces.catalog.cuda_gates import llama_cuda_space
from search_spaces.errors import GatetuneError, InputError
from search_spaces.models.dimensions import Dimensions
from search_spaces.models.scenarios import MICRO_BATCHES
from search_spaces.models.workloads import load_models
from tests.stand_ins.nvidia import Card, install_cupy, install_driver, install_opencl
from tests.stand_ins.remote import write_program
from tests.stand_ins.scripted import DEVICE_AND_SOURCE, CudaLike, cuda_like_time, memory_store, run
from tests.stand_ins.toolchain import write_tree
from tuner.deciding import whole_models
from tuner.deciding.decide import decide
from tuner.deciding.propose import Proposer
from tuner.tuning.exclusive_use import sole_use
from tuner.verifying import api, model_timer, verifier
from tuner.verifying.launch_check import expectations
from tuner.verifying.model_tests import Serving

pytestmark = pytest.mark.slow

TINY = Dimensions(layers=1, width=256, heads=2, kv_heads=2, head_size=128, ffn=256, vocabulary=8)
# It fails on a model for which there is a file fail-MODEL, with that file's text. Only batch 2 differs between builds.
BENCH = """#!{python} -SE
import json, os, sys
commands = [dict(zip(words[::2], words[1::2])) for words in map(str.split, " ".join(sys.argv[1:]).split(" -- "))]
model = os.path.basename(commands[0]["-m"])
assert os.path.isfile(commands[0]["-m"])
print(model, len(commands), file=open({folder!r} + "/runs", "a"))
if os.path.exists({folder!r} + "/fail-" + model):
    sys.exit(open({folder!r} + "/fail-" + model).read())
turn = len(open({folder!r} + "/runs").readlines())
for flags in commands:
    batch = int(flags["-p"] if "-embd" in flags else flags["-ub"])
    ns = {ns} if batch == 2 else 1000
    if batch == 2 and os.path.exists({folder!r} + "/noisy"):
        ns *= [0.8, 1.2][turn % 2]
    if ns == 1100 and os.path.exists({folder!r} + "/quick-" + model):
        ns = 900
    if batch == 2 and {ns} == 1000 and turn <= 4 and os.path.exists({folder!r} + "/busy"):
        ns = 1200
    record = {{"backends": "CUDA", "gpu_info": "H100", "n_prompt": int(flags["-p"]), "n_gen": int(flags["-n"])}}
    print(json.dumps(record | {{"n_ubatch": int(flags["-ub"]), "samples_ns": [ns] * 3}}))
"""
LOGITS = """#!{python} -SE
import struct, sys
print(sys.argv[1], file=open({folder!r} + "/logits-of", "a"))
tests = [list(map(int, each.split(",")[1:3])) for each in sys.argv[4:]]
open("logits", "wb").write(struct.pack("f", 1) * sum(steps * outputs for steps, outputs in tests))
print(0)
"""
SLOTS = """#!/bin/sh
echo '{"tg": 24, "pl": 4, "t_tg": 0.5}'
"""


@cache
def small_run():
    space = replace(llama_cuda_space(), options={"geometry": ((2, 4),)})
    workload = workload_for(space, ["Q4_0", "Q4_K"], load_models(["Llama-3.2-1B"]))
    workload = tuple(use for use in workload if use.case.batch == 2 and use.case.op == "glu")
    store = memory_store()
    device_and_source = replace(DEVICE_AND_SOURCE, device="NVIDIA H100", kernels="llama.cpp", backend="llama-cuda")
    table = run(CudaLike(space, cuda_like_time), store, workload, device_and_source=device_and_source)
    return store.stored_run(1), table


@pytest.fixture
def card(tmp_path, monkeypatch):
    card = Card(1)
    install_driver(monkeypatch, card)
    install_cupy(monkeypatch, card)
    install_opencl(monkeypatch, card)
    monkeypatch.setenv("GATETUNE_CACHE", str(tmp_path / "my cache"))
    monkeypatch.setenv("GATETUNE_LOCKS", str(tmp_path / "locks"))
    with Store() as store:
        store.add_stored_run("key", *small_run())

    def built(name, ns):
        fields = {"python": sys.executable, "folder": str(tmp_path), "ns": ns}
        write_program(tmp_path / name / "gatetune-bench", BENCH.format(**fields))
        write_program(tmp_path / name / "gatetune-logits", LOGITS.format(**fields))
        write_program(tmp_path / name / "llama-batched-bench", SLOTS)
        return lambda *_: Build(tmp_path / name, SimpleNamespace(gates=()))

    def launches(self, cases):
        stored, table = small_run()
        checks = CudaLike(stored.space, cuda_like_time)
        return expectations(table, stored.space, cases, lambda case, variant: checks.check(variant, case))

    monkeypatch.setattr(verifier.ModelBuilds, "default", built("default build", 1100))
    monkeypatch.setattr(verifier.ModelBuilds, "patched", built("patched build", 1000))
    monkeypatch.setattr(verifier.Verifier, "_confirm_launches", launches)
    monkeypatch.setattr(verifier.synthetic, "write_model", lambda path, *_: path.touch())
    monkeypatch.setattr(Cublas, "find", lambda: Cublas((tmp_path / "libcublas.so",)))
    for module in (api, verifier):
        monkeypatch.setattr(module, "supported_types", lambda tree: ["Q4_0", "Q4_K"])
    monkeypatch.setattr(verifier.cuda_job, "types_without_mmq", lambda *_: ())
    for module, name in (
        (verifier, "patched_files"),
        (verifier, "confirm_states"),
        (api, "require_same_kernels"),
    ):
        monkeypatch.setattr(module, name, lambda *_: None)
    write_tree(tmp_path / "llama.cpp")
    return card


def verify(tmp_path, **options):
    return tuner.verify("cuda:0", source=str(tmp_path / "llama.cpp"), **{"models": "Llama-3.2-1B"} | options)


def runs(tmp_path):
    return (tmp_path / "runs").read_text().splitlines()


def listening():
    said, listener = [], tuner.Listener()
    listener.say = said.append
    return said, listener


def test_a_clear_gain_is_verified_after_one_block_of_turns_and_is_not_timed_again(card, tmp_path):
    table = verify(tmp_path)
    assert table.changed and all(rule.verified for rule in table.changed)
    assert len(runs(tmp_path)) == 2 * 4
    assert verify(tmp_path) == table
    assert len(runs(tmp_path)) == 2 * 4


def test_complete_builds_get_every_changed_test_but_only_the_quick_controls(card, tmp_path):
    def tests_of(is_complete):
        request = api.Request(
            card=find_device("cuda:0"), source=tmp_path / "llama.cpp", models=load_models(["Llama-3.2-1B"]),
            types=["Q4_K"], serving=Serving(), budget_s=None, fresh=True, listener=tuner.Listener(),
            is_complete=is_complete,
        )  # fmt: skip
        with Store() as store:
            (result,) = api.run_request(store, request).whole_models
        return {(each.test, each.batch, each.depth): each.control for each in result.speedups}

    usual, fewer = tests_of(False), tests_of(True)
    left_out = usual.keys() - fewer.keys()
    assert left_out == {("slots", 4, 0), ("generation", 1, 4096), *(("prompt", batch, 0) for batch in MICRO_BATCHES)}
    assert all(usual[test] for test in left_out) and set(fewer.values()) == {False, True}


def test_a_joint_table_loses_the_rules_that_slow_a_model_and_is_proposed_only_once(card, tmp_path, monkeypatch):
    stored, _ = small_run()
    other = replace(stored, device_and_source=replace(stored.device_and_source, device="NVIDIA H200"))
    with Store() as store:
        store.add_stored_run("other", other, decide(other))
    (tmp_path / "quick-Llama-3.2-1B-Q4_K.gguf").touch()
    cards_proposed_for, propose = [], Proposer.propose

    def counted(proposer):
        cards_proposed_for.append(len({each.card for each in proposer.simulation.prediction.model_scenarios}))
        return propose(proposer)

    monkeypatch.setattr(Proposer, "propose", counted)
    table = verify(tmp_path, joint_with="h200")
    assert cards_proposed_for.count(2) == len(["Q4_0", "Q4_K"])
    assert {rule.type for rule in decide(stored, other).changed} == {"Q4_0", "Q4_K"}
    assert {rule.type for rule in table.changed} == {"Q4_0"}
    with Store() as store:
        assert table == decide(store.stored_run(1), other)


def test_a_slowdown_gets_a_second_block_whatever_the_budget_before_its_rules_go(card, tmp_path):
    (tmp_path / "quick-Llama-3.2-1B-Q4_K.gguf").touch()
    table = verify(tmp_path, types="Q4_K", budget_s=1e-3)
    assert len(runs(tmp_path)) == 2 * 4
    assert {rule.type for rule in table.changed} == {"Q4_0"}


def test_a_slowdown_that_later_blocks_do_not_show_withdraws_nothing(card, tmp_path):
    (tmp_path / "busy").touch()
    assert changed_values(verify(tmp_path, types="Q4_0")) == changed_values(small_run()[1])
    assert len(runs(tmp_path)) == 3 * 4


def test_an_unconfirmed_slowdown_withdraws_its_rules_until_its_model_is_timed_again(card, tmp_path, monkeypatch):
    (tmp_path / "busy").touch()
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(whole_models, "_CONFIRMING_TURNS", 4)
        assert {rule.type for rule in verify(tmp_path, types="Q4_0").changed} == {"Q4_K"}
    other_model = verify(tmp_path, types="Q4_K")
    assert {(rule.type, rule.verified) for rule in other_model.changed} == {("Q4_K", True)}
    assert changed_values(verify(tmp_path, types="Q4_0")) == changed_values(small_run()[1])
    assert changed_values(tuner.load_table("h100")) == changed_values(small_run()[1])
    assert sum("Q4_0" in line for line in runs(tmp_path)) == 3 * 4


def test_a_run_that_was_stored_before_a_gate_was_added_verifies(card, tmp_path):
    stored, _ = small_run()
    cases = {use.case for use in stored.workload}
    choices = [gate for gate in stored.space.gates if gate.kind == "choice"]
    added = [gate.name for gate in choices if not any(stored.space.reaches(gate, c.op) for c in cases)]
    older = replace(stored, space=replace(stored.space.without(dict.fromkeys(added, "")), skipped={}))
    with Store(tmp_path / "older.db") as store:
        store.add_stored_run("key", older, decide(older))
    table = verify(tmp_path, db=tmp_path / "older.db")
    assert added and not {gate.name for gate in table.gates} & set(added)
    assert table.changed and all(rule.verified for rule in table.changed)
    expected = expectations(table, older.space, cases, lambda case, variant: older.checks[case, variant], older.checks)
    assert any(each.gates for each in expected.values())
    assert changed_values(decide(older, stored)) == changed_values(decide(stored, older)) != []


def changed_values(table):
    return [(rule.gate, rule.type, rule.value) for rule in table.changed]


def test_every_prompt_is_a_whole_number_of_batches_and_every_model_has_a_control(card, tmp_path):
    (result,) = verify(tmp_path, types="Q4_0").whole_models
    prompts = [each for each in result.speedups if each.test == "prompt"]
    assert [each.batch for each in prompts] == [*range(1, 9), 16, 32, 64, 128, 256, 512, 1024, 2048]
    assert all(each.tokens % each.batch == 0 for each in prompts)
    assert {(each.test, each.depth) for each in result.speedups} >= {("generation", 4096), ("slots", 0)}
    assert prompts[-1].control


def test_an_open_test_gets_more_turns_up_to_a_limit_and_stays_unverified(card, tmp_path):
    (tmp_path / "noisy").touch()
    table = verify(tmp_path, types="Q4_0")
    assert len(runs(tmp_path)) == 12
    assert table.changed and not any(rule.verified for rule in table.changed)


def test_a_budget_stops_after_the_first_block_and_the_next_call_goes_on(card, tmp_path):
    (tmp_path / "noisy").touch()
    said, listener = listening()
    assert [each.quant for each in verify(tmp_path, budget_s=1e-3, listener=listener).whole_models] == ["Q4_0"]
    assert len(runs(tmp_path)) == 4
    assert "Llama-3.2-1B Q4_0, Llama-3.2-1B Q4_K. Run verify again" in said[-1]
    assert [each.quant for each in verify(tmp_path).whole_models] == ["Q4_0", "Q4_K"]
    assert sum("Q4_0" in line for line in runs(tmp_path)) == 12
    with pytest.raises(InputError, match="leaves no time"):
        verify(tmp_path, budget_s=0)


def test_logits_are_compared_on_the_users_own_file(card, tmp_path):
    path = tmp_path / "mine.gguf"
    write_model(path, TINY, "Q4_0")
    verify(tmp_path, models=path)
    assert (tmp_path / "logits-of").read_text().splitlines() == [str(path)] * 2


def test_another_file_of_the_same_name_is_verified_anew(card, tmp_path):
    for layers in (1, 2):
        write_model(tmp_path / "mine.gguf", replace(TINY, layers=layers), "Q4_0")
        verify(tmp_path, models=tmp_path / "mine.gguf")
    assert len(runs(tmp_path)) == 2 * 4


def test_with_no_budget_open_tests_give_way_to_models_that_have_not_begun(card, tmp_path, monkeypatch):
    (tmp_path / "noisy").touch()
    monkeypatch.setattr(model_timer, "_USUAL_TIME_S", 1e-3)
    said, listener = listening()
    assert [each.quant for each in verify(tmp_path, listener=listener).whole_models] == ["Q4_0", "Q4_K"]
    assert len(runs(tmp_path)) == 2 * 4
    assert "Run verify again" in said[-1]


def test_the_default_models_stop_at_the_time_limit_and_the_next_call_goes_on(card, tmp_path, monkeypatch):
    monkeypatch.setattr(model_timer, "_DEFAULT_MODELS_S", 1e-9)
    said, listener = listening()
    counts = [len(verify(tmp_path, models=(), listener=listener).whole_models) for _ in range(2)]
    assert counts == [1, 2] and "Run verify again" in said[-1]


def test_a_verify_that_fails_keeps_its_finished_models_and_resumes(card, tmp_path):
    fault = tmp_path / "fail-Llama-3.2-1B-Q4_K.gguf"
    for log, message in [
        ("cudaMalloc failed: out of memory", "too little memory .*; close other programs"),
        ("CUDA error: unspecified launch failure", r"gatetune-bench failed \(CUDA error: unspec.*same command again"),
    ]:
        fault.write_text(log)
        with pytest.raises(GatetuneError, match=message):
            verify(tmp_path)
        assert list((tmp_path / "my cache/models").iterdir()) == []
    fault.unlink()
    assert [each.quant for each in verify(tmp_path).whole_models] == ["Q4_0", "Q4_K"]
    assert (tmp_path / "runs").read_text().count("Q4_0") == 4


def test_verify_refuses_a_held_card_and_reports_a_busy_one(card, tmp_path):
    with sole_use("opencl:0"), pytest.raises(GatetuneError, match="another gatetune is timing cuda:0"):
        verify(tmp_path)
    card.pids, (said, listener) = [1 << 23], listening()
    assert [each.quant for each in verify(tmp_path, types="Q4_K", listener=listener).whole_models] == ["Q4_K"]
    assert said[0].startswith("Another program is using cuda:0 (1 other process)")
