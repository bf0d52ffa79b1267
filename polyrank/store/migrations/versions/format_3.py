"""Rollouts, the version in each usage record, daily totals of usage, keys' labels, and loose files.

Every new column has a default or may be null, so a process of format 2 can go on writing until it is replaced.
"""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, Integer, String, bindparam, column, select, table, update

revision = "3"
down_revision = "2"

_BATCH = 10_000


def upgrade() -> None:
    _add_rollouts()
    _add_versions_to_usage()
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


def _add_versions_to_usage() -> None:
    """Fills `version` from `adapters`, whose last entries are the adapters that `adapter` names."""
    op.add_column("requests", Column("version", String))
    requests = table("requests", column("number"), column("adapter"), column("adapters", JSON), column("version"))
    named = select(requests).where(requests.c.adapter.is_not(None)).order_by(requests.c.number).limit(_BATCH)
    fill = update(requests).where(requests.c.number == bindparam("row")).values(version=bindparam("numbers"))
    connection = op.get_bind()
    last = 0
    while records := connection.execute(named.where(requests.c.number > last)).all():
        filled = []
        for record in records:
            count = record.adapter.count(",") + 1
            numbers = ",".join(str(adapter["version"]) for adapter in record.adapters[-count:])
            filled.append({"row": record.number, "numbers": numbers})
        connection.execute(fill, filled)
        last = records[-1].number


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
