"""The engine core in a process of its own. Most tests share one engine, of a model with a vision tower."""

import json
import logging
import os
import re
import signal
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from polyrank import ConfigError, Engine, Request, RequestError, SamplingParams
from polyrank.cli.serve import with_engine_process
from polyrank.core.engine_core import process_client
from polyrank.core.engine_core.channel import Channel, encode
from polyrank.core.scheduler.watchdog import Watchdog
from polyrank.errors import UnavailableError
from polyrank.lora.layout import Layout
from tests.support.engines import eventually, greedy, is_idle, random_prompt
from tests.support.failures import ENGINE_DIED
from tests.support.internals import adapters_kept, core_client_of
from tests.support.oracle import TOLERANCE
from tests.support.pictures import picture, says
from tests.support.restricted import RESTRICTED, check_restricted
from tests.support.serving import serving

SMALL = {"dtype": "float32", "lora_memory_bytes": 8 << 20, "kv_cache_memory_bytes": 2 << 20, "engine_process": "on"}
ENDLESS = {"prompt": "x", "max_tokens": 400, "n": 128, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def engine(vlm):
    with Engine(vlm.source, max_cpu_loras=3, async_scheduling=True, **SMALL) as engine:
        for name, folder in vlm.adapters.items():
            engine.add_adapter(name, folder)
        yield engine
        core_client_of(engine).control("check_invariants").result()


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as client:
        yield client


def test_adapters_and_media_in_one_batch_are_peft_s(engine, vlm):
    """The host has room for three of the five adapters, so some come from the disk."""
    names = [*vlm.adapters, None]
    image = picture(1)
    for cached in False, True:
        for result, name in zip(engine.batch([greedy(says(image), name) for name in names]), names, strict=True):
            vlm.check(result, name, vlm.inputs(says(image))[1])
            assert not cached or result.cached_tokens == len(result.prompt_token_ids) - 1
    stats = engine.stats()
    assert stats.adapter_host_evictions > 0 and stats.encoder_runs == 2 and stats.generated_tokens >= 96


def test_plain_tokens_and_prompt_scores_arrive(engine, vlm):
    prompt = random_prompt(20)
    params = SamplingParams(temperature=0, max_tokens=9, n=2, ignore_eos=True)
    (result,) = engine.batch([Request(prompt=prompt, adapter="A", params=params, prompt_logprobs=True)])
    expected = vlm.logprobs("A", prompt[:1], prompt[1:])[range(19), prompt[1:]]
    assert [token.logprob for token in result.prompt_logprobs] == pytest.approx(expected.tolist(), abs=TOLERANCE)
    for choice in result.choices:
        assert choice.token_ids == vlm.logprobs("A", prompt, choice.token_ids).argmax(1).tolist()
        assert (len(choice.tokens), choice.finish_reason) == (9, "length")


def test_tokens_are_restricted_there(engine, vlm):
    check_restricted(vlm, engine.generate(random_prompt(9), "A", params=RESTRICTED), "A")
    result = engine.generate("x", n=2, bad_words=["a"], structured_outputs={"regex": "[ab]{3}"})
    assert [choice.text for choice in result.choices] == ["bbb", "bbb"]
    with pytest.raises(RequestError, match="no choice for token 2"):
        engine.generate("x", allowed_token_ids=[97], bad_words=["aa"])


def test_grammars_are_compiled_and_followed_there(engine):
    result = engine.generate("x", "B", n=3, temperature=1, structured_outputs={"regex": "[a-f]{5}-[0-9]{3}"})
    assert all(re.fullmatch("[a-f]{5}-[0-9]{3}", choice.text) for choice in result.choices)
    tool = {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}
    result = engine.chat([{"role": "user", "content": "Time?"}], tools=[tool], tool_choice="required", max_tokens=60)
    assert result.choices[0].tool_calls[0].name == "now"
    with pytest.raises(RequestError, match="cannot be followed") as caught:
        engine.generate("x", structured_outputs={"regex": "(?=a)"})
    assert caught.value.param == "structured_outputs"


def test_an_adapter_s_weights_are_in_one_process_and_go_with_it(engine, vlm, monkeypatch):
    packs = []
    pack = Layout.pack

    def noting(*arguments):
        packed = pack(*arguments)
        packs.append(weakref.ref(packed.pages.untyped_storage()))
        return packed

    monkeypatch.setattr(Layout, "pack", noting)
    engine.tenants.put("acme", {})
    adapter = engine.add_adapter("own", vlm.adapters["A"], tenant="acme")
    engine.generate("x", "own", tenant="acme", max_tokens=2)
    assert engine.adapter_tier(adapter) == "device"
    eventually(lambda: packs and not any(storage() for storage in packs))

    assert adapters_kept(engine) == engine.stats().adapters_on_host == 3
    engine.remove_adapter("own", "acme")
    eventually(lambda: engine.adapter_tier(adapter) == "disk")
    eventually(lambda: adapters_kept(engine) == 2)


def test_a_closed_connection_frees_its_request_and_the_metrics_say_so(http, engine):
    before = engine.stats().generated_tokens
    with http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        next(response.iter_lines())
    eventually(lambda: is_idle(engine))
    generated = engine.stats().generated_tokens
    assert 0 < generated - before < 128 * 400
    assert f"polyrank_generated_tokens_total {generated}.0" in http.get("/metrics").text
    assert not core_client_of(engine)._submitted
    assert {each["tier"] for each in http.get("/admin/adapters").json()["data"]} <= {"device", "host", "disk"}


def test_a_control_operation_s_error_comes_back_and_harms_nothing(engine):
    with pytest.raises(TypeError, match="evict_adapter"):
        core_client_of(engine).control("evict_adapter").result()
    assert engine.generate("x", max_tokens=1).completion_tokens == 1


def test_signals_are_left_to_the_front_end(engine):
    for number in signal.SIGTERM, signal.SIGINT:
        os.kill(core_client_of(engine).process.pid, number)
    assert engine.generate("x", max_tokens=1).completion_tokens == 1


def test_an_error_at_start_is_the_one_that_a_thread_raises(lm):
    before = set(psutil.Process().children(recursive=True))
    errors = []
    for mode in "off", "on":
        with pytest.raises(ConfigError) as caught:
            Engine(lm.source, **SMALL | {"engine_process": mode, "kv_cache_memory_bytes": 1})
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
    assert len(set(psutil.Process().children(recursive=True)) - before) <= 2  # the fork server and its tracker


@pytest.mark.expects_failure(ENGINE_DIED)
def test_a_silent_core_is_a_stall_and_a_dead_one_stops_the_server(lm, monkeypatch):
    monkeypatch.setattr(process_client, "_LEAST_SILENCE_SECONDS", 2)
    with Engine(lm.source, stall_seconds=2, **SMALL) as engine, serving(engine) as http, ThreadPoolExecutor() as pool:
        pid = core_client_of(engine).process.pid
        os.kill(pid, signal.SIGSTOP)
        stalled = http.post("/v1/completions", json={"prompt": "x"})
        assert (stalled.status_code, http.get("/health").status_code) == (503, 503)
        assert "silent for over 2 s" in stalled.text
        os.kill(pid, signal.SIGCONT)
        eventually(lambda: engine.healthy)

        answer = pool.submit(http.post, "/v1/completions", json=ENDLESS)
        eventually(lambda: engine.stats().running)
        os.kill(pid, signal.SIGKILL)
        assert "its process ended with the status -9" in answer.result().text
        eventually(lambda: not http.server.servers[0].is_serving())
        with pytest.raises(UnavailableError, match="status -9"):
            engine.generate("x")
        assert engine.lost and engine.stats().kv_pages


def test_ranks_logs_and_the_trace_and_no_orphan(lm, tmp_path, caplog):
    caplog.set_level(logging.INFO, "polyrank")
    options = {"tensor_parallel_size": 2, "device": "cpu", "trace_file": tmp_path / "trace", "trace_steps": 6}
    with Engine(lm.source, **SMALL, **options) as engine:
        assert "is loaded as a native family on cpu, cpu" in caplog.text
        engine.add_adapter("C", lm.adapters["C"])
        for _ in range(2):
            lm.check(engine.batch([greedy(random_prompt(9), "C", 4)])[0], "C")
        eventually(lambda: "The trace is in" in caplog.text)
        events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
        assert {"scheduler", "kernel", "text"} <= {event.get("cat") for event in events}

        client = core_client_of(engine)
        (rank,) = psutil.Process(client.process.pid).children()
        client._stop("The front end is gone")
        client._bulk._channel._socket.shutdown(socket.SHUT_RDWR)  # as the death of this process would
        assert client.process.wait() == 0 and not rank.is_running()


@pytest.mark.parametrize("mode", ["off", "on"])
def test_a_closed_engine_says_so(lm, mode):
    engine = Engine(lm.source, **SMALL | {"engine_process": mode})
    engine.close()
    engine.close()
    for method in engine.stats, engine.suspended_adapters, core_client_of(engine).control("check_invariants").result:
        with pytest.raises(UnavailableError, match="The engine was closed"):
            method()
    assert not engine.lost and (mode == "off" or core_client_of(engine).process.poll() == 0)


def test_a_process_that_was_suspended_does_not_take_that_for_a_stall(monkeypatch):
    monkeypatch.setattr("polyrank.core.scheduler.watchdog.log_stacks", lambda reason: None)
    stalls = []
    watchdog = Watchdog(60, stalls.append)
    watchdog.close()  # the test does the looking
    for _ in range(2):
        watchdog.restart()
        watchdog._started -= 61
        watchdog._look()
        assert not stalls and not watchdog.stalled
    watchdog._look()
    assert stalls == [watchdog.reason] and watchdog.stalled


def test_tensors_keep_their_values_and_send_no_more_than_them():
    values = torch.arange(1000.0).bfloat16()
    tensors = [values.unfold(0, 120, 80), values.view(20, 50).T, values[10:20], values[:0], torch.tensor(True)]
    parts = encode(tensors)
    assert list(map(len, parts[1:])) == [2000, 2000, 20, 0, 1]
    near, far = map(Channel, socket.socketpair())
    near.send(parts)
    for sent, received in zip(tensors, far.receive(), strict=True):
        assert sent.dtype == received.dtype and torch.equal(sent, received)
    near.send([parts[0][:-1]])
    near.close()
    with pytest.raises(EOFError):
        far.receive()
    far.close()


@pytest.mark.parametrize(
    ("given", "cores", "expected"), [({}, 2, "off"), ({}, 8, "on"), ({"engine_process": "off"}, 64, "off")]
)
def test_a_server_splits_where_it_has_the_cores(monkeypatch, given, cores, expected):
    monkeypatch.setattr("polyrank.core.worker.host_limits.usable_cores", lambda: cores)
    assert with_engine_process({"device": "cpu", **given})["engine_process"] == expected
