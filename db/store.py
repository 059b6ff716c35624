"""Runs in a database."""

from __future__ import annotations

from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, Self

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from db.connect import database_url, describe_failure, make_engine, migrate, prepare_sqlite, sqlite_file
from db.locks import held
from db.schema import CaseRow, CheckRow, RoundRow, RunRow, SampleRow, UseRow, VerificationRow
from db.writing import RunRows, RunWriter, insert_run, read_arms, read_cases
from search_spaces.formats import from_data, to_data
from search_spaces.results import SAMPLE_COLUMNS, Check, Conditions, Recording, Round, Subject, Timing
from search_spaces.space import Space
from search_spaces.table import Table
from search_spaces.verification import ModelRun
from search_spaces.work import Use

if TYPE_CHECKING:
    import optuna

_CHECK_COLUMNS = [getattr(CheckRow, name) for name in Check._fields]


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
        """Without `create`, a file that is not there reads as empty and is not made."""
        self.url = database_url(where)
        file = sqlite_file(self.url)
        absent = file is not None and not file.exists() and not create
        if file and create:
            file.parent.mkdir(parents=True, exist_ok=True)
        self.engine = make_engine(sa.make_url("sqlite://") if absent else self.url)
        try:
            migrate(self.engine)
        except DBAPIError as error:
            raise describe_failure(self.url, error) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        self.engine.dispose()
        if "optuna_storage" in self.__dict__:
            self.optuna_storage.engine.dispose()
        # Optuna wraps the driver's errors in its own.
        for cause in (error, error and error.__cause__):
            if isinstance(cause, DBAPIError):
                raise describe_failure(self.url, cause) from None

    @cached_property
    def optuna_storage(self) -> optuna.storages.RDBStorage:
        import optuna

        with self.lock("Optuna's tables"):
            storage = optuna.storages.RDBStorage(self.url.render_as_string(hide_password=False))
        prepare_sqlite(storage.engine)
        return storage

    def lock(self, name: str, *, wait: bool = True) -> AbstractContextManager[bool]:
        return held(self.engine, name, wait=wait)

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
        with self.engine.connect() as connection:
            decided = connection.scalar(sa.select(RunRow.decided).where(RunRow.id == run))
        return None if decided is None else from_data(Table, decided, f"run {run}", "tune the device again")

    def recording(self, run: int, weight_type: str | None = None) -> Recording:
        """The whole run, or its part for one type."""
        import pandas as pd

        with self.engine.connect() as connection:
            # One view of the run, whatever other workers add meanwhile.
            if connection.dialect.name == "postgresql":
                connection.execution_options(isolation_level="REPEATABLE READ")
            else:
                connection.exec_driver_sql("BEGIN")
            row = connection.execute(sa.select(RunRow).where(RunRow.id == run)).one()
            cases, arms = read_cases(connection, run), read_arms(connection, run)
            in_run = (CaseRow.run_id == run) & (sa.true() if weight_type is None else CaseRow.type == weight_type)
            uses = connection.execute(sa.select(UseRow).join(CaseRow).where(in_run)).all()
            query = sa.select(CheckRow.case_id, CheckRow.arm_id, *_CHECK_COLUMNS).join(CaseRow).where(in_run)
            checks = connection.execute(query.order_by(CheckRow.id)).all()
            rounds = connection.execute(sa.select(RoundRow).where(RoundRow.run_id == run).order_by(RoundRow.id)).all()
            columns = SampleRow.round_id, SampleRow.case_id, SampleRow.arm_id, SampleRow.time_us, SampleRow.device_us
            timed = sa.select(*columns).join(RoundRow).join(CaseRow, CaseRow.id == SampleRow.case_id)
            timed = timed.where(RoundRow.run_id == run, in_run)
            rows = connection.execute(timed.order_by(SampleRow.round_id, SampleRow.position)).all()
            verified = sa.select(VerificationRow.record).where(VerificationRow.run_id == run)
            records = connection.scalars(verified.order_by(VerificationRow.id)).all()

        samples = pd.DataFrame(rows, columns=list(SAMPLE_COLUMNS)).astype({"time_us": float, "device_us": float})
        for column, ids in (("round", [each.id for each in rounds]), ("case", list(cases)), ("arm", list(arms))):
            samples[column] = pd.Index(ids).get_indexer(pd.Index(samples[column]))
        return Recording(
            subject=from_data(Subject, row.subject, f"run {run}"),
            space=from_data(Space, row.space, f"run {run}"),
            workload=tuple(sorted(Use(use.model, use.quant, cases[use.case_id], use.per_step) for use in uses)),
            date=row.date,
            origin=row.origin,
            conditions=row.conditions,
            cases=tuple(cases.values()),
            arms=tuple(arms.values()),
            checks={(cases[case], arms[arm]): Check(*fields) for case, arm, *fields in checks},
            rounds=tuple(
                Round(number=n, stage=each.stage, trial=each.trial, set_aside=each.set_aside, telemetry=each.telemetry)
                for n, each in enumerate(rounds)
            ),
            samples=samples,
            verifications=tuple(from_data(ModelRun, record, f"run {run}") for record in records),
        )

    def add_recording(self, key: str, recording: Recording, table: Table) -> int:
        """Store a whole run, or nothing of it."""
        with self.engine.begin() as connection:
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
