import io
from dataclasses import replace

import pandas as pd
import pytest
from rich.console import Console

from db.store import Store
from db.summaries import summarize_run, summarize_stored_run
from reports.comparison import comparison
from reports.curves import curve
from reports.gate_lines import Cell, gate_lines
from search_spaces.catalog.profiles import default_space, profiles
from search_spaces.errors import InputError
from search_spaces.records.results import SAMPLE_COLUMNS, Check, DeviceAndSource, Round, StoredRun
from search_spaces.records.table import Crossover, Gain
from search_spaces.work import DEFAULT, Case, Use, Variant
from tests.stand_ins.tables import changed, cuda_table, every_gate
from tuner.results.comparing import MAX_SAMPLED, compare
from tuner.results.exporting import export

CASES = tuple(Case("matmul", "Q4_0", 4096, 4096, batch) for batch in (1, 8))
VARIANTS = DEFAULT, Variant("mmvq"), Variant("mmq")
TO_MMQ = [changed("mmvq_max_batch", "Q4_0", 7, 8)]


def stored_run(device):
    """MMQ takes twice the default's time at batch 1 and half at batch 8. The last round was discarded for drift."""
    times_us = [[10, 10, 20], [40, 40, 20]]
    rows = [
        (n, case, variant, times_us[case][variant], None) for n in range(2) for case in range(2) for variant in range(3)
    ]
    rows += [(2, 1, 0, 99, None), (2, 1, 2, 1, None)]
    families = dict(zip(VARIANTS, ("mmvq", "mmvq", "mmq"), strict=True))
    return StoredRun(
        device_and_source=DeviceAndSource(device=device, arch="sm_90", kernels="llama.cpp"),
        space=default_space(profiles()["h100"]),
        workload=tuple(Use("model", "Q4_0", case, 1) for case in CASES),
        date="2026-01-01",
        cases=CASES,
        variants=VARIANTS,
        checks={(case, variant): Check("ok", family, family) for case in CASES for variant, family in families.items()},
        rounds=tuple(Round(number=n, stage="search", set_aside=n == 2) for n in range(3)),
        samples=pd.DataFrame(rows, columns=list(SAMPLE_COLUMNS)).astype({"time_us": float, "device_us": float}),
    )


def add(device, rules=(), **fields):
    with Store() as store:
        return store.add_stored_run(device, stored_run(device), cuda_table(rules, device, **fields))


def screen(*devices, width=80, encoding="utf-8"):
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    Console(file=file, width=width).print(comparison(compare(devices)))
    file.seek(0)
    return [" ".join(line.split()) for line in file]


def test_profiles_compare_on_a_fresh_install():
    lines = screen("dgx-spark", "rtx-4090", "rtx-5090")
    assert "origin default default default" in lines
    assert "! Q2_K 6 d 4 d 5 d" in lines
    assert "other 8 d 8 d 8 d" in lines


def test_devices_that_do_not_fit_continue_below():
    assert {"! Q2_K 6 d 4 d", "! Q2_K 5 d"} <= set(screen("dgx-spark", "rtx-4090", "rtx-5090", width=32))


def test_a_device_without_a_gate_has_no_value_for_it():
    assert "Q2_K 4 d -" in screen("rtx-4090", "adreno-x2")


@pytest.mark.parametrize("devices", [["rtx-4090"], ["rtx-4090", "RTX-4090"], ["rtx-4090", "no-such-card"]])
def test_two_known_tables_are_needed(devices):
    with pytest.raises(InputError):
        compare(devices)


def test_default_values_make_no_patch():
    with pytest.raises(InputError, match="only default values"):
        export(["rtx-4090"], format="patch")


def test_the_database_and_a_stored_run_sum_up_alike():
    run = add("card")
    with Store() as store:
        stored = summarize_run(store.engine, run).times_us
    assert stored == summarize_stored_run(stored_run("card")).times_us
    assert stored == {(CASES[0], "mmvq"): 10, (CASES[0], "mmq"): 20, (CASES[1], "mmvq"): 40, (CASES[1], "mmq"): 20}


def test_samples_say_what_another_table_loses_and_how_much_bandwidth_is_used():
    add("card", TO_MMQ, conditions={"bandwidth_gb_s": 2000})
    result = compare(["card", "rtx-4090"])
    (swap,) = result.swaps
    assert (swap.device, swap.table_of, swap.worst_at, swap.covered) == ("card", "rtx-4090", "model Q4_0 n=8", 1)
    assert (swap.worst, swap.speed) == pytest.approx((0.5, 0.5**0.5))
    assert result.bandwidth_shares == {"card": pytest.approx(4096 * 4096 / 32 * 18 / 10e-6 / 2000e9)}


def test_what_was_never_timed_is_left_out_of_a_loss():
    add("card", TO_MMQ)
    add("other", [*TO_MMQ, changed("mmvq_nwarps", "Q4_0", 8, 4, batch=(1, 1))])
    swap = compare(["card", "other"]).swaps[0]
    assert (swap.speed, swap.covered) == pytest.approx((1, 20 / 30))


def test_many_devices_are_compared_by_their_tables_alone():
    names = [f"card-{n}" for n in range(MAX_SAMPLED + 1)]
    for name in names:
        add(name)
    result = compare(names)
    assert (list(result.names), result.swaps, len(result.notes)) == (names, (), 1)


def test_two_runs_of_a_device_show_the_stale_gates():
    old, new = add("card", driver="570"), add("card", TO_MMQ, driver="580")
    lines = screen(f"card@{old}", f"card@{new}")
    assert [line for line in lines if line.startswith("Stale")] == ["Stale: mmvq_max_batch for Q4_0"]
    assert {"driver: 570 -> 580", "! Q4_0 8 d 7 m*"} <= set(lines)


def test_a_value_shows_its_origin_and_its_row_condition():
    lines = gate_lines([every_gate(), replace(every_gate(), origin="imported")], ["mmvq_nwarps", "mmvq_rows_per_block"])
    line = next(line for line in lines if (line.types, line.when) == (("Q4_K",), "n=2"))
    assert line.cells == (Cell("4x2, 2x4@4096", "measured", True), Cell("4x2, 2x4@4096", "imported", True))
    assert not line.differs


def test_a_curve_marks_its_crossing():
    assert curve({1: 4.0, 2: 1.0, 3: 0.99, 5: 0.1}, range(1, 6)) == "█ ▅|▄   ▁"


def test_names_stay_text_and_an_ascii_terminal_gets_ascii():
    crossover = Crossover(gate="mmvq_max_batch", type="Q4_0", route="mmvq", other="mmq", speedup={1: 2.0, 2: 0.5})
    add("[red]card\x1b", crossovers=(crossover,))
    lines = screen("red-card", "rtx-4090", encoding="ascii")
    assert lines[0].startswith("red-card: [red]card ,")
    assert "Q4_0 red-card #|_ 2.00 0.50" in lines


def test_the_gain_that_devices_are_compared_by_leaves_out_prompts_which_only_some_have_timed():
    small = Gain(model="model", quant="Q4_0", batch=1, gain=1.1)
    add("One", TO_MMQ, gains=(small, replace(small, batch=512, scenario="prompt", gain=2.0)))
    add("Two", TO_MMQ, gains=(small,))
    console = Console(file=io.StringIO(), width=100)
    console.print(comparison(compare(["One", "Two"])))
    assert "gain over default 1.100 1.100" in " ".join(console.file.getvalue().split())
