"""Named locks among the processes that share a database. A process that dies gives up its locks."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock, Timeout

from db.connect import sqlite_file


@contextmanager
def held(engine: sa.Engine, name: str, *, wait: bool = True, is_single_use: bool = False) -> Iterator[bool]:
    """Hold the lock for a `with` block. Without `wait`, the block gets False if another process has it.

    The file of a lock that `is_single_use` goes when it is given up, so nobody may be waiting for it.
    """
    digest = hashlib.sha256(f"gatetune {name}".encode(errors="replace")).digest()
    if engine.dialect.name == "postgresql":
        yield from _advisory(engine, int.from_bytes(digest[:8], signed=True), wait)
    elif file := sqlite_file(engine.url):
        yield from _beside(Path(f"{file.resolve()}-locks", digest[:8].hex()), wait, is_single_use)
    else:
        yield True  # No other process can see a database in memory.


def _advisory(engine: sa.Engine, key: int, wait: bool) -> Iterator[bool]:
    number = sa.cast(key, sa.BigInteger)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        answer = connection.scalar(
            sa.select((sa.func.pg_advisory_lock if wait else sa.func.pg_try_advisory_lock)(number))
        )
        is_held = wait or bool(answer)
        try:
            yield is_held
        finally:
            if is_held:
                connection.execute(sa.select(sa.func.pg_advisory_unlock(number)))


def _beside(path: Path, wait: bool, is_single_use: bool) -> Iterator[bool]:
    path.parent.mkdir(exist_ok=True)
    lock = FileLock(path)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
        if is_single_use:
            with suppress(OSError):
                path.unlink()
