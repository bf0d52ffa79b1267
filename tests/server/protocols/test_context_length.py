"""A prompt that is too long is refused in the words that each protocol's clients look for."""

import re

import pytest

from tests.support.pictures import encoded, picture, says

LONG = "x" * 3000
MESSAGES = [{"role": "user", "content": LONG}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": MESSAGES}),
        ("/v1/chat/completions", {"messages": MESSAGES, "stream": True}),
        ("/v1/chat/completions", {"messages": says("Hi"), "max_tokens": 3000}),
        ("/v1/completions", {"prompt": ["Hi", LONG]}),
        ("/v1/responses", {"input": LONG}),
        ("/inference/v1/generate", {"token_ids": [1] * 3000, "sampling_params": {}}),
    ],
)
def test_openai_s_code_and_phrase(engine, http, path, body):
    reply = http.post(path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith(f"This model's maximum context length is {engine.max_model_len} tokens")


def test_anthropic_s_phrase(engine, http):
    reply = http.post("/v1/messages", json={"messages": MESSAGES, "max_tokens": 1})
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    tokens, room = re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups()
    assert int(tokens) > int(room) == engine.max_model_len - 1
    assert "This model's maximum context length is" in error["message"]


def test_media_that_fill_the_context(seeing_http):
    length = seeing_http.get("/v1/models").json()["data"][0]["max_model_len"]
    body = {"messages": says(*[encoded(picture(1))] * 4), "max_tokens": length - 40}
    error = seeing_http.post("/v1/chat/completions", json=body).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert re.match("This model's maximum context length is .* The image at messages", error["message"])
