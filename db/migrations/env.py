"""Alembic's entry point. `db.opening` hands it an open connection."""

from alembic import context

from db.connect import VERSION_TABLE
from db.schema import Base

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=Base.metadata,
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
with context.begin_transaction():
    context.run_migrations()
