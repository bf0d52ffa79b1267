"""The ways to rearrange a conversation that its chat template would refuse, or would leave a part of out.

`core/frontend/template_probe.py` finds which of them a conversation needs, and `ChatStyle` applies them.
"""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Any

from polyrank.structure.formats.base import REASONING_KEYS, Message, ToolFormat, is_text, joined, plain_text

PREAMBLE = "preamble"  # the key of a call under which its `Preamble` travels to `ChatTemplate`
_FILLER = "..."


class Repair(Enum):
    """They are listed by how much they change, the least first."""

    JOIN_PARTS = auto()
    FILL_FIELDS = auto()
    SHORTEN_IDS = auto()
    JOIN_SYSTEM = auto()
    TEXT_BEFORE_CALLS = auto()
    ONE_CALL_A_TURN = auto()
    JOIN_TURNS = auto()
    ADD_TURNS = auto()
    FILL_EMPTY_TURNS = auto()
    SYSTEM_AS_USER = auto()
    TEXT_IN_OWN_TURN = auto()
    WRITE_TOOLS = auto()
    WRITE_CALLS = auto()
    WRITE_RESULTS = auto()


Repairs = frozenset[Repair]


def with_joined_parts(message: Message) -> Message:
    """Joins neighbouring text parts, for a template that shows only the first."""
    content = message["content"]
    if isinstance(content, str):
        return message
    return {**message, "content": joined("", "\n", *([part] for part in content))}


def with_all_fields(function: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a function's declaration with the fields that OpenAI's API lets it leave out."""
    parameters = dict(function.get("parameters") or {})
    parameters.setdefault("type", "object")
    parameters.setdefault("properties", {})
    parameters.setdefault("required", [])
    return {**function, "description": function.get("description", ""), "parameters": parameters}


def _turns_with_results(messages: Sequence[Message]) -> list[tuple[Message, list[Message]]]:
    """Returns each message with the tools' results that follow it."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.get("role") == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def with_ids_and_names(messages: Sequence[Message]) -> Iterator[Message]:
    """Gives each call an id, and each result the id and the name of its call. Those without ids pair up in order."""
    new_ids = (f"call{number:05}" for number in itertools.count())
    for message, results in _turns_with_results(messages):
        calls = [
            {"type": "function", **call, "id": call.get("id") or next(new_ids)}
            for call in message.get("tool_calls", ())
        ]
        names = {call["id"]: call["function"]["name"] for call in calls}
        yield {**message, "tool_calls": calls} if calls else message
        for result, in_order in zip(results, itertools.cycle(list(names) or [None])):
            answered = result.get("tool_call_id") or in_order
            yield {"name": names[answered], **result, "tool_call_id": answered} if answered in names else result


def _short_id(call_id: Any) -> str:
    text = str(call_id)
    return text if re.fullmatch("[a-zA-Z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def with_short_ids(message: Message) -> Message:
    """Returns a message whose calls' ids have nine letters or digits, as Mistral's templates demand."""
    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [{**call, "id": _short_id(call.get("id"))} for call in calls]}
    if message.get("role") == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
    return message


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins the system messages into one, at the start."""
    system = [message.get("content") for message in messages if message.get("role") == "system"]
    others = [message for message in messages if message.get("role") != "system"]
    return [{"role": "system", "content": joined("", "\n\n", *system)}, *others] if system else others


def with_system_as_user(messages: Sequence[Message], in_last_turn: bool) -> list[Message]:
    """Puts the system messages before the text of the first user message, or of the last."""
    system = [message["content"] for message in messages if message.get("role") == "system"]
    history = [message for message in messages if message.get("role") != "system"]
    if not system:
        return history
    users = [index for index, message in enumerate(history) if message.get("role") == "user"]
    if not users or (users[0] and not in_last_turn):
        return [{"role": "user", "content": joined("", "\n\n", *system)}, *history]
    index = users[-1 if in_last_turn else 0]
    history[index] = {**history[index], "content": joined("", "\n\n", *system, history[index]["content"])}
    return history


def with_joined_turns(messages: Sequence[Message], role: str) -> Iterator[Message]:
    """Joins the neighbouring messages of one role. Nothing is joined after calls, which end their message."""
    run: list[Message] = []
    for message, following in itertools.pairwise([*messages, {}]):
        run.append(message)
        if message.get("role") == following.get("role") == role and not message.get("tool_calls"):
            continue
        whole = {**message, "content": joined("", "\n\n", *(turn["content"] for turn in run))}
        if reasoning := joined("", "\n\n", *(turn.get("reasoning") for turn in run)):
            whole |= dict.fromkeys(REASONING_KEYS, reasoning)
        yield whole if len(run) > 1 else message
        run = []


def with_text_before_calls(message: Message, tool_format: ToolFormat) -> Message:
    """Has the text that came with calls put before them once the prompt is rendered, since the template drops it."""
    text = plain_text(message["content"]) if message.get("tool_calls") else None
    if not text or tool_format.bare:
        return message
    first, *others = message["tool_calls"]
    return {**message, "content": "", "tool_calls": [{**first, PREAMBLE: tool_format.preamble(text)}, *others]}


def with_text_in_own_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Makes the text that came with calls a message before theirs."""
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            yield {"role": "assistant", "content": message["content"]}
            yield {**message, "content": ""}
        else:
            yield message


def _with_one_call_each(message: Message, results: Sequence[Message]) -> list[Message]:
    """Returns a message for each of this message's calls, each followed by its result. The first has its text."""
    calls = list(message.get("tool_calls", ()))
    if not calls:
        return [message, *results]
    ids = [call.get("id") for call in calls]
    history: list[Message] = []
    for result in results:
        if calls:
            answered = result.get("tool_call_id")
            index = ids.index(answered) if answered in ids else 0
            del ids[index]
            history.append({"role": "assistant", "content": "", "tool_calls": [calls.pop(index)]})
        history.append(result)
    history += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
    history[0] = {**message, "tool_calls": history[0]["tool_calls"]}
    return history


def with_one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    for message, results in _turns_with_results(messages):
        yield from _with_one_call_each(message, results)


def with_added_turns(messages: Sequence[Message]) -> Iterator[Message]:
    """Adds an empty message wherever the user's or the assistant's turn is missing.

    Calls and their results are within the assistant's turn, which only a message without calls ends.
    """
    users_turn = True
    for message in messages:
        role = message.get("role")
        if role in ("user", "assistant"):
            if users_turn != (role == "user"):
                yield {"role": "user" if users_turn else "assistant", "content": ""}
            users_turn = role == "assistant" and not message.get("tool_calls")
        yield message
    if all(message.get("role") == "system" for message in messages):
        yield {"role": "user", "content": ""}


def with_filled_turns(messages: Sequence[Message], continues: bool) -> Iterator[Message]:
    """Gives the empty messages some text, but not the last if the answer `continues` it."""
    for count, message in enumerate(messages, 1):
        is_prefill = continues and count == len(messages)
        keeps = is_prefill or message.get("tool_calls") or not _is_blank(message["content"])
        yield message if keeps else {**message, "content": _FILLER}


def _is_blank(content: Any) -> bool:
    if isinstance(content, str):
        return not content.strip()
    return all(is_text(part) and _is_blank(part["text"]) for part in content)
