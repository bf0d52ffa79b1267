"""The ASGI application, and running it."""

import ipaddress
import logging
import socket
import time

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.core.engine import Engine, tune_interpreter
from polyrank.errors import ConfigError, PolyrankError
from polyrank.server import adapters, inference
from polyrank.server.auth import Keys, RequireKeys
from polyrank.server.http import engine_of, error_response
from polyrank.server.metrics import registry_for

logger = logging.getLogger(__name__)

_SHUTDOWN_SECONDS = 30


async def health(request: Request) -> Response:
    if not engine_of(request).healthy:
        raise HTTPException(503, "The engine has stopped")
    return await live(request)


async def live(_: Request) -> Response:
    return JSONResponse({"status": "ok"})


async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.metrics), media_type=CONTENT_TYPE_LATEST)


def create_app(engine: Engine, keys: Keys) -> Starlette:
    own = [Route("/health", health), Route("/live", live), Route("/metrics", metrics)]
    app = Starlette(
        routes=[*inference.ROUTES, *adapters.ROUTES, *own],
        middleware=[Middleware(RequireKeys, keys)],
        exception_handlers=dict.fromkeys((PolyrankError, HTTPException, ClientDisconnect, Exception), error_response),
    )
    app.state.engine = engine
    app.state.metrics = registry_for(engine)
    app.state.started = int(time.time())
    return app


def bind(host: str, port: int, loopback_only: bool) -> socket.socket:
    """Claim the port before the model loads, so that a clash shows at once. Connections are refused until `serve`."""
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


def http_server(engine: Engine, keys: Keys) -> uvicorn.Server:
    config = uvicorn.Config(
        create_app(engine, keys),
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # above the idle limit of common clients and proxies, so that they close first
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def serve(engine: Engine, keys: Keys, listener: socket.socket) -> None:
    """Until SIGINT or SIGTERM."""
    tune_interpreter()
    listener.listen()
    logger.info("Serving on %s", url_of(listener))
    http_server(engine, keys).run([listener])
