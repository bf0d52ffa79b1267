"""Builds the ASGI application, and runs it under uvicorn."""

import asyncio
import faulthandler
import ipaddress
import logging
import signal
import socket
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from polyrank import __version__
from polyrank.core.engine import Engine
from polyrank.core.worker import process_tuning
from polyrank.errors import AdapterError, ConfigError, PolyrankError, UnavailableError
from polyrank.server.audit import Audit
from polyrank.server.auth import Keys, RequireKeys, refuse_unknown_route
from polyrank.server.connections import IDLE_SECONDS, BodyDeadline, Connection, raise_file_limit
from polyrank.server.console import console, to_console
from polyrank.server.http import engine_of, error_response
from polyrank.server.metrics import MetricsPort, metrics, new_registry, own_metrics
from polyrank.server.peers import Peers, Report
from polyrank.server.request_ids import RequestIds
from polyrank.server.request_metrics import RequestMetrics
from polyrank.server.routes import (
    adapters,
    generate,
    openapi,
    pooling,
    tenants,
    tokenize,
    training,
    transcriptions,
    usage,
)
from polyrank.server.routes.anthropic import messages
from polyrank.server.routes.openai import inference
from polyrank.server.routes.responses import create
from polyrank.server.vllm_metrics import VllmMetrics
from polyrank.server.work import CountLoads, Workers, share_handlers
from polyrank.tenants.budgets import Budgets
from polyrank.tenants.shared_quotas import SharedQuotas

logger = logging.getLogger(__name__)

MOST_QUEUED = 2048
DRAIN_SECONDS = 30
_ERROR_GRACE_SECONDS = 2  # after the drain deadline, to send cancelled requests their errors
EXIT_SECONDS = 10  # after the drain deadline; then the process ends, whatever its threads are doing


async def health(request: Request) -> Response:
    if not engine_of(request).healthy:
        raise HTTPException(503, "The engine has stopped or stalled")
    return await live(request)


async def live(_: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def release(_: Request) -> Response:
    return JSONResponse({"version": __version__})


def schema(request: Request) -> Response:
    return JSONResponse(openapi.document(request.app.routes))


def create_app(
    engine: Engine,
    keys: Keys,
    most_queued: int = MOST_QUEUED,
    metrics_port: int | None = None,
    strict_fields: bool = False,
) -> Starlette:
    async def report() -> Report:
        return {"metrics": (await own_metrics(app)).decode(), "requests": usage.open_requests(quotas)}

    quotas = SharedQuotas(most_queued, engine.members)
    peers = Peers(engine, quotas, report)
    endpoints = {"/health": health, "/live": live, "/version": release, "/metrics": metrics, "/console": console}
    routes = [
        *inference.ROUTES,
        *create.ROUTES,
        *messages.ROUTES,
        *pooling.ROUTES,
        *transcriptions.ROUTES,
        *generate.ROUTES,
        *training.ROUTES,
        *tokenize.ROUTES,
        *adapters.ROUTES,
        *tenants.ROUTES,
        *usage.ROUTES,
    ]
    app = Starlette(
        routes=[
            *routes,
            *(Route(path, endpoint) for path, endpoint in endpoints.items()),
            Route("/openapi.json", schema),
            Route("/", to_console, include_in_schema=False),
        ],
        middleware=[
            Middleware(MetricsPort, metrics_port),
            Middleware(RequestIds),
            Middleware(RequireKeys, keys),
            Middleware(Audit),
            Middleware(BodyDeadline),
            Middleware(CountLoads),
        ],
        exception_handlers=dict.fromkeys((PolyrankError, HTTPException, ClientDisconnect, Exception), error_response),
        lifespan=peers.following,
    )
    share_handlers(route for route in app.routes if isinstance(route, Route))
    app.router.default = refuse_unknown_route
    app.state.engine = engine
    app.state.keys = keys
    app.state.is_replica = False
    app.state.strict_fields = strict_fields
    app.state.quotas = quotas
    app.state.budgets = Budgets(engine.ledger)
    app.state.peers = peers
    app.state.workers = Workers(engine.pacers)
    app.state.transfer_locks = weakref.WeakValueDictionary()  # one for each tenant
    app.state.metrics = new_registry()
    app.state.request_metrics = RequestMetrics(app.state.metrics)
    app.state.vllm_metrics = VllmMetrics(app.state.metrics, engine.name)
    app.state.started = int(time.time())
    return app


def bind(host: str, port: int, loopback_only: bool) -> socket.socket:
    """Claims the port before the model loads, so that a clash shows at once. Connections are refused until `serve`."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if loopback_only and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"With no key, anyone who reaches {host} could load adapters. "
                "Set --admin-key or --api-key, or pass --allow-unauthenticated"
            )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


class Server(uvicorn.Server):
    """A uvicorn server that drains.

    At a signal, or once `must_stop` says so, it stops listening. Requests that outlast the deadline end with an error
    rather than a dropped connection.
    """

    def __init__(
        self,
        app: ASGIApp,
        drain_seconds: int,
        cancel_all: Callable[[], None],
        must_stop: Callable[[], bool] = lambda: False,
    ) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            log_config=None,
            access_log=False,
            ws="none",
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=drain_seconds + _ERROR_GRACE_SECONDS,
        )
        super().__init__(config)
        self._cancel_all = cancel_all
        self._drain_seconds = drain_seconds
        self._must_stop = must_stop
        self.on_shutdown: Callable[[], None] = lambda: None

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._must_stop()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._announce_shutdown()  # here already, since the event loop may be stuck
        super().handle_exit(sig, frame)

    def _announce_shutdown(self) -> None:
        on_shutdown = self.on_shutdown
        self.on_shutdown = lambda: None
        on_shutdown()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._announce_shutdown()
        asyncio.get_running_loop().call_later(self._drain_seconds, self._cancel_all)
        await super().shutdown(sockets)


def http_server(
    engine: Engine,
    keys: Keys,
    most_queued: int = MOST_QUEUED,
    drain_seconds: int = DRAIN_SECONDS,
    metrics_port: int | None = None,
    strict_fields: bool = False,
) -> Server:
    def cancel_all() -> None:
        for reservation in app.state.quotas:
            reservation.cancel(UnavailableError("The server is shutting down"))

    app = create_app(engine, keys, most_queued, metrics_port, strict_fields)
    return Server(app, drain_seconds, cancel_all, lambda: bool(engine.lost))


def launch_adapters(engine: Engine, adapters: Sequence[tuple[str, str]]) -> None:
    """Registers the adapters of --lora-modules."""
    for name, source in adapters:
        try:
            registration = engine.add_adapter(name, source, launch=True)
            logger.info("Loaded adapter %s, of rank %d", name, registration.rank)
        except AdapterError as error:
            raise ConfigError(f"Adapter {name!r}: {error}") from error


def prepare_for_tenants(engine: Engine, keys: Keys) -> None:
    """A server that may have several tenants pays at its start for what would otherwise pause them all."""
    if keys.admin or keys.gateway or engine.tenants.has_keys:
        engine.index_vocabulary()


def tune_process(engine: Engine) -> None:
    process_tuning.tune_process(engine.allocates_in_steps, engine.kernels)


def serve(
    engine: Engine,
    keys: Keys,
    listener: socket.socket,
    most_queued: int = MOST_QUEUED,
    drain_seconds: int = DRAIN_SECONDS,
    metrics_listener: socket.socket | None = None,
    strict_fields: bool = False,
) -> None:
    """Serves until SIGINT or SIGTERM, or until the engine's process dies. The process must then exit."""
    prepare_for_tenants(engine, keys)
    tune_process(engine)
    metrics_port = port_of(metrics_listener) if metrics_listener else None
    server = http_server(engine, keys, most_queued, drain_seconds, metrics_port, strict_fields)
    server.on_shutdown = partial(_exit_within, drain_seconds + EXIT_SECONDS)
    run_until_signalled(server, listener, metrics_listener)
    if engine.lost:
        raise UnavailableError(engine.lost)


def _exit_within(seconds: float) -> None:
    """A process that is still there by then prints its threads' stacks, and ends. The timer needs no GIL."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)


def run_until_signalled(
    server: uvicorn.Server, listener: socket.socket, metrics_listener: socket.socket | None
) -> None:
    # uvicorn raises the signal again once it has drained. Exiting by exception then lets the engine close.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    raise_file_limit()
    sockets = [listener, metrics_listener] if metrics_listener else [listener]
    for sock in sockets:
        sock.listen()
    url = url_of(listener)
    logger.info("Serving on %s, with a console at %s/console", url, url)
    server.run(sockets)
