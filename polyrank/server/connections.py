"""Bounds what a client can hold by being slow or silent: in connecting, in sending a body or in reading a reply."""

import asyncio
import resource
import time
from collections import defaultdict
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from polyrank.errors import RequestError

FIRST_HEAD_SECONDS = 20  # for a new connection's first request line and headers
IDLE_SECONDS = 75  # for each later one's. It is above the idle limit of common clients and proxies, so they close first
BODY_SECONDS = 30  # the longest silence within a body
LEAST_BODY_RATE = 1024  # bytes a second, beyond that much waiting
UNREAD_SECONDS = 60  # for a client to take any of a reply that is waiting for it
MAX_HEAD_BYTES = 1 << 20

_WANTED_FILES = 1 << 16
_RESERVED_FILES = 256  # for adapters, the database and worker processes


class BodyTimeoutError(RequestError):
    """A request's body has stopped arriving."""


def raise_file_limit() -> None:
    """Many systems start a process with a limit of 1,024 open files, and let it raise that itself."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def most_connections() -> int:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    files = _WANTED_FILES if files == resource.RLIM_INFINITY else files
    return max(files - _RESERVED_FILES, files // 2)


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, with deadlines for a request's head and for an unread reply, and a limit on connections."""

    _idle_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # while a head is arriving
    _since = 0.0  # when it fell idle, or its request came

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request(FIRST_HEAD_SECONDS)
        if len(self.connections) > most_connections():
            self._make_room()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in self._idle_timer, self._unread_timer:
            if timer:
                timer.cancel()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's line and headers are larger than {MAX_HEAD_BYTES:,} bytes")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._since = time.monotonic()
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._await_request(IDLE_SECONDS)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._await_reading(None)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()

    def _await_request(self, seconds: float) -> None:
        """uvicorn's own timer ends at any byte, and a new connection has none."""
        self._since = time.monotonic()
        self._idle_timer = self.loop.call_later(seconds, self._close)

    def _close(self) -> None:
        self.transport.close()
        self._await_reading(None)  # closing waits for the last reply to be read

    def _await_reading(self, unread_before: int | None) -> None:
        if self._unread_timer:
            self._unread_timer.cancel()
        unread = self.transport.get_write_buffer_size()
        if unread and unread == unread_before:
            self.transport.abort()
        elif unread:
            self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self._await_reading, unread)

    def _make_room(self) -> None:
        """Drops a hundredth of the connections: the longest idle ones, or the newest of a tenant that has more."""
        groups: defaultdict[str | None, list[Connection]] = defaultdict(list)
        connections: set[Any] = self.connections
        for connection in connections:
            groups[connection._tenant()].append(connection)
        tenant = max(groups, key=lambda name: len(groups[name]))
        in_order = sorted(groups[tenant], key=lambda connection: connection._since, reverse=tenant is not None)
        for connection in in_order[: 1 + len(connections) // 100]:
            connections.discard(connection)
            connection.transport.abort()

    def _tenant(self) -> str | None:
        """Whose request is open, if any. It is empty until the key has been checked."""
        if self._idle_timer:
            return None
        caller = self.scope["state"].get("caller")
        return str(caller.tenant.id) if caller else ""


class BodyDeadline:
    """Middleware that fails a request whose body stops or only trickles. It counts only the time spent waiting."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        seconds: float | None = BODY_SECONDS

        async def receive_in_time() -> Message:
            nonlocal seconds
            if seconds is None:
                return await receive()
            start = time.monotonic()
            try:
                async with asyncio.timeout(seconds):
                    message = await receive()
            except TimeoutError:
                raise BodyTimeoutError(
                    f"The request's body stopped for {BODY_SECONDS} s, or came at under {LEAST_BODY_RATE:,} bytes a "
                    "second"
                ) from None
            seconds += len(message.get("body", b"")) / LEAST_BODY_RATE - (time.monotonic() - start)
            seconds = min(seconds, BODY_SECONDS) if message.get("more_body") else None
            return message

        return await self._app(scope, receive_in_time, send)
