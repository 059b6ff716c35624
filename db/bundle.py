"""A run in one compressed file: two lines of JSON under xz, first the table and then all that it was decided from.

Samples are columns of whole nanoseconds. Each time is stored as its step from the last time of the same case and
variant, and device time as its distance from host time, which makes the file about half as large.
"""

from __future__ import annotations

import json
import lzma
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, BinaryIO, NamedTuple

from pydantic import Field
from pydantic_core import from_json

from search_spaces.errors import InputError
from search_spaces.files import opened
from search_spaces.formats import from_data, to_data
from search_spaces.records.results import Check, Conditions, DeviceAndSource, Origin, Round, Status, StoredRun
from search_spaces.records.soundness import MAX_TIME_NS, check_stored_run
from search_spaces.records.table import Table
from search_spaces.records.verification import ModelRun
from search_spaces.space import Space
from search_spaces.work import Case, Use, Variant

if TYPE_CHECKING:
    import pandas as pd

# Format 2 adds further dimensions, scenarios and temporary memory. A run with none of them is written as format 1,
# which older releases read.
FORMAT = 2
MEASURED = Path(__file__).parent / "measured"
# A default tune of llama.cpp's CUDA kernels has 6 MiB, 1.3 million values, and 100,000 lists, objects and keys.
MAX_BYTES = 128 << 20
MAX_VALUES = 24_000_000
MAX_CONTAINERS = 2_500_000
XZ_MARK = b"\xfd7zXZ\x00"
REMEDY = "export the bundle again"

_Whole = Annotated[int, Field(strict=True, ge=-MAX_TIME_NS, le=MAX_TIME_NS)]


class _Use(NamedTuple):
    model: str
    quant: str
    case: int
    per_step: float
    scenario: str = ""


class _Check(NamedTuple):
    case: int
    variant: int
    status: Status
    family: str
    launches: str
    error: float | None
    detail: str
    scratch_bytes: Annotated[_Whole, Field(ge=0)] = 0


@dataclass(frozen=True, kw_only=True)
class _Samples:
    round: list[_Whole]
    case: list[_Whole]
    arm: list[_Whole]
    time_step_ns: list[_Whole]
    device_less_ns: list[_Whole | None]


@dataclass(frozen=True, kw_only=True)
class _Body:
    """`uses`, `checks` and `samples` name cases and variants by their index."""

    subject: DeviceAndSource
    space: Space
    date: str
    origin: Origin
    conditions: Conditions
    cases: tuple[Case, ...]
    arms: tuple[Variant, ...]
    uses: list[_Use]
    checks: list[_Check]
    rounds: tuple[Round, ...]
    samples: _Samples
    verifications: tuple[ModelRun, ...] = ()


def pack(run: StoredRun, table: Table) -> bytes:
    cases = {case: index for index, case in enumerate(run.cases)}
    variants = {variant: index for index, variant in enumerate(run.variants)}
    samples = run.samples
    time_ns = (samples["time_us"] * 1000).round().astype("int64")
    less_ns = time_ns - (samples["device_us"] * 1000).round()
    body = _Body(
        subject=run.device_and_source,
        space=run.space,
        date=run.date,
        origin=run.origin,
        conditions=run.conditions,
        cases=run.cases,
        arms=run.variants,
        uses=[_Use(use.model, use.quant, cases[use.case], use.per_step, use.scenario) for use in run.workload],
        checks=[_Check(cases[case], variants[variant], *check) for (case, variant), check in run.checks.items()],
        rounds=run.rounds,
        verifications=run.verifications,
        samples=_Samples(
            round=samples["round"].tolist(),
            case=samples["case"].tolist(),
            arm=samples["arm"].tolist(),
            time_step_ns=(time_ns - time_ns.groupby([samples["case"], samples["arm"]]).shift(fill_value=0)).tolist(),
            device_less_ns=[int(less) if less == less else None for less in less_ns.tolist()],
        ),
    )
    data = to_data(body)
    # A case ends with its further dimensions, a use with its scenario, and a check with its temporary memory.
    is_format_1 = not any(row[-1] for row in data["cases"] + data["uses"] + data["checks"])
    if is_format_1:
        data |= {key: [row[:-1] for row in data[key]] for key in ("cases", "uses", "checks")}
    lines = [{"gatetune_bundle": 1 if is_format_1 else FORMAT, "table": to_data(table)}, data]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    if excess := _excess([text.encode()]):
        raise InputError(f"as a bundle this run would have {excess}; export json, or tune fewer types in each run")
    return lzma.compress(text.encode(), filters=[{"id": lzma.FILTER_LZMA2, "preset": 6, "pb": 0, "lc": 4}])


def read_table(path: Path) -> Table:
    """Read only the table, without unpacking the samples."""
    return from_data(Table, _lines(path, 1)[0].get("table"), str(path), REMEDY)


def read_stored_run(path: Path) -> StoredRun:
    body = from_data(_Body, _lines(path, 2)[1], str(path), REMEDY)
    try:
        cases, variants = dict(enumerate(body.cases)), dict(enumerate(body.arms))
        run = StoredRun(
            device_and_source=body.subject,
            space=body.space,
            workload=tuple(Use(u.model, u.quant, cases[u.case], u.per_step, u.scenario) for u in body.uses),
            date=body.date,
            origin=body.origin,
            conditions=body.conditions,
            cases=body.cases,
            variants=body.arms,
            checks={(cases[row[0]], variants[row[1]]): Check(*row[2:]) for row in body.checks},
            rounds=body.rounds,
            verifications=body.verifications,
            samples=_frame(body.samples),
        )
        check_stored_run(run)
    except KeyError as error:
        raise InputError(f"{path} contradicts itself (it lacks an entry {error}); {REMEDY}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{path} contradicts itself ({error}); {REMEDY}") from None
    return run


def _frame(samples: _Samples) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame({"round": samples.round, "case": samples.case, "arm": samples.arm}, dtype="int64")
    steps = pd.Series(samples.time_step_ns, index=frame.index, dtype="int64")
    time_ns = steps.groupby([frame["case"], frame["arm"]]).cumsum()
    less_ns = pd.Series(samples.device_less_ns, index=frame.index, dtype=float)
    return frame.assign(time_us=time_ns / 1000, device_us=(time_ns - less_ns) / 1000)


def _lines(path: Path, count: int) -> list[dict[str, Any]]:
    """Parse the first lines. Their unpacked size is measured first, a piece at a time, to bound the memory used."""
    with opened(path) as file:
        if file.read(len(XZ_MARK)) != XZ_MARK:
            raise InputError(f"{path} is not a bundle; make one with `gatetune export --format bundle`")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, which no bundle is; {REMEDY}")
        try:
            if excess := _excess(_pieces(file, count == 1)):
                raise InputError(f"{path} unpacks to {excess}, which no bundle does; {REMEDY}")
            file.seek(0)
            with lzma.open(file) as unpacked:
                first = from_json(unpacked.readline())
                _check_format(path, first)
                return [first, *(from_json(unpacked.readline()) for _ in range(count - 1))]
        except (lzma.LZMAError, EOFError, ValueError) as error:
            raise InputError(f"{path} is damaged or no bundle ({error}); {REMEDY}") from None


def _pieces(file: BinaryIO, first_line_only: bool) -> Iterable[bytes]:
    """Yield the unpacked text in pieces. Reading to the end makes xz verify its checksum."""
    file.seek(0)
    with lzma.open(file) as unpacked:
        while piece := unpacked.read(1 << 18):
            yield piece
            if first_line_only and b"\n" in piece:
                return


def _excess(pieces: Iterable[bytes]) -> str:
    """Name the first limit that the text exceeds. Values count too, since one byte of JSON can take 20 once parsed."""
    size = values = containers = 0
    for piece in pieces:
        size, values = size + len(piece), values + piece.count(b",")
        containers += sum(map(piece.count, (b"[", b"{", b'":')))
        if size > MAX_BYTES:
            return f"over {MAX_BYTES >> 20} MiB"
        if values > MAX_VALUES or containers > MAX_CONTAINERS:
            return f"over {MAX_VALUES} values or {MAX_CONTAINERS} lists, objects and keys"
    return ""


def _check_format(path: Path, first: object) -> None:
    number = first.get("gatetune_bundle") if isinstance(first, dict) else None
    if type(number) is not int or number < 1:
        raise ValueError("it holds something else")
    if number > FORMAT:
        raise InputError(f"{path} was written by a newer gatetune; upgrade gatetune to read it")
