"""The HTTP server, over real sockets and through OpenAI's own client."""

import gc
import json
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from polyrank import ConfigError
from polyrank.multimodal.image_decoding import as_seen
from polyrank.server import http as http_module
from polyrank.server.app import bind
from tests.support.engines import Gate, checked_engine, eventually, is_idle
from tests.support.failures import STEP_FAILED
from tests.support.internals import (
    runner_of,
    unread_messages,
)
from tests.support.oracle import TOLERANCE
from tests.support.pictures import encoded, picture, says
from tests.support.serving import serving

HELLO = [{"role": "user", "content": "Hello"}]
RAW = {"ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as client:
        yield client


def openai_client(http):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def client(http):
    with openai_client(http) as client:
        yield client


def test_chat_equals_peft(client, engine, lm):
    reply = client.chat.completions.create(
        model="A", messages=HELLO, temperature=0, max_completion_tokens=6, logprobs=True, top_logprobs=2, extra_body=RAW
    )
    (choice,) = reply.choices
    expected = lm.logprobs("A", reply.prompt_token_ids, choice.token_ids)
    assert reply.prompt_token_ids == lm.processor.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert choice.token_ids == expected.argmax(1).tolist()
    assert choice.message.content == lm.processor.decode(choice.token_ids, skip_special_tokens=True)
    for entry, row in zip(choice.logprobs.content, expected, strict=True):
        reported = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
        assert reported == pytest.approx([row.max().item(), *row.topk(2).values.tolist()], abs=TOLERANCE)
    assert (reply.model, choice.message.role, choice.finish_reason) == ("A", "assistant", "length")
    assert reply.adapters == [{"name": "A", "version": 1, "digest": engine.adapter("A").digest}]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(reply.prompt_token_ids), 6)


def test_a_streamed_chat_is_the_whole_one_in_pieces(client):
    request = {"model": "B", "messages": HELLO, "n": 2, "seed": 3, "max_tokens": 60, "logprobs": True}
    whole = client.chat.completions.create(**request, extra_body=RAW)
    options = {"stream": True, "stream_options": {"include_usage": True}, "extra_body": RAW}
    *chunks, last = client.chat.completions.create(**request, **options)
    for choice in whole.choices:
        deltas = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content for each in deltas) == choice.message.content
        assert [token for each in deltas for token in each.token_ids] == choice.token_ids
        entries = [entry for each in deltas for entry in each.logprobs.content]
        assert [entry.bytes for entry in entries] == [entry.bytes for entry in choice.logprobs.content]
        assert [each.delta.role for each in deltas] == ["assistant", *[None] * (len(deltas) - 1)]
        assert [each.finish_reason for each in deltas] == [*[None] * (len(deltas) - 1), "length"]
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids
    assert (last.choices, last.usage.completion_tokens) == ([], 120)
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_completions_of_several_prompts(client, lm):
    request = {"model": "base:C", "prompt": ["ab", "cde"], "n": 2, "temperature": 0, "logprobs": 1, "extra_body": RAW}
    whole = client.completions.create(**request)
    chunks = [choice for chunk in client.completions.create(**request, stream=True) for choice in chunk.choices]
    assert [choice.prompt_token_ids for choice in whole.choices] == [list(b"ab")] * 2 + [list(b"cde")] * 2
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 4 * 16)
    for index, choice in enumerate(whole.choices):
        expected = lm.logprobs("C", choice.prompt_token_ids, choice.token_ids).amax(1).tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=TOLERANCE)
        assert "".join(each.text for each in chunks if each.index == index) == choice.text


def test_stop_bias_and_sglang_s_selector(client):
    request = {"model": "base", "prompt": [1, 2], "logit_bias": {"65": 100}, "extra_body": {"lora_path": "D"}}
    reply = client.completions.create(**request, max_tokens=3, logprobs=0)
    assert (reply.choices[0].text, reply.choices[0].logprobs.text_offset) == ("AAA", [0, 1, 2])
    assert reply.adapters[0]["name"] == "D"
    assert client.completions.create(**request, stop=["AA"]).choices[0].finish_reason == "stop"


def test_a_reply_can_be_sent_back_with_the_fields_that_clients_add(client):
    reply = client.chat.completions.create(model="A", messages=HELLO, max_tokens=2, logit_bias={"65": 100})
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "S"}]},
        reply.choices[0].message.model_dump(),
    ]
    neutral = {"tools": [], "response_format": {"type": "text"}, "stop": None, "user": "someone", "store": False}
    reply = client.chat.completions.create(model="A", messages=messages, max_tokens=1, extra_body=RAW, **neutral)
    assert reply.prompt_token_ids[:23] == [256, *b"system\nS", 257, 256, *b"assistant\nAA"]


def test_models(client):
    assert {card.id: card.parent for card in client.models.list()} == {"base": None, **dict.fromkeys("ABCD", "base")}
    assert client.models.retrieve("A").parent == "base"
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(model="nobody", messages=HELLO, stream=True)
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [320]}, "prompt"),
        ("completions", {"prompt": [-1]}, "prompt"),
        ("completions", {"prompt": [2**70]}, "prompt"),
        ("completions", {"prompt": [1.5]}, "prompt.0"),
        ("completions", {"prompt": None}, "prompt"),
        ("completions", {"prompt": ["x"] * 9, "n": 128}, "prompt"),
        ("completions", {"temperature": -1}, "temperature"),
        ("completions", {"temperature": float("nan")}, "temperature"),
        ("completions", {"top_p": 1.5}, "top_p"),
        ("completions", {"max_tokens": 0}, "max_tokens"),
        ("completions", {"max_tokens": 10**30}, "max_tokens"),
        ("completions", {"min_tokens": 600}, "max_tokens"),
        ("completions", {"logprobs": 21}, "logprobs"),
        ("completions", {"logit_bias": {"320": 1}}, "logit_bias"),
        ("completions", {"logit_bias": dict.fromkeys(range(1025), 999)}, None),
        ("completions", {"stop_token_ids": [320]}, "stop_token_ids"),
        ("completions", {"stop": [""]}, "stop.0"),
        ("completions", {"suffix": "x"}, "suffix"),
        ("completions", {"model": "A", "lora_path": "B"}, "lora_path"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "user"}]}, "messages.0.content"),
        ("chat/completions", {"messages": [{"role": "wizard", "content": "x"}]}, "messages.0.role"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": []}]}]}, "messages.0.content.0"),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, "response_format"),
        ("completions", {"guided_regex": "a", "response_format": {"type": "json_object"}}, None),
        ("completions", {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ("completions", {"structured_outputs": {}}, "structured_outputs"),
        ("chat/completions", {"reasoning_effort": "some"}, "reasoning_effort"),
        ("chat/completions", {"tools": [{"type": "function"}]}, "tools.0.function"),
        ("chat/completions", {"adapters": [{"name": "A", "weight": 2}]}, "adapters.0.weight"),
        ("chat/completions", {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ("chat/completions", {"top_logprobs": 2}, None),
    ],
)
def test_bad_requests_get_a_400_that_names_the_field(http, route, fields, param):
    body = ({"prompt": "x"} if route == "completions" else {"messages": HELLO}) | fields
    response = http.post(f"/v1/{route}", content=json.dumps(body))
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["type"]) == (400, param, "invalid_request_error")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"prompt": "\\ud800"}'], ids=range(6))
def test_bad_json(http, body):
    assert http.post("/v1/completions", content=body).status_code == 400


def test_other_errors_have_the_same_form(http, monkeypatch):
    monkeypatch.setattr(http_module, "MAX_BODY_BYTES", 99)
    responses = [
        http.get("/nowhere"),
        http.get("/v1/completions"),
        http.post("/v1/completions", content=b" " * 100),
        http.post("/v1/completions", content=iter([b" " * 60] * 2)),
        http.put("/admin/adapters/x", headers={"content-type": "multipart/form-data; boundary=x"}),
    ]
    assert [response.status_code for response in responses] == [404, 405, 413, 413, 400]
    assert all(response.json()["error"].keys() == {"message", "type", "param", "code"} for response in responses)


def test_admin_routes(http, lm):
    def put(source, **fields):
        return http.put("/admin/adapters/team/x", json={"source": str(source), **fields})

    created, replaced = put(lm.adapters["A"]), put(lm.adapters["B"])
    assert [(each.status_code, each.json()["version"]) for each in (created, replaced)] == [(201, 1), (200, 2)]
    assert [put(lm.source).status_code, put(lm.adapters["A"], tenant="t").status_code] == [400, 404]
    history = [created.json() | {"current": False, "serving": False}, replaced.json()]
    tier = http.get("/admin/adapters/B").json()["tier"]  # the same weights
    details = {"versions": history, "tier": tier, "rollback_target": 1}
    assert http.get("/admin/adapters/team/x").json() == replaced.json() | details
    assert replaced.json()["digest"] == http.get("/admin/adapters/B").json()["digest"] != created.json()["digest"]
    pages = [http.get("/admin/adapters", params={"limit": 3, "after": after}).json() for after in ("", "C")]
    assert [[each["name"] for each in page["data"]] for page in pages] == [["A", "B", "C"], ["D", "team/x"]]
    assert [page["has_more"] for page in pages] == [True, False]
    assert [http.delete("/admin/adapters/team/x").status_code for _ in range(2)] == [200, 404]


@pytest.mark.parametrize("prefix", ["/v1", ""])
def test_vllm_s_and_sglang_s_routes(http, lm, prefix):
    def post(action, **fields):
        return http.post(f"{prefix}/{action}_lora_adapter", json={"lora_name": "x", **fields})

    path = str(lm.adapters["A"])
    responses = [post("load", lora_path=path), post("load", lora_path=path)]
    responses += [post("load", lora_path=path, load_inplace=True), post("unload"), post("unload")]
    assert [response.status_code for response in responses] == [200, 400, 200, 200, 404]
    if not prefix:
        assert [response.json()["success"] for response in responses] == [True, False, True, True, False]
        assert responses[0].json()["loaded_adapters"]["x"] == path


def test_a_bad_load_during_a_stream_leaves_it_intact(http, client, engine, lm, tmp_path):
    """vllm#3310"""
    weights = shutil.copytree(lm.adapters["B"], tmp_path / "x") / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:999])
    with Gate(engine) as gate:
        stream = client.completions.create(model="A", prompt=[7], temperature=0, stream=True, extra_body=RAW)
        gate.allow(3)
        response = http.put("/admin/adapters/A", json={"source": str(weights.parent)})
    assert (response.status_code, "truncated" in response.text) == (400, True)
    tokens = [token for chunk in stream for token in chunk.choices[0].token_ids]
    assert tokens == lm.logprobs("A", [7], tokens).argmax(1).tolist()


def test_metrics(http):
    def read():
        families = text_string_to_metric_families(http.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    before = read()
    http.post("/v1/completions", json={"prompt": "abc", "max_tokens": 5, "ignore_eos": True})
    after = read()
    counters = "polyrank_prompt_tokens_total", "polyrank_generated_tokens_total"
    assert [after[name] - before[name] for name in counters] == [3, 5]
    assert {"polyrank_encoder_runs_total", "polyrank_requests_waiting", "vllm:kv_cache_usage_perc"} <= after.keys()


def test_an_open_server_stays_on_loopback():
    with pytest.raises(ConfigError, match="--allow-unauthenticated"):
        bind("0.0.0.0", 0, loopback_only=True)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("stage", "steps"), [("queued", 0), ("prefill", 2), ("decode", 20)])
def test_a_disconnect_frees_the_request(start, lm, stream, stage, steps, request):
    """vllm#10087. Nothing may wait for the collector of cycles."""
    gc.disable()
    request.addfinalizer(gc.enable)
    engine = start(lm, max_num_batched_tokens=8)
    body = json.dumps({"model": "A", "prompt": [5] * 90, "max_tokens": 400, "ignore_eos": True, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer k\r\nContent-Length: {len(body)}\r\n\r\n"
    with serving(engine, api="k") as http, ThreadPoolExecutor() as pool:
        with Gate(engine) as gate:
            if stage == "queued":
                pool.submit(engine.generate, "x", max_tokens=1)
                eventually(lambda: gate.steps)
            with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
                connection.sendall((head + body).encode())
                gate.allow(steps)
                eventually(lambda: len(gate.steps) > steps and unread_messages(engine) == (stage == "queued"))
            eventually(lambda: unread_messages(engine) > (stage == "queued"))
        engine.remove_adapter("A")
        eventually(lambda: is_idle(engine) and engine.stats().adapters_on_device == 0)
        assert engine.stats().generated_tokens <= max(1, steps - 10)


@pytest.mark.expects_failure(STEP_FAILED)
def test_a_failure_is_an_error_and_a_dead_engine_is_unhealthy(start, lm):
    engine = start(lm)
    runner_of(engine).launch = None
    with serving(engine) as http, openai_client(http) as client:
        with pytest.raises(openai.InternalServerError):
            client.completions.create(model="A", prompt="x")
        with pytest.raises(openai.APIError, match="failed on this request"):
            list(client.completions.create(model="A", prompt="x", stream=True))
        assert http.get("/health").status_code == 200
        assert "\npolyrank_failed_steps_total 2.0\n" in http.get("/metrics").text
        engine.close()
        assert [http.get(path).status_code for path in ("/health", "/live")] == [503, 200]


def test_pictures(start, vlm):
    tokens, pixels = vlm.inputs(says(picture(1), "?"))
    with serving(start(vlm)) as http, openai_client(http) as client:
        with pytest.raises(openai.BadRequestError, match="truncated"):
            client.chat.completions.create(model="A", messages=says(encoded(picture(1))[:500]))
        reply = client.chat.completions.create(
            model="A", messages=says(encoded(picture(1)), "?"), temperature=0, max_tokens=5, extra_body=RAW
        )
    answer = reply.choices[0].token_ids
    assert (reply.prompt_token_ids, answer) == (tokens, vlm.logprobs("A", tokens, answer, pixels).argmax(1).tolist())


def test_damaged_oversized_and_surplus_pictures_are_named(start, vlm):
    """vllm#8954"""
    good = encoded(picture(1))
    with serving(start(vlm, limit_mm_per_prompt={"image": 2})) as http:
        for items, cause in [
            ([good[: len(good) // 2]], "truncated"),
            ([good + bytes(32 << 20)], "larger than the limit of 33,554,432 bytes"),
            ([encoded(Image.new("1", (9000, 8000)))], "64,000,000 pixels"),
            ([good, good], "one too many"),
        ]:
            reply = http.post("/v1/chat/completions", json={"messages": says(good, *items), "max_tokens": 1})
            error, path = reply.json()["error"], f"messages.0.content.{len(items)}"
            assert (reply.status_code, error["param"]) == (400, path)
            assert re.match(f"The image at {path} .*{cause}", error["message"])
        assert http.post("/v1/chat/completions", json={"messages": says(good), "max_tokens": 1}).status_code == 200


def test_a_chat_with_media_has_a_body_limit_of_its_own(start, vlm, monkeypatch):
    monkeypatch.setattr(http_module, "MAX_BODY_BYTES", 99)
    monkeypatch.setattr(http_module, "MAX_MEDIA_BODY_BYTES", 20000)
    with serving(start(vlm)) as http:
        for count, status in (1, 200), (9, 413):
            body = {"messages": says(*[encoded(picture(1))] * count), "max_tokens": 1}
            assert http.post("/v1/chat/completions", json=body).status_code == status


def test_streams_and_health_go_on_while_a_large_photo_is_decoded(start, vlm, monkeypatch):
    """vllm#9238"""
    decoding, release = threading.Event(), threading.Event()
    monkeypatch.setattr(
        "polyrank.multimodal.image_decoding.as_seen", lambda data: (decoding.set(), release.wait(60), as_seen(data))[2]
    )
    body = {"messages": says(encoded(picture(1, (4000, 3000)), "JPEG")), "max_tokens": 1}
    with serving(start(vlm)) as http, openai_client(http) as client, ThreadPoolExecutor() as pool:
        photo = pool.submit(http.post, "/v1/chat/completions", json=body)
        eventually(decoding.is_set)
        stream = client.completions.create(model="A", prompt="Hi", max_tokens=9, stream=True, extra_body=RAW)
        assert sum(len(chunk.choices[0].token_ids) for chunk in stream) == 9
        assert http.get("/health").is_success
        assert not photo.done()
        release.set()
        assert photo.result().status_code == 200
