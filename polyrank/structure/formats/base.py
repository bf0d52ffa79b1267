"""The interface of a tool-call format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from polyrank.structure.lark import GrammarBuilder
from polyrank.structure.options import Function, ToolUse
from polyrank.structure.reader import Parser

Message = Mapping[str, Any]
Call = tuple[str, Any]  # a function's name, and its parsed arguments

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # where templates look for a message's reasoning


class ToolFormat(ABC):
    """The syntax in which a model writes tool calls."""

    opener: str  # starts the calls, and may be a single token
    other_openers: Sequence[str] = ()  # which some models write in its place
    bare: bool = False  # the answer is one call or none, and the opener may be left out
    ends: Sequence[str] = ()  # the tokens that end an answer, whether or not the model's configs list them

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

    def declaration(self, function: Function) -> dict[str, Any]:
        """Returns a function as the format's own templates need it."""
        return function.model_dump(exclude_none=True)

    def history(self, messages: Sequence[Message]) -> list[Message]:
        """Returns a conversation as the format's own templates need it."""
        return list(messages)


def joined(first: Any, gap: str, *more: Any) -> Any:
    """Joins messages' contents, each of which is a string or a list of parts."""
    contents = [content for content in (first, *more) if content]
    if all(isinstance(content, str) for content in contents):
        return gap.join(contents)
    parts: list[Any] = []
    for content in contents:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts


def plain_text(content: Any) -> str | None:
    """Returns a message's content as a string, or None if it has more than text."""
    if isinstance(content, str):
        return content
    if not isinstance(content, Sequence):
        return None
    texts = [part.get("text") for part in content if isinstance(part, Mapping) and part.get("type") == "text"]
    strings = [text for text in texts if isinstance(text, str)]
    return "".join(strings) if len(strings) == len(content) else None
