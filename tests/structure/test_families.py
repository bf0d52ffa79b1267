"""Rounds of tool calls over HTTP, in the formats of Qwen3.5, GLM, Gemma 4 and gpt-oss."""

import contextlib
from types import SimpleNamespace
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.structure.answers import SPECIALS
from tests.structure.templates import TEMPLATES
from tests.support.engines import checked_engine
from tests.support.scripted import marked_model, saying
from tests.support.serving import serving

ASK = [{"role": "user", "content": "Hi"}]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"

# For each family: a thought and a call; what the next prompt ends with; and a thought that an answer follows.
ROUNDS = {
    "qwen": (
        "Hm.\n</think>\n\nWait.\n\n<tool_call>\n<function=Sky>\n<parameter=at>\n12\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
        "CALL<|im_start|>tool\nRain<|im_end|><|im_start|>assistant\n<think>\n",
        "So.\n</think>\n\n",
    ),
    "glm lines": (
        "\n<think>Hm.</think>\nWait.\n<tool_call>Sky\n<arg_key>at</arg_key>\n<arg_value>12</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
        "<|im_start|>assistant\n<think>Hm.</think>\nWait.\n<tool_call>Sky\n<arg_key>at</arg_key>\n"
        "<arg_value>12</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|im_end|>"
        "<|im_start|>tool\nRain<|im_end|><|im_start|>assistant",
        "\n<think>So.</think>\n",
    ),
    "gemma": (
        '<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:Sky{at:<|"|>12<|"|>,days:2}<tool_call|><|tool_response>',
        '<|channel>thought\nHm.\n\nWait.\n<channel|><|tool_call>call:Sky{at:<|"|>12<|"|>,days:2}<tool_call|>'
        "<|tool_response>Sky=Rain",
        "<|channel>thought\nSo.\n<channel|>",
    ),
    "harmony": (
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.Sky <|constrain|>json<|message|>{"at":"12","days":2}<|call|>',
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant to=functions.Sky"
        "<|channel|>commentary json"
        '<|message|>{"at": "12", "days": 2}<|call|><|start|>functions.Sky<|message|>Rain<|end|><|start|>assistant',
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


class Sky(BaseModel):
    at: Literal["12", "13"]
    days: Literal[1, 2]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    oracle = marked_model(tmp_path_factory.mktemp("families"), SPECIALS)
    with contextlib.ExitStack() as stack:
        started = {}
        for family in ROUNDS:
            engine = stack.enter_context(checked_engine(oracle, chat_template=TEMPLATES[family]))
            http = stack.enter_context(serving(engine))
            client = stack.enter_context(openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0))
            started[family] = SimpleNamespace(engine=engine, http=http, chat=client.chat.completions)
        yield started


def prompt_for(server, **body):
    reply = server.http.post("/tokenize", json={"messages": ASK, **body}).json()
    return server.engine.codec.decode(reply["tokens"]) if "tokens" in reply else reply["error"]["message"]


@pytest.mark.parametrize("family", ROUNDS)
def test_a_round_of_tools_whole_and_streamed(servers, family):
    server = servers[family]
    script, next_prompt, thought = ROUNDS[family]
    request = {"model": "A", "messages": ASK, "tools": [openai.pydantic_function_tool(Sky, description="Rain?")]}
    with saying(server.engine, script):
        reply = server.chat.parse(**request)
    assert reply.usage.completion_tokens == len(server.engine.codec.encode(script, add_special_tokens=False))
    with saying(server.engine, script), server.chat.stream(**request) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 4
        streamed = stream.get_final_completion()
    for (choice,) in reply.choices, streamed.choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.reasoning, choice.message.content) == (
            "tool_calls",
            "Hm.",
            "Wait.",
        )
        assert call.function.parsed_arguments == Sky(at="12", days=2)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    request["messages"] = [*ASK, choice.message.model_dump(), result]
    with saying(server.engine, thought + '{"sure'):
        reply = server.chat.parse(**request, response_format=Sky, seed=0, extra_body={"return_token_ids": True})
    assert server.engine.codec.decode(reply.prompt_token_ids).endswith(next_prompt.replace("CALL", script))
    assert reply.choices[0].message.reasoning == "So."
    assert isinstance(reply.choices[0].message.parsed, Sky)


def test_reasoning_effort_reaches_the_template(servers):
    assert prompt_for(servers["harmony"], reasoning_effort="low").startswith("Reasoning: low")
    assert "one of: low, medium, high" in prompt_for(servers["harmony"], reasoning_effort="none")
    assert prompt_for(servers["qwen"], reasoning_effort="none").endswith("</think>\n\n")
    assert prompt_for(servers["qwen"], reasoning_effort="high").endswith("<think>\n")
    assert prompt_for(servers["gemma"], reasoning_effort="low") == prompt_for(servers["gemma"])
    assert "cannot switch its reasoning off" in prompt_for(servers["gemma"], reasoning_effort="none")
