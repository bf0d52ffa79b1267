"""Writes an answer as one of OpenAI's responses, whole or as events."""

import time
from collections.abc import Sequence

from polyrank.core.results import Choice
from polyrank.errors import PolyrankError
from polyrank.server.answering import Json
from polyrank.server.block_writer import AnswerBlock, BlockWriter, parsed_arguments
from polyrank.server.http import describe_error
from polyrank.server.routes.responses.bodies import ResponsesBody
from polyrank.server.routes.responses.items import ID_PREFIXES
from polyrank.server.routes.responses.tools import CUSTOM_ARGUMENT, CustomTool, Offer, offers_of
from polyrank.server.wire import RESPONSES_PATH, error_events, named_event

_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "tool_choice", "tools",
    "top_p",
}  # fmt: skip
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}  # a response's codes are a closed set


def _part(block: AnswerBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _custom_input(block: AnswerBlock) -> str:
    """Returns the text of a custom tool's call. If it was cut off, that is the part that was written."""
    return str(parsed_arguments(block).get(CUSTOM_ARGUMENT, ""))


class ResponseWriter(BlockWriter):
    id_prefix = "resp"
    _body: ResponsesBody

    def prepare(self) -> None:
        super().prepare()
        self._offers = {offer.function_name: offer for offer in offers_of(self._body.tools)}
        self._events_sent = 0
        self._head |= {"object": "response", "created_at": int(time.time()), "store": False}
        self._head |= self._body.model_dump(include=_ECHOED, exclude_none=True)

    def whole(self) -> Json:
        self._read(self._choice)
        return self._finished()

    def events(self, prompt: int, delta: Choice) -> bytes:
        return self._numbered(self._first_events() + self._read(delta))

    def last_events(self, error: PolyrankError | None) -> bytes:
        if not error:
            response = self._finished()
            return self._numbered([{"type": f"response.{response['status']}", "response": response}])
        status, described = describe_error(error)
        events = self._numbered(self._first_events())
        events += error_events(RESPONSES_PATH, status, described, self._events_sent)
        self._events_sent += 1
        cause = {"code": _ERROR_CODES.get(status, "server_error"), "message": described["error"]["message"]}
        return events + self._numbered([{"type": "response.failed", "response": self._response("failed", error=cause)}])

    def _first_events(self) -> list[Json]:
        if self._events_sent:
            return []
        response = self._response("in_progress", usage=None)
        return [{"type": f"response.{stage}", "response": response} for stage in ("created", "in_progress")]

    def _numbered(self, events: Sequence[Json]) -> bytes:
        for event in events:
            event["sequence_number"] = self._events_sent
            self._events_sent += 1
        return b"".join(map(named_event, events))

    def _finished(self) -> Json:
        if self._choice.finish_reason == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"})
        return self._response("completed")

    def _response(self, status: str, **fields: object) -> Json:
        result = self._results[0]
        prompt_tokens = len(result.prompt_token_ids)
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": result.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._choice.reasoning_tokens},
            "total_tokens": prompt_tokens + result.completion_tokens,
        }
        output = list(map(self._ended_item, self._blocks))
        state = {"status": status, "error": None, "incomplete_details": None, "output": output, "usage": usage}
        return self._head | state | fields

    def _item_id(self, block: AnswerBlock) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._head['id'].removeprefix('resp-')}_{block.index}"

    def _offer(self, block: AnswerBlock) -> Offer:
        assert block.call and block.call.name
        return self._offers[block.call.name]

    def _is_custom(self, block: AnswerBlock) -> bool:
        return block.kind == "call" and isinstance(self._offer(block).tool, CustomTool)

    def _item(self, block: AnswerBlock, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if not block.call:
            item["content"] = [] if status == "in_progress" else [_part(block)]
            if block.kind == "reasoning":
                return item | {"type": "reasoning", "summary": []}
            return item | {"type": "message", "role": "assistant"}
        offer = self._offer(block)
        item |= {"call_id": block.call.id, "name": offer.tool.name}
        if offer.namespace:
            item["namespace"] = offer.namespace.name
        if self._is_custom(block):
            return item | {"type": "custom_tool_call", "input": _custom_input(block)}
        return item | {"type": "function_call", "arguments": block.text}

    def _ended_item(self, block: AnswerBlock) -> Json:
        return self._item(block, "completed" if block.complete else "incomplete")

    def _event(self, kind: str, block: AnswerBlock, **fields: object) -> Json:
        """Returns an event about what is within an item."""
        event = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index, **fields}
        if not block.call:
            event["content_index"] = 0
        return event

    @property
    def _shows_reasoning(self) -> bool:
        return self._body.include_reasoning

    def _block_started(self, block: AnswerBlock) -> list[Json]:
        item = self._item(block, "in_progress")
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        return [added] if block.call else [added, self._event("content_part.added", block, part=_part(block))]

    def _block_grew(self, block: AnswerBlock, piece: str) -> list[Json]:
        if block.kind == "text":
            return [self._event("output_text.delta", block, delta=piece, logprobs=[])]
        if block.kind == "reasoning":
            return [self._event("reasoning_text.delta", block, delta=piece)]
        return [] if self._is_custom(block) else [self._event("function_call_arguments.delta", block, delta=piece)]

    def _block_ended(self, block: AnswerBlock) -> list[Json]:
        item = self._ended_item(block)
        if block.kind == "text":
            events = [self._event("output_text.done", block, text=block.text, logprobs=[])]
        elif block.kind == "reasoning":
            events = [self._event("reasoning_text.done", block, text=block.text)]
        elif self._is_custom(block):  # the model writes the text as a JSON string, so it is sent when it is whole
            events = [
                self._event("custom_tool_call_input.delta", block, delta=item["input"]),
                self._event("custom_tool_call_input.done", block, input=item["input"]),
            ]
        else:
            events = [self._event("function_call_arguments.done", block, name=item["name"], arguments=block.text)]
        if not block.call:
            events.append(self._event("content_part.done", block, part=_part(block)))
        return [*events, {"type": "response.output_item.done", "output_index": block.index, "item": item}]
