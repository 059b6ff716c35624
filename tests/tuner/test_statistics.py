import math
import random

import pytest

from tests.stand_ins.scripted import ScriptedBench, memory_store, one_gate, rule_of, run, uses
from tuner.stats import Estimate, Noise, has_drifted, noise_of, trimmed_estimate

ROUGH = {"noise": 0.02, "drift": 0.05, "outliers": 0.02}


def changed_share(gain, runs):
    store, space = memory_store(), one_gate()
    changed = 0
    for seed in range(runs):
        bench = ScriptedBench(space, lambda arm, case: 100 / (gain if arm.settings else 1), seed=seed, **ROUGH)
        changed += bool(run(bench, store, seed=seed, fresh=True).changed)
    return changed / runs


def test_equal_arms_are_changed_in_at_most_one_run_of_a_hundred():
    assert changed_share(1.0, 400) <= 0.01


def test_a_true_gain_of_five_percent_is_found_nineteen_times_of_twenty():
    assert changed_share(1.05, 200) >= 0.95


def test_a_change_that_costs_one_model_three_percent_is_refused_by_name():
    def time_of(arm, case):
        return 100 * (1 if not arm.settings else 1.03 if case.rows < 100 else 0.85)

    workload = uses({"tiny": range(10, 22), "large": [4096], "larger": [8192]})
    for seed in range(5):
        rule = rule_of(run(ScriptedBench(one_gate(), time_of, seed=seed, **ROUGH), memory_store(), workload), "kernel")
        assert (rule.verdict, rule.value, rule.tried) == ("kept", "a", "b")
        assert rule.gain > 1.05
        assert "slows tiny at batch 1 to 0.9" in rule.reason


def test_intervals_cover_the_truth_about_as_often_as_they_claim():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        rounds = [[rng.gauss(0, 0.02) + (rng.random() < 0.02) * 0.5 for _ in range(3)] for _ in range(9)]
        noise = noise_of([[again - shipped for _, shipped, again in rounds]])
        low, high = trimmed_estimate([arm - (shipped + again) / 2 for arm, shipped, again in rounds], noise).bounds()
        covered += low < 1 < high
    assert 930 <= covered <= 990


def test_an_outlier_does_not_move_the_estimate():
    assert trimmed_estimate([0.1, 0.1, 0.1, 0.1, 3.0], Noise()).value == pytest.approx(0.1)


def test_one_round_takes_its_uncertainty_from_the_runs_noise():
    assert trimmed_estimate([0.1], Noise(per_round=1e-4)).variance == pytest.approx(1.15e-4)


def test_a_bias_that_lasts_between_two_copies_of_shipped_widens_every_interval():
    rng = random.Random(1)
    biases = [rng.gauss(0, 0.01) for _ in range(200)]
    noise = noise_of([[bias + rng.gauss(0, 0.001) for _ in range(6)] for bias in biases])
    assert math.sqrt(noise.lasting / 0.75) == pytest.approx(0.01, rel=0.2)


def test_an_estimate_with_no_variance_has_no_width():
    assert Estimate(math.log(2)).bounds() == pytest.approx((2, 2))


def test_drift_is_judged_on_the_typical_case():
    assert not has_drifted([100, 100, 300], [100, 100, 100], 0.08)
    assert has_drifted([110, 110, 100], [100, 100, 100], 0.08)
