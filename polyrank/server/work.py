"""Where a route does work that grows with a request or its reply: on threads that tenants share fairly.

Such work counts against the tenant's share of those threads. It stops at its next `checkpoint` once the request is
cancelled, and the request stays open until it has.
"""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, request_response
from starlette.types import ASGIApp, Receive, Scope, Send

from polyrank.cancellation import checkpoint
from polyrank.errors import LimitError
from polyrank.fairness import FairExecutor, Share
from polyrank.fairness.pacing import Pacers

Value = TypeVar("Value")

MOST_OPEN_BODY_BYTES = 1 << 30  # of all of a tenant's open requests, apart from uploads, which go to the disk
BATCH_BYTES = 1 << 18


@dataclass
class _Load:
    """What one tenant's open requests take."""

    requests: int = 0
    body_bytes: int = 0


class Workers:
    """One server's threads, and the load of each tenant that has a request open."""

    def __init__(self, pacers: Pacers) -> None:
        self.pacers = pacers
        # Parsing and formatting need the GIL, so a second thread would gain a tenant nothing.
        self.json = FairExecutor(4, "json", per_tenant=1)
        self.handlers = FairExecutor(32, "handler", per_tenant=2)
        self.metrics = ThreadPoolExecutor(1, "polyrank-metrics")
        self.loads: dict[str, _Load] = {}
        pacers.served = self.loads


def _share_of(request: Request) -> Share:
    tenant = request.state.caller.tenant
    return Share(tenant.id, tenant.weight)


async def in_thread(request: Request, function: Callable[..., Value], /, *arguments: Any, **keywords: Any) -> Value:
    """Runs a function that waits for the database or the disk. Starlette's own pool is left to the operator."""
    call = partial(function, *arguments, **keywords)
    if request.state.caller.key == "admin":
        return await run_in_threadpool(call)
    workers: Workers = request.app.state.workers
    return await workers.handlers.run(_share_of(request), call)


async def in_worker(request: Request, function: Callable[..., Value], *arguments: Any, large: bool = True) -> Value:
    """Runs a function on the caller's share of the threads. If its work is not `large`, it is cheaper done here."""
    if not large:
        return function(*arguments)
    workers: Workers = request.app.state.workers
    share = _share_of(request)
    return await workers.json.run(share, workers.pacers.of(share.name).run, function, *arguments)


def _next_batch(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """Joins the next pieces, and says whether there may be more."""
    batch = []
    size = 0
    for piece in pieces:
        checkpoint()
        batch.append(piece)
        size += len(piece)
        if size >= BATCH_BYTES:
            return b"".join(batch), True
    return b"".join(batch), False


async def in_batches(request: Request, pieces: Iterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Runs an iterator on worker threads, but only as fast as its output is taken."""
    more = True
    while more:
        batch, more = await in_worker(request, _next_batch, pieces)
        for start in range(0, len(batch), 2 * BATCH_BYTES):
            yield batch[start : start + 2 * BATCH_BYTES]


def share_handlers(routes: Iterable[Route]) -> None:
    """Makes the handlers that block run through `in_thread`."""
    for route in routes:
        if not inspect.iscoroutinefunction(route.endpoint):
            route.app = request_response(partial(_handle, route.endpoint))


async def _handle(handler: Callable[[Request], Response], request: Request) -> Response:
    return await in_thread(request, handler, request)


def count_body_bytes(request: Request, size: int) -> None:
    """Counts a part of a body against its tenant, until the request ends."""
    load = request.app.state.workers.loads[_share_of(request).name]
    if load.body_bytes + size > MOST_OPEN_BODY_BYTES:
        message = f"The bodies of the tenant's open requests come to more than {MOST_OPEN_BODY_BYTES:,} bytes"
        raise LimitError(message, {"retry-after": "1"}, "body_bytes")
    load.body_bytes += size
    request.state.body_bytes += size


class CountLoads:
    """Middleware that counts each request in its tenant's load."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or "caller" not in scope["state"]:
            return await self._app(scope, receive, send)
        request = Request(scope)
        request.state.body_bytes = 0
        tenant = _share_of(request).name
        workers: Workers = request.app.state.workers
        load = workers.loads.setdefault(tenant, _Load())
        load.requests += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            load.body_bytes -= request.state.body_bytes
            load.requests -= 1
            if not load.requests:
                del workers.loads[tenant]
