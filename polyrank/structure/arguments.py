"""Reads the arguments of a tool call, which may be anything that a model can write under its grammar."""

import re
from typing import Any

from pydantic_core import from_json

_MOST_DEPTH = 64  # templates that write values with a recursive macro fail not far beyond it
_ESCAPE = re.compile(r"\\(?:ud[89ab]..\\ud[c-f]..|(?P<half>ud[89a-f][0-9a-f]{2})|.)", re.IGNORECASE)
_PAST_LIMITS = ("recursion limit exceeded", "number out of range")


def loaded_arguments(text: str) -> Any:
    """Parses a call's arguments, and raises `ValueError` unless they are JSON or the start of it.

    Of arguments that were cut off, as by `max_tokens`, it returns the part that was written. Half of a surrogate pair
    becomes U+FFFD. Those that are nested too deeply, or have a number of thousands of digits, stay one string.
    """
    try:
        arguments = _whole_or_cut_off(text)
    except ValueError as error:
        if str(error).startswith(_PAST_LIMITS):
            return {"arguments": text}
        mended = _ESCAPE.sub(lambda found: "\ufffd" if found["half"] else found[0], text)
        if mended == text:
            raise
        return loaded_arguments(mended)
    return {"arguments": text} if _is_too_deep(arguments) else arguments


def _whole_or_cut_off(text: str) -> Any:
    encoded = text.encode()
    try:
        return from_json(encoded)
    except ValueError as error:
        if not str(error).startswith("EOF while parsing"):
            raise
    return from_json(encoded, allow_partial="trailing-strings")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MOST_DEPTH):
        nested = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [child for children in nested for child in children]
    return True
