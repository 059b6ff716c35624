"""Tables as files."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from db import bundle
from db.store import Store
from reports.header import header
from reports.table_json import tables_json
from search_spaces.errors import InputError
from tuner.progress import Listener
from tuner.results import find_all

FORMATS = ("header", "json", "bundle")


def export(
    devices: Sequence[str] = (),
    *,
    format: str = "header",
    db: str | Path | None = None,
    listener: Listener | None = None,
) -> bytes:
    """The named devices' tables, or those of every device in the database, in one of `FORMATS`."""
    listener = listener or Listener()
    if format not in FORMATS:
        raise InputError(f"there is no format {format!r}; choose from {', '.join(FORMATS)}")
    with Store(db, create=False) as store:
        found = find_all(store, devices)
        for each in found:
            listener.say(f"{each.table.device}: {each.table.origin}, from {each.source}")
        if format == "bundle":
            if len(found) > 1:
                raise InputError("a bundle holds one run; name one device")
            return bundle.pack(found[0].recording(), found[0].table)
    tables = [each.table for each in found]
    return (header(tables) if format == "header" else tables_json(tables)).encode()


def write_whole(path: Path, content: bytes) -> None:
    """The file appears complete or not at all. A device or a pipe is simply written to."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        target = path.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".gatetune-") as folder:
            draft = Path(folder) / "draft"
            with draft.open("wb") as file:
                file.write(content)
                os.fsync(file.fileno())
            draft.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; give another path with -o") from None
