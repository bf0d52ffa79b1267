"""Mistral's calls: `[TOOL_CALLS]name[ARGS]{...}` for each, or in older models `[TOOL_CALLS]` and a JSON list."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial

from polyrank.structure.formats.base import Call, ToolFormat
from polyrank.structure.formats.json_calls import JsonCalls, JsonReader
from polyrank.structure.lark import UNSPACED, GrammarBuilder, literal
from polyrank.structure.options import Function, ToolUse
from polyrank.structure.reader import Parser

OPENER = "[TOOL_CALLS]"
ARGUMENTS = "[ARGS]"

_CALL_ID = "[CALL_ID]"
_ID = "[a-zA-Z0-9]{9}"  # a model may write one, which is not reported, since it need not be unique
_HEAD = re.compile(rf"([\w.:-]+)(?:{re.escape(_CALL_ID)}{_ID})?{re.escape(ARGUMENTS)}")


class MistralCalls(ToolFormat):
    opener = OPENER

    @property
    def markers(self) -> list[str]:
        return [OPENER, _CALL_ID, ARGUMENTS]

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        after_name = builder.rule(f"({builder.marker(_CALL_ID)} /{_ID}/)? {builder.marker(ARGUMENTS)}")
        calls = [
            f"{literal(function.name)} {after_name} {builder.json_arguments(function, use.forced, UNSPACED)}"
            for function in use.callable
        ]
        call = builder.rule(" | ".join(calls))
        return f"{call} ({builder.marker(OPENER)} {call})*" if use.several else call

    def readers(self, functions: Sequence[Function]) -> Callable[[], Parser]:
        return partial(JsonReader, _HEAD)

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{OPENER}{name}{ARGUMENTS}{json.dumps(values, ensure_ascii=False)}" for name, values in calls)


class MistralListCalls(JsonCalls):
    system_comes_last = True

    def _tail(self) -> str:
        return f'(/, "id": "{_ID}"/)? "}}"'

    def grammar(self, builder: GrammarBuilder, use: ToolUse) -> str:
        return f'" "? {super().grammar(builder, use)}'  # SentencePiece puts a space after a special token


MISTRAL = MistralCalls()
MISTRAL_LIST = MistralListCalls(opener=OPENER, before="[", between=", ", after="]")
