"""The journal, from which a process learns what has changed since it last looked.

Each subject has one row, with the number of its latest change.
"""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, func, insert, select, update

from polyrank.store.database import Database
from polyrank.store.schema import changes

# The kinds of subject.
ADAPTERS = "adapters"
TENANT = "tenant"
REPORTS = "reports"

_SINCE = select(changes).where(changes.c.number > bindparam("seen")).order_by(changes.c.number)


def record(database: Database, connection: Connection, kind: str, name: str = "") -> int:
    """Records a change, and returns its number.

    Call it within the transaction that makes the change. Numbers become visible in rising order.
    """
    database.serialise(connection, "journal")
    number = latest(connection) + 1
    subject = (changes.c.kind == kind, changes.c.name == name)
    if not connection.execute(update(changes).where(*subject).values(number=number)).rowcount:
        connection.execute(insert(changes).values(kind=kind, name=name, number=number))
    return number


def latest(connection: Connection) -> int:
    return connection.scalar(select(func.max(changes.c.number))) or 0


def since(connection: Connection, seen: int) -> Sequence[Row[Any]]:
    return connection.execute(_SINCE, {"seen": seen}).all()
