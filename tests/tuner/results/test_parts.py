"""Exporting part of a table, and explaining one gate."""

import json
import re

import pytest

import tuner
from search_spaces.space import Family, Gate, Setting, Space
from tests.stand_ins.scripted import ScriptedBench, cuda_like_run, run, uses
from tests.stand_ins.whole_models import model_run, with_runs
from tuner.deciding.decide import decide


def changed(*devices, **options):
    (table,) = json.loads(tuner.export(devices, format="json", **options))["tables"]
    return [rule for rule in table["rules"] if rule["verdict"] == "changed"]


@pytest.mark.matrix
def test_a_gate_brings_its_group_and_nothing_else():
    rules = changed("h100", gates="mmvq_nwarps", types="q4_0")
    assert {(rule["gate"], rule["type"]) for rule in rules} == {
        ("mmvq_nwarps", "Q4_0"),
        ("mmvq_rows_per_block", "Q4_0"),
    }


@pytest.fixture
def verified_db(store):
    """A database whose rules for Q4_0, and no others, have gained on a whole model."""
    stored_run, table = cuda_like_run()
    stored_run = with_runs(stored_run, model_run(table, "Q4_0", dict.fromkeys(range(1, 9), 1.1)))
    store.add_stored_run("verified", stored_run, decide(stored_run))
    return str(store.url)


def test_only_verified_rules_are_exported_when_asked(verified_db):
    every, verified = changed(db=verified_db), changed(db=verified_db, verified=True)
    assert 0 < len(verified) < len(every) and all(rule["verified"] for rule in verified)


def test_a_gate_that_gains_only_beside_another_is_not_exported_alone(store):
    def time_of(variant, case):
        settings = dict(variant.settings)
        return [[100, 130], [80, 50]][settings.get("first", 0)][settings.get("second", 0)]

    gates = tuple(Gate(name=name, values=(0, 1)) for name in ("first", "second"))
    space = Space(
        gates=gates, routes=(Family(name="only"),), generic=tuple(Setting(gate=g.name, value=0) for g in gates)
    )
    assert len(run(ScriptedBench(space, time_of), store, uses({"m": [64]})).changed) == 2
    assert [(rule["gate"], rule["gain"]) for rule in changed(gates="first", db=str(store.url))] == [("first", 1.25)]
    assert changed(gates="second", db=str(store.url)) == []


def test_an_unknown_gate_is_refused_with_the_choices(gatetune):
    for command in (("export", "h100", "--gate", "warps"), ("explain", "h100", "warps")):
        assert "choose from mmvq_max_batch" in gatetune(*command, status=2).err


@pytest.mark.matrix
def test_an_explanation_has_both_sides_the_gain_the_whole_models_and_the_place(gatetune):
    text = " ".join(gatetune("explain", "h100", "mmq_few_min_batch", "--type", "Q4_K").out.split())
    (rule,) = (each for each in changed("h100") if (each["gate"], each["type"]) == ("mmq_few_min_batch", "Q4_K"))
    gain, verdict = re.search(rf"Q4_K 4 {rule['value']} (\S+) \(\S+\) changed, (\S+)", text).groups()
    assert float(gain) == pytest.approx(rule["gain"], abs=0.001)
    assert verdict == ("verified" if rule["verified"] else "kernel-only")
    for part in ("mmq-few.cu", "ggml_cuda_mmq_few_min_ncols", "us before us after", "whole-model test"):
        assert part in text.lower()


def test_an_explanation_lists_the_whole_model_tests_that_verified_a_rule(gatetune, verified_db):
    arguments = ("explain", "h100@1", "mmvq_nwarps", "--type", "Q4_0", "--db", verified_db)
    rules, title, tests = " ".join(gatetune(*arguments).out.split()).partition("Whole-model tests that it changes")
    assert title and "changed, verified" in rules
    assert "Llama-3.1-8B" in tests and "1.100" in tests


@pytest.mark.parametrize("device", ["dgx-spark", "adreno-x2"])
def test_every_gate_of_a_device_that_was_not_tuned_is_explained(gatetune, device):
    for gate in tuner.load_table(device).gates:
        assert gate.name in gatetune("explain", device, gate.name).out


@pytest.mark.matrix
def test_every_gate_of_a_tuned_card_is_explained(gatetune):
    for gate in tuner.load_table("h100").gates:
        assert gate.name in gatetune("explain", "h100", gate.name, *["--type", "Q4_K"] * ("topk" not in gate.name)).out
