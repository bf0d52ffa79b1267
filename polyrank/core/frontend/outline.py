"""A conversation's outline: its structure, with a numbered tag in place of each text.

Rendering it shows what a chat template leaves out of the conversation, whatever the texts are.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from polyrank.cancellation import checked
from polyrank.core.frontend.chat_template import MediaPart
from polyrank.structure.formats.base import REASONING_KEYS, Message
from polyrank.structure.options import Function, Tool

_TAG = re.compile(r"zq(\d{1,9})qz", re.IGNORECASE)
_PRINTED_PART = re.compile(r"""\\?['"]text\\?['"]: ?\\?['"]zq(\d{1,9})qz""")  # in a list that Python or JSON wrote
_LONGEST_ID = 64


def tag(number: int) -> str:
    return f"zq{number}qz"


def shown_tags(prompt: str) -> set[int]:
    """Returns the numbers of the tags that a prompt has as text."""
    return set(map(int, _TAG.findall(prompt))) - set(map(int, _PRINTED_PART.findall(prompt)))


class Outline:
    """The outline of messages that `ChatTemplate.read` has checked, and of their tools.

    Reasoning and authors' names get no tags, since templates leave those out by design.
    """

    def __init__(self, messages: Sequence[Message], tools: Sequence[Tool]) -> None:
        self._paths: list[str] = []  # in the request, by the number of the tag
        self._ids: dict[str, str] = {}
        self.messages = [self._message(message, f"messages.{index}") for index, message in checked(enumerate(messages))]
        self.tools = [Tool(function=self._function(tool.function)) for tool in tools]

    def first_missing(self, prompt: str) -> str | None:
        """Returns the path of the first text that the outline's prompt lacks."""
        shown = shown_tags(prompt)
        return next((path for number, path in enumerate(self._paths) if number not in shown), None)

    def _tag(self, path: str) -> str:
        self._paths.append(path)
        return tag(len(self._paths) - 1)

    def _text(self, text: str, path: str) -> str:
        return self._tag(path) if text and not text.isspace() else text[:1]

    def _message(self, message: Message, path: str) -> Message:
        outlined = {**message, "content": self._content(message["content"], f"{path}.content")}
        outlined |= {key: key for key in ("name", *REASONING_KEYS) if message.get(key)}
        if "tool_call_id" in message:
            outlined["tool_call_id"] = self._id(message["tool_call_id"])
        if calls := message.get("tool_calls"):
            outlined["tool_calls"] = [
                self._call(call, f"{path}.tool_calls.{index}") for index, call in enumerate(calls)
            ]
        return outlined

    def _content(self, content: str | list[Any], path: str) -> str | list[Any]:
        if isinstance(content, str):
            return self._text(content, path)
        return [
            MediaPart(part.modality, {}, part.path)
            if isinstance(part, MediaPart)
            else {"type": "text", "text": self._text(part["text"], f"{path}.{index}")}
            for index, part in checked(enumerate(content))
        ]

    def _call(self, call: Mapping[str, Any], path: str) -> Mapping[str, Any]:
        outlined = {**call, "function": {"name": self._tag(path), "arguments": {"key": self._tag(path)}}}
        if "id" in call:
            outlined["id"] = self._id(call["id"])
        return outlined

    def _id(self, call_id: Any) -> Any:
        """Returns a stand-in that has an id's form, since templates check that. Equal ids get equal stand-ins."""
        if not call_id or not isinstance(call_id, str):
            return call_id
        if call_id not in self._ids:
            self._ids[call_id] = str(len(self._ids)).rjust(
                min(len(call_id), _LONGEST_ID), "x" if call_id.isalnum() else "_"
            )
        return self._ids[call_id]

    def _function(self, function: Function) -> Function:
        parameters = function.parameters
        if parameters:
            usual = {
                "type": "object",
                "properties": {"key": {"type": "string", "description": "key"}} if parameters.get("properties") else {},
                "required": [],
            }
            parameters = {key: value for key, value in usual.items() if key in parameters}
        name = self._tag("tools")
        description = function.description and self._text(function.description, "tools")
        return Function(name=name, description=description, parameters=parameters)
