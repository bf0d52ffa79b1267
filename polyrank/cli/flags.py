"""What the commands' flags share."""

import argparse
import json
import typing
from typing import Any

from polyrank.core.config import EngineConfig
from polyrank.core.scheduler.ngram_proposer import SpeculativeConfig
from polyrank.lora.peft.sources import EXPERT_LAYOUTS


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def count(text: str) -> int:
    return 0 if text == "0" else positive(text)


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON: {error}") from error


def add_engine_flags(parser: argparse.ArgumentParser, *omitted: str) -> None:
    """Adds a flag for each field of `EngineConfig`, which checks the values itself."""
    group = parser.add_argument_group("engine")
    for name, field in EngineConfig.model_fields.items():
        kind = typing.get_origin(field.annotation) or field.annotation
        options: dict[str, Any] = {"metavar": "VALUE"}
        if bool in (kind, *typing.get_args(field.annotation)):
            options = {"action": argparse.BooleanOptionalAction}
        elif kind is dict or SpeculativeConfig in typing.get_args(field.annotation):
            options = {"type": json_value, "metavar": "JSON"}
        elif kind is list or list[str] in typing.get_args(field.annotation):
            options = {"nargs": "+", "metavar": "VALUE"}
        elif kind is typing.Literal:
            options = {"choices": typing.get_args(field.annotation)}
        if name not in ("model", *omitted):
            text = f"{field.description} (default: {field.default})" if field.default else field.description
            group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **options)


def engine_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in EngineConfig.model_fields}


def add_expert_layout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--expert-layout", choices=EXPERT_LAYOUTS, help="how to read an adapter on experts that fits two layouts"
    )
