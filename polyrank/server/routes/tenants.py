"""The routes that manage tenants and their keys."""

from typing import Any

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.errors import ForbiddenError, RequestError
from polyrank.server import audit
from polyrank.server.fields import Strict
from polyrank.server.http import engine_of, quotas_of, read_body, read_query
from polyrank.server.schemas import Page
from polyrank.tenants.directory import Key
from polyrank.tenants.settings import TenantSettings


class KeyBody(Strict):
    expire_others_in: float | None = Field(None, ge=0, le=1e9)  # seconds


def _shown(key: Key) -> dict[str, Any]:
    return {"id": key.id, "created": key.created, "expires": key.expires}


def _abort(request: Request, tenant: str, reason: str) -> None:
    for reservation in quotas_of(request):
        if reservation.tenant == tenant:
            reservation.cancel(ForbiddenError(f"The tenant {tenant!r} is {reason}"))


def list_tenants(request: Request) -> Response:
    page = read_query(request, Page)
    rest = [tenant.model_dump() for tenant in engine_of(request).tenants.all() if tenant.id > page.after]
    return JSONResponse({"data": rest[: page.limit], "has_more": len(rest) > page.limit})


async def one_tenant(request: Request) -> Response:
    tenants = engine_of(request).tenants
    name = request.path_params["id"]
    created = False
    if request.method == "PUT":
        changes = (await read_body(request, TenantSettings)).model_dump(exclude_unset=True)
        audit.note(request, name, **changes)
        tenant, created = await run_in_threadpool(tenants.put, name, changes)
        if tenant.suspended:
            _abort(request, name, "suspended")
    elif request.method == "DELETE":
        audit.note(request, name)
        tenant = await run_in_threadpool(tenants.delete, name)
        _abort(request, name, "deleted")
    else:
        tenant = tenants.get(name)
    body = tenant.model_dump() | {"keys": [_shown(key) for key in tenants.keys(name)]}
    return JSONResponse(body, 201 if created else 200)


async def keys(request: Request) -> Response:
    tenants = engine_of(request).tenants
    name = request.path_params["id"]
    if request.method != "POST":
        return JSONResponse({"data": list(map(_shown, tenants.keys(tenants.get(name).id)))})
    body = await read_body(request, KeyBody)
    if not request.app.state.keys.admin:
        raise RequestError("Start the server with --admin-key first: once any key exists, every route needs one")
    key, secret = await run_in_threadpool(tenants.create_key, name, body.expire_others_in)
    audit.note(request, name, key=key.id, expire_others_in=body.expire_others_in)
    return JSONResponse(_shown(key) | {"key": secret}, 201, {"cache-control": "no-store"})


def revoke_key(request: Request) -> Response:
    name = request.path_params["id"]
    audit.note(request, name)
    return JSONResponse(_shown(engine_of(request).tenants.revoke_key(name, request.path_params["key"])))


ROUTES = [
    Route("/admin/tenants", list_tenants),
    Route("/admin/tenants/{id}", one_tenant, methods=["GET", "PUT", "DELETE"]),
    Route("/admin/tenants/{id}/keys", keys, methods=["GET", "POST"]),
    Route("/admin/tenants/{id}/keys/{key}", revoke_key, methods=["DELETE"]),
]
