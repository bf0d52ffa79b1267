"""Helpers that every route shares: reading a body, answering with an error, and noticing a disconnect."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

import anyio
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from polyrank import tracing
from polyrank.core.engine import Engine
from polyrank.errors import (
    ConflictError,
    ContextLengthError,
    ForbiddenError,
    LimitError,
    NotFoundError,
    PolyrankError,
    RequestError,
    StorageError,
    UnavailableError,
    validating_request,
)
from polyrank.server import json_pieces
from polyrank.server.connections import BodyTimeoutError
from polyrank.server.fields import Lenient, remove_unknown_fields
from polyrank.server.request_metrics import RequestMetrics
from polyrank.server.schemas import Selecting
from polyrank.server.wire import error_body
from polyrank.server.work import BATCH_BYTES, count_body_bytes, in_batches, in_worker
from polyrank.tenants.quotas import QuotaReservation, Quotas
from polyrank.tenants.settings import Tenant

MAX_BODY_BYTES = 64 << 20
MAX_MEDIA_BODY_BYTES = 256 << 20  # one image's pixels or features can be over 100 MiB of base64

# Parsed JSON is many times the size of its text, so brackets and commas are limited before parsing.
# Those inside strings count too.
MAX_BRACKETS = 1 << 18
MAX_COMMAS = 1 << 21
SMALL_BODY_BYTES = 1 << 15  # a body up to this size is parsed on the event loop, in about a millisecond
_WHOLE_BODY_BYTES = 1 << 18  # and up to this, in one call
_STATUSES = {
    BodyTimeoutError: 408,
    NotFoundError: 404,
    ForbiddenError: 403,
    ConflictError: 409,
    LimitError: 429,
    RequestError: 400,
    UnavailableError: 503,
    StorageError: 507,
}
_CODES = {429: "rate_limit_exceeded"}
_REASONS = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    408: "timeout",
    413: "too_large",
    500: "server_error",
    503: "unavailable",
    507: "storage",
}

Body = TypeVar("Body", bound=BaseModel)
Value = TypeVar("Value")


@dataclass(frozen=True)
class Caller:
    key: str  # the key's id, or its role: admin, gateway or api
    tenant: Tenant


def caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


def is_admin_route(request: Request) -> bool:
    return bool(request.scope["path"].startswith("/admin/"))


def quotas_of(request: Request) -> Quotas:
    quotas: Quotas = request.app.state.quotas
    return quotas


def request_metrics_of(request: Request) -> RequestMetrics:
    metrics: RequestMetrics = request.app.state.request_metrics
    return metrics


def read_query(request: Request, schema: type[Body]) -> Body:
    with validating_request():
        return schema.model_validate(dict(request.query_params))


def engine_of(request: Request) -> Engine:
    engine: Engine = request.app.state.engine
    return engine


async def limited_stream(request: Request, limit: int) -> AsyncGenerator[bytes, None]:
    too_large = HTTPException(413, f"The request's body is larger than {limit:,} bytes")
    size = 0
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    async for data in request.stream():
        size += len(data)
        if size > limit:
            raise too_large
        yield data
    caller = caller_of(request)
    if caller.key != "admin":  # a body may take so long that its tenant is suspended or deleted meanwhile
        engine_of(request).tenants.check_active(caller.tenant)


def is_upload(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/")


async def read_body(request: Request, schema: type[Body], media: bool = False) -> Body:
    if is_upload(request):
        raise HTTPException(415, "This route takes JSON, not an upload")
    parts = []
    brackets = 0
    commas = 0
    async for data in limited_stream(request, MAX_MEDIA_BODY_BYTES if media else MAX_BODY_BYTES):
        count_body_bytes(request, len(data))
        parts.append(data)
        brackets += data.count(b"[") + data.count(b"{")
        commas += data.count(b",")
        if brackets > MAX_BRACKETS or commas > MAX_COMMAS:
            raise HTTPException(
                413, f"The body has more than {MAX_BRACKETS:,} opening brackets or {MAX_COMMAS:,} commas"
            )
    if has_large_body(request):
        return await while_connected(request.receive, in_worker(request, _parse_body, request, schema, parts))
    return _parse_body(request, schema, parts)


def has_large_body(request: Request) -> bool:
    return bool(request.state.body_bytes > SMALL_BODY_BYTES)


def _validated(schema: type[Body], parts: list[bytes]) -> Body:
    body = b"".join(parts)
    parts.clear()
    if len(body) <= _WHOLE_BODY_BYTES:
        return schema.model_validate_json(body or b"{}")
    try:
        fields = json_pieces.parse(body)
    except ValueError as error:
        raise RequestError(f"Invalid JSON: {error}") from error
    del body
    return schema.model_validate(fields)


def _parse_body(request: Request, schema: type[Body], parts: list[bytes]) -> Body:
    with validating_request():
        return accept_body(request, _validated(schema, parts))


def accept_body(request: Request, body: Body) -> Body:
    """Applies the rule for unknown fields, and gives the base model its first name, by which routes know it."""
    if isinstance(body, Lenient):
        request.state.ignored_fields = remove_unknown_fields(body, strict=request.app.state.strict_fields)
    if isinstance(body, Selecting) and body.model in engine_of(request).names[1:]:
        return body.model_copy(update={"model": engine_of(request).name})
    return body


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """Returns the HTTP status for an error, and a body in OpenAI's format."""
    status = 500
    message = "The server failed; its log has the cause"
    param = None
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, ClientDisconnect):
        status = 400
        message = "The client closed the connection"
    elif isinstance(error, PolyrankError):
        status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
        message = str(error)
        param = error.param
    if status == 404 and param == "model":
        code = "model_not_found"
    elif isinstance(error, ContextLengthError):
        code = "context_length_exceeded"
    else:
        code = _CODES.get(status, HTTPStatus(status).name.lower())
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def count_refusal(request: Request, error: Exception) -> None:
    if not isinstance(error, ClientDisconnect):
        caller = getattr(request.state, "caller", None)
        status = describe_error(error)[0]
        reason = error.limit if isinstance(error, LimitError) else _REASONS.get(status, "invalid_request")
        request_metrics_of(request).refused(caller and caller.tenant.id, reason)


async def error_response(request: Request, error: Exception) -> Response:
    count_refusal(request, error)
    status, body = describe_error(error)
    body = error_body(request.scope["path"], status, body)
    return JSONResponse(body, status, error.headers if isinstance(error, (HTTPException, LimitError)) else None)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, Value]) -> Value:
    """Awaits `work`, but cancels it if the client disconnects first. The body must already have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    with anyio.CancelScope() as scope:
        watcher = asyncio.create_task(watch())
        try:
            return await work
        finally:
            watcher.cancel()
    raise ClientDisconnect


async def unless_cancelled(reservation: QuotaReservation, work: Coroutine[Any, Any, Value]) -> Value:
    """Awaits `work`, but cancels it and raises the reservation's error if the reservation is cancelled first."""
    with anyio.CancelScope() as scope:
        reservation.on_cancel = lambda error: scope.cancel()
        return await work
    assert reservation.error
    raise reservation.error


async def once_admitted(reservation: QuotaReservation, work: Callable[[], Awaitable[Value]]) -> Value:
    """Runs `work` once the reservation is confirmed, and for as long as it is not cancelled."""

    async def confirm_and_work() -> Value:
        await reservation.confirm()
        return await work()

    return await unless_cancelled(reservation, confirm_and_work())


async def _send_parts(send: Send, parts: AsyncGenerator[bytes, None]) -> None:
    async with aclosing(parts):
        async for part in parts:
            with tracing.span("send event", "http"):
                await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body"})


class JsonReply(Response):
    """A response that may be large. Its `content` is built on worker threads, and sent as it is written.

    `on_end` is called however it ends.
    """

    media_type = "application/json"

    def __init__(
        self,
        content: Callable[[], Any],
        headers: Mapping[str, str] | None = None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        self._content = content
        self._on_end = on_end
        self.status_code = 200
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, self._send_all(Request(scope), send))
        finally:
            self._on_end()

    def _pieces(self) -> Iterator[bytes]:
        yield from json_pieces.write(self._content())

    async def _send_all(self, request: Request, send: Send) -> None:
        async with aclosing(in_batches(request, self._pieces())) as batches:
            first = await anext(batches)  # until here, an error can still be the response
            has_more = len(first) >= BATCH_BYTES
            if not has_more:
                self.headers["content-length"] = str(len(first))
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": first, "more_body": has_more})
            if has_more:
                await _send_parts(send, batches)


class EventStream(Response):
    """A response of server-sent events, as `wire.py` writes them.

    Unlike Starlette's streaming response, it always notices a disconnect while it has nothing to send, and it closes
    its source. `on_end` is called however it ends.
    """

    def __init__(
        self, events: AsyncGenerator[bytes, None], headers: Mapping[str, str], on_end: Callable[[], None]
    ) -> None:
        self._events = events
        self._on_end = on_end
        self.status_code = 200
        self.init_headers(
            {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no", **headers}
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, self._send_all(send))
        finally:
            self._on_end()

    async def _send_all(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await _send_parts(send, self._events)
