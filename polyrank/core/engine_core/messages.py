"""The values in the messages between the front end's process and the engine core's.

The front end sends (question, name, arguments), where the name is a method of `CoreServer`. The question is None, or
numbers the answer. The core sends (name, arguments), for a method `_on_<name>` of `ProcessClient`.
"""

from collections.abc import Callable
from typing import Any

kept: dict[int, Any] = {}  # in the core's process: the values that handles stand for


def _look_up(number: int) -> Any:
    return kept[number]


class Handle:
    """Stands in the front end for a value that the core's process keeps. In a message, it arrives as that value."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self.number,)


class Call:
    """In a message, it arrives as the result of calling `function` in the core's process."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._function = function
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._function, self._arguments
