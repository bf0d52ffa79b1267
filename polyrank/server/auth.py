"""Authentication and authorisation.

A route needs the admin key unless it is listed here, so a new one starts out closed.
"""

import hashlib
import hmac
import ipaddress
from dataclasses import dataclass, field

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from polyrank.errors import ForbiddenError, PolyrankError
from polyrank.server import console
from polyrank.server.http import Caller, caller_of, engine_of, error_response
from polyrank.server.wire import INFERENCE_PATHS
from polyrank.tenants.directory import Directory
from polyrank.tenants.scope import DEFAULT_TENANT

TENANT_HEADER = "x-polyrank-tenant"
PUBLIC = frozenset({"/", "/health", "/live"})
# Tenants may call these paths, and any path below one of them.
FOR_TENANTS = (
    "/v1/models", "/v1/adapters", "/v1/usage", "/openapi.json", "/tokenize", "/detokenize", "/version", "/console",
    *INFERENCE_PATHS,
)  # fmt: skip


def _matches(offered: bytes, key: str | None) -> bool:
    """Compares keys in constant time. Hashing them first hides the key's length too."""
    return bool(key) and hmac.compare_digest(
        hashlib.sha256(offered).digest(), hashlib.sha256((key or "").encode()).digest()
    )


@dataclass(frozen=True)
class Keys:
    """The server's own keys, as opposed to tenants' keys.

    With `any_host`, a server without keys may be reached under any host name.
    """

    admin: str | None = field(default=None, repr=False)
    api: str | None = field(default=None, repr=False)
    gateway: str | None = field(default=None, repr=False)
    any_host: bool = False

    @property
    def open(self) -> bool:
        return not (self.admin or self.api or self.gateway)


class _AdminOnly(HTTPException):
    def __init__(self, key: str) -> None:
        super().__init__(403, "This route needs the admin key (--admin-key)")
        self.key = key


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _refuse_web_pages(request: Request, any_host: bool) -> None:
    """Protects a server without keys from cross-site requests and DNS rebinding.

    A page in the operator's browser can send requests to loopback, or make its own host name resolve there.
    """
    host = request.headers.get("host", "")
    origin = request.headers.get("origin")
    name = host.partition("]")[0][1:] if host.startswith("[") else host.partition(":")[0]
    if not any_host and not _is_loopback(name.lower()):
        raise HTTPException(403, "A server with no key answers only as localhost; see --allow-unauthenticated")
    foreign = request.headers.get("sec-fetch-site") not in (None, "same-origin", "none")
    if foreign or origin not in (None, f"http://{host}", f"https://{host}"):
        raise HTTPException(403, "A server with no key takes no requests from web pages")


def _identify(request: Request, keys: Keys, tenants: Directory) -> tuple[str, str | None]:
    """Returns the key's role or id, and its tenant. The tenant is None if the key may act for any."""
    if keys.open and not tenants.has_keys:
        _refuse_web_pages(request, keys.any_host)
        return "admin", None
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        key = request.headers.get("x-api-key", "")
    offered = key.strip().encode("latin-1")
    for role, known in ("admin", keys.admin), ("gateway", keys.gateway), ("api", keys.api):
        if _matches(offered, known):
            return role, DEFAULT_TENANT if role == "api" else None
    if found := tenants.authenticate(offered):
        return found.id, found.tenant
    advice = "Send a valid key as `Authorization: Bearer KEY` or `X-Api-Key: KEY`"
    raise HTTPException(401, advice, {"www-authenticate": "Bearer"})


def _is_for_tenants(path: str) -> bool:
    return any(path == prefix or path.startswith(f"{prefix}/") for prefix in FOR_TENANTS)


def _unknown_route(request: Request, key: str) -> HTTPException:
    """Returns a 404 that lists the routes that the key may call."""
    routes = dict.fromkeys(
        f"{'|'.join(sorted(route.methods - {'HEAD'}))} {route.path_format}"
        for route in request.app.routes
        if route.include_in_schema and (key == "admin" or route.path in PUBLIC or _is_for_tenants(route.path))
    )
    return HTTPException(404, f"There is no route {request.scope['path'][:200]!r}. These exist: {', '.join(routes)}")


async def refuse_unknown_route(scope: Scope, receive: Receive, send: Send) -> None:
    """The application that the router falls back to."""
    if scope["type"] != "http":
        return await WebSocketClose()(scope, receive, send)
    request = Request(scope)
    raise _unknown_route(request, caller_of(request).key)


async def authorise(request: Request, keys: Keys, tenants: Directory) -> Caller:
    if tenants.shared:  # a key that another process has just revoked must not pass
        await run_in_threadpool(tenants.refresh)
    path = request.scope["path"]
    key, key_tenant = _identify(request, keys, tenants)
    if not _is_for_tenants(path):
        if key != "admin":
            raise _AdminOnly(key)
        return Caller(key, tenants.get(DEFAULT_TENANT))
    named = request.headers.getlist(TENANT_HEADER)
    if len(named) > 1 or (key == "gateway" and not named):
        raise HTTPException(400, f"Name exactly one tenant in the header {TENANT_HEADER}")
    if key_tenant and named not in ([], [key_tenant]):
        raise HTTPException(403, f"Only the gateway's key and the admin's may name a tenant in {TENANT_HEADER}")
    name = key_tenant or (named[0] if named else DEFAULT_TENANT)
    tenant = tenants.find(name)
    if not tenant:
        tenant = await run_in_threadpool(tenants.get_or_create, name) if key == "gateway" else tenants.get(name)
    if tenant.suspended:
        raise ForbiddenError(f"The tenant {tenant.id!r} is suspended")
    return Caller(key, tenant)


class RequireKeys:
    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in PUBLIC:
            request = Request(scope)
            try:
                request.state.caller = await authorise(request, self._keys, engine_of(request).tenants)
            except _AdminOnly as error:
                exists = any(route.matches(scope)[0] != Match.NONE for route in request.app.routes)
                app = await error_response(request, error if exists else _unknown_route(request, error.key))
            except (HTTPException, PolyrankError) as error:
                app = await error_response(request, error)
                # A browser has no way to send a key until it has the page, so the 401 carries the page.
                if scope["path"] == "/console" and app.status_code == 401:
                    app = console.page(401, app.headers["www-authenticate"])
        await app(scope, receive, send)
