"""The values in the messages between the front end's process and the engine core's.

The front end sends (question, name, arguments), where the name is a method of `CoreServer`. The question is None, or
numbers the answer. The core sends (name, arguments), for a method `_on_<name>` of `ProcessClient`.
"""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from polyrank.core.scheduler.output import EngineOutput, Token

_new_tuple = tuple.__new__  # makes a named tuple in half the time of its constructor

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


class StepOutputs(NamedTuple):
    """A step's outputs. Most are one more token and nothing else, and go as integers, which pickle far faster."""

    sequences: list[int]
    tokens: list[int]
    others: list[EngineOutput]

    @classmethod
    def of(cls, outputs: list[EngineOutput], first: Container[int]) -> "StepOutputs":
        """`first` has the sequences that have had no output yet."""
        sequences = []
        token_ids = []
        others = []
        for output in outputs:
            tokens = output.tokens
            if output.finish or len(tokens) != 1 or tokens[0].logprob is not None or output.sequence in first:
                others.append(output)
            else:
                sequences.append(output.sequence)
                token_ids.append(tokens[0].id)
        return cls(sequences, token_ids, others)

    def expanded(self) -> list[EngineOutput]:
        output_defaults = EngineOutput(0, (), None)[2:]
        token_defaults = Token(0)[1:]
        plain = [
            _new_tuple(EngineOutput, (sequence, (_new_tuple(Token, (token, *token_defaults)),), *output_defaults))
            for sequence, token in zip(self.sequences, self.tokens, strict=True)
        ]
        return plain + self.others
