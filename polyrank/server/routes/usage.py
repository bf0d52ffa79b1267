"""The routes that read usage, the records of requests, the audit log, and what is running."""

import csv
import io
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.errors import RequestError
from polyrank.server.fields import Strict
from polyrank.server.http import caller_of, engine_of, is_admin_route, quotas_of, read_query
from polyrank.store import schema
from polyrank.store.ledger import Period
from polyrank.tenants.quotas import Quotas

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_USAGE = ("tenant", "adapter", "requests", "prompt_tokens", "cached_tokens", "completion_tokens")
_RECORD = tuple(column.name for column in schema.requests.c if column.name != "number")

_Time = Annotated[datetime, AfterValidator(lambda moment: moment if moment.tzinfo else moment.replace(tzinfo=UTC))]


class UsageQuery(Strict):
    """Selects records by tenant and period.

    Times are Unix times or ISO 8601, which is in UTC unless it names a zone.
    """

    tenant: str | None = None
    start: _Time | None = None
    end: _Time | None = None
    format: Literal["json", "csv"] = "json"


class TotalsQuery(UsageQuery):
    by: Literal["version"] | None = None  # what to total by, besides tenant and adapter


class RecordsQuery(UsageQuery):
    after: str | None = None
    limit: int = Field(1000, ge=1, le=10000)


class AuditQuery(UsageQuery):
    after: int = Field(0, ge=0, lt=1 << 62)
    limit: int = Field(1000, ge=1, le=10000)


Query = TypeVar("Query", bound=UsageQuery)


def _read(request: Request, kind: type[Query]) -> tuple[Query, Period]:
    """Reads the query, and the period that the caller may see.

    A tenant sees only its own records, and none of an earlier tenant with the same id.
    """
    query = read_query(request, kind)
    start = query.start.timestamp() if query.start else None
    end = query.end.timestamp() if query.end else None
    if is_admin_route(request):
        return query, Period(query.tenant, start, end)
    tenant = caller_of(request).tenant
    if query.tenant not in (None, tenant.id):
        raise RequestError("tenant is only for the admin's routes", "tenant")
    return query, Period(tenant.id, max(start or 0, tenant.created), end)


def _cell(value: Any) -> Any:
    """Escapes a value for a CSV cell.

    A spreadsheet would run text that starts like a formula, even after a semicolon, which is the separator in some
    locales.
    """
    if isinstance(value, (list, dict)):
        value = JSONResponse(value).body.decode()  # type: ignore[union-attr]
    if not isinstance(value, str):
        return value
    return ";".join(f"'{part}" if part.lstrip(' "').startswith(_FORMULA_STARTS) else part for part in value.split(";"))


def _answer(
    query: UsageQuery, rows: Sequence[Mapping[str, Any]], columns: Sequence[str], limit: int | None = None
) -> Response:
    page: dict[str, Any] = {}
    if limit is not None:
        page["has_more"] = len(rows) > limit
        page["next"] = rows[:limit][-1]["id"] if rows else None
    if query.format == "json":
        return JSONResponse({"data": rows[:limit], **page})
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row[name]) for name in columns] for row in rows[:limit])
    headers = {"x-content-type-options": "nosniff"}
    if page.get("has_more"):
        headers["x-next"] = str(page["next"])
    return Response(text.getvalue(), media_type="text/csv", headers=headers)


def usage(request: Request) -> Response:
    query, period = _read(request, TotalsQuery)
    by_version = query.by == "version"
    columns = (*_USAGE, "version") if by_version else _USAGE
    return _answer(query, engine_of(request).ledger.usage(period, by_version), columns)


def records(request: Request) -> Response:
    query, period = _read(request, RecordsQuery)
    rows = engine_of(request).ledger.requests(period, query.after, query.limit + 1)
    return _answer(query, rows, _RECORD, query.limit)


def actions(request: Request) -> Response:
    query, period = _read(request, AuditQuery)
    rows = engine_of(request).ledger.actions(period, query.after, query.limit + 1)
    return _answer(query, rows, schema.audit.c.keys(), query.limit)


def open_requests(quotas: Quotas) -> list[dict[str, Any]]:
    return [
        {
            "id": reservation.id,
            "tenant": reservation.tenant,
            "adapters": sorted(name for _, name in reservation.adapters),
            "state": "queued" if reservation.queued else "running",
            "seconds": round(time.time() - reservation.arrived, 3),
            **reservation.progress(),
        }
        for reservation in sorted(quotas, key=lambda reservation: reservation.arrived)
    ]


async def running(request: Request) -> Response:
    if not engine_of(request).members.together:
        return JSONResponse({"data": open_requests(quotas_of(request))})
    reports = await request.app.state.peers.reports()
    data = [entry | {"replica": replica} for replica, report in reports.items() for entry in report["requests"]]
    return JSONResponse({"data": sorted(data, key=lambda entry: -entry["seconds"])})


ROUTES = [
    *(Route(f"{prefix}/usage", usage) for prefix in ("/admin", "/v1")),
    *(Route(f"{prefix}/usage/requests", records) for prefix in ("/admin", "/v1")),
    Route("/admin/audit", actions),
    Route("/admin/requests", running),
]
