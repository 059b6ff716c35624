"""Where gatetune keeps what it downloads and builds."""

import os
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


@contextmanager
def cache_lock(name: str) -> Iterator[None]:
    """Wait until no other process is making the cache entry `name`."""
    with FileLock(cache_folder("locks") / f"{name}.lock"):
        yield
