"""The `polyrank` command. Each command imports what it needs, so that `--help` is quick."""

import argparse
import asyncio
import dataclasses
import json
import logging
import os
import sys
import typing
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from polyrank.bench.workloads import WORKLOADS, Workload, write_adapters
from polyrank.core.config import EngineConfig
from polyrank.errors import AdapterError, ConfigError, PolyrankError

logger = logging.getLogger(__name__)

# vLLM needs these to switch on what is always on here.
_ALWAYS_ON = ("--enable-lora", "--enable-prompt-tokens-details", "--enable-tower-connector-lora", "--enable-mm-embeds")
# These permit requests that Polyrank refuses with a message of their own, or code that it never runs.
_WITHOUT_EFFECT = {
    "--trust-remote-code": "no code from a checkpoint is ever run",
    "--enable-auto-tool-choice": "requests with tools are refused",
}


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _count(text: str) -> int:
    return 0 if text == "0" else _positive(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def _lora_module(text: str) -> tuple[str, str]:
    """NAME=SOURCE, or vLLM's JSON form."""
    if text.lstrip().startswith("{"):
        fields = _json(text)
        name, source = fields.get("name"), fields.get("path")
        if unknown := fields.keys() - {"name", "path", "base_model_name"}:
            raise argparse.ArgumentTypeError(f"{min(unknown)} is not supported")
    else:
        name, _, source = text.partition("=")
    if not (name and source and isinstance(name, str) and isinstance(source, str)):
        raise argparse.ArgumentTypeError(f'{text!r} is neither NAME=SOURCE nor {{"name": ..., "path": ...}}')
    return name, source


def _add_engine_flags(parser: argparse.ArgumentParser, *omitted: str) -> None:
    """A flag for each field of `EngineConfig`, which checks the values."""
    group = parser.add_argument_group("engine")
    for name, field in EngineConfig.model_fields.items():
        kind = typing.get_origin(field.annotation) or field.annotation
        options: dict[str, Any] = {"metavar": "VALUE"}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is dict:
            options = {"type": _json, "metavar": "JSON"}
        elif kind is list:
            options = {"nargs": "+", "metavar": "VALUE"}
        elif kind is typing.Literal:
            options = {"choices": typing.get_args(field.annotation)}
        if name not in ("model", *omitted):
            text = f"{field.description} (default: {field.default})" if field.default else field.description
            group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **options)


def _engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in EngineConfig.model_fields}


def _add_serve(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_serve)
    add = parser.add_argument
    add("model", metavar="MODEL", help="hub id or folder of the base model")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--admin-key", default=os.environ.get("POLYRANK_ADMIN_KEY"), help="key for every route (POLYRANK_ADMIN_KEY)")
    add("--api-key", default=os.environ.get("POLYRANK_API_KEY"), help="key for inference (POLYRANK_API_KEY)")
    add("--allow-unauthenticated", action="store_true", help="listen beyond loopback with no key")
    add("--lora-modules", nargs="+", action="extend", default=[], type=_lora_module, metavar="NAME=SOURCE")
    _add_engine_flags(parser)
    accepted = parser.add_argument_group("accepted so that vLLM launch lines work")
    for flag in *_ALWAYS_ON, *_WITHOUT_EFFECT:
        accepted.add_argument(flag, action="append_const", const=flag, dest="accepted", default=[])


def _serve(arguments: argparse.Namespace) -> None:
    from polyrank.core.engine import Engine
    from polyrank.server.app import bind, serve
    from polyrank.server.auth import Keys

    if "" in (arguments.admin_key, arguments.api_key):  # most likely an unset shell variable
        raise ConfigError("A key is empty. Give it a value, or leave it out to run an open server")
    for flag in sorted(_WITHOUT_EFFECT.keys() & arguments.accepted):
        logger.warning("%s has no effect: %s", flag, _WITHOUT_EFFECT[flag])
    keys = Keys(arguments.admin_key, arguments.api_key)
    listener = bind(arguments.host, arguments.port, loopback_only=keys.open and not arguments.allow_unauthenticated)
    with listener, Engine(**_engine_options(arguments)) as engine:
        for name, source in arguments.lora_modules:
            try:
                logger.info("Loaded adapter %s, of rank %d", name, engine.add_adapter(name, source, replace=False).rank)
            except AdapterError as error:
                raise ConfigError(f"Adapter {name!r}: {error}") from error
        serve(engine, keys, listener)


def _add_demo(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_demo)
    parser.add_argument("--port", type=int, default=8000)


def _demo(arguments: argparse.Namespace) -> None:
    logger.info("Starting the demo. The first run downloads its model, about 500 MB")
    from polyrank.demo import run_demo

    run_demo(arguments.port)


def _add_verify(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_verify)
    add = parser.add_argument
    add("model", metavar="MODEL", help="hub id or folder of the base model")
    add("adapters", nargs="*", metavar="ADAPTER", help="hub id or folder of a PEFT adapter")
    add("--prompt", default="Describe what you have been given, in one sentence.")
    add("--image", type=Path, metavar="FILE", help="in place of a drawn picture")
    add("--audio", type=Path, metavar="FILE", help="in place of a made-up sound")
    add("--max-tokens", type=_positive, default=8, metavar="N")
    add("--tolerance", type=float, default=2e-3, help="in log-probabilities; the default suits float32, as used here")
    _add_engine_flags(parser, "tokenizer", "chat_template", "served_model_name")


def _verify(arguments: argparse.Namespace) -> None:
    import rich

    from polyrank.verify.compare import table, verify

    options = {"dtype": "float32", **_engine_options(arguments)}
    config = EngineConfig.checked(options.pop("model"), options)
    files = {name: file for name in ("image", "audio") if (file := getattr(arguments, name))}
    findings = verify(config, arguments.adapters, arguments.prompt, files, arguments.max_tokens)
    rich.print(table(findings, arguments.tolerance))
    if failed := sum(not each.passes(arguments.tolerance) for each in findings):
        sys.exit(f"{failed} of {len(findings)} answers differ from transformers + PEFT by over {arguments.tolerance:g}")
    print(f"All {len(findings)} answers equal transformers + PEFT within {arguments.tolerance:g}")


def _add_bench_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--api-key", default=os.environ.get("POLYRANK_API_KEY"))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")


def _show(arguments: argparse.Namespace, report: dict[str, Any], table: Callable[[dict[str, Any]], object]) -> None:
    import rich

    rich.print(table(report))
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")


def _add_bench_serve(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_serve)
    _add_bench_flags(parser)
    add = parser.add_argument
    add("--workload", choices=WORKLOADS, default="mixed")
    for field in dataclasses.fields(Workload):
        kind = _count if field.name == "adapters" else _positive
        add(f"--{field.name.replace('_', '-')}", type=kind, metavar="N", help="in place of the workload's")
    add("--adapter-names", nargs="+", default=[], metavar="NAME", help="default: those that /v1/models lists")
    add("--adapters-by-index", action="store_true", help="select adapters by number, as llama.cpp's server wants")
    add("--no-check-adapters", action="store_true", help="do not require each adapter to change a test answer")
    add("--repeats", type=_positive, default=3)
    add("--pid", type=int, help="the server's process, for its memory (default: ask its /metrics)")


def _bench_serve(arguments: argparse.Namespace) -> None:
    from polyrank.bench.serve import measure, table

    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Workload)}
    changes = {name: value for name, value in given.items() if value is not None}
    if arguments.adapter_names:
        changes.setdefault("adapters", len(arguments.adapter_names))
    measurement = measure(
        arguments.url,
        dataclasses.replace(WORKLOADS[arguments.workload], **changes),
        repeats=arguments.repeats,
        names=arguments.adapter_names,
        by_index=arguments.adapters_by_index,
        check_adapters=not arguments.no_check_adapters,
        api_key=arguments.api_key,
        pid=arguments.pid,
    )
    _show(arguments, asyncio.run(measurement), table)


def _add_bench_pictures(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_pictures)
    _add_bench_flags(parser)
    parser.add_argument("--pictures", type=_positive, default=5, metavar="N")
    parser.add_argument("--side", type=_positive, default=1024, metavar="PIXELS")
    parser.add_argument("--adapter", metavar="NAME", help="also ask this adapter about each picture")


def _bench_pictures(arguments: argparse.Namespace) -> None:
    from polyrank.bench.pictures import measure, table

    measurement = measure(arguments.url, arguments.pictures, arguments.side, arguments.adapter, arguments.api_key)
    _show(arguments, asyncio.run(measurement), table)


def _add_bench_adapters(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_bench_adapters)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--count", type=_positive, default=16)
    parser.add_argument("--rank", type=_positive, default=16)


def _bench_adapters(arguments: argparse.Namespace) -> None:
    for folder in write_adapters(arguments.model, arguments.folder, arguments.count, arguments.rank):
        print(f"{folder.name}={folder}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="polyrank", description="Serve many LoRA fine-tunes of one model.")
    parser.add_argument("--version", action="version", version=version("polyrank"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_serve(commands.add_parser("serve", help="serve a model and its adapters", allow_abbrev=False))
    _add_demo(commands.add_parser("demo", help="serve SmolVLM with three example adapters, and show a mixed batch"))
    _add_verify(commands.add_parser("verify", help="check a model and its adapters against transformers + PEFT"))
    benches = commands.add_parser("bench", help="measure a server").add_subparsers(required=True, metavar="COMMAND")
    _add_bench_serve(benches.add_parser("serve", help="put streaming load on any OpenAI-style server"))
    _add_bench_pictures(benches.add_parser("pictures", help="time the first token for new and repeated pictures"))
    _add_bench_adapters(benches.add_parser("adapters", help="write seeded adapters, and print NAME=FOLDER for each"))
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    arguments = build_parser().parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("polyrank").setLevel(logging.INFO)
    try:
        arguments.run(arguments)
    except (PolyrankError, OSError) as error:
        sys.exit(f"polyrank: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
