"""How tools, earlier calls and reasoning reach a chat template, and the format that its answers then have."""

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from polyrank.cancellation import checked
from polyrank.errors import RequestError
from polyrank.structure import detection, repairs
from polyrank.structure.arguments import loaded_arguments
from polyrank.structure.form import AnswerFormat, HarmonyAnswer
from polyrank.structure.formats import harmony
from polyrank.structure.formats.base import REASONING_KEYS, Message, ToolFormat, joined, plain_text
from polyrank.structure.formats.harmony import HARMONY
from polyrank.structure.formats.json_calls import HERMES, JsonCalls
from polyrank.structure.options import MOST_EARLIER_CALLS, StructuredOutputs, Tool, ToolUse
from polyrank.structure.reasoning import MISTRAL_THINK, ReasoningFormat
from polyrank.structure.repairs import Repair, Repairs


class History(NamedTuple):
    """A conversation with its calls' arguments parsed, and the declarations of its tools."""

    messages: list[Message]
    functions: list[dict[str, Any]]


def check_earlier_calls(messages: Sequence[Message]) -> None:
    if sum(len(message.get("tool_calls") or ()) for message in messages) > MOST_EARLIER_CALLS:
        raise RequestError(f"The messages have more than {MOST_EARLIER_CALLS:,} tool calls", "messages")


def masked_content(content: Any, mask: Callable[[Any], Any]) -> Any:
    """Applies `mask` to the text of a message's content, and leaves its media alone."""
    if not isinstance(content, list | tuple):
        return mask(content)
    return [
        {**part, "text": mask(part["text"])} if isinstance(part, Mapping) and "text" in part else part
        for part in checked(content)
    ]


def masked_message(message: Message, mask: Callable[[Any], Any]) -> dict[str, Any]:
    masked = dict(mask({key: value for key, value in message.items() if key != "content"}))
    if "content" in message:
        masked["content"] = masked_content(message["content"], mask)
    return {key: masked[key] for key in map(mask, message)}  # in their order, which a template may show


class ChatStyle:
    """How one chat template handles tools and reasoning.

    What the template has no support for, of tools, calls and results, is written into its messages. `repairs.py` has
    the other changes that a conversation may need.
    """

    def __init__(self, template: str, tool_parser: str | None, reasoning_parser: str) -> None:
        self._as_phi = detection.lists_tools_as_phi(template)
        self._lists_tools = detection.lists_tools(template)
        self._writes_calls = "tool_calls" in template
        self._format = detection.tool_format(template, tool_parser)
        self._template_format = detection.tool_format(template, None)  # whatever the model is held to
        self._reasoning = detection.reasoning_format(template, reasoning_parser)
        self._template_reasoning = self._reasoning or detection.reasoning_format(template, "auto")
        self._thinks_in_content = MISTRAL_THINK.opener in template and not detection.shows_reasoning(template)
        self._takes_effort = "reasoning_effort" in template
        self._takes_switch = "enable_thinking" in template

    @property
    def knows_format(self) -> bool:
        return self._format is not None

    @property
    def format(self) -> ToolFormat:
        if not self._format:
            raise RequestError(
                "This chat template writes tool calls in a format that Polyrank does not know. "
                f"--tool-call-parser holds the model to one of: {', '.join(detection.TOOL_PARSERS)}",
                "tools",
            )
        return self._format

    @property
    def ends(self) -> set[str]:
        """The tokens that end an answer in these formats."""
        formats = self._format, self._template_format, self._reasoning
        return {end for known in formats if isinstance(known, ToolFormat) for end in known.ends}

    def answer_format(
        self, outputs: StructuredOutputs | None, use: ToolUse, prompt: str, continued: str = ""
    ) -> AnswerFormat:
        """Returns the format of the answer that follows a rendered conversation.

        `continued` is the text of the last message, if the answer continues it.
        """
        tool_format = self.format if use.callable else None
        if (tool_format or self._reasoning) is HARMONY:
            return HarmonyAnswer(outputs, use, HARMONY, harmony.thinking_after(prompt))
        if not isinstance(self._reasoning, ReasoningFormat):
            return AnswerFormat(outputs, use, tool_format or HERMES)
        thinking = self._reasoning.thinking_after(prompt, continued)
        return AnswerFormat(outputs, use, tool_format or HERMES, thinking, self._reasoning)

    def effort_variables(self, reasoning_effort: str | None) -> dict[str, Any]:
        """Returns the template's variables for a request's `reasoning_effort`."""
        if reasoning_effort is None:
            return {}
        if reasoning_effort == "none" and self._reasoning and not (self._takes_effort or self._takes_switch):
            raise RequestError("This model's chat template cannot switch its reasoning off", "reasoning_effort")
        if self._template_format is HARMONY and reasoning_effort not in harmony.EFFORTS:
            raise RequestError(
                f"This model's reasoning_effort is one of: {', '.join(harmony.EFFORTS)}", "reasoning_effort"
            )
        return {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}

    def history(
        self, messages: Sequence[Message], tools: Sequence[Tool], mask: Callable[[Any], Any] = lambda value: value
    ) -> History:
        """Reads a request's messages and tools.

        All that the client wrote passes through `mask`, after it is parsed and before any marker is put around it.
        """
        own = self._template_format or HERMES
        return History(
            [self._normalised(message, f"messages.{index}", mask) for index, message in checked(enumerate(messages))],
            [mask(own.declaration(tool.function)) for tool in tools],
        )

    def conversation(
        self, history: History, wanted: Repairs = frozenset(), continues: bool = False
    ) -> tuple[list[Message], dict[str, Any]]:
        """Returns the messages and the variables to give the template, with the `wanted` repairs.

        `continues` says that the answer continues the last message.
        """
        wanted |= self._certain_repairs(history)
        messages, functions = history
        if Repair.FILL_FIELDS in wanted:
            messages = list(repairs.with_ids_and_names(messages))
            functions = list(map(repairs.with_all_fields, functions))
        if Repair.SHORTEN_IDS in wanted:
            messages = list(map(repairs.with_short_ids, messages))
        if Repair.JOIN_SYSTEM in wanted:
            messages = repairs.with_one_system_message(messages)
        messages = self._with_arranged_calls(messages, wanted)
        if Repair.WRITE_RESULTS in wanted:
            messages = self._with_written_results(messages)
        if Repair.WRITE_TOOLS in wanted and functions and messages:
            messages = self._with_written_tools(messages, functions)
            functions = []
        listed = [{"type": "function", "function": function} for function in functions]
        return self._with_arranged_turns(messages, wanted, continues), {"tools": listed} if listed else {}

    def _certain_repairs(self, history: History) -> Repairs:
        """Returns the repairs that the template's source shows to be needed."""
        drops_calls = not self._writes_calls and any("tool_calls" in message for message in history.messages)
        if not self._lists_tools and (history.functions or drops_calls):
            return frozenset({Repair.WRITE_TOOLS, Repair.WRITE_CALLS, Repair.WRITE_RESULTS})
        return frozenset({Repair.WRITE_CALLS} if drops_calls else ())

    def _with_arranged_calls(self, messages: list[Message], wanted: Repairs) -> list[Message]:
        if Repair.WRITE_CALLS in wanted:
            messages = list(map(self._with_written_calls, messages))
        if Repair.JOIN_TURNS in wanted:
            messages = list(repairs.with_joined_turns(messages, "assistant"))
        if Repair.TEXT_IN_OWN_TURN in wanted:
            messages = list(repairs.with_text_in_own_turns(messages))
        if Repair.ONE_CALL_A_TURN in wanted:
            messages = list(repairs.with_one_call_a_turn(messages))
        if not self._template_format:
            return messages
        if Repair.TEXT_BEFORE_CALLS in wanted:
            messages = [repairs.with_text_before_calls(message, self._template_format) for message in messages]
        return self._template_format.history(messages)

    def _with_arranged_turns(self, messages: list[Message], wanted: Repairs, continues: bool) -> list[Message]:
        if Repair.SYSTEM_AS_USER in wanted:
            in_last_turn = bool(self._template_format and self._template_format.system_comes_last)
            messages = repairs.with_system_as_user(messages, in_last_turn)
        if Repair.JOIN_TURNS in wanted:
            messages = list(repairs.with_joined_turns(messages, "user"))
        if Repair.ADD_TURNS in wanted:
            messages = list(repairs.with_added_turns(messages))
        if Repair.FILL_EMPTY_TURNS in wanted:
            messages = list(repairs.with_filled_turns(messages, continues))
        if Repair.JOIN_PARTS in wanted:
            messages = list(map(repairs.with_joined_parts, messages))
        return messages

    def _normalised(self, message: Message, path: str, mask: Callable[[Any], Any]) -> Message:
        """Returns a message with its calls' arguments parsed, and its reasoning under each name that templates use."""
        normalised = masked_message({key: value for key, value in message.items() if key != "tool_calls"}, mask)
        if reasoning := next(filter(None, map(normalised.get, REASONING_KEYS)), None):
            normalised |= dict.fromkeys(REASONING_KEYS, reasoning)
            if self._thinks_in_content:
                thought = f"{MISTRAL_THINK.opener}{reasoning}{MISTRAL_THINK.closer}"
                normalised["content"] = joined(thought, "", normalised.get("content"))
        elif message.get("role") == "assistant" and normalised.get("content") != message.get("content"):
            with_thought = self._with_own_thought(plain_text(message["content"]) or "", mask)
            normalised["content"] = with_thought or normalised["content"]
        if calls := message.get("tool_calls"):
            normalised["tool_calls"] = [
                mask(self._parsed(call, f"{path}.tool_calls.{index}.function.arguments"))
                for index, call in enumerate(calls)
            ]
        normalised["content"] = normalised.get("content") or ""
        return normalised

    def _with_own_thought(self, content: str, mask: Callable[[Any], Any]) -> str:
        """Masks an answer but for the markers of the thought that it starts with. Returns "" if it has none.

        Without a reasoning parser, our own replies have this form. It can do no more than the field `reasoning`.
        """
        markers = self._template_reasoning
        if not isinstance(markers, ReasoningFormat) or not content.lstrip().startswith(markers.opener):
            return ""
        space, opener, rest = content.partition(markers.opener)
        thought, closer, answer = rest.partition(markers.closer)
        return f"{space}{opener}{mask(thought)}{closer}{mask(answer)}"

    def _parsed(self, call: Mapping[str, Any], place: str) -> Mapping[str, Any]:
        """Returns a call with its arguments parsed. OpenAI's API has JSON text where templates expect objects."""
        arguments = call["function"].get("arguments") or {}
        try:
            arguments = loaded_arguments(arguments) if isinstance(arguments, str) else arguments
        except ValueError as error:
            raise RequestError(f"{place} is not JSON: {error}", place) from error
        if not isinstance(arguments, Mapping) and not isinstance(self._format, JsonCalls | None):
            raise RequestError(f"{place} is not a JSON object", place)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _with_written_calls(self, message: Message) -> Message:
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
        if not calls:
            return message
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**others, "content": joined(message["content"], "\n", self.format.write(calls))}

    def _with_written_results(self, messages: Sequence[Message]) -> list[Message]:
        history: list[Message] = []
        for role, run in itertools.groupby(messages, lambda message: message.get("role")):
            if role != "tool":
                history += run
            elif self._as_phi:
                history += [{"role": "tool_response", "content": message["content"]} for message in run]
            else:
                # In one turn, since some templates refuse two in a row from the user.
                results = [joined("<tool_response>", "\n", message["content"], "</tool_response>") for message in run]
                history.append({"role": "user", "content": joined("", "\n", *results)})
        return history

    def _with_written_tools(self, messages: Sequence[Message], functions: list[dict[str, Any]]) -> list[Message]:
        listed = json.dumps(functions, ensure_ascii=False)
        first, *rest = messages if messages[0].get("role") == "system" else [{"role": "system"}, *messages]
        if self._as_phi:
            return [{"content": "You can call functions.", **first, "tools": listed}, *rest]
        example = self.format.write([("function_name", {"argument": "value"})])
        text = f"You can call these functions:\n{listed}\nTo call one, answer in this form:\n{example}"
        return [{**first, "content": joined(first.get("content"), "\n\n", text)}, *rest]
