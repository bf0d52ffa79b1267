"""Whole tool loops under Mistral's three kinds of template, with no flag, through each protocol's client."""

import contextlib
import json
import re
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.structure.answers import SPECIALS
from tests.structure.styles import MISTRAL
from tests.support.engines import checked_engine
from tests.support.scripted import marked_model, saying
from tests.support.serving import serving

ASK = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
CALLS = {
    "mistral list": '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "ID"}, '
    '{"name": "f", "arguments": {"a": 2}, "id": "ID"}]',
    "mistral ids": '[TOOL_CALLS]f[CALL_ID]ID[ARGS]{"a": 1}[TOOL_CALLS]f[CALL_ID]ID[ARGS]{"a": 2}',
    "mistral args": '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]f[ARGS]{"a": 2}',
}


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return marked_model(tmp_path_factory.mktemp("mistral"), SPECIALS)


@pytest.fixture(scope="module", params=MISTRAL)
def server(request, oracle):
    """Its fields are strict, so that a reply which is sent back is known to be understood in full."""
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(checked_engine(oracle, [], chat_template=MISTRAL[request.param]))
        http = stack.enter_context(serving(engine, strict_fields=True))
        options = {"api_key": "unused", "max_retries": 0}
        yield SimpleNamespace(
            engine=engine,
            calls=CALLS[request.param],
            openai=stack.enter_context(openai.OpenAI(base_url=f"{http.base_url}/v1", **options)),
            anthropic=stack.enter_context(anthropic.Anthropic(base_url=str(http.base_url), **options)),
        )


def chat(server, history, forced, streamed):
    """Like the next two, it returns the calls' arguments, and the history with the reply and the calls' results."""
    request = {"model": "base", "messages": [{"role": "system", "content": "Be brief."}, *history]}
    request["tools"] = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
    request["tool_choice"] = "required" if forced else "auto"
    if streamed:
        with server.openai.chat.completions.stream(**request) as stream:
            reply = stream.get_final_completion().choices[0].message
    else:
        reply = server.openai.chat.completions.create(**request).choices[0].message
    calls = reply.tool_calls or []
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Rain"} for call in calls]
    # The last three are what LiteLLM adds to a reply that has reasoning.
    sent = reply.model_dump() | {"reasoning": "Hm.", "reasoning_content": "Hm.", "provider_specific_fields": {"a": 1}}
    return [json.loads(call.function.arguments) for call in calls], [*history, sent, *results]


def responses(server, history, forced, streamed):
    request = {"model": "base", "instructions": "Be brief.", "input": history}
    request["tools"] = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    request["tool_choice"] = "required" if forced else "auto"
    if streamed:
        with server.openai.responses.stream(**request) as stream:
            reply = stream.get_final_response()
    else:
        reply = server.openai.responses.create(**request)
    calls = [item for item in reply.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    sent = [item.model_dump() for item in reply.output]
    return [json.loads(call.arguments) for call in calls], [*history, *sent, *results]


def messages(server, history, forced, streamed):
    request = {"model": "base", "system": "Be brief.", "messages": history, "max_tokens": 200}
    request["tools"] = [{"name": "f", "input_schema": SCHEMA}]
    request["tool_choice"] = {"type": "any" if forced else "auto"}
    if streamed:
        with server.anthropic.messages.stream(**request) as stream:
            reply = stream.get_final_message()
    else:
        reply = server.anthropic.messages.create(**request)
    calls = [block for block in reply.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"} for call in calls]
    sent = {"role": "assistant", "content": [block.model_dump() for block in reply.content]}
    return [call.input for call in calls], [*history, sent, {"role": "user", "content": results}]


@pytest.mark.parametrize(
    ("protocol", "forced", "streamed"),
    [
        (chat, False, False),
        (chat, False, True),
        (chat, True, False),
        (chat, True, True),
        (responses, False, True),
        (responses, True, False),
        (messages, False, False),
        (messages, True, True),
    ],
)
def test_a_loop_of_parallel_calls(server, protocol, forced, streamed, monkeypatch):
    engine = server.engine
    script = ("" if forced else "Wait.") + server.calls
    with saying(engine, script.replace('"ID"', '"abcdefghi"').replace("]ID[", "]abcdefghi[")):
        arguments, history = protocol(server, ASK, forced, streamed)
    assert arguments == [{"a": 1}, {"a": 2}]

    prompts = []
    prepare_all = engine.prepare_all

    async def noting(requests):
        (generation,) = await prepare_all(requests)
        prompts.append(engine.codec.decode(generation.result.prompt_token_ids))
        return [generation]

    monkeypatch.setattr(engine, "prepare_all", noting)
    with saying(engine, "Wet."):
        assert protocol(server, history, False, streamed)[0] == []
    (prompt,) = prompts
    ids = re.findall(r"\[TOOL_RESULTS\](\w{9}) Rain", prompt)
    assert len(set(ids)) == 2 and "Be brief." in prompt
    for call_id in ids:
        script = re.sub(r"\bID\b", call_id, script, count=1)
    assert f"Hi[/INST]{script}<|im_end|>[TOOL_RESULTS]" in prompt
