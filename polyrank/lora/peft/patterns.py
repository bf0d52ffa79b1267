"""Matches modules against PEFT's selectors, such as `target_modules` and `rank_pattern`.

Several of them are regular expressions, so this runs in the sandbox and must not import torch.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_HARMLESS = re.compile(r"\^?(\w|\\?\.)*")


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _expressions(settings: Mapping[str, Any]) -> Iterator[str]:
    yield from (settings[name] for name in ("target_modules", "exclude_modules") if isinstance(settings[name], str))
    yield from (*_listed(settings["layers_pattern"]), *(settings["rank_pattern"] or ()))
    yield from settings["alpha_pattern"] or ()


def is_harmless(settings: Mapping[str, Any]) -> bool:
    """Returns whether the patterns can skip the sandbox: they are short, and none of them can backtrack."""
    expressions = list(_expressions(settings))
    return sum(map(len, expressions)) < 512 and all(map(_HARMLESS.fullmatch, expressions))


def _matches(selector: str | list[str], module: str) -> bool:
    if isinstance(selector, str):
        return bool(re.fullmatch(selector, module))
    return f".{module}".endswith(tuple(f".{name}" for name in selector))


def _selected(settings: Mapping[str, Any], module: str) -> bool:
    targets = settings["target_modules"]
    layers = _listed(settings["layers_to_transform"])
    if _matches(settings["exclude_modules"] or [], module):
        return False
    if targets in (None, "all-linear") or (isinstance(targets, list) and module in targets):
        return True
    if isinstance(targets, str) or not layers:
        return _matches(targets, module)
    layer_lists = [rf"(?:^|.*?\.){name}" for name in _listed(settings["layers_pattern"] or None)] or [r".*?\.[^.]*"]
    found = next(filter(None, (re.match(rf"{prefix}\.(?P<layer>\d+)\.", module) for prefix in layer_lists)), None)
    return _matches(targets, module) and found is not None and int(found["layer"]) in layers


def look_up(settings: Mapping[str, Any], modules: Sequence[str]) -> list[tuple[bool, int, float]]:
    """Returns (whether it is a target, rank, alpha) for each module.

    The first pattern that matches the end of a module's path applies.
    """

    def values(default: str, pattern: str) -> Iterator[Any]:
        choices = [(re.compile(rf"(.*\.)?({key})$"), value) for key, value in (settings[pattern] or {}).items()]
        return (next((value for key, value in choices if key.match(module)), settings[default]) for module in modules)

    try:
        selected = [_selected(settings, module) for module in modules]
        return list(zip(selected, values("r", "rank_pattern"), values("lora_alpha", "alpha_pattern"), strict=True))
    except re.error as error:
        raise ValueError(f"a bad pattern, {str(error.pattern)[:200]!r}: {error}") from error
