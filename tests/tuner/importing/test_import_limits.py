import csv
import io
import json

import pytest
from hypothesis import strategies as st
from scipy.sparse import issparse

import tuner
from db import bundle
from reports.exports.table_json import tables_json
from search_spaces.errors import InputError
from tests.stand_ins.damage import ODD, damaged_bytes, damaged_data, examples, for_all, result_or_none
from tests.stand_ins.pasted import batched_table, bench_rows, cuda_log, markdown, model_log, observations, ops_console
from tuner.deciding.by_type import decide_types
from tuner.deciding.changes import Policy
from tuner.importing.pairing import pair_up
from tuner.importing.stored_runs import decided

HEADING = "device,model,quant,batch,arm,tokens_per_s\n"
TIDY = HEADING + "".join(f"card,m,Q4_K,8,{row}\n" for row in ("mmvq,900.5", "mmq,1100.25", "mmvq,901", "mmq,1102"))
RECORD = {
    "gpu_info": "Card", "backends": "CUDA", "model_filename": "m-Q4_K.gguf", "model_type": "llama 8B Q4_K - Medium",
    "model_size": 4_500_000_000, "model_n_params": 8_000_000_000, "n_ubatch": 512, "n_prompt": 4, "n_gen": 0,
    "avg_ns": 10_000_000, "avg_ts": 400.5,
}  # fmt: skip
REPEATED = RECORD | {"samples_ns": [9_000_000, 11_000_000]}


def as_csv(records, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([records[0], *(each.values() for each in records)])
    return text.getvalue()


def as_sql(records):
    rows = (", ".join("'" + str(value).replace("'", "''") + "'" for value in each.values()) for each in records)
    return "".join(f"INSERT INTO llama_bench ({', '.join(records[0])}) VALUES ({row});\n" for row in rows)


WRITERS = {
    "json": lambda records: json.dumps(records, indent=2),
    "jsonl": lambda records: "\n".join(map(json.dumps, records)),
    "csv": as_csv,
    "tsv": lambda records: as_csv(records, "\t"),
    "sql": as_sql,
}
FILES = {name: write([RECORD] * 2) for name, write in WRITERS.items()} | {
    "tidy": TIDY,
    "markdown": "  Device 0: Card, compute capability 8.9\n| model | size | params | backend | test | t/s |\n"
    "| --- | --: | --: | --- | --: | --: |\n| llama 8B Q4_0 | 4.21 GiB | 8.03 B | CUDA | pp4 | 400.50 ± 1.20 |\n",
}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lambda: "x" * (17 << 20), "over 16 MiB"),
        (lambda: "\n" * 600_000, "over 500000 lines"),
        (lambda: '{"a":' * 100_000, "damaged or nested too deeply"),
        (lambda: '{"a":' * 500 + "1" + "}" * 500, "nested over 8 deep"),
        (lambda: HEADING.replace("\n", ",x" * 300 + "\n") + "1," * 305 + "1", "over 256 columns"),
        (lambda: TIDY.replace("card", "c" * 2000), "device has over 1000 characters"),
        (lambda: json.dumps(RECORD | {"samples_ns": [1000] * 1001}), "over 1000 repetitions"),
        (lambda: HEADING + "".join(f"c{n},m,Q4_K,8,mmq,9\n" for n in range(300)), "over 256 devices"),
        (lambda: TIDY.replace(",8,", ",999999999,"), "the batch is over"),
        (lambda: TIDY.replace("900.5", "1e14"), "a speed is not from"),
        (lambda: json.dumps(RECORD | {"samples_ns": [1]}), "a speed is not from"),
        *((lambda bad=bad: TIDY.replace("900.5", bad), "above 0") for bad in ("nan", "inf", "1e999", "-1", "0")),
        *((lambda n=n: json.dumps(RECORD | {"samples_ns": [n]}), "above 0") for n in (float("nan"), 1e999, -1, 0)),
        pytest.param(lambda: HEADING + "c,m,Q4_K,8,mmq,9\n" * 10_001, "over 10000 results", marks=pytest.mark.slow),
    ],
)
def test_a_file_past_a_limit_is_refused_and_stores_nothing(tmp_path, text, message):
    (tmp_path / "good").write_text(TIDY)
    (tmp_path / "bad").write_text(text())
    with pytest.raises(InputError, match=f"bad: .*{message}"):
        tuner.import_files([tmp_path / "good", tmp_path / "bad"])
    assert not (tmp_path / "default.db").exists()


@pytest.mark.slow
@pytest.mark.parametrize("filling", ["\r", " \n", "\u0301\u0316", "ggml_vulkan: 0 = "])
def test_padding_that_a_pattern_would_go_back_over_changes_nothing(filling):
    padded = TIDY + "# " + filling * 100_000 + "x"
    assert observations(padded.encode()) == observations(TIDY.encode())


@pytest.mark.parametrize("name", [ODD, "a\ud800b", "a\0b"], ids=ascii)
def test_names_are_stored_as_one_printable_line(tmp_path, name):
    (tmp_path / "a").write_text(json.dumps(RECORD | {"gpu_info": name, "model_filename": name, "build_commit": name}))
    for device in (None, f"{name} 2"):
        tuner.import_files([tmp_path / "a"], device=device)
        stored = tuner.load_table().device
        assert stored.isprintable() and stored.startswith(name[0]) and name[-1] in stored


@examples(10, 300)
def test_results_read_back_from_every_format(count):
    names = st.text("ab0 ,;'\"()é\u663e", min_size=1, max_size=9).map(lambda text: f"x{'_'.join(text.split(' '))}x")
    results = st.tuples(names, st.integers(1, 512), st.integers(1, 10**8).map(lambda number: number / 100))

    @for_all(count, st.lists(results, min_size=1, max_size=3))
    def _(rows):
        records = [
            RECORD | {"gpu_info": d, "n_prompt": n, "avg_ts": s, "avg_ns": round(n * 1e9 / s)} for d, n, s in rows
        ]
        tidy = [dict(zip(HEADING.strip().split(","), (d, "m", "Q4_K", n, "mmq", s), strict=True)) for d, n, s in rows]
        for text in (*(write(records) for write in WRITERS.values()), as_csv(tidy), as_csv(tidy, ";")):
            read = observations(text.encode())
            assert [(each.device, each.batch, *each.tokens_per_s) for each in read] == rows


def test_a_large_import_is_decided_without_a_matrix_of_models_by_models():
    read = []
    for variant in ("mmvq", "mmq"):
        rows = [row for number in range(100) for row in bench_rows(variant, model=f"m{number} 7B Q4_0")]
        read += [each._replace(variant=variant) for each in observations(markdown(rows), "card")]
    [result] = decide_types([decided("card", pair_up(read))[0]], Policy())
    assert [issparse(point.prediction.shares) for point in result.decision.simulation.points] == [True] * 8


def check_usable(observations, folder):
    """Check that whatever was read can be decided, exported and moved as a bundle."""
    other = [each._replace(variant="mmq", tokens_per_s=(1e-3, 1e8)) for each in observations if not each.variant]
    stored_run, table = decided(
        "card", pair_up([each._replace(variant=each.variant or "mmvq") for each in observations] + other)
    )
    json.loads(tables_json([table]), parse_constant=pytest.fail)
    (folder / "b").write_bytes(bundle.pack(stored_run, table))
    assert len(bundle.read_stored_run(folder / "b").samples) == len(stored_run.samples)


COMPARED = markdown(
    [
        {"GPU": "T1", "Model": "wren 7B Q4_0", "Test": f"pp{n}", "t/s mmvq": 9, "t/s mmq": 18, "Speedup": 2}
        for n in (1, 2)
    ]
)


@pytest.mark.filterwarnings("error")
@examples(150, 2000, pytest.mark.slow)
def test_a_damaged_file_is_refused_or_can_be_used(tmp_path, count):
    pieces = [b",", b'"', b"\n", b"|", b"'", b"0", b"-", b"e9", b"99999", b"{", b"\xff\xfe"]
    texts = [*FILES.values(), ops_console("mmq"), cuda_log("T1") + model_log() + batched_table("mmq"), COMPARED]
    edited = damaged_data(REPEATED).map(lambda record: json.dumps(record).encode())

    @for_all(count, st.one_of(edited, *(damaged_bytes(text.encode(), pieces) for text in texts)))
    def _(data):
        if found := result_or_none(observations, data):
            check_usable(found, tmp_path)
