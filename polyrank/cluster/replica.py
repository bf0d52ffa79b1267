"""One replica: an engine with the whole server in front of it, which takes its requests from Ray and not a port."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from typing import Any, NamedTuple

from ray import serve
from starlette.types import Message, Scope

from polyrank.cluster.flow_control import Window
from polyrank.cluster.policy import Hint
from polyrank.cluster.settings import Settings
from polyrank.core.engine import Engine
from polyrank.errors import UnavailableError
from polyrank.server.app import create_app, launch_adapters, prepare_for_tenants, tune_process
from polyrank.server.billing import ON_START
from polyrank.server.wire import INFERENCE_PATHS

logger = logging.getLogger(__name__)

# Message types that a replica sends to the gateway, in addition to ASGI's own.
ACCEPTED = "polyrank.accepted"  # always comes first, and names the replica
STARTED = "polyrank.started"  # before this nothing was generated, so the request can be retried without loss
ELSEWHERE = "polyrank.elsewhere"  # asks the gateway to retry the request on another replica
GENERATING = INFERENCE_PATHS


class Facts(NamedTuple):
    """What the gateway needs to know about the replicas' engine."""

    names: tuple[str, ...]
    largest_upload: int


class _Exchange:
    """Both ends of one request's ASGI connection. With `holding`, the response is held back until its first token."""

    def __init__(self, body: Sequence[Any] | None, holding: bool) -> None:
        self._body = None if body is None else list(body) or [b""]
        self.outbox: asyncio.Queue[Message | None] = asyncio.Queue()
        self.held: list[Message] | None = [] if holding else None
        self._gone = asyncio.Event()
        self._window = Window()

    async def receive(self) -> Message:
        if self._body:
            part = self._body.pop(0)
            return {
                "type": "http.request",
                "body": part if isinstance(part, bytes) else await part,
                "more_body": bool(self._body),
            }
        if self._body is not None:
            await self._gone.wait()
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self.held is not None:
            self.held.append(message)
        elif not self._gone.is_set():
            self.outbox.put_nowait(message)
            if message.get("more_body") and (receipt := await self._window.count(len(message["body"]))):
                self.outbox.put_nowait(receipt)

    def close(self) -> None:
        self._gone.set()
        self._window.close()

    def start(self) -> None:
        held = self.held or []
        self.held = None
        for message in {"type": STARTED}, *held:
            self.outbox.put_nowait(message)


class Replica:
    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        settings.start_logging()
        self._stack = AsyncExitStack()
        self._tasks: set[asyncio.Task[None]] = set()
        options = settings.engine.model_dump(exclude_unset=True)
        self._engine = engine = self._stack.enter_context(await asyncio.to_thread(Engine, **options))
        engine.members.together = True
        self._app = create_app(engine, settings.keys, settings.most_queued, strict_fields=settings.strict_fields)
        self._app.state.is_replica = True
        await self._stack.enter_async_context(self._app.state.peers.following())
        self._name = serve.get_replica_context().replica_id.unique_id
        await asyncio.to_thread(prepare_for_tenants, engine, settings.keys)
        tune_process(engine)

    async def __del__(self) -> None:
        """Closes the engine. Ray Serve awaits this once the replica has drained."""
        await self._stack.aclose()

    async def check_health(self) -> None:
        if not self._engine.healthy:
            raise UnavailableError("The engine has stopped or stalled")

    async def launch(self, _: Hint, adapters: Sequence[tuple[str, str]]) -> Facts:
        """Registers the adapters of --lora-modules.

        It is called once, on one replica: if every replica did this as it started, a new one would bring deleted
        adapters back.
        """
        await asyncio.to_thread(launch_adapters, self._engine, adapters)
        return Facts(self._engine.names, self._engine.largest_upload)

    async def http(self, _: Hint, scope: Scope, body: Sequence[Any] | None) -> AsyncIterator[list[Message]]:
        """Serves one request, and yields its ASGI messages in batches.

        `body` is a list of parts, each either bytes or a reference into Ray's object store. It is None if the gateway
        declined to read the body.
        """
        yield [{"type": ACCEPTED, "replica": self._name}]
        exchange = _Exchange(body, holding=scope["path"] in GENERATING)
        task = asyncio.create_task(self._answer(scope, exchange))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            while True:
                batch = [
                    await exchange.outbox.get(),
                    *(exchange.outbox.get_nowait() for _ in range(exchange.outbox.qsize())),
                ]
                if messages := [message for message in batch if message]:
                    yield messages
                if batch[-1] is None:
                    return
        finally:
            exchange.close()

    async def _answer(self, scope: Scope, exchange: _Exchange) -> None:
        try:
            if healthy := self._engine.healthy:
                await self._app({**scope, ON_START: exchange.start}, exchange.receive, exchange.send)
        except Exception:  # its 500 has been sent
            logger.exception("A request failed")
        if healthy and (exchange.held is None or self._engine.healthy):
            exchange.start()
        else:
            exchange.outbox.put_nowait({"type": ELSEWHERE})
        exchange.outbox.put_nowait(None)
