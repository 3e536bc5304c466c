"""Each person's maps, outlines, fixations or unranked selections."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "imported_evidence",
        sa.Column("source", sa.Text, primary_key=True),
        sa.Column("image", sa.Text, primary_key=True),
        sa.Column("participant", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("per_pixel", sa.JSON, nullable=False),
        sa.Column("simulated", sa.Boolean, nullable=False),
    )
