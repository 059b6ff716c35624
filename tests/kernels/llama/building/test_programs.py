"""The programs with which `verify` times a model and reads its logits, built for the CPU and really run."""

from dataclasses import replace

import numpy as np
import pytest

from kernels.llama import synthetic
from kernels.llama.building import model_builds
from kernels.llama.building.build_directory import BuildDirectory
from kernels.llama.building.programs import LogitsTest, Programs
from kernels.llama.source import PINNED, release_tree
from kernels.system.folders import cache_folder
from search_spaces.models.scenarios import Generation, Prompt, Slots, Speculation, SpeculativeStep
from tests.stand_ins.small_models import shrunk
from tuner.verifying.logits_check import compare_logits

pytestmark = pytest.mark.matrix


@pytest.fixture(scope="module")
def programs():
    directory = BuildDirectory(cache_folder("work", "test-programs"), lambda done, total: None)
    directory.lay_out(release_tree(PINNED, print), model_builds._PARTS, {})
    parts = dict.fromkeys(("GATETUNE_PROGRAMS", "LLAMA_BUILD_COMMON", "LLAMA_BUILD_TOOLS", "LLAMA_BUILD_SERVER"), "ON")
    directory.configure(parts | model_builds._OFFLINE | {"CMAKE_CXX_FLAGS_RELEASE": "-O0 -DNDEBUG"})
    directory.make("ggml-cpu", "gatetune-bench", "gatetune-logits", "llama-batched-bench", "llama-server")
    return Programs(directory.output, {}, flash_attention=True)


def written(path, model):
    synthetic.write_model(path, model, model.mix or "Q4_K_M")
    return path


def test_every_kind_of_scenario_is_timed(programs, tmp_path):
    model = shrunk("Llama-3.2-1B")
    path, draft = written(tmp_path / "a, b.gguf", model), written(tmp_path / "d.gguf", replace(model, layers=1))
    scenarios = [Prompt(3), Generation(depth=64, kv_type="Q8_0"), SpeculativeStep(2), Slots(3), Speculation(4)]
    records = programs.time(path, draft, scenarios)
    assert [(each["n_prompt"], each["n_gen"]) for each in records] == [(48, 0), (0, 24), (2, 0), (0, 72), (0, 96)]
    assert all(len(each["samples_ns"]) >= 2 and min(each["samples_ns"]) > 0 for each in records)


@pytest.mark.parametrize(
    "name", ["Qwen3-0.6B", "Llama-3.2-1B", "Qwen3-30B-A3B", "Qwen3.5-0.8B", "Gemma-4-E4B", "gpt-oss-20b"]
)
def test_a_token_has_the_same_logits_at_every_batch(programs, tmp_path, name):
    path = written(tmp_path / "m.gguf", shrunk(name))
    tests = [LogitsTest.of(each) for each in (Prompt(1), Prompt(8), Prompt(64), Generation(depth=16))]
    logits, experts = programs.logits(path, tests)
    assert (experts > 0) == (shrunk(name).experts > 0)
    assert compare_logits(name, logits, logits, has_experts=experts > 0) == 0
    for test, rows in ((tests[0], slice(0, 4)), (tests[3], slice(16, 20))):
        reference = logits[tests[1]][rows]
        assert np.median(np.linalg.norm(logits[test] - reference, axis=1) / np.linalg.norm(reference, axis=1)) < 0.1
