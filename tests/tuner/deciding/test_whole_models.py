import json
from dataclasses import replace

import pytest

import tuner
from db import bundle
from kernels.llama.cuda.job import DEFAULT_TYPES
from reports.exports.markdown import markdown
from search_spaces.catalog.cuda_gates import llama_cuda_space
from search_spaces.errors import GatetuneError
from search_spaces.records.results import Check
from search_spaces.work import Case
from tests.stand_ins.scripted import cuda_like_run, rule_of
from tests.stand_ins.whole_models import model_run, with_runs
from tuner.deciding.decide import decide
from tuner.deciding.whole_models import result_of
from tuner.verifying import launch_check
from tuner.verifying.verified_models import DEFAULT_MODELS, choose_models

GAINS = dict.fromkeys(range(1, 9), 1.1)


def after(weight_type, speedups, **fields):
    stored_run, table = cuda_like_run()
    return with_runs(stored_run, model_run(table, weight_type, speedups, **fields))


def test_rules_that_gain_on_a_whole_model_are_verified_and_the_rest_stay_kernel_only():
    table = decide(after("Q4_0", GAINS))
    assert {(rule.type, rule.verified) for rule in table.changed} == {("Q4_0", True), ("Q4_K", False)}
    assert table.whole_models[0].speedups[0].gain == pytest.approx(1.1)


def q4_0_verdicts(stored_run):
    return {rule.verified for rule in decide(stored_run).changed if rule.type == "Q4_0"}


def test_a_gain_whose_interval_includes_1_is_not_verified():
    assert q4_0_verdicts(after("Q4_0", dict.fromkeys(GAINS, 1.01), spread=0.05)) == {False}


def test_a_gain_that_the_controls_share_is_not_verified():
    assert q4_0_verdicts(after("Q4_0", dict.fromkeys([*GAINS, 32], 1.02), controls=[32])) == {False}


def speedups(by_batch, controls):
    run = model_run(cuda_like_run()[1], "Q4_0", by_batch, controls=controls)
    return {each.batch: each for each in result_of(run, [run]).speedups}


def test_controls_that_differ_from_1_are_divided_out_and_are_shown_as_measured():
    found = speedups({2: 1.122, 31: 1.02, 32: 1.02}, controls=[31, 32])
    assert (found[2].gain, found[32].gain) == (1.1, 1.02)


def test_a_change_of_speed_that_both_turns_of_a_pair_share_is_not_noise():
    run = model_run(cuda_like_run()[1], "Q4_0", {2: 1.02})
    (test,) = run.cells
    slower = [record | {"samples_ns": [1.05 * ns for ns in record["samples_ns"]]} for record in test.records[2:]]
    shifted = replace(run, cells=(replace(test, records=(*test.records[:2], *slower)),))
    assert result_of(shifted, [shifted]).speedups[0].interval == result_of(run, [run]).speedups[0].interval


def test_controls_that_scatter_widen_every_interval():
    steady, scattered = (speedups({2: 1.1, 31: ratio, 32: 1 / ratio}, controls=[31, 32])[2] for ratio in (1.0, 1.03))
    assert steady.gain == scattered.gain == 1.1
    assert scattered.interval[0] < 1.04 < 1.09 < steady.interval[0]


def test_a_loss_that_biased_controls_would_hide_is_withdrawn():
    table = decide(after("Q4_0", GAINS | {6: 1.0, 32: 1.03}, controls=[32]))
    assert rule_of(table, "mmvq_rows_per_block", "Q4_0", batch=6).reason.startswith("withdrawn")


def test_the_default_models_reach_every_rule_of_a_real_table_without_trying_all_pairs():
    table = bundle.read_table(bundle.MEASURED / "h100.bundle")
    space = llama_cuda_space()
    chosen = choose_models(table, space, [], [], [*DEFAULT_TYPES, "NVFP4"], 80 << 30)
    assert all(any(model.is_reached_by(rule, space) for model in chosen) for rule in table.changed)
    assert {each.model.name for each in chosen} >= set(DEFAULT_MODELS)
    assert len(chosen) < len(DEFAULT_MODELS) * len(DEFAULT_TYPES)
    assert len(choose_models(table, space, [], ["Q4_0", "Q2_K"], DEFAULT_TYPES, 80 << 30)) == 2 * len(DEFAULT_MODELS)


def test_a_rule_that_loses_at_one_batch_is_withdrawn_there_with_the_reason():
    table = decide(after("Q4_0", GAINS | {6: 0.95}))
    rule = rule_of(table, "mmvq_rows_per_block", "Q4_0", batch=6)
    assert (rule.verdict, rule.reason) == ("kept", "withdrawn: whole Llama-3.1-8B Q4_0 ran at 0.950 (prompt, batch 6)")
    assert [table.value("mmvq_rows_per_block", "Q4_0", batch=batch, rows=4096) for batch in (5, 6, 7)] == [4, 2, 4]
    assert {gain.gain for gain in table.gains if (gain.quant, gain.batch) == ("Q4_0", 6)} == {1.0}


def test_what_is_left_after_a_withdrawal_is_kernel_only_until_it_is_timed_again():
    stored_run = after("Q4_0", GAINS | {6: 0.95})
    table = decide(stored_run)
    assert not any(rule.verified for rule in table.changed)
    again = decide(with_runs(stored_run, model_run(table, "Q4_0", GAINS | {6: 1.0})))
    assert all(rule.verified for rule in again.changed if rule.type == "Q4_0")
    assert [each.batch for each in again.whole_models[0].speedups if each.control] == [6]


def test_a_cutoff_that_loses_is_withdrawn_whole():
    assert decide(after("Q4_K", GAINS | {2: 0.9})).value("mmq_few_min_batch", "Q4_K", rows=4096) == 4


def test_a_rule_that_loses_a_little_everywhere_is_withdrawn():
    assert not [rule for rule in decide(after("Q4_0", dict.fromkeys(GAINS, 0.994))).changed if rule.type == "Q4_0"]


def test_a_dip_within_the_noise_withdraws_nothing():
    assert len(decide(after("Q4_0", GAINS | {6: 0.98}, spread=0.03)).changed) == len(cuda_like_run()[1].changed)


def test_a_fresh_series_sets_earlier_withdrawals_aside():
    _, table = cuda_like_run()
    stored_run = with_runs(after("Q4_0", GAINS | {6: 0.9}), model_run(table, "Q4_0", GAINS, series=1))
    assert rule_of(decide(stored_run), "mmvq_rows_per_block", "Q4_0", batch=6).verified


def test_whole_model_results_travel_in_bundles_and_export_for_the_comparison_script(tmp_path):
    stored_run = after("Q4_0", GAINS)
    table = decide(stored_run)
    (tmp_path / "b").write_bytes(bundle.pack(stored_run, table))
    tuner.import_files([tmp_path / "b"])
    assert tuner.load_table() == table
    records = [json.loads(line) for line in tuner.export(format="llama-bench").splitlines()]
    assert [record["build_commit"] for record in records[:4]] == ["shipped", "patched", "patched", "shipped"]
    assert "| pp128, ub 3 | 1280.0 | 1408.0 | 1.100 (" in markdown([table])


def expected_launches():
    stored_run, table = cuda_like_run()
    cases = [Case("matmul", "Q4_K", 4096, 4096, 2), Case("matmul", "Q4_0", 512, 2048, 5)]
    return launch_check.expectations(table, stored_run.space, cases, lambda *key: stored_run.checks[key])


def test_expected_launches_name_the_gates_that_change_them():
    rerouted, unchanged = expected_launches().values()
    assert (rerouted.patched, rerouted.gates) == ("few", {"mmq_few_min_batch"})
    assert (unchanged.patched, unchanged.gates) == (unchanged.default, set())


def test_a_patched_build_that_launches_something_else_or_is_wrong_is_refused():
    expected = expected_launches()
    default = {case: Check("ok", launches=each.default) for case, each in expected.items()}
    with pytest.raises(GatetuneError, match="patched build launches mmvq"):
        launch_check.confirm(expected, default, default)
    with pytest.raises(GatetuneError, match="patched build is wrong"):
        launch_check.confirm(
            expected, default, {case: Check("wrong", launches=e.patched) for case, e in expected.items()}
        )
