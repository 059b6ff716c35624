"""From `--db` to connections."""

import os
import sqlite3
from functools import partial
from pathlib import Path
from typing import Any, Literal

import sqlalchemy as sa
from platformdirs import user_data_path
from sqlalchemy.exc import ArgumentError

from search_spaces.errors import InputError

# Optuna owns `alembic_version`.
VERSION_TABLE = "gatetune_version"
LOCK_WAIT_S = 30

# An immutable file is read with no lock and no log, which is all that a read-only folder allows.
SqliteMode = Literal["rwc", "ro", "immutable"]


def database_url(where: str | Path | None) -> sa.URL:
    """`--db` as a URL: a path, a URL, or by default `GATETUNE_DB` or a file in the user's data folder."""
    text = str(where or os.environ.get("GATETUNE_DB") or user_data_path("gatetune") / "gatetune.db")
    if "://" not in text:
        return sa.URL.create("sqlite", database=str(Path(text).expanduser().absolute()))
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        raise InputError("--db is not a valid URL; give a file's path or postgresql://USER@HOST/NAME") from None
    if "@" in (url.host or ""):
        raise InputError("--db has more than one @; write an @ in the password as %40")
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise InputError(f"gatetune cannot use a {url.drivername} database; give a file's path or a postgresql:// URL")
    return url


def describe(url: sa.URL) -> str:
    """The database's name for messages. It leaves out the password, and the options, which may hold one too."""
    return str(sqlite_file(url) or sa.URL.create(url.get_backend_name(), None, None, url.host, url.port, url.database))


def as_typed(where: str | Path | None) -> str | None:
    """`--db` for a command that is suggested to the user, with no password and no options."""
    if "://" not in str(where):
        return str(where) if where else None
    url = sa.make_url(str(where))
    return str(sa.URL.create(url.drivername, url.username, None, url.host, url.port, url.database))


def sqlite_file(url: sa.URL) -> Path | None:
    is_file = url.get_backend_name() == "sqlite" and url.database != ":memory:"
    return Path(url.database).absolute() if is_file and url.database else None


def connect_sqlite(file: Path, mode: SqliteMode) -> sqlite3.Connection:
    query = "immutable=1" if mode == "immutable" else f"mode={mode}"
    connection = sqlite3.connect(f"{file.as_uri()}?{query}", timeout=LOCK_WAIT_S, uri=True, check_same_thread=False)
    try:
        # With a write-ahead log, a commit that does not wait for the disk still survives a killed process.
        connection.execute("PRAGMA synchronous = NORMAL")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def engine_options(url: sa.URL, mode: SqliteMode = "rwc") -> dict[str, Any]:
    file = sqlite_file(url)
    return {"creator": partial(connect_sqlite, file, mode), "poolclass": sa.QueuePool} if file else {}


def make_engine(url: sa.URL, mode: SqliteMode = "rwc") -> sa.Engine:
    try:
        return sa.create_engine(url, **engine_options(url, mode))
    except (ArgumentError, ImportError) as error:
        remedy = 'run `pip install ".[postgres]"` in the gatetune checkout'
        raise InputError(f"cannot use a {url.drivername} database ({error}); {remedy}") from None
