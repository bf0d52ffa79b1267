"""`polyrank serve` and `polyrank demo`."""

import argparse
import logging
import os
from contextlib import nullcontext
from pathlib import Path

from polyrank.cli.config_file import read_config
from polyrank.cli.flags import add_engine_flags, count, engine_options, json_value, positive
from polyrank.cli.launch_lines import translate
from polyrank.cli.logs import configure_logging
from polyrank.errors import AdapterError, ConfigError
from polyrank.tenants.settings import ConfiguredTenant

logger = logging.getLogger(__name__)


def _lora_module(text: str) -> tuple[str, str]:
    """NAME=SOURCE, or vLLM's JSON form."""
    if text.lstrip().startswith("{"):
        fields = json_value(text)
        name, source = fields.get("name"), fields.get("path")
        if unknown := fields.keys() - {"name", "path", "base_model_name"}:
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
    add("--lora-modules", nargs="+", action="extend", default=[], type=_lora_module, metavar="NAME=SOURCE")
    add_engine_flags(parser)


def _serve(arguments: argparse.Namespace) -> None:
    tenants: dict[str, ConfiguredTenant] = {}
    notices = arguments.notices
    if arguments.config:
        model, flags, tenants = read_config(arguments.config)
        flags, more = translate(flags)
        notices = notices + more
        arguments = arguments.parser.parse_args(arguments.argv[1:], arguments.parser.parse_args(flags))
        arguments.model = arguments.model or model
    configure_logging(arguments.log_format, arguments.log_level, arguments.enable_log_requests)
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
    _run(arguments, tenants)


def _run(arguments: argparse.Namespace, tenants: dict[str, ConfiguredTenant]) -> None:
    from polyrank.core.engine import Engine
    from polyrank.server.app import bind, serve
    from polyrank.server.auth import Keys

    keys = Keys(arguments.admin_key, arguments.api_key, arguments.gateway_key, any_host=arguments.allow_unauthenticated)
    unprotected = keys.open and not any(each.keys or each.key_hashes for each in tenants.values())
    listener = bind(arguments.host, arguments.port, loopback_only=unprotected and not arguments.allow_unauthenticated)
    metrics = None if arguments.metrics_port is None else bind(arguments.host, arguments.metrics_port, False)
    with listener, metrics or nullcontext(), Engine(**engine_options(arguments)) as engine:
        if arguments.config:
            engine.tenants.configure(tenants)
        for name, source in arguments.lora_modules:
            try:
                logger.info("Loaded adapter %s, of rank %d", name, engine.add_adapter(name, source, launch=True).rank)
            except AdapterError as error:
                raise ConfigError(f"Adapter {name!r}: {error}") from error
        serve(engine, keys, listener, arguments.max_queued_requests, arguments.drain_seconds, metrics)


def add_demo(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_demo)
    parser.add_argument("--port", type=int, default=8000)


def _demo(arguments: argparse.Namespace) -> None:
    logger.info("Starting the demo. The first run downloads its model, about 500 MB")
    from polyrank.demo import run_demo

    run_demo(arguments.port)
