"""A run in one compressed file: two lines of JSON under xz, first the table and then all that it was decided from.

Samples are columns of whole nanoseconds. Each time is stored as its step from the last time of the same case and
arm, and device time as its distance from host time, which makes the file about half as large.
"""

from __future__ import annotations

import json
import lzma
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from search_spaces.errors import InputError
from search_spaces.formats import from_data, to_data
from search_spaces.results import Check, Conditions, Origin, Recording, Round, Status, Subject
from search_spaces.space import Space
from search_spaces.table import Table
from search_spaces.verification import ModelRun
from search_spaces.work import SHIPPED, Arm, Case, Use

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
MEASURED = Path(__file__).parent / "measured"
MAX_BYTES = 512 << 20
_XZ = b"\xfd7zXZ\x00"
_REMEDY = "export the bundle again"


@dataclass(frozen=True, kw_only=True)
class _Samples:
    round: list[int]
    case: list[int]
    arm: list[int]
    time_step_ns: list[int]
    device_less_ns: list[int | None]


@dataclass(frozen=True, kw_only=True)
class _Body:
    """`uses`, `checks` and `samples` name cases and arms by their index."""

    subject: Subject
    space: Space
    date: str
    origin: Origin
    conditions: Conditions
    cases: tuple[Case, ...]
    arms: tuple[Arm, ...]
    uses: list[tuple[str, str, int, float]]
    checks: list[tuple[int, int, Status, str, str, float | None, str]]
    rounds: tuple[Round, ...]
    samples: _Samples
    verifications: tuple[ModelRun, ...] = ()


def pack(recording: Recording, table: Table) -> bytes:
    cases = {case: index for index, case in enumerate(recording.cases)}
    arms = {arm: index for index, arm in enumerate(recording.arms)}
    samples = recording.samples
    time_ns = (samples["time_us"] * 1000).round().astype("int64")
    less_ns = time_ns - (samples["device_us"] * 1000).round()
    body = _Body(
        subject=recording.subject,
        space=recording.space,
        date=recording.date,
        origin=recording.origin,
        conditions=recording.conditions,
        cases=recording.cases,
        arms=recording.arms,
        uses=[(use.model, use.quant, cases[use.case], use.per_step) for use in recording.workload],
        checks=[(cases[case], arms[arm], *check) for (case, arm), check in recording.checks.items()],
        rounds=recording.rounds,
        verifications=recording.verifications,
        samples=_Samples(
            round=samples["round"].tolist(),
            case=samples["case"].tolist(),
            arm=samples["arm"].tolist(),
            time_step_ns=(time_ns - time_ns.groupby([samples["case"], samples["arm"]]).shift(fill_value=0)).tolist(),
            device_less_ns=[int(less) if less == less else None for less in less_ns.tolist()],
        ),
    )
    lines = [{"gatetune_bundle": FORMAT, "table": to_data(table)}, to_data(body)]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    return lzma.compress(text.encode(), filters=[{"id": lzma.FILTER_LZMA2, "preset": 6, "pb": 0, "lc": 4}])


def read_table(path: Path) -> Table:
    """The table alone, without unpacking the samples."""
    return from_data(Table, next(_lines(path)).get("table"), str(path), _REMEDY)


def read_recording(path: Path) -> Recording:
    _, data = _lines(path)
    body = from_data(_Body, data, str(path), _REMEDY)
    try:
        cases, arms = dict(enumerate(body.cases)), dict(enumerate(body.arms))
        recording = Recording(
            subject=body.subject,
            space=body.space,
            workload=tuple(Use(model, quant, cases[case], count) for model, quant, case, count in body.uses),
            date=body.date,
            origin=body.origin,
            conditions=body.conditions,
            cases=body.cases,
            arms=body.arms,
            checks={(cases[row[0]], arms[row[1]]): Check(*row[2:]) for row in body.checks},
            rounds=body.rounds,
            verifications=body.verifications,
            samples=_frame(body.samples),
        )
        _validate(recording)
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{path} contradicts itself ({error}); {_REMEDY}") from None
    return recording


def _frame(samples: _Samples) -> pd.DataFrame:
    import pandas as pd

    frame = pd.DataFrame({"round": samples.round, "case": samples.case, "arm": samples.arm}, dtype="int64")
    steps = pd.Series(samples.time_step_ns, index=frame.index, dtype="int64")
    time_ns = steps.groupby([frame["case"], frame["arm"]]).cumsum()
    less_ns = pd.Series(samples.device_less_ns, index=frame.index, dtype=float)
    return frame.assign(time_us=time_ns / 1000, device_us=(time_ns - less_ns) / 1000)


def _validate(recording: Recording) -> None:
    """Refuse what deciding would trip over."""
    samples, cases, arms = recording.samples, dict(enumerate(recording.cases)), dict(enumerate(recording.arms))
    used = {use.case for use in recording.workload}
    if len(set(recording.cases)) < len(cases) or len(set(recording.arms)) < len(arms):
        raise ValueError("a case or an arm is listed twice")
    if (samples["time_us"] <= 0).any() or not all(0 < use.per_step < 1e9 for use in recording.workload):
        raise ValueError("a time or a count is not positive")
    if not samples["round"].isin([each.number for each in recording.rounds]).all():
        raise ValueError("a sample has no round")
    for case in used:
        recording.space.shipped_values(case)
    for case, arm in set(zip(samples["case"].tolist(), samples["arm"].tolist(), strict=True)):
        checked = (cases[case], SHIPPED if arms[arm].is_shipped else arms[arm]) in recording.checks
        if cases[case] not in used or not checked or (cases[case], SHIPPED) not in recording.checks:
            raise ValueError(f"{cases[case]} has samples but no use or no check")
    for cell in (cell for run in recording.verifications for cell in run.cells):
        for record in cell.records:
            if min(record["samples_ns"]) <= 0 or record["n_prompt"] + record["n_gen"] <= 0:
                raise ValueError("a whole-model time is not positive")
        if any(gate not in recording.space.by_name for _, gate in cell.gates):
            raise ValueError("a whole-model test names an unknown gate")
    is_shipped = samples["arm"].map({index: arm.is_shipped for index, arm in arms.items()})
    if not is_shipped.groupby([samples["round"], samples["case"]]).any().all():
        raise ValueError("a round lacks the shipped arm")


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    try:
        with path.open("rb") as file:
            if file.read(len(_XZ)) != _XZ:
                raise InputError(f"{path} is not a bundle; make one with `gatetune export --format bundle`")
        with lzma.open(path) as file:
            for number in range(2):
                line = file.readline(MAX_BYTES + 1)
                if len(line) > MAX_BYTES:
                    raise InputError(f"{path} unpacks to over {MAX_BYTES >> 20} MiB, which no run does; {_REMEDY}")
                data = json.loads(line)
                if not isinstance(data, dict) or (number == 0 and "gatetune_bundle" not in data):
                    raise ValueError("it holds something else")
                if number == 0 and data["gatetune_bundle"] != FORMAT:
                    raise InputError(f"{path} was written by a newer gatetune; upgrade gatetune to read it")
                yield data
            # Reading to the end makes xz verify its checksum.
            file.read(1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (lzma.LZMAError, EOFError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged or no bundle ({error}); {_REMEDY}") from None
