"""Named locks among the processes that share a database. A process that dies gives up its locks."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa
from filelock import FileLock, Timeout


@contextmanager
def held(engine: sa.Engine, name: str, *, wait: bool = True) -> Iterator[bool]:
    """Hold the lock for a `with` block. Without `wait`, the block gets False if another process has it."""
    digest = hashlib.sha256(f"gatetune {name}".encode(errors="replace")).digest()
    if engine.dialect.name == "postgresql":
        yield from _advisory(engine, int.from_bytes(digest[:8], signed=True), wait)
    elif engine.url.database:
        yield from _beside(Path(f"{engine.url.database}-locks"), digest[:8].hex(), wait)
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


def _beside(folder: Path, name: str, wait: bool) -> Iterator[bool]:
    folder.mkdir(exist_ok=True)
    lock = FileLock(folder / name)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
