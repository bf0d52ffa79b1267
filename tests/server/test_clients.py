"""OpenAI's client and LangChain's, unmodified."""

import json
from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from tests.support.engines import checked_engine
from tests.support.scripted import marked_model, saying
from tests.support.serving import serving

ASK = [{"role": "user", "content": "Hi"}]
THOUGHT = "<think>\nHm.\n</think>\n\n"
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "Weather", "arguments": {{"unit": "{each}", "days": 2}}}}\n</tool_call>' for each in "cf"
)


class Weather(BaseModel):
    """The forecast."""

    unit: Literal["c", "f"]
    days: int = Field(ge=1, le=9)


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return marked_model(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="module")
def engine(oracle):
    with checked_engine(oracle) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as client:
        yield client


@pytest.fixture
def client(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_parse(client, engine):
    with saying(engine, THOUGHT):
        (choice,) = client.chat.completions.parse(model="A", messages=ASK, response_format=Weather).choices
    assert isinstance(choice.message.parsed, Weather) and choice.message.reasoning == "Hm."
    client.chat.completions.create(model="A", messages=[*ASK, choice.message.model_dump(), *ASK], max_tokens=1)


def test_a_round_of_tools_whole_and_streamed(client, engine):
    request = {"model": "A", "messages": ASK, "tools": [openai.pydantic_function_tool(Weather)]}
    with saying(engine, f"{THOUGHT}Wait.\n{CALLS}"):
        (whole,) = client.chat.completions.parse(**request).choices
    with saying(engine, f"{THOUGHT}Wait.\n{CALLS}"), client.chat.completions.stream(**request) as stream:
        pieces = [each for each in stream if each.type == "tool_calls.function.arguments.delta"]
        (streamed,) = stream.get_final_completion().choices
    assert "".join(each.arguments_delta for each in pieces) == "".join(
        call.function.arguments for call in whole.message.tool_calls
    )
    for choice in whole, streamed:
        assert (choice.finish_reason, choice.message.content, choice.message.reasoning) == (
            "tool_calls",
            "Wait.",
            "Hm.",
        )
        assert [each.function.parsed_arguments for each in choice.message.tool_calls] == [
            Weather(unit=each, days=2) for each in "cf"
        ]
        results = [{"role": "tool", "tool_call_id": each.id, "content": "Rain"} for each in choice.message.tool_calls]
        later = request | {"messages": [*ASK, choice.message.model_dump(), *results], "max_tokens": 1}
        reply = client.chat.completions.create(**later, extra_body={"return_token_ids": True})
        assert 'Weather{"unit": "f", "days": 2}<|im_end|><|im_start|>tool:Rain' in engine.codec.decode(
            reply.prompt_token_ids
        )


@pytest.mark.parametrize("field", [{"structured_outputs": {"choice": ["up", "down"]}}, {"guided_regex": "up|down"}])
def test_vllm_s_fields(client, field):
    assert client.completions.create(model="A", prompt="Go", extra_body=field).choices[0].text in ("up", "down")


def test_the_last_message_can_be_continued(client, engine):
    fields = {"continue_final_message": True, "return_token_ids": True}
    messages = [*ASK, {"role": "assistant", "content": "Well"}]
    reply = client.chat.completions.create(model="A", messages=messages, max_tokens=1, extra_body=fields)
    assert engine.codec.decode(reply.prompt_token_ids).endswith("assistant:Well")


def test_request_ids(client, http):
    reply = client.completions.create(model="A", prompt="x")
    assert reply._request_id == reply.id
    assert client.completions.create(model="A", prompt="x", extra_body={"request_id": "one"})._request_id == "one"
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="none", prompt="x", extra_headers={"x-request-id": "two"})
    assert caught.value.request_id == "two"
    assert len(http.get("/live", headers={"x-request-id": "a b" * 99}).headers["x-request-id"]) == 32


def test_tokenize_and_detokenize(http, oracle):
    tools = [{"type": "function", "function": {"name": "time"}}]
    expected = oracle.processor.apply_chat_template(ASK, tools=tools, add_generation_prompt=True)["input_ids"]
    reply = http.post(
        "/tokenize", json={"model": "A", "messages": ASK, "tools": tools, "return_token_strs": True}
    ).json()
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (expected, len(expected), 2048)
    assert reply["token_strs"] == oracle.processor.convert_ids_to_tokens(expected)
    for text in "", "é<think>" * 3000:
        tokens = http.post("/tokenize", json={"prompt": text}).json()["tokens"]
        assert tokens == oracle.processor.encode(text)
        assert http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}
    refused = [("/detokenize", {"tokens": [999]}), ("/tokenize", {}), ("/tokenize", {"model": "none", "prompt": "x"})]
    assert [http.post(path, json=body).status_code for path, body in refused] == [400, 400, 404]


def test_langchain(http, engine):
    model = ChatOpenAI(base_url=f"{http.base_url}/v1", api_key="unused", model="A", max_tokens=300, max_retries=0)
    with saying(engine, "Hello!"):
        chunks = list(model.stream("Hi", stream_usage=True))
    assert "".join(each.content for each in chunks) == "Hello!"
    assert sum(each.usage_metadata["output_tokens"] for each in chunks if each.usage_metadata) == 7
    # A tool that is not strict may have further arguments, which a random model could go on inventing.
    for method, script in ("json_schema", THOUGHT), ("function_calling", THOUGHT + CALLS):
        with saying(engine, script):
            assert isinstance(model.with_structured_output(Weather, method=method).invoke("Hi"), Weather)
    with saying(engine, CALLS):
        called = model.bind_tools([Weather]).invoke("Hi")
    assert [each["args"] for each in called.tool_calls] == [{"unit": each, "days": 2} for each in "cf"]
    results = [ToolMessage(json.dumps("Rain"), tool_call_id=each["id"]) for each in called.tool_calls]
    with saying(engine, "Rain."):
        assert model.bind_tools([Weather]).invoke([HumanMessage("Hi"), called, *results]).content == "Rain."
