"""The query parameters of the usage and audit routes."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from polyrank.server.fields import Strict
from polyrank.store.periods import month_around

_DIVISIONS = ("day", "adapter", "version", "key")
# A year, a month, a date or a date and time, written with no separators. As Unix times, none is near the present.
_DIGITS_OF_A_DATE = re.compile(r"(19|20)\d\d|\d{6}|\d{8}|20\d{10}|20\d{12}")


def _unambiguous(given: Any) -> Any:
    text = str(given).strip()
    if _DIGITS_OF_A_DATE.fullmatch(text):
        raise ValueError(f"{text} could be a date or a Unix time. Write a date as YYYY-MM-DD")
    if re.fullmatch(r"\d{4}[-.]\d\d", text):
        raise ValueError(f"{text} could be the month's start or its end. Write a date as YYYY-MM-DD, or give month")
    if re.match(r"\d\d?[-/.]\d\d?[-/.]\d", text):
        raise ValueError("that could have its day or its month first. Write a date as YYYY-MM-DD")
    return given


def _with_zone(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


_Time = Annotated[datetime, BeforeValidator(_unambiguous), AfterValidator(_with_zone)]


class UsageQuery(Strict):
    """Selects records by tenant and period.

    Times are Unix times or ISO 8601, which is in UTC unless it names a zone. `end` is exclusive.
    """

    tenant: str | None = None
    start: _Time | None = None
    end: _Time | None = None
    month: str | None = Field(None, description="a month of UTC as YYYY-MM, in place of start and end")
    format: Literal["json", "csv"] = "json"

    @field_validator("month")
    @classmethod
    def _check_month(cls, month: str | None) -> str | None:
        if month is not None and not re.fullmatch(r"[12][0-9]{3}-(0[1-9]|1[0-2])", month):
            raise ValueError("write it as YYYY-MM")
        return month

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.month and (self.start or self.end):
            raise ValueError("Give either month, or start and end")
        if self.start and self.end and self.start >= self.end:
            raise ValueError(
                f"end ({self.end.isoformat()}) must be after start ({self.start.isoformat()}). "
                "The period runs up to end, and does not include it"
            )
        return self

    @property
    def span(self) -> tuple[float | None, float | None]:
        """The start and the end, as Unix times."""
        start, end = month_around(datetime.strptime(self.month, "%Y-%m")) if self.month else (self.start, self.end)
        return start.timestamp() if start else None, end.timestamp() if end else None


class TotalsQuery(UsageQuery):
    by: str = Field("adapter", description=f"any of tenant, {', '.join(_DIVISIONS)}, joined by commas")

    @field_validator("by")
    @classmethod
    def _check_divisions(cls, by: str) -> str:
        if not set(by.split(",")) <= {"tenant", *_DIVISIONS}:
            raise ValueError(f"give any of tenant, {', '.join(_DIVISIONS)}, joined by commas")
        return by

    @property
    def divisions(self) -> list[str]:
        """What each tenant's totals are divided by."""
        given = set(self.by.split(","))
        if "version" in given:
            given.add("adapter")
        return [name for name in _DIVISIONS if name in given]


class RecordsQuery(UsageQuery):
    after: str | None = None
    limit: int = Field(1000, ge=1, le=10000)


class AuditQuery(UsageQuery):
    after: int = Field(0, ge=0, lt=1 << 62)
    limit: int = Field(1000, ge=1, le=10000)
