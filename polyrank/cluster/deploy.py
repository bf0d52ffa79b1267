"""Puts the replicas on Ray Serve, with a gateway in this process or as a deployment of its own."""

import asyncio
import dataclasses
import logging
import re
import socket
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from unittest import mock

import ray
import torch
from pydantic import ValidationError
from ray import serve
from ray.serve.config import AutoscalingConfig
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from polyrank.cluster.gateway import Gateway
from polyrank.cluster.policy import Hint
from polyrank.cluster.replica import Replica
from polyrank.cluster.router import Router
from polyrank.cluster.settings import Settings
from polyrank.core.worker import host_limits, memory_plan
from polyrank.errors import ConfigError, PolyrankError, describe
from polyrank.server.app import Server, port_of, run_until_signalled
from polyrank.server.connections import BodyDeadline

logger = logging.getLogger(__name__)

_MOST_OPEN = 1 << 16  # high, so that requests queue in the replica, which is fair to tenants, and not in Ray
_OBJECT_STORE_BYTES = 1 << 30
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}


def _scaling(settings: Settings, on_gpu: bool) -> dict[str, Any]:
    """Returns the deployment's options for a fixed or an autoscaled number of replicas.

    Ray aims at a number of open requests for each replica: by default, a full batch with an empty queue.
    """
    if not settings.max_replicas:
        return {"num_replicas": settings.replicas}
    batch = memory_plan.step_size(settings.engine, torch.device("cuda" if on_gpu else "cpu"))[0]
    settable = AutoscalingConfig.model_fields.keys() - {"min_replicas", "max_replicas"}
    if unknown := settings.autoscaling.keys() - settable:
        raise ConfigError(f"--autoscaling-config cannot set {min(unknown)}")
    fields = {
        "min_replicas": settings.replicas,
        "max_replicas": settings.max_replicas,
        "target_ongoing_requests": batch,
    }
    try:
        return {"autoscaling_config": AutoscalingConfig(**fields | dict(settings.autoscaling))}
    except ValidationError as error:
        raise ConfigError(f"--autoscaling-config: {describe(error)[0]}") from error


def _replicas(settings: Settings, on_gpu: bool, resources: dict[str, float] | None = None) -> Any:
    ranks = settings.engine.ranks
    return serve.deployment(
        Replica,
        name="replica",
        **_scaling(settings, on_gpu),
        ray_actor_options={
            "num_cpus": settings.replica_cpus or ranks,
            "num_gpus": ranks if on_gpu else 0,
            "resources": resources or {},
        },
        max_ongoing_requests=_MOST_OPEN,
        request_router_config={"request_router_class": Router, "request_router_kwargs": {"routing": settings.routing}},
        health_check_period_s=2,
        health_check_timeout_s=20,
        graceful_shutdown_wait_loop_s=0.5,
        graceful_shutdown_timeout_s=settings.drain_seconds + 1,
        logging_config=_QUIET,
    ).bind(settings)


def _wants_gpus(settings: Settings, present: float) -> bool:
    device = settings.engine.device
    if device not in ("auto", "cpu", "cuda"):
        raise ConfigError(f"Ray gives each replica its GPUs, so --device is cpu or cuda, not {device!r}")
    return device == "cuda" or (device == "auto" and present > 0)


class _Relayed(Response):
    """A response that hands the whole ASGI exchange to the gateway."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._gateway(scope, receive, send)


class Ingress:
    """The gateway behind Ray Serve's own HTTP proxy."""

    async def __init__(self, settings: Settings, replicas: Any) -> None:  # type: ignore[misc]
        settings.start_logging()
        facts = await replicas.launch.remote(Hint(), settings.lora_modules)
        self._gateway = await asyncio.to_thread(Gateway, settings, replicas, facts)

    async def __call__(self, _: Request) -> Response:
        return _Relayed(self._gateway)


def application(settings: Settings) -> Any:
    """Builds the Ray Serve application for `serve.run`, a Serve config file or KubeRay."""
    if not settings.engine.database_url:
        raise ConfigError("Ray may put replicas on any host, so they need --database-url and --storage-url")
    if settings.engine.device == "auto":
        raise ConfigError("Give --device cpu or --device cuda: it decides what each replica asks Ray for")
    options: dict[str, Any] = {
        "max_ongoing_requests": _MOST_OPEN,
        "ray_actor_options": {"num_cpus": 0},
        "logging_config": _QUIET,
    }
    ingress: Any = serve.deployment(
        Ingress, name="gateway", graceful_shutdown_timeout_s=settings.drain_seconds, **options
    )
    return ingress.bind(settings, _replicas(settings, _wants_gpus(settings, 0)))


def _start_ray(settings: Settings) -> Settings:
    """Starts Ray on this host alone, and returns the settings with the cores divided among the replicas."""
    host_limits.fit_threads()
    max_replicas = settings.max_replicas or settings.replicas
    ranks = settings.engine.ranks
    gpus = torch.cuda.device_count()
    if _wants_gpus(settings, gpus) and gpus < settings.replicas * ranks:
        raise ConfigError(f"{settings.replicas} replicas need {settings.replicas * ranks} GPUs, but torch sees {gpus}")
    cpus = settings.replica_cpus or max(1, torch.get_num_threads() // max_replicas)
    # Without a dashboard, that process only gathers usage statistics. Even when they are off, it asks the clouds'
    # metadata addresses where it is running, and Ray has no setting to leave it out.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus * max_replicas,
            num_gpus=gpus,
            object_store_memory=min(_OBJECT_STORE_BYTES, host_limits.free_bytes() // 8),
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
    return dataclasses.replace(settings, replica_cpus=cpus)


def _with_state(settings: Settings, stack: ExitStack) -> Settings:
    """Returns settings with a state that the replicas can share, and with absolute paths.

    Replicas run in another working folder.
    """
    config = settings.engine
    changes: dict[str, Any] = {}
    if not config.database_url:
        folder = config.state_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="polyrank-"))
        changes["state_dir"] = str(Path(folder).expanduser().absolute())
    if Path(config.model).exists():
        changes |= {
            "model": str(Path(config.model).absolute()),
            "served_model_name": list(config.served_names),
        }
    return dataclasses.replace(settings, engine=config.model_copy(update=changes))


def _cause(error: Exception) -> ConfigError:
    """Extracts Polyrank's own message from a replica's failure, which Ray reports as the text of a traceback."""
    messages = re.findall(r"polyrank\.errors\.\w+: (.*)", str(error))
    return ConfigError(messages[-1] if messages else f"The replicas could not be started: {error}")


def run(settings: Settings, address: str | None, listener: socket.socket, metrics: socket.socket | None) -> None:
    """Serves until SIGINT or SIGTERM. Without an `address`, it starts Ray on this host and stops it at the end."""
    with ExitStack() as stack:
        settings = _with_state(settings, stack)
        _scaling(settings, _wants_gpus(settings, 0))  # to refuse bad settings before Ray starts
        stack.callback(ray.shutdown)
        if address:
            ray.init(address, logging_level=logging.WARNING)
        else:
            settings = _start_ray(settings)
        # SQLite state is on this host, so the replicas must be too.
        resources = None if settings.engine.database_url else {f"node:{ray.util.get_node_ip_address()}": 0.001}
        deployment = _replicas(settings, _wants_gpus(settings, ray.cluster_resources().get("GPU", 0)), resources)
        name = f"polyrank-{socket.gethostname()}-{port_of(listener)}"
        if not serve.status().proxies:  # otherwise Serve is already running, perhaps for other applications
            serve.start(proxy_location="Disabled", logging_config=_QUIET)
        stack.callback(serve.delete, name)
        try:
            replicas: Any = serve.run(deployment, name=name, route_prefix=None)
            facts = replicas.launch.remote(Hint(), settings.lora_modules).result()
        except (RuntimeError, PolyrankError) as error:
            raise _cause(error) from error
        metrics_port = port_of(metrics) if metrics else None
        gateway = stack.enter_context(closing(Gateway(settings, replicas, facts, metrics_port)))
        logger.info("%d replicas are ready, with %s routing", settings.replicas, settings.routing)
        server = Server(BodyDeadline(gateway), settings.drain_seconds, gateway.cancel_all)
        run_until_signalled(server, listener, metrics)
