"""`optimize` on a CUDA card, with stand-ins for the card, the tune, the builds and `verify`."""

import subprocess
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import tuner
from kernels.llama.building.toolkit import Cublas
from kernels.llama.source import Tree
from search_spaces.catalog.cuda_gates import llama_cuda_space
from search_spaces.models.workloads import in_mix, load_model
from search_spaces.records.optimization import Usage
from tests.stand_ins.nvidia import Card, install_cupy, install_driver, install_opencl
from tests.stand_ins.serving import ScriptedServers, prompts_gain_with, server_build
from tests.stand_ins.tables import changed, cuda_table
from tuner.optimizing import gates
from tuner.optimizing.gate_choice import choose_gates
from tuner.verifying.verified_models import QuantizedModel

pytestmark = pytest.mark.usefixtures("studies_in_memory")

TUNED = cuda_table([changed("mmvq_max_batch", "Q4_K", 3, 8), changed("mmvq_max_batch", "Q2_K", 3, 8)])


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Returns the stand-ins' state: what `verify` leaves of the table, and what it was asked."""
    for install in (install_driver, install_cupy, install_opencl):
        install(monkeypatch, Card(1))
    state = SimpleNamespace(verified=TUNED, requests=[])

    def run_request(store, request):
        state.requests.append(request)
        return replace(state.verified, whole_models=(SimpleNamespace(model=request.models[0].name),))

    def built(name):
        folder = server_build(tmp_path / name, gpu_mib=81000, label=name).parent
        return lambda *_: SimpleNamespace(folder=folder)

    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/libcublas.so.13").touch()
    monkeypatch.setattr(Cublas, "find", lambda: Cublas((tmp_path / "site-packages/libcublas.so.13",)))
    monkeypatch.setattr(gates.ModelBuilds, "default", built("shipped"))
    monkeypatch.setattr(gates.ModelBuilds, "patched", built("patched"))
    monkeypatch.setattr(gates.verifying, "run_request", run_request)
    monkeypatch.setattr(gates.Request, "require_disk", lambda *_: None)
    for name, stand_in in {
        "nvcc_version": lambda arch: "13.0",
        "open_tree": lambda *_: Tree(tmp_path),
        "supported_types": lambda tree: ["Q2_K", "Q4_K"],
        "_tuned": lambda *_: (TUNED, ["Some gates: they were not tuned."]),
        "patched_files": lambda tree, tables: [rule.type for rule in tables[0].changed],
        "unified_diff": lambda tree, types: f"a patch for {types}",
    }.items():
        monkeypatch.setattr(gates, name, stand_in)
    return state


def started_build(folder):
    return subprocess.check_output([folder / "run.sh"], cwd="/", text=True).split("\0")[0]


def test_the_folder_gets_the_verified_build_with_the_rules_for_the_models_own_types(steps, model, folder, monkeypatch):
    def speed(build, choice, scenario):
        return (1.15 if build == "patched" else 1) * (
            1.5 if choice.get("-ub") == "2048" and not scenario.generated else 1
        )

    ScriptedServers(speed).install(monkeypatch)
    result = tuner.optimize(model, folder, device="cuda:0", slots=4, budget_s=600)
    (request,) = steps.requests
    assert (request.is_complete, request.serving.slots, request.models[0].path) == (True, 4, model)
    prompt = result.speeds[2]
    assert [round(each.value, 2) for each in (prompt.from_gates, prompt.from_options)] == [1.15, 1.5]
    assert (folder / "gates.patch").read_text() == "a patch for ['Q4_K']"
    assert "Some gates: they were not tuned." in result.left_alone
    assert started_build(folder) == "patched" and (folder / "bin/libcublas.so.13").exists()


@pytest.mark.parametrize(
    ("verified", "patched_speed", "budget_s", "reason"),
    [
        (cuda_table([]), 1.2, 600, "the whole model ran slower"),
        (TUNED, 0.9, 600, "with their patch"),
        (TUNED, 1.2, 150, "needs a --budget of at least"),
    ],
    ids=["withdrawn", "slower as a server", "no time"],
)
def test_gates_that_were_not_shown_to_gain_are_left_out(
    steps, model, folder, monkeypatch, verified, patched_speed, budget_s, reason
):
    steps.verified = verified
    ScriptedServers(lambda build, choice, scenario: patched_speed if build == "patched" else 1).install(monkeypatch)
    result = tuner.optimize(model, folder, device="cuda:0", budget_s=budget_s)
    assert not result.rules and reason in " ".join(result.left_alone)
    assert started_build(folder) == "shipped" and not (folder / "gates.patch").exists()


def test_with_no_budget_the_options_of_a_model_on_the_card_take_18_timings(steps, model, folder, monkeypatch):
    gain = prompts_gain_with("-ub", "2048", 1.5)
    servers = ScriptedServers(lambda build, *more: gain(build, *more) * (1.1 if build == "patched" else 1), timing_s=7)
    servers.install(monkeypatch)
    result = tuner.optimize(model, folder, device="cuda:0", slots=4)
    assert result.options == {"-ub": "2048"} and result.rules
    assert result.rounds >= 4 and len(servers.timed) <= 18


@pytest.mark.parametrize(
    ("name", "slots", "draft", "further"),
    [
        ("Llama-3.1-8B", 4, None, set()),
        ("Llama-3.1-8B", 16, None, {"mmq_occupancy"}),
        ("Llama-3.1-8B", 1, "draft.gguf", {"mmq_occupancy"}),
        ("Qwen3.5-9B", None, None, {"gdn_mma"}),
        ("Qwen3-30B-A3B", 1, None, {"mmq_occupancy", "moe_mmvq_max_batch", "fuse_topk_moe"}),
    ],
)
def test_only_the_gates_that_the_usage_reaches_are_tuned(name, slots, draft, further):
    file = QuantizedModel.of_file(in_mix(load_model(name), "Q4_K_M"), ["Q4_K", "Q6_K"])
    usage = Usage(model=Path("model.gguf"), slots=slots, context=None, kv_type=None, draft=draft)
    space = llama_cuda_space()
    optional = {"mmq_occupancy", "moe_mmvq_max_batch", "fuse_topk_moe", "gdn_mma"}
    names, notes = choose_gates(space, [file], usage, 600)
    assert set(names) == set(space.by_name) - optional | further and not notes


@pytest.mark.parametrize("budget_s", [None, 599])
def test_flash_attentions_gates_wait_for_a_large_budget_and_the_report_says_so(budget_s):
    file = QuantizedModel.of_file(in_mix(load_model("Qwen3.5-9B"), "Q4_K_M"), ["Q4_K", "Q6_K"])
    usage = Usage(model=Path("model.gguf"), slots=4, context=None, kv_type=None, draft=None)
    every, fewer = (choose_gates(llama_cuda_space(), [file], usage, seconds) for seconds in (600, budget_s))
    assert set(every.gates) - set(fewer.gates) == {"fattn_kernel", "fattn_whole_tiles"}
    assert "--budget of 600 s" in fewer.notes[0]


@pytest.mark.parametrize("weight_type", ["MXFP4", "NVFP4"])
def test_the_cutoffs_that_would_cost_a_type_its_accuracy_stay_fixed(weight_type):
    lossy = ("mmvq_max_batch", "moe_mmvq_max_batch")
    space = replace(llama_cuda_space(), fixed_by_type={weight_type: lossy})
    model = load_model("gpt-oss-20b")
    file = QuantizedModel(model, weight_type, (weight_type,), model.dimensions)
    usage = Usage(model=Path("model.gguf"), slots=4, context=None, kv_type=None, draft=None)
    assert set(lossy) <= set(space.only(choose_gates(space, [file], usage, None).gates).for_type(weight_type).fixed)
