"""What has changed since a process last looked. Each subject has one row, with the number of its latest change."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, insert, select, update

from polyrank.store.database import Database
from polyrank.store.schema import changes

ADAPTERS, TENANT, REPORTS = "adapters", "tenant", "reports"  # kinds of subject

_SINCE = select(changes).where(changes.c.number > bindparam("seen")).order_by(changes.c.number)


def record(database: Database, connection: Connection, kind: str, name: str = "") -> int:
    """Within the transaction that makes the change. Numbers become visible in rising order."""
    database.serialise(connection, "journal")
    number, subject = latest(connection) + 1, (changes.c.kind == kind, changes.c.name == name)
    if not connection.execute(update(changes).where(*subject).values(number=number)).rowcount:
        connection.execute(insert(changes).values(kind=kind, name=name, number=number))
    return number


def latest(connection: Connection) -> int:
    return connection.scalar(select(func.max(changes.c.number))) or 0


def since(connection: Connection, seen: int) -> Sequence[Row[Any]]:
    return connection.execute(_SINCE, {"seen": seen}).all()
