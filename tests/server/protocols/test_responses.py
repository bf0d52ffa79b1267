"""The Responses API, through OpenAI's own client and against its types."""

import base64

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.server.protocols.common import HI, ROUND, SCHEMA, THOUGHT, Weather, call, events_of, held, interrupt, stages
from tests.support.pictures import encoded, picture, says
from tests.support.route_checks import check_a_closed_stream, check_route, check_spoiled
from tests.support.scripted import saying

EVENT = TypeAdapter(ResponseStreamEvent)
TOOL = {"type": "function", "name": "Weather", "parameters": SCHEMA}
CLOCK = {"type": "function", "name": "Clock"}


@pytest.fixture(scope="module")
def client(http):
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused") as client:
        yield client


def validated(text):
    events = events_of(text)
    for event in events:
        EVENT.validate_python(event, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return events


def without_ids(output):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in output]


def both_ways(http, engine, script, **fields):
    """Returns the whole reply and the stream's events, which must agree with it and with each other."""
    body = {"model": "A", "input": "Hi", "seed": 0} | fields
    with saying(engine, script):
        whole = http.post("/v1/responses", json=body).raise_for_status().json()
    with saying(engine, script):
        events = validated(http.post("/v1/responses", json=body | {"stream": True}).text)
    Response.model_validate(whole, strict=True)
    last = events[-1]["response"]
    assert (without_ids(last["output"]), last["status"]) == (without_ids(whole["output"]), whole["status"])
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == last["output"]
    for item in last["output"]:
        pieces = [event["delta"] for event in events if "delta" in event and event["item_id"] == item["id"]]
        assert "".join(pieces) == (
            item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        )
    return whole, events


def test_what_holds_on_every_route(engine, oracle):
    def tokens(reply):
        return reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]

    body = {"input": "Hi", "max_output_tokens": 3}
    check_route(engine, oracle.adapters["A"], "/v1/responses", body, [{"input": []}, {"input": 1}], tokens)
    check_a_closed_stream(engine, oracle.adapters["A"], "/v1/responses", {"input": "Hi"})


def test_no_wrong_value_gets_a_500(http):
    body = {
        "model": "A",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "1", "name": "Clock", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "Noon"},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [CLOCK]}, CLOCK | {"parameters": {"type": "object"}}],
        "tool_choice": {"type": "allowed_tools", "tools": [CLOCK]},
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 1,
        "max_tokens": 1,
    }
    check_spoiled(http, "/v1/responses", body)


def test_the_answer_is_that_of_chat(client):
    settings = {"model": "A", "temperature": 0.8, "top_p": 0.9, "extra_body": {"seed": 5, "top_k": 40}}
    chat = client.chat.completions.create(messages=[{"role": "system", "content": "S"}, *HI], max_tokens=9, **settings)
    reply = client.responses.create(instructions="S", input="Hi", max_output_tokens=9, **settings)
    assert (reply.output_text, reply.adapters) == (chat.choices[0].message.content, chat.adapters)
    assert reply.usage.input_tokens == reply.usage.input_tokens_details.cached_tokens + 1 == chat.usage.prompt_tokens
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_events_of_a_round(http, engine):
    whole, events = both_ways(http, engine, ROUND, tools=[TOOL])
    item = "output_item.added {} output_item.done"
    part = item.format("content_part.added {0}.delta {0}.done content_part.done")
    called = item.format("function_call_arguments.delta function_call_arguments.done")
    expected = f"created in_progress {part.format('reasoning_text')} {part.format('output_text')} {called} {called}"
    assert stages(events) == [f"response.{stage}" for stage in [*expected.split(), "completed"]]
    assert whole["usage"]["output_tokens_details"]["reasoning_tokens"] == len(["<think>", *"\nHm."])
    assert (whole["tools"], whole["tool_choice"]) == ([TOOL], "auto")


def test_a_tool_loop_with_the_client(client, engine, prompts):
    request = {"model": "A", "tools": [openai.pydantic_function_tool(Weather)]}
    with saying(engine, ROUND):
        whole = client.responses.parse(input=HI, **request)
    with saying(engine, ROUND), client.responses.stream(input=HI, **request) as stream:
        streamed = stream.get_final_response()
    for reply in whole, streamed:
        calls = reply.output[2:]
        assert [item.parsed_arguments for item in calls] == [Weather(unit="c"), Weather(unit="f")]
        results = [{"type": "function_call_output", "call_id": item.call_id, "output": "Rain"} for item in calls]
        with saying(engine, THOUGHT):
            last = client.responses.parse(
                input=[*HI, *reply.output, *results], text_format=Weather, **request, tool_choice="none"
            )
        assert isinstance(last.output_parsed, Weather)
        assert prompts[-1].endswith(
            'assistant:(Hm.)Wait.<tool_call>Weather{"unit": "c"}<tool_call>Weather{"unit": "f"}<|im_end|>'
            + "".join(f"<|im_start|>tool:{item.call_id}Rain<|im_end|>" for item in calls)
            + "<|im_start|>assistant:"
        )


@pytest.mark.parametrize("tokens", [1, 4, 12, 55, 59])
def test_an_answer_that_was_cut_off_can_be_sent_back(http, engine, tokens):
    whole, events = both_ways(http, engine, ROUND, tools=[TOOL], max_output_tokens=tokens)
    assert (events[-1]["type"], whole["output"][-1]["status"]) == ("response.incomplete", "incomplete")
    again = {"input": [*HI, *whole["output"], *HI], "max_output_tokens": 1}
    assert http.post("/v1/responses", json=again).status_code == 200


@pytest.mark.parametrize("script", ["", THOUGHT])
def test_a_silent_model_still_gives_a_message(http, engine, script):
    assert both_ways(http, engine, script)[0]["output"][-1]["content"][0]["text"] == ""


def test_a_reference_to_reasoning_is_left_out_and_one_to_text_is_refused(http, engine):
    thought, message = both_ways(http, engine, f"{THOUGHT}Yes.")[0]["output"]
    for item, status in (thought, 200), (message, 400):
        body = {"input": [*HI, {"type": "item_reference", "id": item["id"]}], "max_output_tokens": 1}
        assert http.post("/v1/responses", json=body).status_code == status


def test_custom_and_namespaced_tools(http, engine, prompts):
    shell = {"type": "custom", "name": "shell"}
    tools = [shell, {"type": "namespace", "name": "sky", "description": "Outdoors.", "tools": [TOOL]}]
    script = call("shell", input='ls "a"\n') + "\n" + call("sky__Weather", unit="c")
    custom, nested = both_ways(http, engine, script, tools=tools)[0]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", 'ls "a"\n')
    assert (nested["name"], nested["namespace"]) == ("Weather", "sky")
    result = {"type": "custom_tool_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "b"}]}
    http.post("/v1/responses", json={"input": [*HI, custom, nested, result], "max_output_tokens": 1})
    assert "Outdoors." in prompts[0]
    assert (
        r"""shell{"input": "ls \"a\"\n"}<tool_call>sky__Weather{"unit": "c"}<|im_end|><|im_start|>tool:1b"""
        in prompts[-1]
    )


def test_tool_choice_holds_the_model_to_some_tools_but_shows_it_all(http, client, engine, prompts):
    for choice in CLOCK, {"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}:
        fields = {"tools": [TOOL, CLOCK], "tool_choice": choice, "parallel_tool_calls": False}
        (item,) = both_ways(http, engine, call("Weather", unit="c"), **fields)[0]["output"]
        assert item["name"] == "Clock" and "Weather" in prompts[-1]
    tools = [{"type": "function", "function": {"name": name}} for name in ("Clock", "Weather")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    for script, names in ("No.", []), (call("Weather"), ["Clock"]):
        with saying(engine, script):
            raw = client.chat.completions.with_raw_response.create(
                model="A", messages=HI, tools=tools, tool_choice=choice, parallel_tool_calls=False, seed=0
            )
        message = raw.http_response.json()["choices"][0]["message"]
        assert [made["function"]["name"] for made in message.get("tool_calls", [])] == names
        assert message["refusal"] is None


def test_system_messages_join_and_effort_reaches_the_template(client, prompts):
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "D"}]}, *HI]
    client.responses.create(model="A", instructions="S", input=items, reasoning={"effort": "none"}, max_output_tokens=1)
    assert prompts == [
        "<|im_start|>system:S\n\nD<|im_end|><|im_start|>user:Hi<|im_end|><|im_start|>assistant:<think></think>\n"
    ]


def test_an_image_is_that_of_chat(seeing_http):
    def ask(data):
        url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
        content = [{"type": "input_image", "image_url": url, "detail": "low"}, {"type": "input_text", "text": "?"}]
        body = {"input": [{"role": "user", "content": content}], "instructions": "S"}
        return seeing_http.post("/v1/responses", json=body | settings).json()

    settings, data = {"model": "A", "temperature": 0, "max_tokens": 6}, encoded(picture(1))
    messages = [{"role": "system", "content": "S"}, *says(data, "?")]
    messages[1]["content"][0]["image_url"]["detail"] = "low"
    chat = seeing_http.post("/v1/chat/completions", json={"messages": messages} | settings).json()
    reply = ask(data)
    assert reply["output"][0]["content"][0]["text"] == chat["choices"][0]["message"]["content"]
    assert reply["usage"]["input_tokens_details"]["cached_tokens"] == chat["usage"]["prompt_tokens"] - 1
    error = ask(data[:500])["error"]
    assert error["param"] == "input.0.content.0" and error["message"].startswith("The image at input.0.content.0 ")


BAD_CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{]"}
NAMESPACE = {"type": "namespace", "name": "n", "tools": [CLOCK] * 200}


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp-1"}, "previous_response_id", "not stored"),
        ({"conversation": {"id": "1"}}, "conversation", "not stored"),
        ({"background": True}, "background", "not stored"),
        ({"input": [*HI, {"type": "item_reference", "id": "1"}]}, "input.1", "store: false"),
        ({"input": [{"type": "computer_call"}]}, "input.0", "function_call_output"),
        ({"input": [{"type": "function_call", "name": "f", "arguments": ""}]}, "input.0.call_id", "required"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0.content.0", "input_image"),
        ({"input": [*HI, *HI, BAD_CALL]}, "input.2.arguments", "input.2.arguments is not JSON"),
        ({"input": "x" * 3000}, "input", "maximum context length"),
        ({"max_output_tokens": 3000}, "max_output_tokens", "max_output_tokens leaves no room"),
        ({"tools": [{"type": "web_search"}]}, "tools.0", "function, custom, namespace"),
        ({"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]}, "tools.0.format", "text"),
        ({"tools": [NAMESPACE] * 2}, "tools", "more than 256"),
        ({"tools": [TOOL], "tool_choice": {"type": "allowed_tools", "tools": [CLOCK]}}, None, "not among the tools"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "'auto' or 'required'"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", "x"),
        ({"text": {"verbosity": "low"}}, "text.verbosity", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "log-probabilities"),
        ({"n": 2}, None, "only in /v1/chat/completions"),
    ],
)
def test_bad_requests_get_a_400_in_their_own_terms(http, fields, param, cause):
    response = http.post("/v1/responses", json={"input": "Hi", "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert cause in error["message"]


@pytest.mark.parametrize("steps", [0, 3])
def test_an_error_within_a_stream(http, client, engine, steps):
    body = {"model": "A", "input": "Hi", "stream": True}
    with held(engine) as gate, http.stream("POST", "/v1/responses", json=body) as response:
        gate.allow(steps)
        interrupt(http)
        first, *_, error, failed = validated(response.read().decode())
    assert (first["type"], error["type"], failed["type"]) == ("response.created", "error", "response.failed")
    assert error["message"] == failed["response"]["error"]["message"] == "The server is shutting down"
    with held(engine), client.responses.create(**body) as stream, pytest.raises(openai.APIError, match="shutting down"):
        interrupt(http)
        list(stream)


@pytest.mark.parametrize(("strict", "status"), [(None, 400), (True, 400), (False, 200)])
def test_only_strict_false_lets_a_keyword_go_unenforced(http, strict, status):
    named = {"name": "set", "schema": {"type": "array", "uniqueItems": True}, "strict": strict}
    chat = {"messages": HI, "max_tokens": 1, "response_format": {"type": "json_schema", "json_schema": named}}
    response = {"input": HI, "max_output_tokens": 1, "text": {"format": {"type": "json_schema", **named}}}
    assert http.post("/v1/chat/completions", json=chat).status_code == status
    assert http.post("/v1/responses", json=response).status_code == status
