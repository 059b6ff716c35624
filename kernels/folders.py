"""Where gatetune keeps what it downloads and builds, and how it writes a file."""

import errno
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from search_spaces.errors import FREE_SPACE, GatetuneError, InputError


def cache_folder(*parts: str) -> Path:
    """A folder of the cache, which `GATETUNE_CACHE` moves. It is made if need be."""
    folder = Path(os.environ.get("GATETUNE_CACHE") or user_cache_path("gatetune")).absolute().joinpath(*parts)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def cache_lock(name: str) -> Iterator[None]:
    """Wait until no other process is making the cache entry `name`."""
    from filelock import FileLock  # It loads asyncio, which would slow every worker's start.

    with FileLock(cache_folder("locks") / f"{name}.lock"):
        yield


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def write_whole(path: Path, content: bytes) -> None:
    """The file appears complete or not at all. A device or a pipe is simply written to."""
    try:
        if path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd"))):
            with path.open("ab") as file:
                file.write(content)
        else:
            _replace(Path(os.path.realpath(path)), content)
    except BrokenPipeError:
        raise
    except OSError as error:
        if is_disk_full(error):
            raise GatetuneError(f"cannot write {path}: {error.strerror}; {FREE_SPACE}") from None
        raise InputError(f"cannot write {path}: {error.strerror}; give a path that you can write") from None


def _replace(path: Path, content: bytes) -> None:
    """Drafts are named after their file, so that the next write can remove those that a kill has left."""
    prefix = f".gatetune-{zlib.crc32(os.fsencode(path.name)):08x}-"
    draft = path.with_name(prefix + uuid.uuid4().hex)
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(path, draft)
        # If the draft is gone, another process has just written the file, as if after this one.
        with suppress(FileNotFoundError):
            draft.replace(path)
        for stale in path.parent.glob(f"{prefix}*"):
            with suppress(OSError):
                stale.unlink()
    finally:
        draft.unlink(missing_ok=True)
