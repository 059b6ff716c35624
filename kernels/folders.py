"""Where gatetune keeps what it downloads and builds."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def cache_folder(*parts: str) -> Path:
    """A folder of the cache, which `GATETUNE_CACHE` moves. It is made if need be."""
    folder = Path(os.environ.get("GATETUNE_CACHE") or user_cache_path("gatetune")).absolute().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_whole(path: Path, content: bytes) -> None:
    """The file appears complete or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".gatetune-") as folder:
        draft = Path(folder) / "draft"
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def cache_lock(name: str) -> Iterator[None]:
    """Wait until no other process is making the cache entry `name`."""
    with FileLock(cache_folder("locks") / f"{name}.lock"):
        yield
