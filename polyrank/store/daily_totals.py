"""Adds usage records to their days' totals, and prunes old records.

Records are totalled in the order of their numbers, some time after they are written, by whichever process comes first.
So the totals also take in what a process of an earlier format writes.
"""

import hashlib
import json
from typing import Any

from sqlalchemy import ColumnElement, Connection, Text, case, delete, func, literal_column, select

from polyrank.store.database import Database, writing
from polyrank.store.periods import DAY_SECONDS
from polyrank.store.schema import facts, requests, tenants, usage_days

TOKENS = ("prompt_tokens", "cached_tokens", "completion_tokens")
BATCH_RECORDS = 5000  # for one transaction

_LARGEST_STACK = 4  # in the releases before format 3
_LAST_TOTALLED = "usage_last_totalled"
_FIRST_KEPT_DAY = "usage_first_kept_day"


def last_totalled(connection: Connection) -> int:
    """Returns the number of the last record that the totals include."""
    return _fact(connection, _LAST_TOTALLED)


def first_kept_day(connection: Connection) -> int:
    """Returns the first day whose records have not been pruned, or 0 if none have."""
    return _fact(connection, _FIRST_KEPT_DAY)


def record_column(database: Database, name: str) -> ColumnElement[Any]:
    """Returns a column of `requests`, or its `day`.

    The expressions have literals, since PostgreSQL cannot match one that has a parameter with its copy in GROUP BY.
    """
    if name == "day":
        return database.floor(requests.c.time.op("/")(literal_column(str(DAY_SECONDS)))).label(name)
    if name == "version":
        return func.coalesce(requests.c.version, _version_from_adapters(database)).label(name)
    return requests.c[name]


def _version_from_adapters(database: Database) -> ColumnElement[str]:
    """Returns `version` for a record from before format 3. The last of its `adapters` are those in its `adapter`."""
    comma = literal_column("','", Text)
    joined = database.field_from_end(requests.c.adapters, 1, "version")
    choices = [(requests.c.adapter.is_not(None), joined)]
    for size in range(2, _LARGEST_STACK + 1):
        joined = database.field_from_end(requests.c.adapters, size, "version").concat(comma).concat(joined)
        has_that_many = requests.c.adapter.like(literal_column(f"'{','.join('_%' for _ in range(size))}'"))
        choices.insert(0, (has_that_many, joined))
    return case(*choices)


def total_next_batch(database: Database) -> bool:
    """Adds the next records to the totals, and returns whether more may be waiting."""
    with writing():
        with database.snapshot() as connection:
            done = last_totalled(connection)
            rows = _batch_totals(database, connection, done)
        if not rows:
            return False
        statement = database.upsert(usage_days)
        sums = {name: usage_days.c[name] + statement.excluded[name] for name in ("requests", *TOKENS)}
        statement = statement.on_conflict_do_update(
            index_elements=usage_days.primary_key, set_={**sums, "last_number": statement.excluded.last_number}
        )
        with database.write(durable=False) as connection:
            database.serialise(connection, "daily totals")
            if last_totalled(connection) == done:  # or another process has totalled them meanwhile
                connection.execute(statement, rows)
                _set_fact(database, connection, _LAST_TOTALLED, max(row["last_number"] for row in rows))
    return bool(sum(row["requests"] for row in rows) == BATCH_RECORDS)


def _batch_totals(database: Database, connection: Connection, done: int) -> list[dict[str, Any]]:
    """Returns rows of `usage_days` for the batch of records after number `done`."""
    columns = (
        record_column(database, name) for name in ("number", "tenant", "day", "adapter", "version", "key", *TOKENS)
    )
    created = case((requests.c.time >= tenants.c.created, tenants.c.created)).label("tenant_created")
    batch = (
        select(*columns, created)
        .outerjoin_from(requests, tenants, tenants.c.id == requests.c.tenant)
        .where(requests.c.number > done)
        .order_by(requests.c.number)
        .limit(BATCH_RECORDS)
        .subquery()
    )
    digested = ("tenant_created", "adapter", "version", "key")
    groups = [batch.c[name] for name in ("tenant", "day", *digested)]
    query = select(
        *groups,
        func.count().label("requests"),
        *(func.sum(batch.c[name]).label(name) for name in TOKENS),
        func.min(batch.c.number).label("first_number"),
        func.max(batch.c.number).label("last_number"),
    )
    rows = [dict(row) for row in connection.execute(query.group_by(*groups)).mappings()]
    for row in rows:
        row["digest"] = hashlib.sha256(json.dumps([row[name] for name in digested]).encode()).hexdigest()[:32]
    return rows


def prune_next_batch(database: Database, before_day: int) -> bool:
    """Deletes totalled records of the days before `before_day`, and returns whether more may be waiting."""
    with writing():
        with database.read() as connection:
            # The last totalled record stays, or SQLite might give its number to a new one.
            old = requests.c.time < before_day * DAY_SECONDS, requests.c.number < last_totalled(connection)
            batch = select(requests.c.number).where(*old).order_by(requests.c.time).limit(BATCH_RECORDS)
            if connection.scalar(batch.limit(1)) is None:
                return False
        with database.write(durable=False) as connection:
            database.serialise(connection, "daily totals")
            _set_fact(database, connection, _FIRST_KEPT_DAY, max(before_day, first_kept_day(connection)))
            return connection.execute(delete(requests).where(requests.c.number.in_(batch))).rowcount == BATCH_RECORDS


def _fact(connection: Connection, key: str) -> int:
    return int(connection.scalar(select(facts.c.value).where(facts.c.key == key)) or 0)


def _set_fact(database: Database, connection: Connection, key: str, value: int) -> None:
    statement = database.upsert(facts).values(key=key, value=str(value))
    connection.execute(statement.on_conflict_do_update(index_elements=[facts.c.key], set_={"value": str(value)}))
