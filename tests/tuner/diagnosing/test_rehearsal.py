"""`gatetune doctor --device`, on scripted benches, on the CPU's OpenCL runtime and on a stand-in phone."""

import pytest

from kernels.llama.cuda.job import Plan
from kernels.system.child import KernelError
from search_spaces.catalog.cuda_gates import llama_cuda_space
from search_spaces.models.workloads import load_models
from search_spaces.records.results import Check
from search_spaces.work import DEFAULT
from tests.stand_ins.remote import llama_bench, phone
from tests.stand_ins.scripted import ScriptedBench, job_for, one_gate
from tuner.diagnosing.rehearsal import rehearse, rehearse_gates
from tuner.progress import Listener


class Ignoring(ScriptedBench):
    def running(self, variant, case):
        return super().running(DEFAULT, case)


class Crashing(ScriptedBench):
    def check(self, variant, case):
        if variant.settings:
            raise KernelError("crashed", "an illegal address")
        return super().check(variant, case)


class Unpredicted(ScriptedBench):
    def check(self, variant, case):
        return Check("ok", "only", "another kernel") if variant.is_default else super().check(variant, case)


@pytest.mark.parametrize(
    ("bench", "state", "told"),
    [
        (ScriptedBench(one_gate()), "ok", "b on "),
        (ScriptedBench(one_gate(), faults={"only kernel=b": "wrong"}), "fault", "wrong"),
        (Ignoring(one_gate()), "fault", "no value of kernel changed what was launched"),
        (Crashing(one_gate()), "fault", "crashed, an illegal address"),
        (Unpredicted(one_gate()), "fault", "the default launches another kernel"),
        (ScriptedBench(one_gate(ops=("glu",))), "untried", "no case"),
    ],
)
def test_a_gate_passes_only_if_another_value_is_right_and_launches_something_else(bench, state, told):
    *_, finding = rehearse_gates(job_for(bench), bench, Listener())
    assert (finding.what, finding.state) == ("kernel", state) and told in finding.detail
    assert bool(bench.timed) == (state == "ok")


def test_every_cuda_gate_is_rehearsed_even_if_no_default_cutoff_leads_to_its_kernel():
    bench = ScriptedBench(llama_cuda_space())
    workload = Plan.of(bench.space, ["Q4_0"], load_models(["Qwen3.5-35B-A3B"])).workload
    _, *findings = rehearse_gates(job_for(bench, workload), bench, Listener())
    assert len(findings) == len(bench.space.groups) and {each.state for each in findings} == {"ok"}
    details = {each.what: each.detail for each in findings}
    assert "launches cublas cublas_f32_output=true, not cublas;" in details["cublas_f32_output"]


def test_a_device_that_is_not_there_is_a_fault():
    (finding,) = rehearse("opencl:99", None, (), None, Listener())
    assert finding.state == "fault" and "opencl:99 was not found" in finding.detail


@pytest.mark.slow
def test_a_phones_switches_are_each_run_once(tmp_path, monkeypatch):
    phone(tmp_path, monkeypatch)
    program = llama_bench(tmp_path, ["Q4K_GEMV_WIDE", "FUSE_MM_GLU"])
    fails = "assert env.get('FUSE_MM_GLU') != '0', 'error: CL_INVALID_KERNEL'\nns = 1e7"
    program.write_text(program.read_text().replace("ns = 1e7", fails))
    states = {each.what: each.state for each in rehearse("adreno-840", None, (), program, Listener())}
    assert (states["gemv_wide.Q4_K"], states["fuse_mm_glu.Q4_K"], states["split_k.Q4_K"]) == ("ok", "fault", "missing")


@pytest.mark.matrix
def test_the_builtin_kernels_are_rehearsed_on_the_cpu(gatetune, tmp_path):
    gatetune("doctor", "--device", "opencl", "--type", "Q4_0", "--report", tmp_path / "report.txt")
    assert "ok      mmvq_max_batch: " in (tmp_path / "report.txt").read_text()
    assert not (tmp_path / "default.db").exists()
