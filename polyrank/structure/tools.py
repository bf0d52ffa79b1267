"""How models write tool calls, and how tools and earlier calls reach a chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from polyrank.errors import RequestError
from polyrank.structure.options import Tool

Message = Mapping[str, Any]


@dataclass(frozen=True)
class ToolFormat:
    """The syntax in which a model writes tool calls.

    The calls are written as `opener`, `before`, the JSON objects separated by `between`, `after` and `closer`. If
    `between` is None, each call is wrapped in all of those by itself, on lines of its own. The opener and the closer
    may be single tokens.
    """

    opener: str
    before: str = ""
    between: str | None = None
    after: str = ""
    closer: str = ""
    arguments: str = "arguments"  # the JSON key of a call's arguments
    bare: bool = False  # the answer is one call or none, and the opener may be left out

    def heads(self, name: str) -> list[str]:
        """Returns the ways in which a call's JSON can start, up to the space before its arguments."""
        rest = f'"name": "{name}", "{self.arguments}":'
        return ["{" + rest, *(['{"type": "function", ' + rest] if self.bare else [])]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [f"{self.heads(name)[0]} {json.dumps(values, ensure_ascii=False)}}}" for name, values in calls]
        groups = objects if self.between is None else [self.between.join(objects)]
        return "\n".join(f"{self.opener}{self.before}{group}{self.after}{self.closer}" for group in groups)


HERMES = ToolFormat(opener="<tool_call>", before="\n", between=None, after="\n", closer="</tool_call>")
LLAMA = ToolFormat(opener="<|python_tag|>", arguments="parameters", bare=True)
PHI = ToolFormat(opener="<|tool_call|>", before="[", between=", ", after="]", closer="<|/tool_call|>")
_FUNCTOOLS = replace(PHI, opener="functools", closer="")  # what vLLM's template for Phi-4 asks for
PARSERS = {"hermes": HERMES, "llama3_json": LLAMA, "phi4_mini_json": PHI}


class ToolStyle:
    """How one chat template handles tools.

    If the template has no support for them, they are written into its messages.
    """

    def __init__(self, template: str, parser: str | None) -> None:
        self._as_phi = "<|tool|>" in template and "functools" not in template
        self._native = not self._as_phi and bool(re.search(r"{[{%][^}]*\btools\b", template))
        self._format: ToolFormat | None = None
        if "functools" in template and parser in (None, "phi4_mini_json"):
            self._format = _FUNCTOOLS
        elif parser:
            self._format = PARSERS[parser]
        elif self._as_phi:
            self._format = PHI
        elif not self._native or (HERMES.opener in template and "<function=" not in template):
            self._format = HERMES
        elif "ipython" in template:
            self._format = LLAMA

    @property
    def format(self) -> ToolFormat:
        if not self._format:
            raise RequestError(
                "This chat template writes tool calls in a format other than Hermes', Llama 3's and Phi-4's. "
                "--tool-call-parser holds the model to one of those",
                "tools",
            )
        return self._format

    def conversation(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[list[Message], dict[str, Any]]:
        """Returns the messages and the variables to give the template."""
        listed = [{"type": "function", "function": tool.function.model_dump(exclude_none=True)} for tool in tools]
        parsed = [_with_parsed_calls(message, f"messages.{index}") for index, message in enumerate(messages)]
        if self._native:
            return parsed, {"tools": listed} if listed else {}
        plain = [self._plain(message) for message in parsed]
        if not listed or not plain:
            return plain, {}
        functions = json.dumps([tool["function"] for tool in listed], ensure_ascii=False)
        if plain[0].get("role") == "system":
            first, *rest = plain
        else:
            first = {"role": "system"}
            rest = plain
        if self._as_phi:
            return [{"content": "You can call functions.", **first, "tools": functions}, *rest], {}
        example = self.format.write([("function_name", {"argument": "value"})])
        text = f"You can call these functions:\n{functions}\nTo call one, answer in this form:\n{example}"
        return [{**first, "content": _joined(first.get("content"), "\n\n", text)}, *rest], {}

    def _plain(self, message: Message) -> Message:
        if calls := message.get("tool_calls"):
            text = self.format.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            return {"role": message.get("role"), "content": _joined(message["content"], "\n", text)}
        if message.get("role") != "tool":
            return message
        if self._as_phi:
            return {"role": "tool_response", "content": message["content"]}
        return {"role": "user", "content": _joined("<tool_response>", "\n", message["content"], "</tool_response>")}


def _joined(first: Any, gap: str, *more: Any) -> Any:
    """Joins messages' contents, each of which is a string or a list of parts."""
    contents = [content for content in (first, *more) if content]
    if all(isinstance(content, str) for content in contents):
        return gap.join(contents)
    parts: list[Any] = []
    for content in contents:
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts


def _with_parsed_calls(message: Message, path: str) -> Message:
    """Parses the arguments of a message's tool calls. OpenAI's API has JSON text where templates expect objects."""
    calls = []
    for index, call in enumerate(message.get("tool_calls") or ()):
        arguments = call["function"].get("arguments") or {}
        place = f"{path}.tool_calls.{index}.function.arguments"
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{place} is not JSON: {error}", place) from error
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    if calls or message.get("role") == "tool":
        return {**message, "content": message.get("content") or "", **({"tool_calls": calls} if calls else {})}
    return message
