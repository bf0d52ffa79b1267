"""The format that a request's answer must have: the grammar that enforces it, and the parser that reads it."""

import json
from typing import Any

from polyrank.errors import RequestError
from polyrank.structure.answer_parser import AnswerParser
from polyrank.structure.formats import harmony
from polyrank.structure.formats.base import ToolFormat
from polyrank.structure.formats.json_calls import HERMES
from polyrank.structure.lark import GrammarBuilder, SpecialToken, literal, of_outputs, one_of
from polyrank.structure.options import StructuredOutputs, ToolUse
from polyrank.structure.reader import Parser
from polyrank.structure.reasoning import THINK_TAGS, ReasoningFormat, Thinking


def _optional(text: str) -> str:
    return f"{literal(text)}?" if text else ""


class AnswerFormat:
    """Everything that shapes one request's answer: structured outputs, tools and reasoning.

    Reading the tools' schemas may be slow, so one with tools is made on a worker thread.
    """

    def __init__(
        self,
        outputs: StructuredOutputs | None,
        use: ToolUse,
        tool_format: ToolFormat = HERMES,
        thinking: Thinking = "no",
        reasoning: ReasoningFormat = THINK_TAGS,
    ) -> None:
        self.outputs = outputs
        self.use = use
        self.format = tool_format
        self.thinking = thinking
        self.reasoning = reasoning
        self._new_call_reader = tool_format.readers(use.callable)

    @property
    def markers(self) -> list[str]:
        """The markers that the parser must see in the text, even where they are special tokens."""
        markers = [] if self.thinking == "no" else [self.reasoning.opener, self.reasoning.closer]
        if self.use.callable:
            markers += self.format.markers
        return markers

    @property
    def constrains(self) -> bool:
        return bool(self.outputs or self.use.callable)

    @property
    def field(self) -> str:
        return "structured_outputs" if self.outputs else "tools"

    @property
    def _calls_come_first(self) -> bool:
        """Whether tool calls must start the answer. Otherwise they may follow some text."""
        return self.format.bare or self.use.forced or self.outputs is not None

    def parser(self) -> Parser:
        """Returns a new parser, for one answer."""
        openers = self.format.openers(self.use.callable) if self.use.callable else []
        if self.use.forced and self.format.lead:
            openers.append(self.format.lead + self.format.opener)
        return AnswerParser(
            reasoning=self.reasoning,
            thinking=self.thinking,
            call_reader=self._new_call_reader(),
            openers=openers,
            late_openers=[] if self._calls_come_first else openers,
            constrained=self.constrains,
        )

    def grammar(self, special: SpecialToken) -> str:
        """Returns the grammar, in llguidance's JSON format."""
        try:
            return json.dumps({"grammars": self._grammars(GrammarBuilder(special))})
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The grammar cannot be read: {str(error)[:500]}", self.field) from error

    def _grammars(self, builder: GrammarBuilder) -> list[dict[str, Any]]:
        if self.outputs and self.thinking == "no" and not self.use.callable:
            return [of_outputs(self.outputs)]
        return builder.grammars(f"{self._thought(builder)} ({self._answer(builder)})")

    def _thought(self, builder: GrammarBuilder) -> str:
        if self.thinking == "no":
            return ""
        rest = f"{builder.until(self.reasoning.closer)} /\\n{{1,2}}/?"
        opener = f"{_optional(self.reasoning.lead)} {builder.marker(self.reasoning.opener)}"
        return f"({opener} {rest})?" if self.thinking == "may" else rest

    def _answer(self, builder: GrammarBuilder) -> str:
        if not self.use.callable:
            assert self.outputs
            return builder.subgrammar(of_outputs(self.outputs))
        calls = self.format.grammar(builder, self.use)
        openers = self.format.opener, *self.format.other_openers
        if not self._calls_come_first:
            return f"TEXT | {builder.until(*openers)} {calls}"
        opener = builder.marker(*openers)
        called = f"{opener}? {calls}" if self.format.bare else f"{opener} {calls}"
        if self.use.forced:
            return f"{_optional(self.format.lead)} {called}"
        if not self.outputs:
            prose = builder.terminal(f"TEXT & ~({one_of(*self.format.openers(self.use.callable))} BYTES)")
            return f"{called} | {prose}"
        if self.format.bare:
            raise ValueError("in Llama 3's format a call cannot be told from structured output; set tool_choice")
        return f"{called} | {builder.subgrammar(of_outputs(self.outputs))}"


class HarmonyAnswer(AnswerFormat):
    """An answer in Harmony, whose reasoning, content and call are each a message with a header."""

    @property
    def markers(self) -> list[str]:
        return harmony.HARMONY.markers

    def parser(self) -> Parser:
        return harmony.HarmonyParser(self.thinking, self.constrains)

    def _grammars(self, builder: GrammarBuilder) -> list[dict[str, Any]]:
        content = builder.subgrammar(of_outputs(self.outputs)) if self.outputs else "TEXT"
        if self.thinking == "no":
            if self.use.forced:
                raise ValueError("the prompt ends within a message, which cannot become a call")
            return builder.grammars(content)
        channel = builder.marker(harmony.CHANNEL)
        message = builder.marker(harmony.MESSAGE)
        role = f'{builder.marker(harmony.START)} "assistant"'
        rest = f"{builder.until(harmony.END)} {role}"  # of a message, up to the next one's channel
        thought = rest if self.thinking == "has begun" else f'({role})? ({channel} "analysis" {message} {rest})?'
        preamble = "" if self.outputs or self.use.forced else f'({channel} "commentary" {message} {rest})?'
        endings = [harmony.HARMONY.grammar(builder, self.use)] if self.use.callable else []
        if not self.use.forced:
            endings.append(f'{channel} "final" {harmony.header_end(builder)} {content}')
        return builder.grammars(f"{thought} {preamble} ({' | '.join(endings)})")
