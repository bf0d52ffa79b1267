"""The gateway, which is the single address of all replicas.

It works out a request's tenant and routing keys, has Ray route the request, and relays the response. Every response
comes from a replica, refusals included, unless no replica can give one.
"""

import asyncio
import dataclasses
import weakref
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from typing import Any

import anyio
import ray
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Message, Receive, Scope, Send

from polyrank.cancellation import checkpoint
from polyrank.cluster import affinity, flow_control
from polyrank.cluster.policy import Hint
from polyrank.cluster.replica import ACCEPTED, ELSEWHERE, GENERATING, STARTED, Facts
from polyrank.cluster.settings import Settings
from polyrank.errors import PolyrankError, RequestError, UnavailableError
from polyrank.fairness import FairExecutor, Share
from polyrank.fairness.pacing import Pacers
from polyrank.kernels.interface import MAX_STACK
from polyrank.lora.registration import is_name, without_base
from polyrank.server import json_pieces
from polyrank.server.auth import PUBLIC, authorise
from polyrank.server.http import (
    MAX_BRACKETS,
    MAX_COMMAS,
    MAX_MEDIA_BODY_BYTES,
    SMALL_BODY_BYTES,
    describe_error,
    is_upload,
    while_connected,
)
from polyrank.server.metrics import ONLY_METRICS, SCRAPED
from polyrank.server.schemas import end_user_of
from polyrank.server.wire import error_body, error_events
from polyrank.store.catalog import Catalog
from polyrank.store.state import State
from polyrank.tenants.directory import Directory
from polyrank.tenants.settings import Tenant

ATTEMPTS = 3  # limited, so that a request which kills replicas cannot kill them all
WAIT_SECONDS = 60.0  # for a replica to take a request
HEALTH_SECONDS = 3.0  # the same, for /health
_PART_BYTES = 4 << 20  # a longer body goes through Ray's object store, which spills to disk
_LONG_BODIES = 4  # that one tenant may be sending at once
_SCOPE = "type", "asgi", "http_version", "method", "scheme", "path", "raw_path", "query_string", "headers", "server"


class _RelayedResponse:
    """Forwards a replica's response to the client, and tracks how much of it has been sent."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.started = False
        self._head: Message | None = None
        self.ended = False
        self._events = 0

    async def send(self, message: Message) -> None:
        self.started = True
        if message["type"] == "http.response.start":
            self._head = message
        elif message["type"] == "http.response.body":
            self.ended = not message.get("more_body")
            self._events += message.get("body", b"").count(b"\n\n")
        if message["type"] != STARTED:
            await self._send(message)

    async def fail(self, error: Exception, scope: Scope, receive: Receive) -> None:
        status, body = describe_error(error)
        if not self._head:
            await JSONResponse(error_body(scope["path"], status, body), status, {"retry-after": "1"})(
                scope, receive, self._send
            )
        elif not self.ended and (b"content-type", b"text/event-stream") in self._head["headers"]:
            events = error_events(scope["path"], status, body, self._events)
            await self._send({"type": "http.response.body", "body": events})


class Gateway:
    """The ASGI application in front of the replicas. `replicas` is the handle of their deployment."""

    def __init__(self, settings: Settings, replicas: Any, facts: Facts, metrics_port: int | None = None) -> None:
        self._keys = settings.keys
        self._facts = facts
        self._metrics_port = metrics_port
        config = settings.engine
        self._replicas = replicas.options(stream=True)
        self._relays: set[anyio.CancelScope] = set()
        self._long_bodies: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._pacers = Pacers()
        self._pacers.served = self._relays
        with ExitStack() as stack:
            state = stack.enter_context(closing(State(config.state_dir, config.database_url, config.storage_url)))
            self._catalog = catalog = Catalog(state, config.lora_disk_bytes, config.max_lora_versions)
            self._tenants = Directory(state, catalog.remove_all)
            if settings.tenants is not None:
                self._tenants.configure(settings.tenants)
            self._workers = stack.enter_context(closing(FairExecutor(32, "routing", per_tenant=_LONG_BODIES)))
            self.close = stack.pop_all().close

    def cancel_all(self) -> None:
        for relay in self._relays:
            relay.cancel()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return None
        forwarded = {name: scope[name] for name in _SCOPE if name in scope}
        if self._metrics_port and scope["server"][1] == self._metrics_port:
            if scope["path"] != "/metrics":
                return await ONLY_METRICS(scope, receive, send)
            forwarded[SCRAPED] = True
        elif scope["path"] == "/live":
            return await JSONResponse({"status": "ok"})(scope, receive, send)
        answer = _RelayedResponse(send)
        try:
            with anyio.CancelScope() as relay, suppress(ClientDisconnect):
                self._relays.add(relay)
                if SCRAPED in forwarded:
                    hint = Hint()
                    body = None
                else:
                    hint, body = await self._read(Request(scope, receive))
                await while_connected(receive, self._relay(hint, forwarded, body, answer))
            if relay.cancelled_caught:
                raise UnavailableError("The server is shutting down")
        except PolyrankError as error:
            await answer.fail(error, scope, receive)
        finally:
            self._relays.discard(relay)

    async def _read(self, request: Request) -> tuple[Hint, list[Any] | None]:
        """Reads the body in parts, and computes the routing hint.

        If a replica would refuse the request without reading its body, the body is not read here either, and is None.
        """
        path = request.scope["path"]
        max_bytes = MAX_MEDIA_BODY_BYTES + (self._facts.largest_upload if is_upload(request) else 0)
        if path in PUBLIC or int(request.headers.get("content-length", 0)) > max_bytes:
            return Hint(), None
        try:
            tenant = (await authorise(request, self._keys, self._tenants)).tenant
        except (HTTPException, RequestError):
            return Hint(), None
        routed = path in GENERATING and not is_upload(request)
        parts: list[Any] = []
        rest = bytearray()
        size = 0
        whole: list[bytes] = []
        async with AsyncExitStack() as stack:
            async for data in request.stream():
                rest += data
                if routed:
                    whole.append(data)
                size += len(data)
                if size > max_bytes:
                    return Hint(), [*parts, bytes(rest)]
                if len(rest) >= _PART_BYTES:
                    if not parts:
                        semaphore = self._long_bodies.setdefault(tenant.id, asyncio.Semaphore(_LONG_BODIES))
                        await stack.enter_async_context(semaphore)
                    parts.append(await asyncio.to_thread(ray.put, bytes(rest)))
                    rest.clear()
            keys = await while_connected(request.receive, self._find_keys(whole, size, tenant)) if routed else ()
        return Hint(keys), [*parts, bytes(rest)]

    async def _find_keys(self, pieces: list[bytes], size: int, tenant: Tenant) -> tuple[bytes, ...]:
        """Works on the tenant's share of the threads. A large body also gets only a share of the GIL."""
        share = Share(tenant.id, tenant.weight)
        if size <= SMALL_BODY_BYTES:
            return await self._workers.run(share, self._keys_of, pieces, tenant.id)
        return await self._workers.run(share, self._pacers.of(tenant.id).run, self._keys_of, pieces, tenant.id)

    def _keys_of(self, pieces: list[bytes], tenant: str) -> tuple[bytes, ...]:
        brackets = 0
        commas = 0
        for piece in pieces:
            checkpoint()
            brackets += piece.count(b"[") + piece.count(b"{")
            commas += piece.count(b",")
        if brackets > MAX_BRACKETS or commas > MAX_COMMAS:
            return ()
        with suppress(ValueError, PolyrankError):
            body = json_pieces.parse(b"".join(pieces))
            if isinstance(body, dict):
                selectors = affinity.adapter_names(body)[:MAX_STACK]
                names = [without_base(selector, self._facts.names) for selector in selectors]
                user = end_user_of(body)
                found = [record for name in names if (record := self._find(name, tenant, user))]
                salt = body.get("cache_salt")
                scope = self._tenants.scope(tenant, salt if isinstance(salt, str) else None)
                scope = dataclasses.replace(scope, own_adapter=any(record.owner for record in found))
                return affinity.keys_of(body, scope, [record.content for record in found])
        return ()

    def _find(self, selector: str, tenant: str, user: str | None) -> Any:
        """Returns the version that a request will probably get. A split with no user is drawn by the replica."""
        name, _, version = selector.partition("@")
        if name in self._facts.names or not is_name(name) or len(version) > 9:
            return None
        number = int(version) if version else None
        record = self._catalog.find(tenant, name, number) or self._catalog.find("", name, number)
        return self._catalog.for_user(record, user) if record and user and not version else record

    async def _relay(self, hint: Hint, scope: Scope, body: Sequence[Any] | None, answer: _RelayedResponse) -> None:
        """Sends the request to a replica, and to another if that one dies before its response has started."""
        repeatable = scope["method"] in ("GET", "HEAD") or scope["path"] in GENERATING
        deaths = 0
        while deaths < ATTEMPTS:
            replies = self._replicas.http.remote(hint, scope, body)
            tried_replica = ""
            try:
                async with asyncio.timeout(HEALTH_SECONDS if scope["path"] == "/health" else WAIT_SECONDS) as waiting:
                    async for batch in replies:
                        waiting.reschedule(None)
                        for message in batch:
                            if message["type"] == ACCEPTED:
                                tried_replica = message["replica"]
                            elif message["type"] == flow_control.RECEIPT:
                                flow_control.send_back(message)
                            elif message["type"] != ELSEWHERE:
                                await answer.send(message)
            except TimeoutError as error:
                raise UnavailableError("No replica is available") from error
            except (RayError, RayServeException) as error:
                if not repeatable:
                    raise UnavailableError("The replica died. The change may or may not have been made") from error
                if answer.started:
                    raise UnavailableError("The replica that was answering this request has died") from error
            finally:
                if not answer.ended:
                    replies.cancel()
            if answer.started:
                return
            hint = hint._replace(avoid=hint.avoid | {tried_replica})
            deaths += 1
        raise UnavailableError(f"{ATTEMPTS} replicas in turn died before they could start this request")
