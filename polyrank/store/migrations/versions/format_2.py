"""What processes that share the state tell each other."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, String

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "changes",
        Column("kind", String, primary_key=True),
        Column("name", String, primary_key=True),
        Column("number", BigInteger, nullable=False, index=True),
    )
    op.create_table("orphans", Column("digest", String, primary_key=True), Column("since", BigInteger, nullable=False))
    op.create_table(
        "members",
        Column("id", String, primary_key=True),
        Column("beat", Double, nullable=False),
        Column("seen", BigInteger, nullable=False),
        Column("held", JSON, nullable=False),
        Column("reported", BigInteger),
        Column("report", JSON),
    )
    op.create_table(
        "buckets",
        Column("tenant", String, primary_key=True),
        Column("requests", Double, nullable=False),
        Column("tokens", Double, nullable=False),
        Column("time", Double, nullable=False),
    )
    op.create_table(
        "tickets",
        Column("id", String, primary_key=True),
        Column("member", String, nullable=False),
        Column("tenant", String, nullable=False, index=True),
        Column("queued", Boolean, nullable=False),
    )
