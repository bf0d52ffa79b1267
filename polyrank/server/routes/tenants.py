"""The routes that manage tenants and their keys."""

from typing import Any

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.errors import RequestError
from polyrank.server import audit
from polyrank.server.fields import Strict
from polyrank.server.http import engine_of, quotas_of, read_body, read_query
from polyrank.server.schemas import Page
from polyrank.tenants.directory import Key
from polyrank.tenants.settings import TenantSettings

_NOT_STORED = (
    "The state cannot be written. This server applies the revocation or suspension, and stores it as soon as it can. "
    "Until then, other servers do not apply it, and a restart would undo it"
)


class LabelBody(Strict):
    label: str | None = Field(None, min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*$")


class KeyBody(LabelBody):
    expire_others_in: float | None = Field(None, ge=0, le=1e9)  # seconds


def _shown(key: Key) -> dict[str, Any]:
    return {"id": key.id, "label": key.label, "created": key.created, "expires": key.expires}


def _warning(request: Request, tenant: str) -> dict[str, str]:
    return {"warning": _NOT_STORED} if engine_of(request).tenants.has_unstored_withdrawals(tenant) else {}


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
        try:
            tenant, created = await run_in_threadpool(tenants.put, name, changes)
        finally:  # a suspension applies even if the other changes cannot be stored
            quotas_of(request).cancel_inactive(tenants)
    elif request.method == "DELETE":
        audit.note(request, name)
        try:
            tenant = await run_in_threadpool(tenants.delete, name)
        finally:  # the tenant is gone even if its adapters cannot be deleted yet
            quotas_of(request).cancel_inactive(tenants)
    else:
        tenant = tenants.get(name)
    body = tenant.model_dump() | {"keys": [_shown(key) for key in tenants.keys(name)]}
    return JSONResponse(body | _warning(request, name), 201 if created else 200)


async def keys(request: Request) -> Response:
    tenants = engine_of(request).tenants
    name = request.path_params["id"]
    if request.method != "POST":
        return JSONResponse({"data": list(map(_shown, tenants.keys(tenants.get(name).id)))})
    body = await read_body(request, KeyBody)
    if not request.app.state.keys.admin:
        raise RequestError("Start the server with --admin-key first: once any key exists, every route needs one")
    key, secret = await run_in_threadpool(tenants.create_key, name, body.expire_others_in, body.label)
    label = {"label": body.label} if body.label else {}
    audit.note(request, name, key=key.id, expire_others_in=body.expire_others_in, **label)
    return JSONResponse(_shown(key) | {"key": secret}, 201, {"cache-control": "no-store"})


async def one_key(request: Request) -> Response:
    tenants = engine_of(request).tenants
    name = request.path_params["id"]
    key_id = request.path_params["key"]
    if request.method == "PATCH":
        body = await read_body(request, LabelBody)
        audit.note(request, name, label=body.label)
        key = await run_in_threadpool(tenants.label_key, name, key_id, body.label)
    else:
        audit.note(request, name)
        key = await run_in_threadpool(tenants.revoke_key, name, key_id)
    return JSONResponse(_shown(key) | _warning(request, name))


ROUTES = [
    Route("/admin/tenants", list_tenants),
    Route("/admin/tenants/{id}", one_tenant, methods=["GET", "PUT", "DELETE"]),
    Route("/admin/tenants/{id}/keys", keys, methods=["GET", "POST"]),
    Route("/admin/tenants/{id}/keys/{key}", one_key, methods=["PATCH", "DELETE"]),
]
