"""`polyrank serve` and `polyrank demo`."""

import argparse
import gc
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from polyrank.cli.config_file import read_config
from polyrank.cli.flags import add_engine_flags, count, engine_options, json_value, positive
from polyrank.cli.launch_lines import translate
from polyrank.cli.logs import configure_logging, start_logging_elsewhere
from polyrank.cli.replicas import add_replica_flags, check_replica_flags, prepare_for_ray, wants_ray
from polyrank.core.config import EngineConfig
from polyrank.errors import ConfigError
from polyrank.tenants.settings import ConfiguredTenant

if TYPE_CHECKING:
    from polyrank.cluster.settings import Settings
    from polyrank.server.auth import Keys

logger = logging.getLogger(__name__)

Tenants = dict[str, ConfiguredTenant]

# A smaller CPU makes too few tokens for HTTP to hold it up, so a second process would only cost memory.
_CORES_FOR_TWO_PROCESSES = {"cuda": 3, "cpu": 8}


def lora_module(text: str) -> tuple[str, str]:
    """Parses one of --lora-modules: NAME=SOURCE, or vLLM's JSON form."""
    if text.lstrip().startswith("{"):
        fields = json_value(text)
        name = fields.get("name")
        source = fields.get("path")
        if unknown := fields.keys() - {"name", "path", "base_model_name", "is_3d_lora_weight"}:
            raise argparse.ArgumentTypeError(f"{min(unknown)} is not supported")
    else:
        name, _, source = text.partition("=")
    if not (name and source and isinstance(name, str) and isinstance(source, str)):
        raise argparse.ArgumentTypeError(f'{text!r} is neither NAME=SOURCE nor {{"name": ..., "path": ...}}')
    return name, source


def add_serve(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_serve, parser=parser)
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help="hub id or folder of the base model")
    add("--config", type=Path, metavar="FILE", help="YAML with these flags and with tenants; the command line wins")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--metrics-port", type=int, metavar="PORT", help="also serve /metrics here, with no key")
    add("--log-format", choices=("text", "json"), default="text")
    add("--log-level", choices=("debug", "info", "warning", "error"), type=str.lower, default="info")
    add("--enable-log-requests", action="store_true", help="log a line for each request, with no prompt or answer")
    add("--admin-key", default=os.environ.get("POLYRANK_ADMIN_KEY"), help="key for every route (POLYRANK_ADMIN_KEY)")
    add("--api-key", default=os.environ.get("POLYRANK_API_KEY"), help="key for inference (POLYRANK_API_KEY)")
    add("--gateway-key", default=os.environ.get("POLYRANK_GATEWAY_KEY"), help="key that names any tenant in a header")
    add("--max-queued-requests", type=positive, default=2048, metavar="N", help="beyond, the heaviest tenant gets 429s")
    add(
        "--drain-seconds", type=count, default=30, metavar="N", help="how long running requests may go on after SIGTERM"
    )
    add("--allow-unauthenticated", action="store_true", help="listen beyond loopback with no key")
    add("--strict-fields", action="store_true", help="refuse a request's unknown fields, rather than ignore them")
    add("--lora-modules", nargs="+", action="extend", default=[], type=lora_module, metavar="NAME=SOURCE")
    add_replica_flags(parser)
    add_engine_flags(parser)


def completed(arguments: argparse.Namespace, on_ray: bool = False) -> tuple[argparse.Namespace, Tenants]:
    """Merges in the --config file's flags, checks the result, and returns it with the file's tenants."""
    tenants: Tenants = {}
    notices = arguments.notices
    if arguments.config:
        model, flags, tenants = read_config(arguments.config)
        flags, more = translate(flags)
        notices = notices + more
        arguments = arguments.parser.parse_args(arguments.argv[1:], arguments.parser.parse_args(flags))
        arguments.model = arguments.model or model
    configure_logging(arguments.log_format, arguments.log_level, arguments.enable_log_requests)
    if not arguments.model and len(getattr(arguments, "served_model_name", ())) > 1:
        arguments.model = arguments.served_model_name.pop()  # the flag took MODEL, which came after it
    if not arguments.model:
        raise ConfigError("Name a model, on the command line or as `model` in the --config file")
    given = arguments.admin_key, arguments.api_key, arguments.gateway_key
    if len(set(filter(None, given))) < sum(map(bool, given)):
        raise ConfigError("The admin key, the API key and the gateway key must differ")
    if "" in given:  # most likely an unset shell variable
        raise ConfigError("A key is empty. Give it a value, or leave it out to run an open server")
    for notice in notices:
        logger.warning("%s", notice)
    if arguments.metrics_port and arguments.metrics_port == arguments.port:
        raise ConfigError("--metrics-port must differ from --port")
    if len(dict(arguments.lora_modules)) < len(arguments.lora_modules):
        raise ConfigError("--lora-modules gives one name twice")
    check_replica_flags(arguments, on_ray or wants_ray(arguments))
    return arguments, tenants


def keys_of(arguments: argparse.Namespace, tenants: Tenants) -> tuple["Keys", bool]:
    """Returns the server's keys, and whether it must listen on loopback only."""
    from polyrank.server.auth import Keys

    keys = Keys(arguments.admin_key, arguments.api_key, arguments.gateway_key, any_host=arguments.allow_unauthenticated)
    unprotected = keys.open and not any(tenant.keys or tenant.key_hashes for tenant in tenants.values())
    return keys, unprotected and not arguments.allow_unauthenticated


def cluster_settings(arguments: argparse.Namespace, tenants: Tenants) -> "Settings":
    from polyrank.cluster.settings import Settings

    options = engine_options(arguments)
    logs = (arguments.log_format, arguments.log_level, arguments.enable_log_requests)
    return Settings(
        engine=EngineConfig.checked(options.pop("model"), options),
        keys=keys_of(arguments, tenants)[0],
        most_queued=arguments.max_queued_requests,
        drain_seconds=arguments.drain_seconds,
        strict_fields=arguments.strict_fields,
        start_logging=partial(start_logging_elsewhere, *logs),
        tenants=tenants if arguments.config else None,
        lora_modules=arguments.lora_modules,
        replicas=arguments.replicas,
        max_replicas=arguments.max_replicas,
        autoscaling=arguments.autoscaling_config or {},
        replica_cpus=arguments.replica_cpus,
        routing=arguments.routing or "affinity",
    )


def with_engine_process(options: dict[str, Any]) -> dict[str, Any]:
    """Settles `--engine-process auto`, which only a server turns on."""
    from polyrank.core.worker import host_limits, memory_plan

    if options.get("engine_process", "auto") != "auto":
        return options
    device = memory_plan.choose_device(options.get("device", "auto"))
    has_cores = host_limits.usable_cores() >= _CORES_FOR_TWO_PROCESSES[device.type]
    return options | {"engine_process": "on" if has_cores else "off"}


def _serve(arguments: argparse.Namespace) -> None:
    _run(*completed(arguments))


@contextmanager
def _without_collections() -> Iterator[None]:
    """For imports, which make a million objects and little garbage. Later collections skip those objects too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _run(arguments: argparse.Namespace, tenants: Tenants) -> None:
    if wants_ray(arguments):
        prepare_for_ray(own_cluster=not arguments.ray_address)
    with _without_collections():
        from polyrank.core.engine import Engine
        from polyrank.server.app import bind, launch_adapters, serve

    keys, loopback_only = keys_of(arguments, tenants)
    listener = bind(arguments.host, arguments.port, loopback_only)
    metrics = None if arguments.metrics_port is None else bind(arguments.host, arguments.metrics_port, False)
    with listener, metrics or nullcontext():
        if wants_ray(arguments):
            from polyrank.cluster import deploy

            return deploy.run(cluster_settings(arguments, tenants), arguments.ray_address, listener, metrics)
        with Engine(**with_engine_process(engine_options(arguments))) as engine:
            if arguments.config:
                engine.tenants.configure(tenants)
            launch_adapters(engine, arguments.lora_modules)
            return serve(
                engine,
                keys,
                listener,
                arguments.max_queued_requests,
                arguments.drain_seconds,
                metrics,
                arguments.strict_fields,
            )


def add_demo(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_demo)
    parser.add_argument("--port", type=int, default=8000)


def _demo(arguments: argparse.Namespace) -> None:
    logger.info("Starting the demo. The first run downloads its model, about 500 MB")
    from polyrank.demo import run_demo

    run_demo(arguments.port)
