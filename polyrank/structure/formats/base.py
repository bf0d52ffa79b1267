"""The interface of a tool-call format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from polyrank.structure.lark import GrammarBuilder
from polyrank.structure.options import Function, ToolUse
from polyrank.structure.reader import Parser

Message = Mapping[str, Any]
Call = tuple[str, Any]  # a function's name, and its parsed arguments

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # where templates look for a message's reasoning


class Preamble(NamedTuple):
    """Text that came with calls, and the marker that it goes before: the last one before the first call's name."""

    text: str
    marker: str


class ToolFormat(ABC):
    """The syntax in which a model writes tool calls."""

    opener: str  # starts the calls, and may be a single token
    other_openers: Sequence[str] = ()  # which some models write in its place
    lead: str = ""  # what its models may write before the opener, even if they must call
    bare: bool = False  # the answer is one call or none, and the opener may be left out
    ends: Sequence[str] = ()  # the tokens that end an answer, whether or not the model's configs list them
    system_comes_last: bool = False  # its models have the system message in the last user message

    @property
    def markers(self) -> list[str]:
        """The markers that must stay in the text for it to be read, even where they are special tokens."""
        return [self.opener, *self.other_openers]

    def openers(self, functions: Sequence[Function]) -> list[str]:
        """Returns the texts with which calls can start."""
        return [self.opener, *self.other_openers]

    @abstractmethod
    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        """Returns the expression for all that follows the first opener."""

    @abstractmethod
    def readers(self, functions: Sequence[Function]) -> Callable[[], Parser]:
        """Returns a maker of parsers that turn calls into names and JSON.

        A parser's text may start with the opener or after it. Slow work on the functions belongs here, since parsers
        run on the event loop.
        """

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """Returns calls as the model writes them, for a template that does not."""

    def preamble(self, text: str) -> Preamble:
        """Returns text that comes before calls as the model writes it, for a template that does not."""
        return Preamble(text, self.opener)

    def declaration(self, function: Function) -> dict[str, Any]:
        """Returns a function as the format's own templates need it."""
        return function.model_dump(exclude_none=True)

    def history(self, messages: Sequence[Message]) -> list[Message]:
        """Returns a conversation as the format's own templates need it."""
        return list(messages)


def is_text(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text"


def joined(first: Any, gap: str, *more: Any) -> Any:
    """Joins messages' contents, each of which is a string or a list of parts. Two texts that meet become one."""
    contents = [content for content in (first, *more) if content]
    if all(isinstance(content, str) for content in contents):
        return gap.join(contents)
    pieces: list[Any] = []  # media parts, and lists of the strings that make one text part
    for content in contents:
        for index, part in enumerate([{"type": "text", "text": content}] if isinstance(content, str) else content):
            if not is_text(part):
                pieces.append(part)
            elif index == 0 and pieces and isinstance(pieces[-1], list):
                pieces[-1].append(part["text"])
            else:
                pieces.append([part["text"]])
    return [{"type": "text", "text": gap.join(piece)} if isinstance(piece, list) else piece for piece in pieces]


def plain_text(content: Any) -> str | None:
    """Returns a message's content as a string, or None if it has more than text."""
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        return None
    texts = [part.get("text") for part in content if is_text(part)]
    strings = [text for text in texts if isinstance(text, str)]
    return "".join(strings) if len(strings) == len(content) else None
