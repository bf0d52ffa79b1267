"""Spans of time in the ledger. Days and months are those of UTC."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement

DAY_SECONDS = 86400


@dataclass(frozen=True)
class Period:
    """A span of Unix time, from `start` up to but not including `end`, for one tenant or all.

    With `tenant_created`, it leaves out any earlier tenant that had the same id.
    """

    tenant: str | None = None
    start: float | None = None
    end: float | None = None
    tenant_created: float | None = None

    def conditions(self, tenant: ColumnElement[Any], time: ColumnElement[Any]) -> list[ColumnElement[bool]]:
        """Returns the conditions that select the period's records, given their columns for the tenant and the time."""
        conditions = []
        if self.tenant is not None:
            conditions.append(tenant == self.tenant)
        if self.tenant_created is not None:
            conditions.append(time >= self.tenant_created)
        if self.start is not None:
            conditions.append(time >= self.start)
        if self.end is not None:
            conditions.append(time < self.end)
        return conditions


def day_of(time: float) -> int:
    """Returns the number of whole days from 1970 to a Unix time."""
    return int(time // DAY_SECONDS)


def date_of(day: int) -> str:
    return datetime.fromtimestamp(day * DAY_SECONDS, UTC).date().isoformat()


def month_around(moment: datetime) -> tuple[datetime, datetime]:
    """Returns the start of a moment's month, and the start of the next."""
    start = datetime(moment.year, moment.month, 1, tzinfo=UTC)
    return start, start.replace(year=start.year + start.month // 12, month=start.month % 12 + 1)
