from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from reports.summary import model_gains
from search_spaces.catalog.cuda_gates import llama_cuda_space
from search_spaces.records.results import Check, Timing
from search_spaces.space import Family, Gate, Setting, Space
from search_spaces.work import Case, Use
from tests.stand_ins.scripted import (
    ScriptedBench,
    cuda_like_run,
    cuda_like_time,
    memory_store,
    one_gate,
    rule_of,
    run,
    uses,
)
from tuner.deciding.changes import Policy
from tuner.deciding.decide import decide
from tuner.search.trials import EXHAUSTIVE_EFFORT

LAYER = {(4096, 4096): 2, (1024, 4096): 2, (14336, 4096): 2, (4096, 14336): 1}


class SweepReplay(ScriptedBench):
    """Answers with an H100's recorded medians."""

    sweep = pd.read_csv(Path(__file__).parents[2] / "fixtures/h100-sweep.csv.xz")
    points = {tuple(row[:5]): row[5:] for row in sweep.itertuples(index=False)}  # noqa: RUF012

    def name(self, variant, case):
        settings = dict(variant.settings)
        if "mmvq_nwarps" in settings:
            return "mmvq-w{mmvq_nwarps}-r{mmvq_rows_per_block}".format(**settings)
        return "mmvq-prefetch" if settings else variant.family

    def check(self, variant, case):
        family, _ = self.points.get((*case[1:5], self.name(variant, case)), ("", 0))
        path = family if variant.is_default else self.name(variant, case)
        return Check("ok", family, path) if variant.is_default or family == variant.family else Check("ineligible")

    def time(self, case, variants):
        return [Timing(self.points[*case[1:5], self.name(variant, case)][1]) for variant in variants]


@pytest.mark.slow
def test_the_h100_sweep_gives_at_least_1_06_with_few_row_mmq_from_batch_2_for_q4_k():
    geometry = tuple((warps, rows) for warps in (1, 2, 4, 8) for rows in (1, 2, 4) if (warps, rows) != (8, 4))
    bench = SweepReplay(replace(llama_cuda_space(), options={"geometry": geometry}))
    workload = tuple(
        Use("Llama-3.1-8B", name, Case("matmul", name, *shape, batch), count)
        for name in bench.sweep["type"].unique()
        for shape, count in LAYER.items()
        for batch in range(1, 9)
    )
    table = run(bench, memory_store(), workload, effort=replace(EXHAUSTIVE_EFFORT, search=1))
    (gains,) = model_gains(table)
    assert gains.overall >= 1.06
    assert gains.worst.gain >= 0.99
    assert 1 <= table.value("mmq_few_min_batch", "Q4_K", rows=4096) <= 2


def tuned(time_of, workload=None, space=None, **bench):
    return run(ScriptedBench(space or one_gate(), time_of, **bench), memory_store(), workload)


def test_a_gain_under_two_percent_is_kept_and_says_so():
    rule = rule_of(tuned(lambda variant, case: 98.5 if variant.settings else 100), "kernel")
    assert (rule.verdict, rule.reason) == ("kept", "it gains under 1.02")


def test_a_gain_lost_in_noise_is_undecided():
    tables = [tuned(lambda variant, case: 97 if variant.settings else 100, noise=0.3, seed=seed) for seed in range(8)]
    assert [rule_of(table, "kernel").verdict for table in tables].count("undecided") >= 6


def test_gains_come_from_confirmation_rounds_alone():
    store = memory_store()

    def time_of(variant, case):
        is_judging = sum(each.stage == "finals" for each in store.stored_run(1).rounds) >= 2
        return (95 if is_judging else 50) if variant.settings else 100

    assert rule_of(run(ScriptedBench(one_gate(), time_of), store), "kernel").gain == pytest.approx(100 / 95, abs=1e-3)


def test_a_table_can_be_remade_under_another_policy():
    store = memory_store()
    assert run(ScriptedBench(one_gate(), lambda variant, case: 95 if variant.settings else 100), store).changed
    assert not decide(store.stored_run(1), policy=Policy(worth_it=1.1)).changed


def fast_from(rows, below=1.3):
    return lambda variant, case: 100 * (1 if not variant.settings else 0.8 if case.rows >= rows else below)


def test_a_row_threshold_lifts_a_veto():
    workload = uses({"small": [256, 512], "medium": [512, 2048], "large": [2048, 4096]})
    assert rule_of(tuned(fast_from(2048), workload, one_gate(rows="from")), "kernel").when == {"rows": (2048, None)}


def test_a_row_threshold_that_earns_under_two_percent_is_left_out():
    workload = uses({"a": [512, 2048, 4096], "b": [512, 2048, 8192]})
    rule = rule_of(tuned(fast_from(2048, below=1.02), workload, one_gate(rows="from")), "kernel")
    assert (rule.verdict, rule.when) == ("changed", {})


def test_a_row_threshold_must_hold_on_a_model_left_out_of_the_fit():
    def time_of(variant, case):
        return 100 * (1 if not variant.settings else 1.3 if case.rows == 3000 else 0.8)

    workload = uses({"a": [2048, 4096], "b": [2048, 8192], "odd": [3000]})
    assert not tuned(time_of, workload, one_gate(rows="from")).changed


def test_a_row_threshold_that_one_narrow_model_needs_stands_if_most_others_gain_by_it():
    def time_of(variant, case):
        return 100 * (1 if not variant.settings else {768: 0.3, 1024: 1.1}.get(case.rows, 0.8))

    # The matrices of 768 rows gain so much that, without the narrow model, no threshold would be best.
    wide = {"a": [1024, 2048, 4096], "b": [1024, 4096, 8192], "c": [1024, 2048, 8192], "experts": [768, 2048]}
    assert rule_of(tuned(time_of, uses(wide), one_gate(rows="from")), "kernel").when == {}
    table = tuned(time_of, uses(wide | {"narrow": [1024]}), one_gate(rows="from"))
    assert [rule.when for rule in table.changed] == [{"rows": (2048, None)}]


def test_a_gate_that_may_not_depend_on_rows_gets_no_threshold():
    assert not tuned(fast_from(2048), uses({"small": [512], "a": [2048], "b": [4096]})).changed


def test_a_cutoff_is_one_threshold_that_stops_short_of_harm():
    space = Space(
        gates=(Gate(name="cutoff", kind="max", values=tuple(range(1, 9))),),
        routes=(Family(name="vector", cutoff="cutoff"), Family(name="matrix")),
        generic=(Setting(gate="cutoff", value=8),),
    )
    matrix_us = {1: 200, 2: 150, 3: 50, 4: 50, 5: 103, 6: 90, 7: 80, 8: 70}
    table = tuned(
        lambda variant, case: matrix_us[case.batch] if variant.family == "matrix" else 100,
        uses({"m": [64]}, matrix_us),
        space,
    )
    assert table.value("cutoff", "Q4_0") == 5
    assert table.crossovers[0].last_win == 2


def test_family_and_geometry_are_decided_together():
    _, table = cuda_like_run()
    assert table.value("mmq_few_min_batch", "Q4_K", rows=4096) == 2
    assert (
        table.value("mmvq_nwarps", "Q4_0", batch=3, rows=4096),
        table.value("mmvq_nwarps", "Q4_0", batch=3, rows=512),
    ) == (2, 4)
    assert rule_of(table, "mmvq_rows_per_block", "Q4_K", batch=1).verdict == "changed"
    never_reached = rule_of(table, "mmvq_rows_per_block", "Q4_K", batch=3)
    assert (never_reached.verdict, never_reached.reason) == ("masked", "mmq_few_min_batch takes these cases first")
    assert min(gain.gain for gain in table.gains) >= 0.99


def test_a_cutoff_that_is_never_reached_still_reports_its_crossover():
    _, table = cuda_like_run()
    assert rule_of(table, "mmvq_max_batch", "Q4_K").verdict == "masked"
    assert {each.type for each in table.crossovers if each.gate == "mmvq_max_batch"} == {"Q4_0", "Q4_K"}


def test_every_gate_has_a_rule_for_every_type_that_it_reaches():
    stored_run, table = cuda_like_run()
    families = {family.name for family in stored_run.space.routes}
    gates = {gate.name for gate in table.gates if set(gate.routes) <= families} - {"fuse_topk_moe"}
    # This workload has no attention, no gated delta net and no batch that needs MMQ's wide tiles.
    gates -= {"fattn_kernel", "fattn_whole_tiles", "gdn_mma", "mmq_occupancy"}
    expected = {(gate, name) for gate in gates for name in ("Q4_0", "Q4_K")}
    assert {(rule.gate, rule.type) for rule in table.rules if rule.gate != "mmq_occupancy"} == expected | {
        ("fuse_topk_moe", "F32")
    }
    assert "undecided" not in {rule.verdict for rule in table.rules}


def dislikes_few_at_2(variant, case):
    return cuda_like_time(variant, case) * (1.3 if variant.family == "few" and case.batch == 2 else 1)


@pytest.mark.slow
def test_cards_of_one_architecture_get_one_table_that_harms_neither():
    table = decide(cuda_like_run()[0], cuda_like_run("NVIDIA H200", dislikes_few_at_2)[0])
    assert table.value("mmq_few_min_batch", "Q4_K", rows=4096) == 3
    assert min(gain.gain for gain in table.gains) >= 0.99
    assert {gain.model.partition(" on ")[2] for gain in table.gains} == {"NVIDIA H100 80GB HBM3", "NVIDIA H200"}


def test_a_proposal_that_had_no_confirmation_rounds_changes_nothing():
    stored_run, _ = cuda_like_run()
    cut_short = tuple(replace(each, set_aside=each.stage == "fresh") for each in stored_run.rounds)
    table = decide(replace(stored_run, rounds=cut_short))
    assert not table.changed
    assert rule_of(table, "mmq_few_min_batch", "Q4_K").verdict == "undecided"


def test_a_gate_whose_timings_forecast_badly_needs_its_larger_gain_at_every_size():
    gains = {1: 1.04, 2: 1.08, 3: 1.15, 4: 1.5}

    def time_of(variant, case):
        return 100 / gains[case.batch] if variant.settings else 100

    def changed(**fields):
        bench = ScriptedBench(one_gate(per=("batch",), **fields), time_of, noise=0.001)
        return [rule.when for rule in run(bench, memory_store(), uses({"model": [1024]}, gains)).changed]

    assert changed() == [{"batch": (1, 4)}]
    assert changed(least_gain=1.1) == [{"batch": (3, 4)}]
