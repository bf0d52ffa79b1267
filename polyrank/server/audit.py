"""The audit log's middleware.

It records each change that an authenticated caller asks for, with the response's status, before the response is sent.
"""

import time

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from polyrank.server.http import engine_of
from polyrank.server.wire import INFERENCE_PATHS, MESSAGES_PATH

_INFERENCE = ("/tokenize", "/detokenize", f"{MESSAGES_PATH}/count_tokens", *INFERENCE_PATHS)
_MOST_PATH = 512


def note(request: Request, tenant: str | None, **details: object) -> None:
    """Attaches what a route knows about its action to the audit record. `details` must never hold a secret key."""
    request.state.audit = tenant, details


class Audit:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] in ("GET", "HEAD") or scope["path"] in _INFERENCE:
            return await self._app(scope, receive, send)
        request = Request(scope)

        async def record_and_send(message: Message) -> None:
            caller = getattr(request.state, "caller", None)
            # A tenant's refused requests are left out, or it could fill the disk with them.
            if (
                message["type"] == "http.response.start"
                and caller
                and (caller.key == "admin" or message["status"] < 400)
            ):
                tenant, details = getattr(request.state, "audit", (None, None))
                action = f"{scope['method']} {scope['path'][:_MOST_PATH]}"
                record = {"time": time.time(), "actor": caller.key, "action": action, "status": message["status"]}
                await run_in_threadpool(
                    engine_of(request).ledger.add_action, record | {"tenant": tenant, "details": details}
                )
            await send(message)

        return await self._app(scope, receive, record_and_send)
