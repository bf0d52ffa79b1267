"""The Messages API, through Anthropic's own client and against its types."""

import base64

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.server.protocols.common import HI, ROUND, SCHEMA, THOUGHT, Weather, call, events_of, held, interrupt, stages
from tests.support.pictures import encoded, picture, says
from tests.support.route_checks import check_a_closed_stream, check_route, check_spoiled
from tests.support.scripted import saying

EVENT = TypeAdapter(RawMessageStreamEvent)
ASK = {"model": "A", "messages": HI, "max_tokens": 200}
TOOL = {"name": "Weather", "input_schema": SCHEMA}
THINKING = {"type": "adaptive"}
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


@pytest.fixture(scope="module")
def client(http):
    with anthropic.Anthropic(base_url=str(http.base_url), api_key="unused") as client:
        yield client


def anthropic_error(response):
    error = ErrorResponse.model_validate(response.json(), strict=True).error
    assert error.type == ERROR_TYPES[response.status_code]
    return error.message


def test_what_holds_on_every_route(engine, oracle):
    def tokens(reply):
        usage = reply["usage"]
        return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]

    adapter, bad = oracle.adapters["A"], [{"messages": []}, {"system": 1}]
    check_route(engine, adapter, "/v1/messages", ASK | {"max_tokens": 3}, bad, tokens, anthropic_error)
    check_route(engine, adapter, "/v1/messages/count_tokens", {"messages": HI}, bad, error=anthropic_error, runs=False)
    check_a_closed_stream(engine, adapter, "/v1/messages", ASK)


def test_no_wrong_value_gets_a_500(http):
    thought = {"type": "thinking", "thinking": "Hm."}
    use = {"type": "tool_use", "id": "1", "name": "Clock", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "Noon"}]}
    body = {
        "model": "A",
        "system": [{"type": "text", "text": "S"}],
        "messages": [*HI, {"role": "assistant", "content": [thought, use]}, {"role": "user", "content": [result]}],
        "tools": [{"name": "Clock", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "tool", "name": "Clock"},
        "thinking": THINKING,
        "output_config": {"effort": "low"},
        "stop_sequences": ["a"],
        "max_tokens": 1,
    }
    check_spoiled(http, "/v1/messages", body, anthropic_error)


def test_the_answer_is_that_of_chat(http, client):
    settings = {"temperature": 0.8, "seed": 5, "top_k": 40}
    body = ASK | settings | {"max_tokens": 9, "reasoning_effort": "none"}
    chat = http.post("/v1/chat/completions", json=body | {"messages": [{"role": "system", "content": "S"}, *HI]}).json()
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=12345;"},
        {"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}},
    ]
    reply = client.messages.create(model="A", system=system, messages=HI, max_tokens=9, extra_body=settings)
    assert (reply.content[0].text, reply.adapters) == (chat["choices"][0]["message"]["content"], chat["adapters"])
    count = client.messages.count_tokens(model="A", system=system, messages=HI).input_tokens
    assert count == chat["usage"]["prompt_tokens"]
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (1, count - 1)
    assert (reply.stop_reason, reply.usage.output_tokens, reply._request_id) == ("max_tokens", 9, reply.id)


def test_the_events_of_a_round(http, engine):
    body = ASK | {"tools": [TOOL], "thinking": THINKING}
    with saying(engine, ROUND):
        Message.model_validate(http.post("/v1/messages", json=body).json(), strict=True)
    with saying(engine, ROUND):
        events = events_of(http.post("/v1/messages", json=body | {"stream": True}).text)
    for event in events:
        EVENT.validate_python(event, strict=True)
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert stages(events) == ["message_start", *block * 4, "message_delta", "message_stop"]


def test_a_tool_loop_with_the_client(client, engine, prompts):
    request = ASK | {"tools": [TOOL], "thinking": THINKING}
    with saying(engine, ROUND):
        whole = client.messages.create(**request)
    with saying(engine, ROUND), client.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    for reply in whole, streamed:
        thought, text, first, second = reply.content
        assert (thought.thinking, text.text, first.input, second.input) == (
            "Hm.",
            "Wait.",
            {"unit": "c"},
            {"unit": "f"},
        )
        assert reply.stop_reason == "tool_use" and thought.signature
        results = [
            {"type": "text", "text": "So?"},
            {"type": "tool_result", "tool_use_id": first.id, "content": [{"type": "text", "text": "Rain"}]},
            {"type": "tool_result", "tool_use_id": second.id, "content": "No sky", "is_error": True},
        ]
        messages = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        with saying(engine, THOUGHT + '{"unit"'):
            last = client.messages.parse(**request | {"messages": messages}, output_format=Weather)
        assert isinstance(last.parsed_output, Weather) and last.stop_reason == "end_turn"
        assert prompts[-1].endswith(
            'assistant:(Hm.)Wait.<tool_call>Weather{"unit": "c"}<tool_call>Weather{"unit": "f"}<|im_end|>'
            f"<|im_start|>tool:{first.id}Rain<|im_end|><|im_start|>tool:{second.id}The tool failed.\nNo sky<|im_end|>"
            "<|im_start|>user:So?<|im_end|><|im_start|>assistant:"
        )


@pytest.mark.parametrize(("tokens", "arguments"), [(52, {}), (61, {"unit": "c"})])
def test_a_call_that_was_cut_off_has_an_object(client, engine, tokens, arguments):
    with saying(engine, ROUND):
        reply = client.messages.create(**ASK | {"max_tokens": tokens}, tools=[TOOL], thinking=THINKING)
    assert (reply.stop_reason, reply.content[-1].input) == ("max_tokens", arguments)


def test_arguments_that_no_client_could_read_are_a_string(http, engine):
    nested = "[" * 210 + "]" * 210
    with saying(engine, call("Weather", unit="X").replace('"X"', nested)):
        response = http.post("/v1/messages", json=ASK | {"tools": [TOOL], "max_tokens": 600})
    assert response.json()["content"][0]["input"] == {"arguments": f'{{"unit": {nested}}}'}


@pytest.mark.parametrize(
    ("choice", "kinds"),
    [
        ({"type": "none"}, ["text"]),
        ({"type": "tool", "name": "Weather"}, ["tool_use"]),
        ({"type": "any"}, ["tool_use"] * 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, ["tool_use"]),
    ],
)
def test_tool_choice(client, engine, choice, kinds):
    with saying(engine, ROUND.partition("Wait.\n")[2]):
        reply = client.messages.create(**ASK, tools=[TOOL], tool_choice=choice)
    assert [block.type for block in reply.content] == kinds


def test_thinking_is_off_unless_it_is_asked_for(client, engine, prompts):
    client.messages.create(**ASK | {"max_tokens": 1}, output_config={"effort": "high"})
    assert prompts[-1].endswith("<think></think>\n")
    with saying(engine, THOUGHT + "Yes."):
        reply = client.messages.create(**ASK, thinking=THINKING | {"display": "omitted"})
    assert prompts[-1].endswith("assistant:") and [block.text for block in reply.content] == ["Yes."]


def test_a_stop_sequence_ends_a_prefilled_answer(client, engine, prompts):
    request = ASK | {"messages": [*HI, {"role": "assistant", "content": "One"}], "stop_sequences": ["four", "three"]}
    with saying(engine, " two three four"), client.messages.stream(**request) as stream:
        reply = stream.get_final_message()
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" two ", "stop_sequence", "three")
    assert prompts[-1].endswith("assistant:One")


def test_max_tokens_may_exceed_the_context(client):
    messages = [{"role": "user", "content": "x" * 2020}]
    reply = client.messages.create(model="A", messages=messages, max_tokens=4096, extra_body={"ignore_eos": True})
    assert reply.stop_reason == "model_context_window_exceeded"
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens + reply.usage.output_tokens == 2048


def test_an_image_is_that_of_chat(seeing_http):
    def ask(path, data):
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
        content = [{"type": "text", "text": "?"}, {"type": "image", "source": source}]
        return seeing_http.post(
            path, json=settings | {"system": "S", "messages": [{"role": "user", "content": content}]}
        )

    settings, data = {"model": "A", "temperature": 0, "max_tokens": 6}, encoded(picture(2))
    messages = [{"role": "system", "content": "S"}, *says("?", data)]
    chat = seeing_http.post("/v1/chat/completions", json={"messages": messages} | settings).json()
    reply = ask("/v1/messages", data).json()
    assert reply["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert reply["usage"]["input_tokens"] == 1  # the rest was cached by the chat
    assert ask("/v1/messages/count_tokens", data).json() == {"input_tokens": chat["usage"]["prompt_tokens"]}
    assert anthropic_error(ask("/v1/messages", data[:500])).startswith("The image at messages.0.content.1 ")


def user_says(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"stop_sequences": [""]}, "stop_sequences.0: "),
        (user_says({"type": "document"}), "messages.0.content.0: must be an object with one of these types: text,"),
        (user_says({"type": "image", "source": {"type": "file"}}), "messages.0.content.0.source: "),
        (user_says({"type": "tool_use", "id": "1", "name": "f", "input": {}}), "tool_use block cannot be in"),
        ({"messages": [{"role": "user", "content": []}]}, "messages is empty"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0: "),
        ({"tool_choice": {"type": "any"}}, "not among the tools"),
        ({"mcp_servers": [{}]}, "mcp_servers: this field is not supported"),
    ],
)
def test_bad_requests_get_a_400_that_names_the_cause(http, fields, cause):
    assert cause in anthropic_error(http.post("/v1/messages", json=ASK | fields))


def test_an_unknown_route_has_the_same_shape(http):
    assert "POST /v1/messages/count_tokens" in anthropic_error(http.post("/v1/messages/batches"))


def test_an_error_within_a_stream(http, client, engine):
    with held(engine) as gate, client.messages.create(**ASK, stream=True) as stream:
        gate.allow(3)
        interrupt(http)
        with pytest.raises(anthropic.APIStatusError) as caught:
            list(stream)
    error = ErrorResponse.model_validate(caught.value.body, strict=True).error
    assert (error.type, error.message) == ("overloaded_error", "The server is shutting down")
