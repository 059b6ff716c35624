"""From a file's bytes to its observations."""

from search_spaces.errors import InputError
from tuner.importing import llama_bench, tidy
from tuner.importing.cells import speeds
from tuner.importing.logs import logs_by_line
from tuner.importing.observations import Observation
from tuner.importing.rows import read_rows
from tuner.importing.text import decode


def read_observations(data: bytes, device: str | None, arm: str | None) -> list[Observation]:
    text = decode(data)
    rows, logs = read_rows(text), logs_by_line(text)
    if device and len(named := {row.cells["device"].lower() for row in rows if row.cells.get("device")}) > 1:
        raise InputError(f"it holds {len(named)} devices, which --device would merge; leave that out")
    return [
        llama_bench.observe(row, speed, logs[row.line - 1], device)
        if row.cells.keys() & {"t_s", "avg_ts"}
        else tidy.observe(row, speed, device, arm)
        for row, speed in zip(rows, speeds(rows), strict=True)
    ]
