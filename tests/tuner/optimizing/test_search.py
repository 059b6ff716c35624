"""What `optimize` chooses, on scripted timings."""

import json
import os
import subprocess

import pytest

import tuner
from tests.stand_ins.serving import GIB, HELP, ScriptedServers, prompts_gain_with, server_build, sparse_model

pytestmark = pytest.mark.usefixtures("studies_in_memory")


def test_the_launcher_gets_the_option_that_gains_and_passes_its_arguments_on(optimize, model, folder, monkeypatch):
    servers = ScriptedServers(prompts_gain_with("-ub", "2048", 2.0)).install(monkeypatch)
    result = optimize(slots=4, context=32768, kv_type="Q8_0", budget_s=300)

    assert result.options == {"-ub": "2048"}
    assert [round(each.gain.value, 1) for each in result.speeds] == [1, 1, 2, 2, 1]
    assert all(each.from_options == each.gain and each.from_gates is None for each in result.speeds)
    assert result.extra_memory == {"host": 384 << 20}
    # A quantized cache needs flash attention, so turning that off is not tried.
    assert not any("-fa" in choice or "-ctk" in choice for _, choice, _ in servers.timed)

    started = subprocess.check_output([folder / "run.sh", "--port", "it's 1"], cwd="/", text=True).split("\0")[2:-1]
    flags = ["-m", str(model), "-c", "32768", "-np", "4", "-ctk", "q8_0", "-ctv", "q8_0", "-ub", "2048"]
    assert started == [*flags, "--host", "127.0.0.1", "--port", "it's 1"]
    assert json.loads((folder / "options.json").read_text())["flags"] == started[:-2]
    report = (folder / "report.md").read_text()
    assert len(report.splitlines()) <= 30
    assert "+384 MiB of host memory" in report and "| Prompt of 2048 tokens" in report and r"\$model" in report
    assert sorted(path.name for path in folder.glob("[!.]*")) == ["options.json", "report.md", "run.sh"]


def test_the_best_value_of_each_option_is_found_and_threads_for_prompts_stay_as_they_were(optimize, monkeypatch):
    def speed(build, choice, scenario):
        if scenario.generated:
            return 1.3 if choice.get("-t") == "4" else 1
        return {"1024": 1.2, "2048": 1.5}.get(choice.get("-ub"), 1) * (1 if choice.get("-tb", "8") == "8" else 0.7)

    ScriptedServers(speed).install(monkeypatch)
    assert optimize(budget_s=500).options == {"-t": "4", "-tb": "8", "-ub": "2048"}


@pytest.mark.parametrize(
    ("is_on_request", "own", "is_chosen"),
    [(True, {}, True), (False, {}, False), (True, {"GLIBC_TUNABLES": "a"}, False)],
)
def test_huge_pages_go_into_the_launchers_variables_where_they_are_ours_to_ask_for(
    optimize, folder, monkeypatch, is_on_request, own, is_chosen
):
    name, value = "GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"
    ScriptedServers(prompts_gain_with(name, value, 1.3), has_huge_pages_on_request=is_on_request).install(monkeypatch)
    monkeypatch.setattr(os, "environ", {key: text for key, text in os.environ.items() if key != name} | own)
    result = optimize()
    assert result.options == result.env == ({name: value} if is_chosen else {})
    assert name not in result.flags and value not in result.flags
    assert (f"export {name}={value}\n" in (folder / "run.sh").read_text()) == is_chosen
    assert (f"Options: `{name}={value}`" in (folder / "report.md").read_text()) == is_chosen


@pytest.mark.parametrize(("gpu_gib", "flag"), [(24, "--cache-ram"), (24, "--other"), (0, "--cache-ram")])
def test_the_prompt_cache_stays_on_and_is_named_where_it_costs_time(
    model, folder, tmp_path, monkeypatch, gpu_gib, flag
):
    servers = ScriptedServers(device_bytes=lambda choice: (gpu_gib * GIB // 2, gpu_gib * GIB // 6)).install(monkeypatch)
    build = server_build(tmp_path / "bin", gpu_mib=gpu_gib << 10, help=f"{HELP}{flag} N\n")
    result = tuner.optimize(model, folder, llama_bench=build)
    assert not any(flag in choice for _, choice, _ in servers.timed)
    assert any("--cache-ram 0" in each for each in result.left_alone) == ((gpu_gib, flag) == (24, "--cache-ram"))


def test_noise_alone_changes_nothing_and_the_report_says_so(optimize, folder, monkeypatch):
    ScriptedServers(noise=0.1).install(monkeypatch)
    result = optimize()
    assert result.options == {}
    assert all(each.after == each.before and each.gain is None for each in result.speeds)
    assert "Nothing gained" in (folder / "report.md").read_text()
    assert subprocess.run([folder / "run.sh"], capture_output=True).returncode == 0


def test_an_option_that_slows_one_scenario_is_refused_whatever_it_gains(optimize, monkeypatch):
    def speed(build, choice, scenario):
        return 1 if "-ub" not in choice else 0.95 if scenario.at_once > 1 else 2

    ScriptedServers(speed).install(monkeypatch)
    result = optimize(slots=4)
    assert result.options == {}
    assert any("generation, 4 requests at once ran at 0.95 times its speed" in each for each in result.left_alone)


def test_options_that_run_out_of_memory_are_ineligible(model, folder, tmp_path, monkeypatch):
    def speed(build, choice, scenario):
        size = int(choice.get("-ub", 512))
        return "cudaMalloc failed: out of memory" if size == 4096 else 1 if scenario.generated else size / 512

    def device_bytes(choice):
        return (24 * GIB - (100 << 20) if choice.get("-ub") == "2048" else 14 * GIB), 4 * GIB

    servers = ScriptedServers(speed, device_bytes=device_bytes).install(monkeypatch)
    result = tuner.optimize(model, folder, llama_bench=server_build(tmp_path / "bin", gpu_mib=24 << 10), budget_s=300)
    assert result.options == {"-ub": "1024"}
    (note,) = [each for each in result.left_alone if each.startswith("Ineligible")]
    assert "-ub 2048 (it leaves too little GPU memory free)" in note and "(it ran out of memory)" in note
    assert not any("-t" in choice for _, choice, _ in servers.timed)


def test_a_server_whose_buffers_cannot_fit_is_never_started(optimize, monkeypatch):
    servers = ScriptedServers(host_bytes=23 * GIB).install(monkeypatch)
    result = optimize(context=131072)
    assert not any(choice.get("-fa") == "off" for _, choice, _ in servers.timed)
    assert any("-fa off (it would need 28.6 GiB of memory)" in each for each in result.left_alone)


def test_the_fewest_expert_layers_that_fit_stay_on_the_cpu(folder, tmp_path, monkeypatch):
    # A layer's experts take 756 MiB, and the card has room for those of 18 layers.
    def device_bytes(choice):
        weights = (1002 + 756 * (32 - int(choice.get("-ncmoe", 0)))) << 20
        return weights + GIB, weights

    def speed(build, choice, scenario):
        if device_bytes(choice)[0] > 16400 << 20:
            return "failed to allocate CUDA0 buffer"
        return 32 / int(choice["-ncmoe"]) * (1.1 if "-fcd" in choice else 1)

    ScriptedServers(speed, device_bytes=device_bytes).install(monkeypatch)
    build = server_build(tmp_path / "bin", gpu_mib=16500, help=f"{HELP}-fcd, --fused-cross-device\n")
    result = tuner.optimize(sparse_model(tmp_path / "moe.gguf", experts=8), folder, llama_bench=build, budget_s=400)
    assert result.options == {"-ncmoe": "14", "-fcd": ""}
    assert result.flags[-3:] == ("-ncmoe", "14", "-fcd")


def test_a_draft_model_is_switched_on_and_its_length_is_tuned(optimize, tmp_path, monkeypatch):
    ScriptedServers(lambda build, choice, _: 1.2 if choice.get("--spec-draft-n-max") == "6" else 1).install(monkeypatch)
    draft = sparse_model(tmp_path / "draft.gguf", layers=1)
    flags = ("-md", str(draft), "--spec-type", "draft-simple", "--spec-draft-n-max", "6")
    assert optimize(draft=draft).flags[-6:] == flags


@pytest.mark.parametrize("budget_s", [1, 8, 20, 45, 70, 200])
def test_a_run_keeps_its_budget_and_always_writes_a_launcher(budget_s, optimize, folder, monkeypatch):
    servers = ScriptedServers(prompts_gain_with("-t", "4", 2.0)).install(monkeypatch)
    result = optimize(budget_s=budget_s)
    assert servers.now <= 1.2 * budget_s
    assert (folder / "run.sh").exists()
    assert bool(result.speeds) == (budget_s >= 45)
    assert ("the budget was too short" in (folder / "report.md").read_text()) == (not result.speeds)
