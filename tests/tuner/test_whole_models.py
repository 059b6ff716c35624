import json

import pytest

import tuner
from db import bundle
from reports.markdown import markdown
from search_spaces.errors import GatetuneError
from search_spaces.results import Check
from search_spaces.work import Case
from tests.stand_ins.scripted import cuda_like_run, rule_of
from tests.stand_ins.whole_models import model_run, with_runs
from tuner import launch_check
from tuner.deciding.decide import decide

GAINS = dict.fromkeys(range(1, 9), 1.1)


def after(weight_type, speedups, **fields):
    recording, table = cuda_like_run()
    return with_runs(recording, model_run(table, weight_type, speedups, **fields))


def test_rules_that_gain_on_a_whole_model_are_verified_and_the_rest_stay_kernel_only():
    table = decide(after("Q4_0", GAINS))
    assert {(rule.type, rule.verified) for rule in table.changed} == {("Q4_0", True), ("Q4_K", False)}
    assert table.whole_models[0].speedups[0].gain == pytest.approx(1.1)


def test_a_rule_that_loses_at_one_batch_is_withdrawn_there_with_the_reason():
    table = decide(after("Q4_0", GAINS | {6: 0.95}))
    rule = rule_of(table, "mmvq_rows_per_block", "Q4_0", batch=6)
    assert (rule.verdict, rule.reason) == ("kept", "withdrawn: whole Llama-3.1-8B Q4_0 ran at 0.950 (prompt, batch 6)")
    assert [table.value("mmvq_rows_per_block", "Q4_0", batch=batch, rows=4096) for batch in (5, 6, 7)] == [4, 2, 4]
    assert {gain.gain for gain in table.gains if (gain.quant, gain.batch) == ("Q4_0", 6)} == {1.0}


def test_what_is_left_after_a_withdrawal_is_kernel_only_until_it_is_timed_again():
    recording = after("Q4_0", GAINS | {6: 0.95})
    table = decide(recording)
    assert not any(rule.verified for rule in table.changed)
    again = decide(with_runs(recording, model_run(table, "Q4_0", GAINS | {6: 1.0})))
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
    recording = with_runs(after("Q4_0", GAINS | {6: 0.9}), model_run(table, "Q4_0", GAINS, series=1))
    assert rule_of(decide(recording), "mmvq_rows_per_block", "Q4_0", batch=6).verified


def test_whole_model_results_travel_in_bundles_and_export_for_the_comparison_script(tmp_path):
    recording = after("Q4_0", GAINS)
    table = decide(recording)
    (tmp_path / "b").write_bytes(bundle.pack(recording, table))
    tuner.import_files([tmp_path / "b"])
    assert tuner.load_table() == table
    records = [json.loads(line) for line in tuner.export(format="llama-bench").splitlines()]
    assert [record["build_commit"] for record in records[:4]] == ["shipped", "patched", "patched", "shipped"]
    assert "| pp128, ub 3 | 1279.4 | 1407.3 | 1.100 (" in markdown([table])


def expected_launches():
    recording, table = cuda_like_run()
    cases = [Case("matmul", "Q4_K", 4096, 4096, 2), Case("matmul", "Q4_0", 512, 2048, 5)]
    return launch_check.expectations(table, recording.space, cases, lambda *key: recording.checks[key])


def test_expected_launches_name_the_gates_that_change_them():
    rerouted, unchanged = expected_launches().values()
    assert (rerouted.patched, rerouted.gates) == ("few", {"mmq_few_min_batch"})
    assert (unchanged.patched, unchanged.gates) == (unchanged.shipped, set())


def test_a_patched_build_that_launches_something_else_or_is_wrong_is_refused():
    expected = expected_launches()
    shipped = {case: Check("ok", path=each.shipped) for case, each in expected.items()}
    with pytest.raises(GatetuneError, match="patched build launches mmvq"):
        launch_check.confirm(expected, shipped, shipped)
    with pytest.raises(GatetuneError, match="patched build is wrong"):
        launch_check.confirm(expected, shipped, {case: Check("wrong", path=e.patched) for case, e in expected.items()})
