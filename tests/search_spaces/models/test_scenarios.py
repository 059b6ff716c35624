import pytest

from search_spaces.models.scenarios import Generation, Prompt, Slots, Speculation, SpeculativeStep
from search_spaces.models.workloads import Model, load_model, uses_of
from search_spaces.records.verification import ModelTest
from search_spaces.work import Case


@pytest.mark.parametrize(
    ("scenario", "command"),
    [
        (Generation(), "llama-bench -p 0 -n 24 -ub 8 -r 3"),
        (Generation(depth=8192, kv_type="Q8_0"), "llama-bench -p 0 -n 24 -ub 512 -r 3 -d 8192 -ctk q8_0 -ctv q8_0"),
        (Prompt(1), "llama-bench -p 16 -n 0 -ub 1 -r 3"),
        (Prompt(32), "llama-bench -p 2048 -n 0 -ub 32 -r 1"),
        (Prompt(200), "llama-bench -p 2000 -n 0 -ub 200 -r 3"),
        (Prompt(512), "llama-bench -p 2048 -n 0 -ub 512 -r 3"),
        (Prompt(4096), "llama-bench -p 4096 -n 0 -ub 4096 -r 3 -b 4096"),
        (SpeculativeStep(5), "llama-bench -p 5 -n 0 -ub 32 -embd 1 -r 15"),
        (SpeculativeStep(48), "llama-bench -p 48 -n 0 -ub 48 -embd 1 -r 15"),
        (SpeculativeStep(2, depth=8192), "llama-bench -p 2 -n 0 -ub 512 -r 7 -d 8192"),
        (Speculation(4), "llama-server --spec-draft-n-max 3 --spec-synth-len 2.8 --spec-draft-p-min 0 -np 1 -c 512"),
        (Slots(4), "llama-batched-bench -npl 4,4,4 -ntg 24 -npp 1 -c 100"),
        (Slots(4, depth=1000), "llama-batched-bench -npl 4,4,4 -ntg 24 -npp 1000 -c 4096"),
    ],
)
def test_a_scenario_gives_its_whole_model_command(scenario, command):
    assert [scenario.program, *scenario.flags()] == command.split()


def test_generation_and_speculative_steps_run_every_op_and_need_no_label():
    model = load_model("Qwen3-30B-A3B")
    assert Generation().uses(model, "Q4_K") + SpeculativeStep(3).uses(model, "Q4_K") == uses_of(model, "Q4_K", [1, 3])


def test_a_prompt_runs_every_op_but_lm_head():
    uses = Prompt(512).uses(load_model("Llama-3.1-8B"), "Q4_K")
    assert {(use.case.op, use.case.batch, use.scenario) for use in uses} == {
        (op, 512, "prompt") for op in ("matmul", "matmul_add", "glu")
    }


def test_a_scenario_sets_its_depth_and_kv_type_only_on_the_cases_that_have_them():
    matmul = Case("matmul", "Q8_0", 256, 256, 1)
    attention = Case("attention", "Q8_0", 0, 0, 1).with_dimensions(depth=0, kv_type="", head_size=128)
    uses = Slots(4, depth=8192, kv_type="Q4_0").uses(Model("mine", {matmul: 3, attention: 2}), "Q8_0")
    assert {use.case: use.per_step for use in uses} == {
        matmul._replace(batch=4): 3,
        attention.with_dimensions(batch=4, depth=8192, kv_type="Q4_0"): 2,
    }
    assert {use.scenario for use in uses} == {"slots, depth 8192, Q4_0 KV"}


@pytest.mark.parametrize(
    ("scenario", "name"), [(Prompt(1), "prompt"), (SpeculativeStep(1), "lm_head"), (Generation(), "generation")]
)
def test_a_stored_test_keeps_the_name_that_release_0_1_0_gave_its_scenario(scenario, name):
    stored = ModelTest.untimed(scenario, ())
    assert (stored.test, stored.batch, stored.scenario) == (name, 1, scenario)
