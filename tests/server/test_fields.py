"""Unknown fields, unknown routes, several served names, and the checks that every inference route gets."""

import re

import pytest

from polyrank import AdapterError
from polyrank.server.routes.anthropic.bodies import MessagesBody
from polyrank.server.routes.pooling import BODIES
from polyrank.server.routes.responses.bodies import ResponsesBody
from polyrank.server.routes.transcriptions import TranscriptionBody
from polyrank.server.schemas import ChatBody, CompletionBody, TokenizeBody
from tests.support.engines import checked_engine
from tests.support.paths import ROOT
from tests.support.route_checks import check_route, openai_error
from tests.support.serving import serving

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "time"}}
KEY = {"authorization": "Bearer k"}


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm, served_model_name=["base", "llama", "llama:8b"]) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, api="k", admin="boss") as client:
        client.headers.update(KEY)
        yield client


def test_openai_s_routes(engine, lm):
    adapter = lm.adapters["A"]
    check_route(engine, adapter, "/v1/chat/completions", CHAT, [{"messages": []}, {"n": 0}])
    check_route(engine, adapter, "/v1/completions", {"prompt": "x", "max_tokens": 2}, [{"suffix": "x"}])
    check_route(engine, adapter, "/tokenize", {"prompt": "x"}, [{"prompt": 1}], runs=False)


@pytest.mark.parametrize("stream", [False, True])
def test_unknown_fields_are_named_and_change_nothing(http, stream):
    def ask(extra):
        call = {"id": "1", "function": {"name": "time", "arguments": "{}", **extra}}
        parts = [{"type": "text", "text": "Hi", **extra}]
        messages = [{"role": "user", "content": parts, **extra}, {"role": "assistant", "tool_calls": [call], **extra}]
        tool = {**TOOL, "function": TOOL["function"] | extra, **extra}
        body = {"messages": messages, "tools": [tool], **extra}
        reply = http.post("/v1/chat/completions", json=CHAT | body | {"stream": stream})
        assert reply.status_code == 200
        return reply.headers.get("x-polyrank-ignored"), http.post("/tokenize", json=body).json()["tokens"]

    nothing, expected = ask({"odd": None})
    assert nothing is None
    names = "odd, messages.odd, messages.content.odd, messages.tool_calls.function.odd, tools.odd, tools.function.odd"
    assert ask({"odd": {"a": 1}}) == (names, expected)


def test_the_header_is_safe_and_short_whatever_the_names(http):
    def header(names):
        return http.post("/v1/chat/completions", json=CHAT | dict.fromkeys(names, 1)).headers["x-polyrank-ignored"]

    assert header(["a\r\nb: c", "é,", "", "model_config"]) == 'a%0D%0Ab%3A%20c, %C3%A9%2C, "", model_config'
    long = header([f"{number}{'€' * 999}" for number in range(1000)])
    assert len(long) < 2000 and long.endswith(", ...")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"functions": [{"name": "time"}]}, "functions"),
        ({"adapter_id": "A"}, "adapter_id"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "time"}}]}, "messages.0.function_call"),
        ({"structured_outputs": {"regex": "a", "odd": 1}}, "structured_outputs.odd"),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused(http, fields, param):
    reply = http.post("/v1/chat/completions", json=CHAT | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_a_text_model_does_not_transcribe(http):
    reply = http.post("/v1/audio/transcriptions", files={"file": b"RIFF"})
    assert reply.status_code == 400 and "takes no audio" in openai_error(reply)


def test_strict_fields(engine):
    with serving(engine, strict_fields=True) as http:
        assert http.post("/v1/chat/completions", json=CHAT | {"best_of": 1, "odd": None}).status_code == 200
        reply = http.post("/v1/chat/completions", json=CHAT | {"tools": [TOOL | {"odd": 1}]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "tools.0.odd")


@pytest.mark.parametrize("path", ["/v1/nothing", "/v1/completions/more"])
def test_an_unknown_route_lists_those_that_the_key_may_call(http, path):
    tenant, admin = (http.post(path, headers={"authorization": f"Bearer {key}"}) for key in ("k", "boss"))
    assert (tenant.status_code, admin.status_code) == (404, 404)
    assert "POST /v1/chat/completions" in openai_error(tenant) and "/admin" not in openai_error(tenant)
    assert "GET /admin/tenants" in openai_error(admin)
    assert http.get("/admin/tenants").status_code == 403
    assert http.post(path, headers={"authorization": "Bearer wrong"}).status_code == 401


def test_the_base_has_several_names(http, engine, lm):
    def ask(**fields):
        reply = http.post("/v1/chat/completions", json=CHAT | fields).json()
        return reply["model"], [adapter["name"] for adapter in reply["adapters"]]

    assert ask(model="llama") == ask(model="llama:8b") == ("base", [])
    assert ask(model="llama:A")[1] == ask(model="llama:8b:A")[1] == ask(model="llama", lora_path="A")[1] == ["A"]
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["base", "llama", "llama:8b", *"ABCD"]
    assert http.get("/v1/models/llama").json()["parent"] is None
    assert not engine.generate("x", adapter="llama", max_tokens=1).adapters
    for name in "llama", "llama:x":
        with pytest.raises(AdapterError, match="clashes"):
            engine.add_adapter(name, lm.adapters["A"])


def test_the_docs_list_exactly_the_refused_fields():
    listed = (ROOT / "docs" / "migration.md").read_text().partition("### Fields that are refused")[2]
    bodies = ChatBody, CompletionBody, ResponsesBody, MessagesBody, TranscriptionBody, TokenizeBody, *BODIES.values()
    for body in bodies:
        refused = body.refused - body.model_fields.keys()
        assert {name for name in refused if f"`{name}`" not in listed} == set()
    general_rows = listed[listed.index("| Every inference route") : listed.index("| Chat |")]
    assert set(re.findall(r"`(\w+)`", general_rows)) == ChatBody.refused - ChatBody.model_fields.keys()
