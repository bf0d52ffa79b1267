"""Queries of usage, whose cost does not grow with the number of requests that the ledger has ever recorded.

Whole days are read from the daily totals. Records are read only for a day that the period cuts, and if they are too new
to have been totalled. Each function takes a snapshot, so that its queries agree on which records those are.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, Select, cast, func, select, union_all

from polyrank.errors import RequestError
from polyrank.store.daily_totals import TOKENS, first_kept_day, last_totalled, record_column
from polyrank.store.database import Database
from polyrank.store.periods import DAY_SECONDS, Period, date_of, day_of
from polyrank.store.schema import keys, requests, usage_days

COUNTS = ("requests", *TOKENS)
MOST_TOTALS = 100_000  # rows in one answer

Row = dict[str, Any]


def totals(database: Database, snapshot: Connection, period: Period, by: Sequence[str]) -> list[Row]:
    """Returns the period's totals for each tenant, divided by any of `day`, `adapter`, `version` and `key`."""
    names = ("tenant", *by)
    parts: list[Select[*tuple[Any, ...]]] = [_whole_days(period, names)]
    for conditions in _other_records(snapshot, period):
        columns = [record_column(database, name) for name in names]
        sums = (func.sum(requests.c[name]).label(name) for name in TOKENS)
        parts.append(select(*columns, func.count().label("requests"), *sums).where(*conditions).group_by(*columns))
    union = union_all(*parts).subquery()
    groups = [union.c[name] for name in names]
    query = select(*groups, *(cast(func.sum(union.c[name]), BigInteger).label(name) for name in COUNTS))
    if "key" in by:
        query = query.add_columns(select(keys.c.label).where(keys.c.id == union.c.key).scalar_subquery().label("label"))
    query = query.group_by(*groups).order_by(*(group.nulls_first() for group in groups)).limit(MOST_TOTALS + 1)
    rows = [dict(row) for row in snapshot.execute(query).mappings()]
    if len(rows) > MOST_TOTALS:
        raise RequestError(f"That makes more than {MOST_TOTALS:,} rows. Ask for a shorter period, or divide it by less")
    if "day" in by:
        for row in rows:
            row["day"] = date_of(row["day"])
    return rows


def _whole_days(period: Period, names: Sequence[str]) -> "Select[*tuple[Any, ...]]":
    conditions = _of_tenant(period)
    if period.start is not None:
        conditions.append(usage_days.c.day >= math.ceil(period.start / DAY_SECONDS))
    if period.end is not None:
        conditions.append(usage_days.c.day < day_of(period.end))
    return select(*(usage_days.c[name] for name in (*names, *COUNTS))).where(*conditions)


def _other_records(snapshot: Connection, period: Period) -> list[list[ColumnElement[bool]]]:
    """Returns conditions for each run of the period's records that `_whole_days` does not cover."""
    in_period = _in_period(period)
    runs = [[_after(snapshot, last_totalled(snapshot)), *in_period]]
    for day in {day_of(time) for time in (period.start, period.end) if time is not None and time % DAY_SECONDS}:
        first, last = _totalled_numbers(snapshot, period, day, day)
        if first is None:
            continue
        kept = first_kept_day(snapshot)
        if day < kept:
            raise RequestError(
                f"Records before {date_of(kept)} have been pruned, and only their totals for whole days are kept. "
                f"So a start or an end on {date_of(day)} must be at midnight UTC"
            )
        in_day = _in_period(Period(start=day * DAY_SECONDS, end=(day + 1) * DAY_SECONDS))
        runs.append([requests.c.number.between(first, last), *in_period, *in_day])
    return runs


def records(database: Database, snapshot: Connection, period: Period, after: str | None, limit: int) -> list[Row]:
    """Returns usage records in the order in which their requests ended.

    The cursor `after` is a record's id, because its number would reveal how much traffic other tenants have.
    """
    kept = first_kept_day(snapshot)
    if kept:
        period = replace(period, start=max(period.start or 0, kept * DAY_SECONDS))
    previous = _number_of(snapshot, after, period.tenant) if after else 0
    if previous is None:
        if kept:
            raise RequestError(f"No record has that id. Those before {date_of(kept)} have been pruned", "after")
        return []
    columns = (record_column(database, column.name) for column in requests.c if column.name != "number")
    query = select(*columns).where(*_in_period(period)).order_by(requests.c.number)
    first_day = None if period.start is None else day_of(period.start)
    last_day = None if period.end is None else math.ceil(period.end / DAY_SECONDS) - 1
    first, last = _totalled_numbers(snapshot, period, first_day, last_day)
    runs: list[ColumnElement[bool]] = []
    if first is not None:
        runs.append(requests.c.number.between(max(first, previous + 1), last))
    runs.append(_after(snapshot, max(last_totalled(snapshot), previous)))
    rows: list[Row] = []
    for run in runs:
        rows += map(dict, snapshot.execute(query.where(run).limit(limit - len(rows))).mappings())
    return rows


def _number_of(snapshot: Connection, record_id: str, tenant: str | None) -> int | None:
    found = snapshot.execute(select(requests.c.number, requests.c.tenant).where(requests.c.id == record_id)).first()
    return found.number if found and tenant in (None, found.tenant) else None


def last_number(snapshot: Connection) -> int:
    return snapshot.scalar(select(func.max(requests.c.number))) or 0


def tokens_after(snapshot: Connection, period: Period, number: int) -> int:
    """Returns the prompt and completion tokens of the period's records that have a higher number."""
    tokens = func.sum(requests.c.prompt_tokens + requests.c.completion_tokens)
    return int(snapshot.scalar(select(tokens).where(_after(snapshot, number), *_in_period(period))) or 0)


def _after(snapshot: Connection, number: int) -> ColumnElement[bool]:
    """Selects the records with a higher number. Without the upper bound, SQLite may choose to scan them all."""
    return requests.c.number.between(number + 1, last_number(snapshot))


def _in_period(period: Period) -> list[ColumnElement[bool]]:
    # Adding 0 keeps the database off the index of times, since each query here has a narrower range of numbers.
    return period.conditions(requests.c.tenant, requests.c.time + 0)


def _of_tenant(period: Period) -> list[ColumnElement[bool]]:
    given = {"tenant": period.tenant, "tenant_created": period.tenant_created}
    return [usage_days.c[name] == value for name, value in given.items() if value is not None]


def _totalled_numbers(
    snapshot: Connection, period: Period, first_day: int | None, last_day: int | None
) -> tuple[int | None, int | None]:
    """Returns the lowest and highest numbers of the tenant's totalled records on these days, if there are any."""
    query = select(func.min(usage_days.c.first_number), func.max(usage_days.c.last_number)).where(*_of_tenant(period))
    if first_day is not None:
        query = query.where(usage_days.c.day >= first_day)
    if last_day is not None:
        query = query.where(usage_days.c.day <= last_day)
    first, last = snapshot.execute(query).one()
    return first, last
