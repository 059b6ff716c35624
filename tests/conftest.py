import signal
import sys
import uuid

import pytest
import sqlalchemy as sa

from db.connect import database_url
from db.store import Store
from tests.stand_ins.postgres import postgres
from tuner import cli


@pytest.fixture(autouse=True)
def own_folders(request, tmp_path, monkeypatch):
    """No test touches the user's database. Slow tests share the user's cache, which saves them minutes."""
    monkeypatch.setenv("GATETUNE_DB", str(tmp_path / "default.db"))
    monkeypatch.setenv("GATETUNE_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setenv("COLUMNS", "80")
    if not any(map(request.node.get_closest_marker, ("slow", "matrix"))):
        monkeypatch.setenv("GATETUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def own_signals():
    """The command line takes these over for the rest of its process."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in handlers.items():
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


@pytest.fixture
def gatetune(monkeypatch, capfd):
    """Runs a command in this process, holds it to an exit status, and gives its output."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["gatetune", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        captured = capfd.readouterr()
        assert stop.value.code == status, captured.err
        return captured

    return run


@pytest.fixture(scope="session")
def postgres_server():
    with postgres() as url:
        yield url


@pytest.fixture
def postgres_url(postgres_server):
    """Of a new, empty database."""
    name, engine = f"test_{uuid.uuid4().hex}", sa.create_engine(database_url(f"{postgres_server}postgres"))
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql(f"CREATE DATABASE {name}")
    engine.dispose()
    return postgres_server + name


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def any_db(request, tmp_path):
    """A value for --db, of each kind."""
    return str(tmp_path / "runs.db") if request.param == "sqlite" else request.getfixturevalue("postgres_url")


@pytest.fixture
def any_store(any_db):
    with Store(any_db) as opened:
        yield opened


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "runs.db") as opened:
        yield opened
