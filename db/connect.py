"""Open a database and bring its tables up to date."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from platformdirs import user_data_path
from sqlalchemy.exc import ArgumentError, DBAPIError

from search_spaces.errors import GatetuneError, InputError

# Optuna owns `alembic_version`.
VERSION_TABLE = "gatetune_version"
MIGRATIONS = Path(__file__).parent / "migrations"
LOCK_WAIT_S = 30
_MIGRATION_LOCK = 0x67617465

_REMEDIES = {
    "not a database": "give a gatetune database, or a new path, with --db",
    "malformed": "restore it from a copy, or give a new path with --db",
    "locked": "close the program that holds it and try again",
    "readonly": "make it and its folder writable, or give another path with --db",
    "authentication failed": "check the user and password, which PGPASSWORD or ~/.pgpass may hold",
    "disk is full": "free some space and run the same command again",
}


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


def sqlite_file(url: sa.URL) -> Path | None:
    return Path(url.database) if url.get_backend_name() == "sqlite" and url.database else None


def describe_failure(url: sa.URL, error: DBAPIError) -> GatetuneError:
    cause = " ".join(str(error.orig).split())
    for password in (url.password, url.query.get("password")):
        cause = cause.replace(str(password), "***") if password else cause
    remedy = next((remedy for sign, remedy in _REMEDIES.items() if sign in cause), "check --db")
    return GatetuneError(f"cannot use the database {describe(url)}: {cause}; {remedy}")


def make_engine(url: sa.URL) -> sa.Engine:
    try:
        engine = sa.create_engine(url)
    except (ArgumentError, ImportError) as error:
        remedy = 'run `pip install ".[postgres]"` in the gatetune checkout'
        raise InputError(f"cannot use a {url.drivername} database ({error}); {remedy}") from None
    prepare_sqlite(engine)
    return engine


def prepare_sqlite(engine: sa.Engine) -> None:
    """With a write-ahead log, a commit that does not wait for the disk still survives a killed process."""

    def on_connect(connection: Any, _: object) -> None:
        connection.execute(f"PRAGMA busy_timeout = {LOCK_WAIT_S * 1000}")
        connection.execute("PRAGMA synchronous = NORMAL")

    if engine.dialect.name == "sqlite":
        sa.event.listen(engine, "connect", on_connect)
        engine.dispose()


def migrate(engine: sa.Engine) -> None:
    known = sorted(path.name.partition("_")[0] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))
    file = sqlite_file(engine.url)
    with engine.connect() as connection:
        tables = sa.inspect(connection).get_table_names()
        version = connection.scalar(sa.text(f"SELECT * FROM {VERSION_TABLE}")) if VERSION_TABLE in tables else None
        if version == known[-1]:
            return
        if version and version not in known:
            raise InputError(f"{describe(engine.url)} was written by a newer gatetune; upgrade gatetune to open it")
        if file and tables and version is None and "studies" not in tables:
            raise InputError(f"{file} is another program's database; give a new path with --db")
        if connection.dialect.name == "postgresql":
            # Until the commit. Alembic then finds the work done if another machine was first.
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        if file:
            if version:
                _back_up(file, version)
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            # Python's driver would commit each CREATE by itself, and a kill could leave half a schema.
            connection.exec_driver_sql("BEGIN IMMEDIATE")

        from alembic import command
        from alembic.config import Config

        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
        command.upgrade(config, "head")
        connection.commit()


def _back_up(file: Path, version: str) -> None:
    with closing(sqlite3.connect(file)) as old, closing(sqlite3.connect(f"{file}.{version}.bak")) as copy:
        old.backup(copy)
