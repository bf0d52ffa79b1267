"""What the bodies of the Responses and Messages protocols share, as both become chat's messages."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, get_args

from pydantic import GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema, core_schema

from polyrank.errors import RequestError
from polyrank.server.schemas import InferenceBody, Templating

Json = dict[str, Any]
Placed = tuple[Json, str]  # a content part or a call in chat's form, and its path in the body

_CHAT_PATH = re.compile(r"messages\.\d+(\.(content|tool_calls)\.\d+)?[\w.]*")


@dataclass(frozen=True)
class ByType:
    """Annotates a union of schemas, of which an object's `type` chooses one. `default` is for an object without it.

    Unlike pydantic's own discriminator, it keeps the type out of an error's path: `describe` drops bracketed steps.
    """

    default: str | None = None

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        members = {kind: member for member in get_args(union) or [union] for kind in _types_of(member)}
        return core_schema.tagged_union_schema(
            {f"[{kind}]": handler.generate_schema(member) for kind, member in members.items()},
            self._tag,
            custom_error_type="unsupported_type",
            custom_error_message=f"must be an object with one of these types: {', '.join(members)}",
        )

    def _tag(self, value: Any) -> str:
        kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
        return f"[{kind or self.default}]"


def _types_of(schema: Any) -> tuple[str, ...]:
    return get_args(schema.model_fields["type"].annotation)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


@dataclass
class _Turn:
    role: str
    path: str
    parts: list[Placed] = field(default_factory=list)
    calls: list[Placed] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    call_id: str | None = None

    def message(self) -> Json:
        parts = [part for part, _ in self.parts]
        content: str | list[Json] = parts
        if all(part["type"] == "text" for part in parts) and (len(parts) < 2 or self.role == "system"):
            content = "\n\n".join(part["text"] for part in parts)
        optional = {
            "tool_calls": [call for call, _ in self.calls],
            "tool_call_id": self.call_id,
            "reasoning": "\n\n".join(self.thoughts),
        }
        return {"role": self.role, "content": content} | {name: value for name, value in optional.items() if value}


class Conversation:
    """Gathers a flat run of content, thoughts, calls and results into chat's messages.

    Neighbours of one role join in one message, since many templates need the roles to alternate, or take only one
    system message. Each piece comes with its path in the body, for errors.
    """

    def __init__(self) -> None:
        self._turns: list[_Turn] = []

    def add_content(self, role: str, parts: Sequence[Placed], path: str) -> None:
        self._turn(role, path).parts += parts

    def add_thought(self, text: str, path: str) -> None:
        if text:
            self._turn("assistant", path).thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json, path: str) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant", path).calls.append((call, path))

    def add_result(self, call_id: str, parts: Sequence[Placed], path: str) -> None:
        self._turns.append(_Turn("tool", path, parts=list(parts), call_id=call_id))

    def _turn(self, role: str, path: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role, path))
        return self._turns[-1]

    def messages(self) -> list[Json]:
        return [turn.message() for turn in self._turns]

    def origin(self, chat_path: str) -> str:
        """Returns the path in the body for one in the messages, such as `messages.2.content.1`."""
        _, index, *steps = chat_path.split(".")
        turn = self._turns[int(index)]
        if len(steps) < 2:
            return turn.path
        pieces = turn.parts if steps[0] == "content" else turn.calls
        return pieces[int(steps[1])][1] if pieces else turn.path


class TranslatedBody(InferenceBody, Templating):
    """A body that becomes one chat request. It has chat's sampling fields too, but gives one answer, without scores."""

    own_names: ClassVar[Mapping[str, str]]  # for chat's fields that the engine's errors may name

    @model_validator(mode="after")
    def _one_plain_answer(self) -> Self:
        if self.n > 1 or self.logprobs is not None or self.return_token_ids:
            raise ValueError("n, logprobs and return_token_ids work only in /v1/chat/completions and /v1/completions")
        return self

    def conversation(self) -> Conversation:
        raise NotImplementedError

    @contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            chat_name = error.param or ""
            if _CHAT_PATH.fullmatch(chat_name):
                error.param = self.conversation().origin(chat_name)
            else:
                error.param = self.own_names.get(chat_name, error.param)
            if error.param and error.param != chat_name:
                error.args = (re.sub(rf"(?<!these )\b{re.escape(chat_name)}\b", error.param, str(error), count=1),)
            raise
