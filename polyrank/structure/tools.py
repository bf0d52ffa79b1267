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
    """Calls are `opener`, `before`, JSON objects with `between` them, `after` and `closer`; or, without `between`, all
    that for each call, on lines of their own. The opener and the closer may be single tokens."""

    opener: str
    before: str = ""
    between: str | None = None
    after: str = ""
    closer: str = ""
    arguments: str = "arguments"  # their key
    bare: bool = False  # the answer is one call or none, and the opener may be left out

    def heads(self, name: str) -> list[str]:
        """The ways in which a call's JSON starts, up to the space before its arguments."""
        rest = f'"name": "{name}", "{self.arguments}":'
        return ["{" + rest, *(['{"type": "function", ' + rest] if self.bare else [])]

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [f"{self.heads(name)[0]} {json.dumps(values, ensure_ascii=False)}}}" for name, values in calls]
        groups = objects if self.between is None else [self.between.join(objects)]
        return "\n".join(f"{self.opener}{self.before}{each}{self.after}{self.closer}" for each in groups)


HERMES = ToolFormat("<tool_call>", "\n", None, "\n", "</tool_call>")
LLAMA = ToolFormat("<|python_tag|>", arguments="parameters", bare=True)
PHI = ToolFormat("<|tool_call|>", "[", ", ", "]", "<|/tool_call|>")
_FUNCTOOLS = replace(PHI, opener="functools", closer="")  # what vLLM's template for Phi-4 asks for
PARSERS = {"hermes": HERMES, "llama3_json": LLAMA, "phi4_mini_json": PHI}


class ToolStyle:
    """Of one chat template. A template that knows no tools has them written into its messages."""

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
        """The messages and the variables for the template."""
        listed = [{"type": "function", "function": tool.function.model_dump(exclude_none=True)} for tool in tools]
        parsed = [_with_parsed_calls(message, f"messages.{index}") for index, message in enumerate(messages)]
        if self._native:
            return parsed, {"tools": listed} if listed else {}
        plain = [self._plain(message) for message in parsed]
        if not listed or not plain:
            return plain, {}
        functions = json.dumps([each["function"] for each in listed], ensure_ascii=False)
        first, rest = (plain[0], plain[1:]) if plain[0].get("role") == "system" else ({"role": "system"}, plain)
        if self._as_phi:
            return [{"content": "You can call functions.", **first, "tools": functions}, *rest], {}
        example = self.format.write([("function_name", {"argument": "value"})])
        text = f"You can call these functions:\n{functions}\nTo call one, answer in this form:\n{example}"
        return [{**first, "content": _joined(first.get("content"), "\n\n", text)}, *rest], {}

    def _plain(self, message: Message) -> Message:
        if calls := message.get("tool_calls"):
            text = self.format.write([(each["function"]["name"], each["function"]["arguments"]) for each in calls])
            return {"role": message.get("role"), "content": _joined(message["content"], "\n", text)}
        if message.get("role") != "tool":
            return message
        if self._as_phi:
            return {"role": "tool_response", "content": message["content"]}
        return {"role": "user", "content": _joined("<tool_response>", "\n", message["content"], "</tool_response>")}


def _joined(first: Any, gap: str, *more: Any) -> Any:
    """Contents, which are strings or lists of parts."""
    contents = [each for each in (first, *more) if each]
    if all(isinstance(each, str) for each in contents):
        return gap.join(contents)
    return [part for each in contents for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def _with_parsed_calls(message: Message, path: str) -> Message:
    """OpenAI's arguments are JSON text, and templates expect the object."""
    calls = []
    for index, call in enumerate(message.get("tool_calls") or ()):
        arguments, place = call["function"].get("arguments") or {}, f"{path}.tool_calls.{index}.function.arguments"
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{place} is not JSON: {error}", place) from error
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    if calls or message.get("role") == "tool":
        return {**message, "content": message.get("content") or "", **({"tool_calls": calls} if calls else {})}
    return message
