"""A request's work is bounded, counts against its tenant until it ends, and stops when its client leaves."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

from polyrank import cancellation
from polyrank.core.frontend import sizes
from polyrank.core.frontend.prompt import PromptBuilder
from polyrank.fairness import pacing
from polyrank.server import billing, connections, http, work
from polyrank.server.routes.anthropic.replies import MessageWriter
from polyrank.server.routes.openai.replies import CompletionReply
from polyrank.server.routes.responses.replies import ResponseWriter
from polyrank.structure import constraint
from tests.support.engines import Gate, checked_engine, eventually, is_idle
from tests.support.serving import serving
from tests.support.tenants import ADMIN, ASK, tenant

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
PADDING = {"user": "x" * (1 << 19)}  # makes any body a large one


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm, ["A"]) as engine:
        yield engine


@pytest.fixture(scope="module")
def server(engine):
    with serving(engine, admin="boss") as client:
        yield client


@pytest.fixture
def noisy(server, request):
    return tenant(server, f"noisy-{id(request)}")


@pytest.fixture(scope="module")
def quiet(server):
    return tenant(server, "quiet")


@contextmanager
def connected(server, data=b""):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 12)
        connection.settimeout(60)
        connection.connect((server.base_url.host, server.base_url.port))
        connection.sendall(data)
        yield connection


def raw_request(client, path, body):
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nAuthorization: Bearer {client.key}\r\nContent-Length: {len(content)}\r\n"
    return f"{head}Connection: close\r\n\r\n".encode() + content


def rest_of(connection):
    return connection.makefile("rb").read()


def open_requests(server):
    return server.get("/admin/requests", headers=ADMIN).json()["data"]


def records(client):
    return client.get("/v1/usage/requests").json()["data"]


@pytest.fixture
def small_buffers(monkeypatch):
    """The system would otherwise take megabytes of a stream that nobody reads."""
    connection_made = connections.Connection.connection_made

    def with_small_buffer(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 12)
        transport.set_write_buffer_limits(1 << 12)
        connection_made(self, transport)

    monkeypatch.setattr(connections.Connection, "connection_made", with_small_buffer)
    monkeypatch.setattr(billing, "MOST_UNSENT", 0)


LONG_STREAM = {"prompt": "Hi", "model": "A", "n": 2, "seed": 3, "max_tokens": 500, "ignore_eos": True, "logprobs": 20}
LONG_STREAM |= {"stream": True, "return_token_ids": True}


@pytest.mark.parametrize("ending", ["closed", "timed out", "read"])
def test_an_unread_stream_is_held_back_and_billed_for_what_was_generated(
    engine, server, noisy, small_buffers, monkeypatch, ending
):
    before = engine.stats().generated_tokens
    with ExitStack() as stack:
        with Gate(engine) as gate:
            request = raw_request(noisy, "/v1/completions", LONG_STREAM).replace(b"HTTP/1.1", b"HTTP/1.0")
            connection = stack.enter_context(connected(server, request))
            eventually(lambda: gate.steps)
            while not is_idle(engine):  # step by step, so that the engine cannot outrun the server
                if len(gate.steps) > gate.passed:
                    gate.allow(1)
                    server.get("/health")
        generated = engine.stats().generated_tokens - before
        assert 0 < generated < 200
        eventually(lambda: [request["completion_tokens"] for request in open_requests(server)] == [generated])
        if ending == "read":
            events = [json.loads(line[6:]) for line in rest_of(connection).splitlines() if line.startswith(b"data: {")]
        elif ending == "timed out":
            monkeypatch.setattr(connections, "UNREAD_SECONDS", 0)
            (held,) = (each for each in server.server.server_state.connections if each.flow.write_paused)
            held.loop.call_soon_threadsafe(held.pause_writing)  # which starts its timer again
            eventually(lambda: records(noisy))
    eventually(lambda: records(noisy))
    (record,) = records(noisy)
    assert record["completion_tokens"] == engine.stats().generated_tokens - before
    assert record["outcome"] == ("completed" if ending == "read" else "aborted")
    if ending == "read":
        choices = [choice for event in events for choice in event["choices"]]
        for whole in noisy.post("/v1/completions", json=LONG_STREAM | {"stream": False}).json()["choices"]:
            parts = [choice for choice in choices if choice["index"] == whole["index"]]
            assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
            assert all(len(top) > 1 for part in parts for top in part["logprobs"]["top_logprobs"])


STAGES = {
    "parsing": ("/v1/completions", ASK | PADDING, http, "_validated"),
    "tokenising": ("/v1/chat/completions", CHAT, PromptBuilder, "render"),
    "compiling": ("/v1/completions", ASK | {"guided_regex": "a+"}, constraint.Grammars, "compile"),
    "echoing": ("/v1/completions", ASK | {"echo": True}, CompletionReply, "_echo"),
    "streaming": ("/v1/completions", ASK | {"echo": True, "stream": True}, CompletionReply, "events"),
    "writing": ("/v1/completions", ASK | {"n": 16, "logprobs": 1}, CompletionReply, "whole"),
    "responses": ("/v1/responses", {"input": "Hi", "max_output_tokens": 16} | PADDING, ResponseWriter, "prepare"),
    "messages": ("/v1/messages", CHAT | {"model": "A", "max_tokens": 2} | PADDING, MessageWriter, "whole"),
    "counting": ("/tokenize", {"prompt": "Hi"}, PromptBuilder, "render"),
}


@pytest.mark.parametrize("stage", STAGES)
def test_endless_work_holds_up_nobody_and_counts_until_it_has_stopped(server, noisy, quiet, monkeypatch, stage):
    path, body, owner, name = STAGES[stage]
    original = getattr(owner, name)
    working, told_to_stop, may_stop = (threading.Event() for _ in range(3))

    def endless(*_):
        monkeypatch.setattr(owner, name, original)
        assert cancellation.is_job()
        working.set()
        try:
            while not may_stop.wait(0.001):
                cancellation.checkpoint()
        finally:
            told_to_stop.set()
            may_stop.wait(60)

    monkeypatch.setattr(owner, name, endless)
    try:
        with connected(server, raw_request(noisy, path, body)):
            assert working.wait(60)
            assert quiet.post(path, json=body | ({"max_tokens": 2} if "messages" in body else {})).status_code == 200
            assert server.get("/metrics", headers=ADMIN).status_code == 200
        assert told_to_stop.wait(60)
        eventually(lambda: len(open_requests(server)) == 1)
    finally:
        may_stop.set()
    eventually(lambda: not open_requests(server))


def test_work_past_its_time_limit_is_refused(noisy, monkeypatch):
    monkeypatch.setattr(cancellation, "JOB_SECONDS", -1)
    response = noisy.ask(**PADDING)
    assert response.status_code == 400 and "of processor time" in response.text


def test_a_large_reply_is_sent_in_parts_and_agrees_with_a_small_one(noisy):
    body = {"prompt": list(range(200)), "echo": True, "logprobs": 20, "max_tokens": 1}
    small, large = noisy.ask(**body), noisy.ask(**body, n=6, **PADDING)
    assert "content-length" in small.headers and large.headers["transfer-encoding"] == "chunked"
    assert [choice["index"] for choice in large.json()["choices"]] == list(range(6))
    for choice in large.json()["choices"]:
        assert choice["logprobs"]["tokens"] == small.json()["choices"][0]["logprobs"]["tokens"]
        assert choice["text"] == small.json()["choices"][0]["text"]


def test_a_large_grammar_is_tried_under_a_time_limit(noisy, monkeypatch):
    def ask(count):
        properties = {f"property{number}": {"type": "string"} for number in range(count)}
        return noisy.ask(guided_json={"type": "object", "properties": properties, "required": list(properties)})

    assert ask(400).json()["choices"][0]["text"].startswith("{")
    monkeypatch.setattr(constraint, "TRIAL_SECONDS", 1e-6)
    assert ask(400).status_code == 200  # it has been tried
    assert "of processor time" in ask(4000).json()["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/v1/chat/completions", CHAT | {"chat_template_kwargs": {"a": [0] * 300_000}}, "chat_template_kwargs"),
        (
            "/v1/completions",
            ASK | {"guided_json": {"enum": ["x" * sizes.MOST_SETTING_CHARACTERS]}},
            "structured_outputs",
        ),
        ("/v1/responses", {"input": "Hi", "metadata": {"a": "x" * sizes.MOST_SETTING_CHARACTERS}}, "metadata"),
    ],
)
def test_settings_that_go_whole_to_native_code_are_limited(noisy, path, body, field):
    error = noisy.post(path, json=body).json()["error"]
    assert error["param"] == field and "4,194,304 characters" in error["message"]


def test_a_tenant_s_open_bodies_have_a_budget(engine, server, noisy, quiet, monkeypatch):
    monkeypatch.setattr(work, "MOST_OPEN_BODY_BYTES", 3 << 18)
    with Gate(engine) as gate, connected(server, raw_request(noisy, "/v1/completions", ASK | PADDING)):
        eventually(lambda: gate.steps)
        assert noisy.ask(**PADDING).status_code == 429
        assert quiet.post("/tokenize", json={"prompt": "Hi"} | PADDING).status_code == 200
    eventually(lambda: not open_requests(server))
    assert noisy.ask(**PADDING).status_code == 200


def test_silent_clients_are_dropped(server, noisy, monkeypatch):
    monkeypatch.setattr(connections, "BODY_SECONDS", 0.05)
    with connected(server, raw_request(noisy, "/v1/completions", ASK)[:-1]) as stalled:
        assert rest_of(stalled).startswith(b"HTTP/1.1 408")
    with connected(server, b"GET /health HTTP/1.1\r\nX: " + b"x" * connections.MAX_HEAD_BYTES) as endless:
        assert b"headers are larger" in rest_of(endless)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.05)
    with connected(server, b"GET /health HTTP/1.1\r\n\r\nGET /hea") as halting:
        assert rest_of(halting).count(b"HTTP/1.1 200") == 1
    monkeypatch.setattr(connections, "FIRST_HEAD_SECONDS", 0.05)
    with connected(server) as silent:
        assert rest_of(silent) == b""


def test_at_the_limit_of_connections_the_largest_group_gives_way(engine, monkeypatch):
    monkeypatch.setattr(connections, "most_connections", lambda: 6)
    with serving(engine, admin="boss") as server, ExitStack() as stack:
        hog = tenant(server, "hog")
        held = server.server.server_state.connections
        stalled = []
        for count in range(1, 6):
            stalled.append(stack.enter_context(connected(server, raw_request(hog, "/v1/completions", ASK)[:-1])))
            eventually(lambda count=count: len(open_requests(server)) == count)
        idle = [stack.enter_context(connected(server)) for _ in range(2)]
        assert [rest_of(connection) for connection in stalled[3:]] == [b"", b""]
        assert len(held) == 6
        idle[1].sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert rest_of(idle[1]).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("others", [False, True])
def test_long_work_gets_a_fifth_of_the_time_only_while_others_are_served(monkeypatch, others):
    clock = SimpleNamespace(worked=0.0, slept=0.0)

    def sleep(seconds):
        clock.slept += seconds

    def compute(milliseconds):
        for _ in range(milliseconds):
            clock.worked += 0.001
            cancellation.checkpoint()

    def refuse(milliseconds):
        clock.worked += milliseconds / 1000
        raise ValueError("refused")

    fake = SimpleNamespace(thread_time=lambda: clock.worked, monotonic=lambda: clock.worked + clock.slept, sleep=sleep)
    monkeypatch.setattr(pacing, "time", fake)
    monkeypatch.setattr(cancellation, "time", fake)
    pacers = pacing.Pacers()
    pacers.served = ["one", "other"] if others else ["one"]
    with cancellation.Cancellation().watching():
        pacers.of("one").run(compute, 20)
        assert not clock.slept
        pacers.of("one").run(compute, 3000)
        for _ in range(100):
            with pytest.raises(ValueError, match="refused"):
                pacers.of("one").run(refuse, 20)
        with pytest.raises(ValueError, match="refused"):
            pacers.of("one").run(refuse, 150)  # with no checkpoint, so later work makes up for it
        pacers.of("one").run(compute, 20)
        paced = clock.worked
        compute(500)  # the rest of a job is not paced
    assert clock.slept == pytest.approx(4 * paced * others, rel=0.01)
