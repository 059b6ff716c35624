"""Whole-model results."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "gatetune_verifications",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.Integer, sa.ForeignKey("gatetune_runs.id"), nullable=False, index=True),
        sa.Column("record", sa.JSON, nullable=False),
    )
