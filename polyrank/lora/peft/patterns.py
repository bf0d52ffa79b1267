"""Matches modules against PEFT's selectors, such as `target_modules` and `rank_pattern`.

Several of them are regular expressions, so this runs in the sandbox and must not import torch.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_HARMLESS = re.compile(r"\^?(\w|\\?\.)*")
_PLAIN = re.compile(r"[\w.]+")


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


def _matcher(selector: str | list[str] | None) -> Callable[[str], bool]:
    """A string must match a whole path. A list names the ends of paths, and may have an entry for every expert."""
    if isinstance(selector, str):
        return lambda module: bool(re.fullmatch(selector, module))
    names = set(selector or ())
    return lambda module: not names.isdisjoint(_ends(module))


def _ends(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[first:]) for first in range(len(parts))]


class _Selector:
    """Says whether `target_modules`, and the settings that narrow it, select a module."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        targets = settings["target_modules"]
        self._everything = targets == "all-linear" or (targets is None and not settings["target_parameters"])
        self._whole_paths = set(targets) if isinstance(targets, list) else set()
        self._is_target = _matcher(targets)
        self._is_excluded = _matcher(settings["exclude_modules"] or None)

    def __call__(self, module: str) -> bool:
        if self._is_excluded(module):
            return False
        if self._everything or module in self._whole_paths:
            return True
        if isinstance(self._settings["target_modules"], str) or not _listed(self._settings["layers_to_transform"]):
            return self._is_target(module)
        return self._is_target(module) and _is_in_chosen_layer(self._settings, module)


def _is_in_chosen_layer(settings: Mapping[str, Any], module: str) -> bool:
    layer_lists = [rf"(?:^|.*?\.){name}" for name in _listed(settings["layers_pattern"] or None)] or [r".*?\.[^.]*"]
    found = next(filter(None, (re.match(rf"{prefix}\.(?P<layer>\d+)\.", module) for prefix in layer_lists)), None)
    return found is not None and int(found["layer"]) in _listed(settings["layers_to_transform"])


class _Patterns:
    """`rank_pattern` or `alpha_pattern`: the first key that matches the end of a path gives its value.

    There may be a key for every expert, so plain paths are looked up rather than tried in turn. A dot in a key matches
    any character, so they are grouped by their length and the places of their dots.
    """

    def __init__(self, pattern: Mapping[str, Any] | None, default: Any) -> None:
        self._values = [*(pattern or {}).values(), default]
        self._expressions = []
        self._plain: dict[tuple[int, ...], dict[str, int]] = {}
        for index, key in enumerate(pattern or {}):
            if _PLAIN.fullmatch(key):
                dots = [place for place, letter in enumerate(key) if letter == "."]
                self._plain.setdefault((len(key), *dots), {})[key] = index
            else:
                self._expressions.append((index, re.compile(rf"(.*\.)?({key})$")))

    def __call__(self, module: str) -> Any:
        last = len(self._values) - 1
        first = next((index for index, expression in self._expressions if expression.match(module)), last)
        for (length, *dots), keys in self._plain.items():
            if length == len(module) or (length < len(module) and module[-length - 1] == "."):
                letters = list(module[-length:])
                for place in dots:
                    letters[place] = "."
                first = min(first, keys.get("".join(letters), last))
        return self._values[first]


def look_up(settings: Mapping[str, Any], modules: Sequence[str]) -> list[tuple[bool, int, float]]:
    """Returns (whether it is a target, rank, alpha) for each module, or for each parameter of experts.

    Where `target_parameters` names a module's weight, the patterns apply to the weight's path.
    """
    try:
        is_module = _Selector(settings)
        is_parameter = _matcher(settings["target_parameters"])
        rank_of = _Patterns(settings["rank_pattern"], settings["r"])
        alpha_of = _Patterns(settings["alpha_pattern"], settings["lora_alpha"])
        paths = [f"{module}.weight" if is_parameter(f"{module}.weight") else module for module in modules]
        return [(is_parameter(path) or is_module(path), rank_of(path), alpha_of(path)) for path in paths]
    except re.error as error:
        raise ValueError(f"a bad pattern, {str(error.pattern)[:200]!r}: {error}") from error
