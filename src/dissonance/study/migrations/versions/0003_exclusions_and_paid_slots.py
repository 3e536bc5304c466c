"""Why a run is excluded, which tab began it, and the slot that each bonus paid."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("runs", sa.Column("exclusion", sa.Text))
    op.add_column("runs", sa.Column("tab", sa.Text))
    op.add_column("ledger", sa.Column("ordering", sa.Text))
    op.add_column("ledger", sa.Column("segments", sa.Integer))
