"""The first screen of a report."""

import io
from dataclasses import replace

import pytest
from rich.console import Console

from db import bundle
from reports.conditions import describe_conditions
from reports.page.html import page
from reports.terminal import answer
from search_spaces.models.scenarios import Prompt
from tests.stand_ins.whole_models import reach as reach_of
from tests.stand_ins.whole_models import run_of, timed_test
from tuner.deciding.whole_models import result_of


@pytest.fixture(scope="module")
def table():
    return bundle.read_table(bundle.MEASURED / "h100.bundle")


def shown(table):
    console = Console(file=io.StringIO(), width=80)
    console.print(answer(table))
    return console.file.getvalue()


def test_a_long_condition_does_not_wrap_the_rows_of_other_changes(table):
    lines = shown(table).splitlines()
    rows = [line for line in lines if line.startswith(("mmq_max_batch", "fattn_kernel"))]
    assert rows and all(row.endswith(("verified", "kernel-only")) for row in rows)
    assert "no limit" in rows[0] and any(line.startswith("    depth ") for line in lines)


@pytest.mark.parametrize(("reach", "warns"), [(1.02, False), (1.2, True)])
def test_wide_intervals_of_whole_models_are_pointed_out(table, reach, warns):
    timed = run_of(table, "Q4_K", timed_test(Prompt(512), 1.1, reach_of(table, "mmq_max_batch", "Q4_K", batch=512)))
    result = result_of(timed, [timed])
    speedups = tuple(replace(each, interval=(each.gain / reach, each.gain * reach)) for each in result.speedups)
    noisy = replace(table, gains=(), crossovers=(), whole_models=(replace(result, speedups=speedups),))
    for text in (shown(noisy), page([noisy])):
        assert ("uncertain by up to 20%" in text, "uncertain" in text) == (warns, warns)


def test_the_best_micro_batch_is_given_for_each_model(table):
    def fastest_at(best, name):
        result = table.whole_models[0]
        speedups = tuple(replace(each, patched=2.0 if each.batch == best else 1.0) for each in result.speedups)
        return replace(result, model=name, layers=None, speedups=speedups)

    three = replace(table, whole_models=(fastest_at(2048, "A"), fastest_at(512, "B"), fastest_at(2048, "C")))
    for text in (shown(three), page([three])):
        assert "Best micro-batch: 512 for B; 2048 for A, C." in text


def test_the_cards_memory_is_listed_with_its_hardware(table):
    assert f"memory {table.conditions['memory_mib']} MiB" in describe_conditions(table)["Hardware"]
