"""Writes an answer as one of Anthropic's messages, whole or as events."""

from polyrank.core.results import Choice
from polyrank.errors import PolyrankError
from polyrank.server.answering import Json
from polyrank.server.block_writer import AnswerBlock, BlockWriter, parsed_arguments
from polyrank.server.http import describe_error
from polyrank.server.routes.anthropic.bodies import MessagesBody
from polyrank.server.wire import MESSAGES_PATH, error_events, named_event

# Clients send a thought back only if it has a signature. Nothing checks it.
_SIGNATURE = "polyrank"
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content_block(block: AnswerBlock) -> Json:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": parsed_arguments(block)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.pieces else ""}
    return {"type": "text", "text": block.text}


def _delta_event(block: AnswerBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


class MessageWriter(BlockWriter):
    id_prefix = "msg"
    _body: MessagesBody
    _started = False

    def whole(self) -> Json:
        self._read(self._choice)
        return self._message() | {"content": list(map(_content_block, self._blocks))} | self._ending()

    def events(self, prompt: int, delta: Choice) -> bytes:
        # The start waits for the first token, since only then is it known how much of the prompt was cached.
        start = [] if self._started else [{"type": "message_start", "message": self._message()}]
        self._started = True
        return b"".join(map(named_event, start + self._read(delta)))

    def last_events(self, error: PolyrankError | None) -> bytes:
        if error:
            return error_events(MESSAGES_PATH, *describe_error(error))
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return named_event(ending) + named_event({"type": "message_stop"})

    @property
    def _shows_reasoning(self) -> bool:
        return self._body.shows_thinking

    def _block_started(self, block: AnswerBlock) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content_block(block)}]

    def _block_grew(self, block: AnswerBlock, piece: str) -> list[Json]:
        kind, field = _DELTAS[block.kind]
        return [_delta_event(block, {"type": kind, field: piece})]

    def _block_ended(self, block: AnswerBlock) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind == "reasoning":
            return [_delta_event(block, {"type": "signature_delta", "signature": _SIGNATURE}), stop]
        return [stop]

    def _message(self) -> Json:
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        return {**self._head, "type": "message", "role": "assistant", **empty, "usage": self._usage()}

    def _ending(self) -> Json:
        choice = self._choice
        if choice.finish_reason == "length":
            reason = "max_tokens" if len(choice.tokens) >= self._body.max_tokens else "model_context_window_exceeded"
        elif choice.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if choice.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": choice.stop_string}

    def _usage(self) -> Json:
        result = self._results[0]
        return {
            "input_tokens": len(result.prompt_token_ids) - result.cached_tokens,
            "cache_read_input_tokens": result.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": result.completion_tokens,
        }
