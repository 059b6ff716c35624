"""Runs in a database."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, Self

import sqlalchemy as sa

from db.connect import database_url, describe, engine_options, sqlite_file
from db.failures import describe_failure, reading
from db.imports import Imported, save_imports
from db.locks import held
from db.opening import open_for_reading, open_for_writing
from db.reading import read_recording
from db.schema import RunRow, VerificationRow
from db.writing import RunRows, RunWriter, insert_run
from search_spaces.errors import GatetuneError
from search_spaces.formats import from_data, to_data
from search_spaces.results import Conditions, Recording, Subject, Timing
from search_spaces.space import Space
from search_spaces.table import Table
from search_spaces.verification import ModelRun

if TYPE_CHECKING:
    import optuna


class RunInfo(NamedTuple):
    id: int
    device: str
    driver: str
    kernels: str
    origin: str
    is_finished: bool


class Store:
    """Use it in a `with` block, which turns the database's errors into one-line ones."""

    def __init__(self, where: str | Path | None = None, *, create: bool = True) -> None:
        """Without `create`, the database may be read-only, and one that is not there reads as empty."""
        self.url = database_url(where)
        try:
            self.engine = open_for_writing(self.url) if create else open_for_reading(self.url)
        except Exception as error:
            self._explain(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if "optuna_storage" in self.__dict__:
            self.optuna_storage.engine.dispose()
        self.engine.dispose()
        self._explain(error)

    def _explain(self, error: BaseException | None) -> None:
        if failure := describe_failure(self.url, error):
            raise failure from None

    @cached_property
    def optuna_storage(self) -> optuna.storages.RDBStorage:
        import optuna

        # Optuna would take braces in a file's name for a template; the options say which file it is.
        url = "sqlite://" if sqlite_file(self.url) else self.url.render_as_string(hide_password=False)
        with self.lock("Optuna's tables"):
            storage = optuna.storages.RDBStorage(url, engine_options(self.url), skip_compatibility_check=True)
        if (version := storage.get_current_version()) != storage.get_head_version():
            storage.engine.dispose()
            remedy = "run `optuna storage upgrade` on it" if version in storage.get_all_versions() else "upgrade Optuna"
            raise GatetuneError(f"the studies in {describe(self.url)} are of another Optuna version; {remedy}")
        return storage

    def lock(self, name: str, *, wait: bool = True, is_single_use: bool = False) -> AbstractContextManager[bool]:
        return held(self.engine, name, wait=wait, is_single_use=is_single_use)

    def runs(self) -> list[RunInfo]:
        """Oldest first."""
        driver, kernels = (RunRow.subject[key].as_string() for key in ("driver", "kernels"))
        finished = RunRow.decided.is_not(None) | sa.exists().where(VerificationRow.run_id == RunRow.id)
        query = sa.select(RunRow.id, RunRow.device, driver, kernels, RunRow.origin, finished).order_by(RunRow.id)
        with self.engine.connect() as connection:
            return [RunInfo(*row) for row in connection.execute(query)]

    def find_run(self, key: str) -> int | None:
        with self.engine.connect() as connection:
            return connection.scalar(sa.select(sa.func.max(RunRow.id)).where(RunRow.key == key))

    def start_run(self, key: str, subject: Subject, space: Space, conditions: Conditions) -> int:
        date = datetime.now(UTC).date().isoformat()
        with self.engine.begin() as connection:
            return insert_run(connection, key, subject, space, origin="measured", date=date, conditions=conditions)

    def writer(self, run: int) -> RunWriter:
        with reading(self.url, f"run {run}"):
            return RunWriter(self.engine, run)

    def save_table(self, run: int, table: Table) -> None:
        with self.engine.begin() as connection:
            connection.execute(sa.update(RunRow).where(RunRow.id == run).values(decided=to_data(table)))

    def add_verification(self, run: int, model_run: ModelRun) -> None:
        """The stored table goes with it, since it no longer follows from the samples."""
        with self.engine.begin() as connection:
            connection.execute(sa.insert(VerificationRow).values(run_id=run, record=to_data(model_run)))
            connection.execute(sa.update(RunRow).where(RunRow.id == run).values(decided=None))

    def table(self, run: int) -> Table | None:
        with reading(self.url, f"the table of run {run}"), self.engine.connect() as connection:
            decided = connection.scalar(sa.select(RunRow.decided).where(RunRow.id == run))
            return None if decided is None else from_data(Table, decided, "table")

    def recording(self, run: int, weight_type: str | None = None) -> Recording:
        """The whole run, or its part for one type."""
        with reading(self.url, f"run {run}"):
            return read_recording(self.engine, run, weight_type)

    def add_recording(
        self, key: str, recording: Recording, table: Table, imports: Mapping[str, Imported] | None = None
    ) -> int:
        """Store a whole run with the imports that it was made of, or nothing of either."""
        with self.engine.begin() as connection:
            if imports:
                save_imports(connection, imports)
            fields = {"origin": recording.origin, "date": recording.date, "conditions": recording.conditions}
            run = insert_run(connection, key, recording.subject, recording.space, decided=to_data(table), **fields)
            rows = RunRows(connection, run)
            rows.know(connection, recording.cases, recording.arms)
            rows.add_workload(connection, recording.workload)
            rows.add_checks(connection, recording.checks)
            by_round = dict(iter(recording.samples.groupby("round")))
            for each in recording.rounds:
                samples = by_round.get(each.number, recording.samples[:0]).astype(object)
                timed = samples.where(samples.notna(), None).itertuples(index=False)
                rows.add_round(
                    connection, each, [(recording.cases[c], recording.arms[a], Timing(*t)) for _, c, a, *t in timed]
                )
            for model_run in recording.verifications:
                connection.execute(sa.insert(VerificationRow).values(run_id=run, record=to_data(model_run)))
            return run
