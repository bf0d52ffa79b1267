"""A long mixed load, fuzzing, and input far past the limits."""

import asyncio
import gc
import itertools
import json
import random
import socket
import tracemalloc

import aiohttp
import huggingface_hub
import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings

from polyrank import Engine
from polyrank.server import http as limits
from polyrank.server.schemas import MOST_MESSAGES
from tests.support.engines import eventually, is_idle, random_prompt
from tests.support.internals import (
    host_tier_of,
    scheduler_of,
)
from tests.support.pictures import encoded, picture, says
from tests.support.serving import serving
from tests.support.tenants import ADMIN, tenant

BAD = [{"prompt": [999]}, {"max_tokens": 9999}, {"model": "missing"}, {"temperature": "hot"}, {"prompt": []}, {"n": 0}]


def test_a_soak(lm):
    soak(lm, 4000)


def soak(lm, requests):
    """Three tenants, with aborts, bad input, and adapters that are replaced and deleted meanwhile."""
    options = {
        "max_loras": 2,
        "max_cpu_loras": 3,
        "max_lora_versions": 2,
        "kv_cache_memory_bytes": 64 * 8192,
        "max_num_seqs": 8,
    }
    prompts, rng, count = (
        [random_prompt(5 + 9 * seed, seed % 2) for seed in range(5)],
        random.Random(0),
        itertools.count(),
    )
    answers, statuses, memory = set(), set(), []

    async def send(http, headers):
        """Sends one request of a random kind, and returns its response."""
        luck, prompt = rng.random(), rng.randrange(len(prompts))
        body = {"model": rng.choice(["base", "A", "own"]), "prompt": prompts[prompt], "temperature": 0}
        body |= {"max_tokens": 2, "ignore_eos": True, "return_token_ids": True}
        if luck < 0.01:
            files = aiohttp.FormData()
            for path in lm.adapters[rng.choice("BCD")].glob("adapter_*"):
                files.add_field(path.name, path.read_bytes(), filename=path.name)
            response = await http.put("/v1/adapters/own", data=files, headers=headers)
        elif luck < 0.012:
            response = await http.delete("/v1/adapters/own", headers=headers)
        elif luck < 0.04:
            long = body | {"max_tokens": 400, "stream": True}
            response = await http.post("/v1/completions", json=long, headers=headers)
            await response.content.readany()
            response.close()
            return response
        elif luck < 0.14:
            response = await http.post("/v1/completions", json=body | rng.choice(BAD), headers=headers)
            assert 400 <= response.status < 500
        elif (response := await http.post("/v1/completions", json=body, headers=headers)).ok:
            reply = await response.json()
            digest = next((each["digest"] for each in reply["adapters"]), None)
            answers.add((digest, prompt, tuple(reply["choices"][0]["token_ids"])))
        await response.read()
        return response

    async def user(url, clients):
        async with aiohttp.ClientSession(str(url)) as http:  # httpx would take a fifth of the test's time
            while (number := next(count)) < requests:
                if number in (requests * 3 // 10, requests - 1):
                    gc.collect()
                    memory.append(psutil.Process().memory_info().rss)
                response = await send(http, rng.choice(clients).headers)
                statuses.add(response.status)

    async def run(url, clients):
        await asyncio.gather(*(user(url, clients) for _ in range(12)))

    with Engine(lm.source, served_model_name="base", **options) as engine, serving(engine, admin="boss") as http:
        names = {engine.add_adapter("A", lm.adapters[name]).digest: name for name in "BCDA"}
        asyncio.run(run(http.base_url, [tenant(http, name, weight=weight) for weight, name in enumerate("abc", 1)]))
        eventually(lambda: is_idle(engine) and not http.get("/admin/requests", headers=ADMIN).json()["data"])
        scheduler_of(engine).check()
        host_tier_of(engine).residency.check([])
    assert statuses == {200, 201, 400, 404}
    assert len(answers) == 5 * len(prompts)
    for digest, prompt, tokens in answers:
        assert list(tokens) == lm.logprobs(names.get(digest), prompts[prompt], list(tokens)).argmax(1).tolist()
    assert memory[1] - memory[0] < 10 << 20


def test_fuzzing_every_route_finds_no_server_error(start, lm, monkeypatch, tmp_path):
    """A made-up source must reach no other host, so the hub and fsspec are stood in for."""

    def nowhere(*_, **__):
        raise FileNotFoundError

    monkeypatch.setattr(huggingface_hub, "snapshot_download", nowhere)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", lambda *_, **__: None)
    monkeypatch.setattr("fsspec.url_to_fs", nowhere)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    engine, tried = start(lm, max_model_len=24), set()
    scheduler_of(engine).check = lambda: None
    with serving(engine, admin="boss") as http:
        schema = schemathesis.openapi.from_dict(http.get("/openapi.json", headers=ADMIN).json())
        for operation, mode in itertools.product(
            (each.ok() for each in schema.get_all_operations()), schemathesis.GenerationMode
        ):
            if operation.path in ("/pause", "/sleep"):
                continue  # later requests would wait for ever
            if mode.is_negative and not (operation.body or operation.query):
                continue
            if mode.is_negative and operation.path.startswith(("/v1/messages", "/v1/responses", "/v1/audio")):
                continue  # negating their large schemas is slow, and their own tests send bad input
            examples = 40 if "completions" in operation.path else 8

            @settings(
                max_examples=examples,
                deadline=None,
                derandomize=True,
                database=None,
                suppress_health_check=list(HealthCheck),
            )
            @given(operation.as_strategy(generation_mode=mode))
            def check(case):
                response = case.call(base_url=str(http.base_url), headers=ADMIN)
                assert response.status_code < 500, case.as_curl_command()
                tried.add((case.operation.label, response.status_code))

            check()
    assert len({label for label, _ in tried}) > 35
    assert {("POST /v1/completions", 200), ("PUT /admin/tenants/{id}", 201)} <= tried


def repeated(head, unit, count, tail=b""):
    block = unit * max(1, 65536 // len(unit))
    return itertools.chain([head], itertools.repeat(block, count * len(unit) // len(block) + 1), [tail])


CHAT, MIB = "POST /v1/chat/completions", 1 << 20
PART = json.dumps(says(encoded(picture(1, (9, 9))))[0]["content"][0]).encode() + b","
UPLOAD = b'--x\r\nContent-Disposition: form-data; name="adapter_model.safetensors"; filename="f"\r\n\r\n'
MESSAGE = b'{"messages": [{"role": "user", "content": '
# Route, body, cause, and the most MiB that Python may allocate.
TENFOLD = {
    "body": (
        "POST /v1/completions",
        lambda: repeated(b'{"prompt": "', b"x", 10 * limits.MAX_BODY_BYTES),
        "larger than",
        80,
    ),
    "depth": (CHAT, lambda: [b'{"metadata": ' + b"[" * 2000], "recursion limit", 2),
    "brackets": (CHAT, lambda: repeated(b'{"messages": [', b"{},", 10 * limits.MAX_BRACKETS), "opening brackets", 4),
    "commas": ("POST /v1/completions", lambda: repeated(b'{"prompt": [', b"1,", 10 * limits.MAX_COMMAS), "commas", 8),
    "messages": (
        CHAT,
        lambda: repeated(b'{"messages": [', b'{"role":"user","content":""},', 10 * MOST_MESSAGES, b"{}]}"),
        "at most 4096",
        24,
    ),
    "media": (CHAT, lambda: [MESSAGE + b"[" + (PART * 160)[:-1] + b"]}]}"], "one too many", 2),
    "prompt": (CHAT, lambda: repeated(MESSAGE + b'"', b"x", 5120, b'"}]}'), "maximum context length", 4),
    "n": (CHAT, lambda: [MESSAGE + b'"x"}], "n": 1280}'], "less than or equal to 128", 2),
    "stops": (CHAT, lambda: [MESSAGE + b'"x"}], "stop": ' + json.dumps(["x"] * 640).encode() + b"}"], "at most 64", 2),
    "upload": ("PUT /admin/adapters/x", lambda: repeated(UPLOAD, b"x", 10 * MIB, b"\r\n--x--\r\n"), "larger than", 4),
}


@pytest.mark.parametrize("case", TENFOLD)
def test_ten_times_a_limit_is_refused_in_bounded_memory(start, vlm, case):
    """Sent in chunks with no stated length. Pixels and audio are refused from their headers; see their own tests."""
    route, body, cause, most = TENFOLD[case]
    kind = "multipart/form-data; boundary=x" if case == "upload" else "application/json"
    with (
        serving(start(vlm, [], max_upload_bytes=MIB)) as http,
        socket.create_connection((http.base_url.host, http.base_url.port)) as connection,
    ):
        http.post("/v1/chat/completions", json={"messages": says("warm"), "max_tokens": 1})
        tracemalloc.start()
        try:
            head = f"{route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\nTransfer-Encoding: chunked"
            connection.sendall(f"{head}\r\n\r\n".encode())
            for data in itertools.chain(filter(None, body()), [b""]):
                connection.sendall(b"%x\r\n%s\r\n" % (len(data), data))
            reply = b""
            while not reply.endswith(b"}}"):
                reply += connection.recv(65536)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert reply.startswith(b"HTTP/1.1 4")
    assert cause.encode() in reply
    assert peak < most * MIB
