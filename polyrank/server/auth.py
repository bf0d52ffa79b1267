"""Who may call what. A route is for the admin alone unless it is listed here, so a new one starts out closed."""

import hashlib
import hmac
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from polyrank.server.http import error_response

PUBLIC = frozenset({"/health", "/live"})
INFERENCE = frozenset({"/v1/chat/completions", "/v1/completions", "/v1/models"})


def _matches(offered: bytes, key: str | None) -> bool:
    """In constant time; hashing first hides the key's length too."""
    return bool(key) and hmac.compare_digest(
        hashlib.sha256(offered).digest(), hashlib.sha256((key or "").encode()).digest()
    )


@dataclass(frozen=True)
class Keys:
    admin: str | None = field(default=None, repr=False)
    api: str | None = field(default=None, repr=False)

    @property
    def open(self) -> bool:
        return not (self.admin or self.api)

    def refusal(self, path: str, authorization: str) -> HTTPException | None:
        if self.open or path in PUBLIC:
            return None
        scheme, _, key = authorization.partition(" ")
        offered = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if _matches(offered, self.admin):
            return None
        if not _matches(offered, self.api):
            return HTTPException(401, "Send a valid key as `Authorization: Bearer KEY`", {"www-authenticate": "Bearer"})
        if path in INFERENCE or path.startswith("/v1/models/"):
            return None
        return HTTPException(403, "This route needs the admin key (--admin-key)")


class RequireKeys:
    def __init__(self, app: ASGIApp, keys: Keys) -> None:
        self._app, self._keys = app, keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            request = Request(scope)
            if refusal := self._keys.refusal(scope["path"], request.headers.get("authorization", "")):
                app = await error_response(request, refusal)
        await app(scope, receive, send)
