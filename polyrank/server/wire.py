"""Server-sent events, and each protocol's form of an error.

The layers that all routes share describe an error in OpenAI's form. The request's path says which form it leaves in.
"""

from typing import Any

from pydantic_core import to_json

from polyrank.cancellation import is_job
from polyrank.server import json_pieces

MESSAGES_PATH = "/v1/messages"
RESPONSES_PATH = "/v1/responses"
GENERATE_PATH = "/inference/v1/generate"
POOLING_PATHS = "/v1/embeddings", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"
TRANSCRIPTIONS_PATH = "/v1/audio/transcriptions"
# The routes that run the model.
INFERENCE_PATHS = (
    "/v1/chat/completions", "/v1/completions", RESPONSES_PATH, MESSAGES_PATH, TRANSCRIPTIONS_PATH, GENERATE_PATH,
    *POOLING_PATHS,
)  # fmt: skip
DONE = b"data: [DONE]\n\n"

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _encoded(data: dict[str, Any]) -> bytes:
    """Only small events are written on the event loop. Any other may be large."""
    return b"".join(json_pieces.write(data)) if is_job() else to_json(data)


def event(data: dict[str, Any]) -> bytes:
    return b"data: %s\n\n" % _encoded(data)


def named_event(data: dict[str, Any]) -> bytes:
    """Returns an event that is named after its data's `type`."""
    return b"event: %s\ndata: %s\n\n" % (data["type"].encode(), _encoded(data))


def is_anthropic(path: str) -> bool:
    return path == MESSAGES_PATH or path.startswith(f"{MESSAGES_PATH}/")


def error_body(path: str, status: int, described: dict[str, Any]) -> dict[str, Any]:
    if not is_anthropic(path):
        return described
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": described["error"]["message"]}}


def error_events(path: str, status: int, described: dict[str, Any], earlier_events: int = 0) -> bytes:
    """Returns the events that report an error within a stream."""
    if is_anthropic(path):
        return named_event(error_body(path, status, described))
    if path == RESPONSES_PATH:
        # The event's own fields are flat, but OpenAI's client raises only if it finds `error` too.
        return named_event({**described["error"], **described, "type": "error", "sequence_number": earlier_events})
    return event(described) + DONE
