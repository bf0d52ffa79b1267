"""The routes that read usage, the records of requests, the audit log, and what is running."""

import csv
import io
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.errors import RequestError
from polyrank.fairness import ANYONE, Share
from polyrank.server.http import caller_of, engine_of, is_admin_route, quotas_of, read_query, while_connected
from polyrank.server.routes.usage_parameters import AuditQuery, RecordsQuery, TotalsQuery, UsageQuery
from polyrank.store import schema
from polyrank.store.periods import Period
from polyrank.store.usage_queries import COUNTS
from polyrank.tenants.quotas import Quotas

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_RECORD = tuple(column.name for column in schema.requests.c if column.name != "number")

Query = TypeVar("Query", bound=UsageQuery)


def _read(request: Request, kind: type[Query]) -> tuple[Query, Period]:
    """Reads the query, and the period that the caller may see.

    A tenant sees only its own records, and none of an earlier tenant with the same id.
    """
    query = read_query(request, kind)
    if is_admin_route(request):
        return query, Period(query.tenant, *query.span)
    tenant = caller_of(request).tenant
    if query.tenant not in (None, tenant.id):
        raise RequestError("tenant is only for the admin's routes", "tenant")
    return query, Period(tenant.id, *query.span, tenant_created=tenant.created)


async def _in_turn(request: Request, work: Callable[[], Response]) -> Response:
    """Runs `work` on the ledger's threads, within the caller's share, unless the client leaves first."""
    tenant = caller_of(request).tenant
    share = ANYONE if is_admin_route(request) else Share(tenant.id, tenant.weight)
    return await while_connected(request.receive, engine_of(request).ledger.query_threads.run(share, work))


def _cell(value: Any) -> Any:
    """Escapes a value for a CSV cell.

    A spreadsheet would run text that starts like a formula, even after a semicolon, which is the separator in some
    locales.
    """
    if isinstance(value, (list, dict)):
        value = to_json(value).decode()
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
        data = b",".join(to_json(row) for row in rows[:limit])  # one call for all would hold the GIL throughout
        rest = b"".join(b',"%s":%s' % (name.encode(), to_json(value)) for name, value in page.items())
        return Response(b'{"data":[%s]%s}' % (data, rest), media_type="application/json")
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row[name]) for name in columns] for row in rows[:limit])
    headers = {"x-content-type-options": "nosniff"}
    if page.get("has_more"):
        headers["x-next"] = str(page["next"])
    return Response(text.getvalue(), media_type="text/csv", headers=headers)


async def usage(request: Request) -> Response:
    query, period = _read(request, TotalsQuery)
    columns = ["tenant", *query.divisions, *COUNTS, *(["label"] if "key" in query.divisions else [])]
    ledger = engine_of(request).ledger
    return await _in_turn(request, lambda: _answer(query, ledger.usage(period, query.divisions), columns))


async def records(request: Request) -> Response:
    query, period = _read(request, RecordsQuery)
    ledger = engine_of(request).ledger
    return await _in_turn(
        request, lambda: _answer(query, ledger.requests(period, query.after, query.limit + 1), _RECORD, query.limit)
    )


async def actions(request: Request) -> Response:
    query, period = _read(request, AuditQuery)
    ledger = engine_of(request).ledger
    columns = schema.audit.c.keys()
    return await _in_turn(
        request, lambda: _answer(query, ledger.actions(period, query.after, query.limit + 1), columns, query.limit)
    )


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
