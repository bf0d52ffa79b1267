"""What a training loop asks of a server: token ids with log-probabilities, pauses, and the device's memory."""

import ctypes
import json
import mmap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from polyrank import Engine, RequestError
from polyrank.server import schemas
from polyrank.server.routes import training
from tests.support.engines import Gate, checked_engine, eventually, greedy, is_idle, random_prompt, together
from tests.support.internals import core_client_of, runner_of, unread_messages
from tests.support.oracle import TOLERANCE
from tests.support.route_checks import check_route
from tests.support.serving import serving
from tests.support.tenants import ADMIN, Client, tenant

GENERATE = "/inference/v1/generate"
PROMPT = random_prompt(40)
ENDLESS = {"max_tokens": 400, "n": 128, "ignore_eos": True}
SMALL = {"dtype": "float32", "lora_memory_bytes": 8 << 20, "max_num_seqs": 4, "max_num_batched_tokens": 11}


@pytest.fixture(scope="module")
def engine(lm):
    with checked_engine(lm, depth=2, **SMALL) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine) as client:
        yield client


@pytest.fixture
def users():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture(autouse=True)
def awake_afterwards(engine, users):
    yield
    engine.wake_up()
    eventually(lambda: is_idle(engine))


def interrupt(engine, users, start, control, steps=12):
    """Starts requests, and has `control` come after that many steps. Returns the futures of both."""
    with Gate(engine) as gate:
        running = users.submit(start)
        gate.allow(steps)
        eventually(lambda: len(gate.steps) > steps)
        earlier = unread_messages(engine)
        controlling = users.submit(control)
        eventually(lambda: unread_messages(engine) >= earlier + 2)
    return running, controlling


def check_scores(lm, adapter, prompt, positions, alternatives):
    expected = lm.logprobs(adapter, prompt[:1], prompt[1:])
    assert positions[0] is None
    for token, entries, row in zip(prompt[1:], positions[1:], expected, strict=True):
        assert set(map(int, entries)) == {token, *row.topk(alternatives).indices.tolist()}
        for other, entry in entries.items():
            value = row[int(other)]
            assert entry["logprob"] == pytest.approx(value.item(), abs=TOLERANCE)
            assert (row > value + 1e-4).sum() < entry["rank"] <= (row > value - 1e-4).sum()


def test_generate_gives_peft_s_log_probabilities_whole_and_streamed(http, lm):
    params = {"n": 2, "max_tokens": 6, "temperature": 1, "seed": 3, "logprobs": 2, "ignore_eos": True, "output_kind": 2}
    body = {"model": "A", "token_ids": PROMPT, "sampling_params": params, "request_id": "mine", "features": None}
    response = http.post(GENERATE, json=body)
    reply = response.json()
    assert "x-polyrank-ignored" not in response.headers
    assert (reply["request_id"], reply["usage"]["completion_tokens"]) == ("mine", 12)
    for choice in reply["choices"]:
        rows = lm.logprobs("A", PROMPT, choice["token_ids"])
        for token, entry, row in zip(choice["token_ids"], choice["logprobs"]["content"], rows, strict=True):
            candidates = list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
            assert (entry["token_id"], entry["token"]) == (token, f"token_id:{token}")
            assert [top["token_id"] for top in entry["top_logprobs"]] == candidates
            values = [item["logprob"] for item in (entry, *entry["top_logprobs"])]
            assert values == pytest.approx(row[[token, *candidates]].tolist(), abs=TOLERANCE)

    del params["logprobs"]
    *events, done = http.post(GENERATE, json=body | {"stream": True}).text.strip().split("\n\n")
    assert done == "data: [DONE]"
    deltas = [choice for event in events for choice in json.loads(event.removeprefix("data: "))["choices"]]
    for index, choice in enumerate(reply["choices"]):
        streamed = [token for delta in deltas if delta["index"] == index for token in delta["token_ids"]]
        assert streamed == choice["token_ids"]


def test_generate_has_the_keys_limits_and_usage_of_every_route(engine, lm):
    body = {"token_ids": [5, 6, 7], "sampling_params": {"max_tokens": 4, "ignore_eos": True}}
    bad_params = [{"temperature": -1}, {"logprobs": 21}, {"prompt_logprobs": -1}, {"extra_args": {"x": 1}}, "x"]
    bad = [{"sampling_params": params} for params in bad_params]
    bad += [{"token_ids": ids} for ids in ([], "text", [-1], [10**30], [1.5], [5] * 10**4, None)]
    bad += [{"features": {"mm_hashes": {}}}, {"max_tokens": 5}, {"stream": True, "prompt_logprobs": 1}]
    check_route(engine, lm.adapters["A"], GENERATE, body, bad)


def test_tokens_are_spelt_as_ids_on_request(http):
    fields = {"max_tokens": 3, "return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True}
    (choice,) = http.post("/v1/completions", json=fields | {"prompt": PROMPT, "logprobs": 2}).json()["choices"]
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
    assert all(name.startswith("token_id:") for top in choice["logprobs"]["top_logprobs"] for name in top)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 1}
    (choice,) = http.post("/v1/chat/completions", json=fields | chat).json()["choices"]
    for token, entry in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True):
        assert entry["token"] == f"token_id:{token}"
        assert entry["top_logprobs"][0]["token"].startswith("token_id:")
    for path in "/v1/responses", "/v1/messages":
        body = {"input": "Hi"} if path == "/v1/responses" else {"messages": chat["messages"]}
        response = http.post(path, json=body | {"max_tokens": 1, "prompt_logprobs": 1})
        assert response.status_code == 400 and "prompt_logprobs" in response.text


def test_prompt_logprobs_are_peft_s_on_each_route_cold_and_cached(http, lm):
    """The prompts take several chunks, and each chunk takes several passes through the logits' buffer."""
    fields = {"model": "C", "max_tokens": 1, "prompt_logprobs": 3}
    prompts = [PROMPT, PROMPT[:25]]
    for more in {}, {"echo": True, "logprobs": 1}, {"echo": True, "logprobs": 5}:
        choices = http.post("/v1/completions", json=fields | more | {"prompt": prompts, "n": 2}).json()["choices"]
        assert len(choices) == 4
        for choice in choices:
            check_scores(lm, "C", prompts[choice["index"] // 2], choice["prompt_logprobs"], 3)
            if more:
                sizes = {len(top) for top in choice["logprobs"]["top_logprobs"][1:]}
                assert max(sizes) <= more["logprobs"] + 1 and min(sizes) >= more["logprobs"] - 1
    reply = http.post(GENERATE, json={"token_ids": PROMPT, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0}})
    check_scores(lm, None, PROMPT, reply.json()["prompt_logprobs"], 0)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "return_token_ids": True}
    reply = http.post("/v1/chat/completions", json=fields | chat).json()
    check_scores(lm, "C", reply["prompt_token_ids"], reply["prompt_logprobs"], 3)
    alone = http.post("/v1/completions", json=fields | {"prompt": [5]}).json()
    assert alone["choices"][0]["prompt_logprobs"] == [None]


def test_too_many_prompt_logprobs_are_refused_before_they_are_computed(http, engine):
    assert schemas.MOST_PROMPT_LOGPROBS < 128 * 400 * 21
    before = engine.stats().prompt_tokens
    response = http.post("/v1/completions", json={"prompt": [5] * 400, "n": 128, "prompt_logprobs": 20})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt_logprobs")
    assert engine.stats().prompt_tokens == before


@pytest.mark.parametrize("control", ["/pause?mode=keep&clear_cache=false", "/pause?mode=keep", "/sleep?mode=keep"])
def test_kept_requests_go_on_as_if_nothing_had_happened(http, engine, lm, users, control):
    """One is decoding, and one is in the middle of its scored prompt. Adapters come and go meanwhile."""
    scored = random_prompt(90, 1)
    requests = [greedy(PROMPT[:9], "old", 30), greedy(scored, "C", 3, prompt_logprobs=True, prompt_top_logprobs=1)]
    engine.add_adapter("old", lm.adapters["A"])
    before = engine.stats()
    running, paused = interrupt(engine, users, lambda: together(engine, requests), lambda: http.post(control), steps=5)
    paused.result().raise_for_status()
    stats = engine.stats()
    assert stats.generated_tokens > before.generated_tokens
    assert (stats.running, stats.waiting) == ((2, 0) if "clear_cache" in control else (0, 2))
    assert http.get("/is_paused").json() == {"is_paused": True}
    assert http.get("/is_sleeping").json() == {"is_sleeping": "sleep" in control}
    assert http.get("/health").is_success

    load = {"lora_name": "new", "lora_path": str(lm.adapters["D"]), "load_inplace": True}
    http.post("/v1/load_lora_adapter", json=load).raise_for_status()
    http.post("/v1/unload_lora_adapter", json={"lora_name": "old"}).raise_for_status()
    late = users.submit(engine.batch, [greedy(PROMPT, "new")])
    eventually(lambda: engine.stats().waiting == stats.waiting + 1)
    assert engine.stats().generated_tokens == stats.generated_tokens

    http.post("/wake_up" if "sleep" in control else "/resume").raise_for_status()
    assert http.get("/is_paused").json() == {"is_paused": False}
    decoded, prefilled = running.result()
    assert len(decoded.choices[0].tokens) == 30
    for result, name in (decoded, "A"), (prefilled, "C"), (late.result()[0], "D"):
        lm.check(result, name)
    expected = lm.logprobs("C", scored[:1], scored[1:])[range(89), scored[1:]]
    assert [token.logprob for token in prefilled.prompt_logprobs] == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_a_pause_that_waits_finishes_earlier_requests_and_starts_no_later_one(engine, lm, users):
    requests = [greedy(random_prompt(5, seed), "B", 12) for seed in range(6)]  # more than run at once
    running, paused = interrupt(engine, users, lambda: together(engine, requests), lambda: engine.pause("wait"), 2)
    late = users.submit(engine.batch, [greedy(PROMPT, "B")])
    paused.result()
    for result in running.result():
        lm.check(result, "B")
    eventually(lambda: engine.stats().waiting == 1)
    assert not late.done()
    engine.resume()
    lm.check(late.result()[0], "B")


@pytest.mark.parametrize("path", [GENERATE, "/v1/completions", "/v1/responses"])
def test_an_aborted_request_returns_and_is_billed_what_it_has(http, engine, users, path):
    body = {
        GENERATE: {"token_ids": PROMPT, "sampling_params": ENDLESS},
        "/v1/completions": {"prompt": PROMPT, "return_token_ids": True, **ENDLESS},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 400, "ignore_eos": True},
    }[path]
    running, paused = interrupt(engine, users, lambda: http.post(path, json=body), lambda: http.post("/pause"))
    assert paused.result().json() == {"status": "paused"}
    response = running.result()
    assert is_idle(engine)
    if path == "/v1/responses":  # it has no word for such an end
        assert response.status_code == 503 and "paused" in response.text
        return
    choices = response.json()["choices"]
    assert {choice["finish_reason"] for choice in choices} == {"abort"}
    (record,) = [row for row in http.get("/admin/usage/requests").json()["data"] if row["id"] == response.json()["id"]]
    assert (record["outcome"], record["prompt_tokens"]) == ("aborted", len(PROMPT))
    assert record["completion_tokens"] == sum(len(choice["token_ids"]) for choice in choices) > 0


def test_a_closed_connection_frees_a_request_that_waits_for_a_pause_to_end(http, engine):
    engine.pause()
    with http.stream("POST", GENERATE, json={"token_ids": PROMPT, "stream": True}):
        eventually(lambda: engine.stats().waiting == 1)
    eventually(lambda: is_idle(engine))


def test_the_prefix_cache_is_reset_unless_requests_run(http, engine, users):
    def cached_tokens():
        return engine.batch([greedy(PROMPT, "A", 1)])[0].cached_tokens

    cached_tokens()
    engine.pause("keep", clear_cache=False)
    engine.resume()
    assert cached_tokens() == len(PROMPT) - 1
    loads = engine.stats().adapter_loads
    assert http.post("/reset_prefix_cache").json() == {"success": True}
    assert (cached_tokens(), engine.stats().adapter_loads) == (0, loads)

    start = lambda: engine.batch([greedy(PROMPT, "A", 30)])  # noqa: E731
    interrupt(engine, users, start, lambda: engine.pause("keep", clear_cache=False))[1].result()
    assert http.post("/reset_prefix_cache").json() == {"success": False}
    assert http.post("/reset_prefix_cache?reset_running_requests=true").json() == {"success": True}


def resident_pages(tensor):
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    count = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE
    flags = ctypes.create_string_buffer(count)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(count * mmap.PAGESIZE), flags) == 0
    return sum(flag & 1 for flag in flags.raw)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the engine is on a GPU")
def test_on_a_cpu_sleep_frees_the_pools_and_loses_no_adapter(start, lm):
    """The pool has the only copy of an adapter that has been loaded once."""
    engine = start(lm)
    names = [*lm.adapters, None]
    forward = runner_of(engine).forward
    pools = forward.cache.kv, forward.adapters.values
    for level in 1, 2, None:
        for result, name in zip(engine.batch([greedy(PROMPT, name) for name in names]), names, strict=True):
            assert result.cached_tokens == 0
            lm.check(result, name)
        if level:
            assert all(map(resident_pages, pools))
            engine.sleep(level)
            assert not any(map(resident_pages, pools))
            engine.wake_up(["weights"])
            assert engine.is_sleeping()
            with pytest.raises(RequestError, match="asleep"):
                engine.resume()
            engine.wake_up(["kv_cache"])
            assert not engine.is_sleeping()


def test_an_engine_in_its_own_process_pauses_sleeps_and_scores(lm, users):
    options = {"engine_process": "on", "kv_cache_memory_bytes": 2 << 20, **SMALL}
    with Engine(lm.source, **options) as engine, serving(engine) as http:
        engine.add_adapter("A", lm.adapters["A"])
        endless = {"model": "A", "token_ids": PROMPT, "sampling_params": ENDLESS}
        running = users.submit(http.post, GENERATE, json=endless)
        eventually(lambda: engine.stats().generated_tokens)
        assert http.post("/sleep?level=1").json() == {"status": "asleep"}
        assert running.result().json()["choices"][-1]["finish_reason"] == "abort"
        assert (engine.is_sleeping(), engine.stats().adapters_on_device) == (True, 0)
        assert http.post("/resume").status_code == 400

        load = {"lora_name": "B", "lora_path": str(lm.adapters["B"])}
        http.post("/v1/load_lora_adapter", json=load).raise_for_status()
        body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 2}}
        waiting = {name: users.submit(http.post, GENERATE, json=body | {"model": name}) for name in "AB"}
        eventually(lambda: engine.stats().waiting == 2)
        assert http.post("/wake_up?tags=weights&tags=kv_cache").json() == {"status": "awake"}
        for name, response in waiting.items():
            check_scores(lm, name, PROMPT, response.result().json()["prompt_logprobs"], 2)
        core_client_of(engine).control("check_invariants").result()


def test_only_the_admin_key_controls_the_server(engine):
    with serving(engine, admin="boss", api="user", gateway="gate") as http:
        callers = tenant(http, "guest"), Client(http, "user"), Client(http, "gate", **{"x-polyrank-tenant": "guest"})
        for route in training.ROUTES:
            method = "POST" if "POST" in route.methods else "GET"
            assert http.request(method, route.path).status_code == 401
            assert [caller.request(method, route.path).status_code for caller in callers] == [403] * 3
        http.delete("/admin/tenants/guest", headers=ADMIN).raise_for_status()
        assert not engine.is_paused()
        http.post("/pause?mode=keep", headers=ADMIN).raise_for_status()
        actions = http.get("/admin/audit", headers=ADMIN).json()["data"]
        assert {"mode": "keep", "clear_cache": True} in [row["details"] for row in actions]


def test_bad_settings_change_nothing(http, engine):
    queries = "/pause?mode=x /pause?clear_cache=x /pause?other=1 /sleep?level=3 /sleep?level=x /wake_up?tags=x"
    for path in queries.split():
        assert http.post(path).status_code == 400, path
    assert "query string" in http.post("/pause", json={"mode": "keep"}).text
    assert not engine.is_paused()


def test_a_replica_is_not_paused_alone(engine):
    with serving(engine) as http:
        http.server.config.app.state.is_replica = True
        assert "--replicas" in http.post("/pause").text
        assert not engine.is_paused()


def test_the_server_describes_itself_and_names_the_remedy_for_whole_weights(http, engine):
    config = http.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["lora_config"] == {"max_lora_rank": 512, "max_loras": engine.stats().adapter_slots}
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["model_config"]["logprobs_mode"] == "raw_logprobs"
    for response in http.get("/get_world_size"), http.post("/update_weights", json={"update_info": {}}):
        assert response.status_code == 400
        assert "/v1/load_lora_adapter" in response.json()["error"]["message"]
