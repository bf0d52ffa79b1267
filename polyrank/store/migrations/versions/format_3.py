"""Rollouts, the version in each usage record, daily totals of usage, keys' labels, and loose files.

Every new column has a default or may be null, so a process of format 2 can go on writing until it is replaced. No
usage record is rewritten, since that process would have to wait for it.
"""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, String, column, select, table, update

revision = "3"
down_revision = "2"


def upgrade() -> None:
    _add_rollouts()
    op.add_column("requests", Column("version", String))
    _add_daily_totals()
    op.add_column("keys", Column("label", String))
    op.create_table(
        "loose_files",
        Column("job", String, primary_key=True),
        Column("digest", String, primary_key=True),
        Column("time", Double, nullable=False),
    )


def _add_rollouts() -> None:
    op.add_column("names", Column("traffic", JSON(none_as_null=True)))
    op.add_column("versions", Column("status", String, nullable=False, server_default="promoted"))
    op.add_column("versions", Column("replaced", Integer, nullable=False, server_default="0"))
    op.add_column("versions", Column("suspended_by", String))
    # In the earlier formats, only a rollback could leave a version above the current one.
    names = table("names", column("id"), column("current"))
    versions = table("versions", column("name_id"), column("version"), column("status"))
    current = select(names.c.current).where(names.c.id == versions.c.name_id).scalar_subquery()
    op.execute(update(versions).where(versions.c.version > current).values(status="rolled_back"))


def _add_daily_totals() -> None:
    """Creates the table empty. The ledger fills it in the background."""
    counts = "requests", "prompt_tokens", "cached_tokens", "completion_tokens", "first_number", "last_number"
    op.create_table(
        "usage_days",
        Column("tenant", String, primary_key=True),
        Column("day", Integer, primary_key=True, autoincrement=False, index=True),
        Column("digest", String, primary_key=True),
        Column("tenant_created", Double),
        Column("adapter", String),
        Column("version", String),
        Column("key", String),
        *(Column(name, BigInteger, nullable=False) for name in counts),
    )
