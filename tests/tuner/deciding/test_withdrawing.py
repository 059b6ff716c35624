"""What a whole model's test says about the rules that reach it, at sizes of any dimension and on several cards."""

from dataclasses import replace
from functools import cache

import pytest

import tuner
from db import bundle
from reports.exports.markdown import markdown
from search_spaces.errors import InputError
from search_spaces.models.scenarios import MICRO_BATCHES, Generation, Prompt, Slots, Speculation
from search_spaces.space import Family, Gate, Setting, Space
from search_spaces.work import Case, Use
from tests.stand_ins.scripted import DEVICE_AND_SOURCE, ScriptedBench, memory_store, one_gate, run, uses
from tests.stand_ins.whole_models import reach, run_of, timed_test, with_runs
from tuner.deciding.decide import decide

LLAMA_CUDA = replace(DEVICE_AND_SOURCE, kernels="llama.cpp", backend="llama-cuda")
CONTROL = timed_test(Prompt(1), 1.0)
SPACE = Space(
    gates=(
        Gate(name="cutoff", kind="max", values=(63, 127, 255, 511, 4096)),
        Gate(name="kernel", values=("a", "b", "c"), per=("depth",), ops=("attention",)),
    ),
    routes=(
        Family(name="tiles", cutoff="cutoff", ops=("matmul",)),
        Family(name="library", ops=("matmul",)),
        Family(name="attention", ops=("attention",)),
    ),
    generic=(Setting(gate="cutoff", value=4096), Setting(gate="kernel", value="a")),
)


def time_of(variant, case):
    """The library wins from batch 128 on, and kernel b from depth 1024 on."""
    if case.op == "attention":
        return {"b": 80 if case.dimension("depth") >= 1024 else 120, "c": 130}.get(
            dict(variant.settings).get("kernel"), 100
        )
    return 100 if variant.family == "tiles" else 70 if case.batch >= 128 else 150


@cache
def tuned():
    matmuls = [Use("m", "Q4_0", Case("matmul", "Q4_0", 4096, 4096, batch), 1) for batch in (64, 128, 256, 512)]
    attention = Case("attention", "Q4_0", 0, 0, 1)
    depths = [Use("m", "Q4_0", attention.with_dimensions(depth=d), 1, str(d)) for d in (0, 1024, 2048, 4096, 8192)]
    store = memory_store()
    table = run(ScriptedBench(SPACE, time_of), store, (*matmuls, *depths), device_and_source=LLAMA_CUDA)
    assert cutoff_and_depths(table) == (127, [1024, 2048, 4096, 8192])
    return store.stored_run(1), table


def cutoff_and_depths(table):
    depths = [depth for depth in (0, 1024, 2048, 4096, 8192) if table.value("kernel", "Q4_0", depth=depth) == "b"]
    return table.value("cutoff", "Q4_0"), depths


def prompt(batch, speedup, *more):
    return timed_test(Prompt(batch), speedup, reach(tuned()[1], "cutoff", "Q4_0", batch=batch), *more)


def at_depth(depth, speedup):
    return timed_test(Generation(depth=depth), speedup, reach(tuned()[1], "kernel", "Q4_0", depth=depth))


def after(*tests):
    stored, table = tuned()
    return with_runs(stored, run_of(table, "Q4_0", CONTROL, *tests))


def verified(table):
    return [rule.gate for rule in table.changed if rule.verified]


def test_a_rule_is_verified_only_by_a_test_that_it_reaches():
    assert verified(decide(after(prompt(512, 1.3)))) == ["cutoff"]
    assert verified(decide(after(at_depth(8192, 1.05)))) == ["kernel"]


@pytest.mark.parametrize(("lost", "cutoff"), [(128, 255), (192, 255), (256, 511), (512, 4096), (2048, 4096)])
def test_a_cutoff_moves_back_only_past_the_batch_that_lost(lost, cutoff):
    table = decide(after(prompt(lost, 0.95), prompt(1024, 1.5)))
    assert cutoff_and_depths(table) == (cutoff, [1024, 2048, 4096, 8192])
    (rule,) = (rule for rule in table.rules if rule.gate == "cutoff")
    assert rule.reason.startswith("withdrawn: " if cutoff == 4096 else "withdrawn in part: ")
    assert f"0.950 (prompt, batch {lost})" in rule.reason and not rule.verified


@pytest.mark.parametrize(("lost", "left"), [(2048, [1024, 4096, 8192]), (3000, [1024, 8192])])
def test_a_loss_at_one_depth_withdraws_that_depth_or_the_tuned_ones_around_it(lost, left):
    table = decide(after(at_depth(lost, 0.95), at_depth(8192, 1.2)))
    assert cutoff_and_depths(table) == (127, left)


@pytest.mark.parametrize(
    ("lost", "threshold"), [([1024], 2048), ([512, 2048], 4096), ([3000], 4096), ([256], 1024), ([1024, 4096], None)]
)
def test_a_rule_that_may_depend_on_rows_is_kept_for_larger_matrices_than_those_that_lost(lost, threshold):
    bench = ScriptedBench(one_gate(rows="from"), lambda variant, case: 80 if variant.settings else 100)
    store = memory_store()
    table = run(bench, store, uses({"m": [1024, 2048, 4096]}), device_and_source=LLAMA_CUDA)
    slow = timed_test(Generation(), 0.97, *(reach(table, "kernel", "Q4_0", rows=rows) for rows in lost))
    narrowed = decide(with_runs(store.stored_run(1), run_of(table, "Q4_0", CONTROL, slow))).changed
    assert [rule.when for rule in narrowed] == [{"rows": (threshold, None)}] * bool(threshold)
    assert all(rule.reason.startswith("withdrawn in part: ") and not rule.verified for rule in narrowed)


def test_a_loss_on_matrices_below_a_rules_threshold_withdraws_nothing():
    bench = ScriptedBench(
        one_gate(rows="from"), lambda v, case: (80 if case.rows > 2048 else 130) if v.settings else 100
    )
    store = memory_store()
    table = run(bench, store, uses({"a": [1024, 2048, 4096], "b": [1024, 2048, 4096]}), device_and_source=LLAMA_CUDA)
    slow = timed_test(Generation(), 0.97, replace(reach(table, "kernel", "Q4_0", rows=4096), at={"rows": 1024}))
    later = decide(with_runs(store.stored_run(1), run_of(table, "Q4_0", CONTROL, slow)))
    assert [(rule.when, rule.reason) for rule in later.changed] == [({"rows": (4096, None)}, "")]


def test_a_rule_that_gains_in_another_test_is_not_blamed_for_a_slow_one():
    shared = reach(tuned()[1], "kernel", "Q4_0", depth=8192)
    table = decide(after(prompt(128, 0.95, shared), prompt(512, 1.4), at_depth(8192, 1.1)))
    assert cutoff_and_depths(table) == (255, [1024, 2048, 4096, 8192])


def test_the_loss_of_another_tables_value_withdraws_nothing():
    other_kernel = replace(reach(tuned()[1], "kernel", "Q4_0", depth=2048), value="c")
    lower_cutoff = replace(reach(tuned()[1], "cutoff", "Q4_0", batch=64), value=63)
    tests = timed_test(Generation(depth=2048), 0.9, other_kernel), timed_test(Prompt(64), 0.9, lower_cutoff)
    assert cutoff_and_depths(decide(after(*tests))) == cutoff_and_depths(tuned()[1])


def test_a_joint_rule_is_verified_once_every_card_has_gained_by_it_and_each_result_names_its_card():
    def on(device, stored):
        return replace(stored, device_and_source=replace(stored.device_and_source, device=device))

    first = on("One", after(prompt(512, 1.3), at_depth(8192, 1.1)))
    assert verified(decide(first, on("Two", tuned()[0]))) == []
    joint = decide(first, on("Two", after(prompt(512, 1.2))))
    assert verified(joint) == ["cutoff"]
    assert [(each.device, each.speedups[1].gain) for each in joint.whole_models] == [("One", 1.3), ("Two", 1.2)]
    assert "32 layers, -fa 0, on Two" in markdown([joint])


@pytest.mark.parametrize("order", [1, -1])
def test_a_joint_table_leaves_alone_a_gate_that_one_cards_tune_lacks(order):
    new = tuned()[0]
    old = replace(
        new,
        space=replace(new.space, gates=tuple(gate for gate in new.space.gates if gate.name != "kernel")),
        device_and_source=replace(new.device_and_source, device="Old"),
    )
    joint = decide(*[new, old][::order])
    assert {rule.gate for rule in joint.changed} == {"cutoff"}
    assert "the tune of Old is from before this gate" in joint.skipped["kernel"]


def test_the_report_names_the_serving_tests_and_the_smallest_micro_batch_that_is_fastest():
    shipped = dict(zip(MICRO_BATCHES, (3000, 5000, 6000, 8000, 10000, 10050, 10000), strict=True))
    gains = dict(zip(MICRO_BATCHES, (1, 1, 1.01, 1.1, 1.4, 1.9, 2.1), strict=True))
    own = reach(tuned()[1], "cutoff", "Q4_0", batch=512)
    prompts = [timed_test(Prompt(b), gains[b], own, tokens=2048, ns=2048e9 / shipped[b]) for b in MICRO_BATCHES]
    serving = [
        timed_test(each, 1.1, own) for each in (Slots(4), Speculation(4), Generation(depth=4096, kv_type="Q8_0"))
    ]
    text = markdown([decide(after(*prompts, *serving))])
    assert "Best micro-batch: 2048 (512 without the patch). It reads 21000 t/s, 2.10 times the default" in text
    assert all(f"| {name} |" in text for name in ("4 slots", "speculative, drafts of 3", "tg128, depth 4096, Q8_0 KV"))
    assert "Best micro-batch" not in markdown([decide(after(*prompts[:-1]))])


def test_a_bundle_keeps_where_rules_reached_and_is_refused_if_that_is_incomplete(tmp_path):
    stored = after(prompt(128, 0.95), at_depth(8192, 1.2))
    (tmp_path / "whole").write_bytes(bundle.pack(stored, decide(stored)))
    assert bundle.read_stored_run(tmp_path / "whole").verifications == stored.verifications
    damaged = after(timed_test(Prompt(128), 0.9, replace(prompt(128, 1).reached[0], at={})))
    (tmp_path / "damaged").write_bytes(bundle.pack(damaged, tuned()[1]))
    with pytest.raises(InputError, match="a whole-model test has a bad rule"):
        tuner.import_files([tmp_path / "damaged"])
