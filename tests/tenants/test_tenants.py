"""Tenants over HTTP: keys, ownership, suspension and limits."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import huggingface_hub
import openai
import pytest

from polyrank.cli import main
from polyrank.server.app import create_app
from polyrank.server.auth import Keys
from tests.support.engines import Gate, eventually, is_idle
from tests.support.internals import (
    open_sequences,
)
from tests.support.serving import serving
from tests.support.tenants import ASK, Client, tenant

KEYS = {"admin": "boss", "api": "plain", "gateway": "gate"}


@pytest.fixture
def engine(start, lm, tmp_path):
    return start(lm, ["A"], state_dir=tmp_path / "state", max_lora_versions=2)


@pytest.fixture
def http(engine):
    with serving(engine, **KEYS) as client:
        yield client


@pytest.fixture
def admin(http):
    return Client(http, "boss")


def message(response):
    return response.status_code, response.json()["error"]["message"]


ACCESS = {
    "anybody": "/ /health /live",
    "tenants": """/v1/chat/completions /v1/completions /v1/models /v1/models/{name} /v1/usage /v1/usage/requests
        /v1/adapters /v1/adapters/{name} /v1/adapters/{name}/rollback /openapi.json /tokenize /detokenize /version
        /v1/adapters/{name}/traffic /v1/adapters/{name}/promote /v1/adapters/{name}/download /console /v1/responses
        /v1/messages /v1/messages/count_tokens /v1/embeddings /classify /score /v1/score /rerank /v1/rerank /v2/rerank
        /v1/audio/transcriptions /inference/v1/generate""",
    "admin": """/admin/adapters /admin/adapters/{name} /admin/adapters/{name}/rollback /v1/load_lora_adapter
        /v1/unload_lora_adapter /load_lora_adapter /unload_lora_adapter /admin/tenants /admin/tenants/{id}
        /admin/tenants/{id}/keys /admin/tenants/{id}/keys/{key} /admin/usage /admin/usage/requests /admin/audit
        /admin/adapters/{name}/traffic /admin/adapters/{name}/promote /admin/adapters/{name}/download
        /admin/requests /metrics /server_info /pause /resume /is_paused /sleep /wake_up /is_sleeping /reset_prefix_cache
        /get_world_size /init_weight_transfer_engine /start_weight_update /update_weights /finish_weight_update
        /collective_rpc /init_communicator /update_named_param /init_weights_update_group /update_weights_from_disk
        /update_weights_from_distributed /update_weights_from_tensor /load_lora_adapter_from_tensors""",
}


def test_every_route_with_every_kind_of_key(http, admin, engine, lm):
    """Each is aimed at Alice's adapter, key and usage. A new route fails this until it is listed above."""
    alice, bob, revoked = tenant(http, "alice"), tenant(http, "bob"), tenant(http, "alice")
    digest = alice.upload("secret", lm.adapters["B"]).json()["digest"]
    alice.ask(model="secret").raise_for_status()
    admin.delete(f"/admin/tenants/alice/keys/{revoked.key_id}").raise_for_status()
    access = {path: who for who, paths in ACCESS.items() for path in paths.split()}
    routes = create_app(engine, Keys()).routes
    assert {route.path_format for route in routes} == access.keys()
    callers = {
        "none": http,
        "wrong": Client(http, "bos"),
        "revoked": revoked,
        "other": bob,
        "api": Client(http, "plain"),
    }
    callers["gateway"] = Client(http, "gate", **{"x-polyrank-tenant": "bob"})
    for name, caller in (*callers.items(), ("admin", admin)):
        for route in routes:
            who, target = access[route.path_format], "nobody" if name == "admin" else "alice"
            url = route.path_format.format(name="secret", id=target, key=alice.key_id)
            body = {"model": "secret", **ASK} if url == "/v1/completions" else {}
            for method in route.methods:
                response = caller.request(method, url, json=body)
                refusal = 401 if name in ("none", "wrong", "revoked") else 403 if who == "admin" != name else None
                status = response.status_code if response.status_code in (401, 403, 500) else None
                assert status == (None if who == "anybody" else refusal), (name, method, url)
                assert name == "admin" or not re.search(f"alice|{digest}", response.text), (name, method, url)
                assert "secret" not in url or response.is_error, (name, method, url)
    assert alice.ask(model="secret").json()["adapters"][0]["digest"] == digest


def test_keys_are_stored_as_hashes_rotated_and_revoked(start, http, admin, engine, lm, tmp_path):
    old = tenant(http, "a", weight=2, limits={"max_adapters": 3})
    rotated = admin.post("/admin/tenants/a/keys", json={"expire_others_in": 3600}).json()
    assert old.ask().status_code == 200
    newest = admin.post("/admin/tenants/a/keys", json={"expire_others_in": 0}).json()
    shown = admin.put("/admin/tenants/a", json={"limits": {"max_queued": 5}}).json()
    assert [key["id"] for key in shown["keys"]] == [newest["id"]]
    assert (shown["weight"], shown["limits"]["max_adapters"], shown["limits"]["max_queued"]) == (2, 3, 5)
    engine.close()
    stored = b"".join(each.read_bytes() for each in (tmp_path / "state").glob("polyrank.*"))
    assert not any(key.encode()[3:] in stored for key in (old.key, rotated["key"], newest["key"]))
    with serving(start(lm, [], state_dir=tmp_path / "state")) as later:  # with no key among its flags
        assert [Client(later, key).ask().status_code for key in (old.key, rotated["key"], newest["key"], "none")] == [
            401,
            401,
            200,
            401,
        ]


def test_an_open_server_makes_no_key_that_would_lock_its_operator_out(engine):
    with serving(engine) as http:
        assert message(http.post("/admin/tenants/default/keys"))[1].startswith("Start the server with --admin-key")


def test_a_gateway_names_its_users(http, admin):
    admin.put("/admin/tenants/default", json={"limits": {"max_concurrent": 7}})
    assert Client(http, "gate", **{"x-polyrank-tenant": "ann@example.com"}).ask().status_code == 200
    assert admin.get("/admin/tenants/ann@example.com").json()["limits"]["max_concurrent"] == 7
    assert [each["tenant"] for each in admin.get("/admin/usage").json()["data"]] == ["ann@example.com"]
    for key, named, status in [
        ("gate", None, 400),
        ("gate", "../x", 400),
        ("gate", "", 400),
        ("plain", "ann@example.com", 403),
        ("plain", "nobody", 403),
        ("boss", "ann@example.com", 200),
        ("boss", "nobody", 404),
    ]:
        assert Client(http, key, **{} if named is None else {"x-polyrank-tenant": named}).ask().status_code == status


def test_each_tenant_has_its_own_names_beside_the_operator_s(http, admin, engine, lm):
    alice, bob = tenant(http, "alice"), tenant(http, "bob")
    made = [alice.upload("A", lm.adapters["B"]), alice.upload("x", lm.adapters["C"]), bob.upload("x", lm.adapters["D"])]
    assert [(each.status_code, each.json()["version"]) for each in made] == [(201, 1)] * 3
    for client, model, adapter in (alice, "A", "B"), (bob, "A", "A"), (alice, "x", "C"), (bob, "x", "D"):
        tokens = client.ask(model=model, return_token_ids=True).json()["choices"][0]["token_ids"]
        assert tokens == lm.logprobs(adapter, ASK["prompt"], tokens).argmax(1).tolist()
    cards = [(each["id"], each["owned_by"]) for each in bob.get("/v1/models").json()["data"]]
    assert cards == [("base", "polyrank"), ("A", "polyrank"), ("x", "bob")]
    assert bob.delete("/v1/adapters/A").status_code == bob.get("/v1/adapters/A").status_code == 404
    assert [each["name"] for each in admin.get("/admin/adapters", params={"tenant": "alice"}).json()["data"]] == [
        "A",
        "x",
    ]
    admin.put("/admin/adapters/given", json={"source": str(lm.adapters["B"]), "tenant": "bob"})
    assert [client.ask(model="given").status_code for client in (bob, alice)] == [200, 404]
    for fields in {"pinned": "true"}, {"tenant": "alice"}, {"modality": "image"}:
        assert bob.upload("y", lm.adapters["B"], **fields).status_code == 400
    assert bob.get("/v1/adapters", params={"tenant": "alice"}).status_code == 400

    admin.delete("/admin/tenants/alice")
    assert alice.ask().status_code == 401
    again = tenant(http, "alice")
    assert again.get("/v1/adapters").json()["data"] == again.get("/v1/usage").json()["data"] == []
    assert {each["tenant"] for each in admin.get("/admin/usage").json()["data"]} == {"alice", "bob"}


def test_an_upload_does_not_show_that_another_has_the_same(start, lm, tmp_path):
    def observed(other):
        engine = start(lm, [], lora_disk_bytes=100_000)
        with serving(engine, **KEYS) as http:
            tenant(http, "alice").upload("x", lm.adapters["B"] if other == "the same" else lm.adapters["A"])
            engine.generate([1], "x", max_tokens=1, tenant="alice")
            bob, before = tenant(http, "bob"), engine.stats()
            record = bob.upload("x", lm.adapters["B"]).json() | {"created": 0}
            cached, loads = bob.ask(model="x").json()["usage"], engine.stats().adapter_loads - before.adapter_loads
            full = message(bob.upload("y", lm.adapters["C"]))
            return (record, cached, loads, full), engine.stats().adapter_disk_bytes - before.adapter_disk_bytes

    (same, growth), (different, _) = observed("the same"), observed("another")
    assert same == different
    assert (growth, same[-1]) == (0, (507, "The server has no room for more adapters"))


def test_a_tenant_s_source_is_only_ever_a_public_hub_id(http, lm, monkeypatch):
    def download(name, token, cache_dir, dry_run=False, **_):
        assert (token, "scratch" in cache_dir.parts) == (False, True)
        if name == "org/private":
            raise PermissionError("at /a/server/path")
        return [SimpleNamespace(file_size=1 << 40 if name == "org/huge" else 9)] if dry_run else lm.adapters["B"]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.chdir(lm.adapters["A"].parent)
    put = tenant(http, "a").put
    assert put("/v1/adapters/x", json={"source": "org/public"}).json()["rank"] == 3
    for source in str(lm.adapters["A"]), "A", "./A", "A/..", "~/A", "memory://x/y", f"file://{lm.adapters['A']}":
        assert "must be a public hub id" in message(put("/v1/adapters/x", json={"source": source}))[1]
    assert "larger than the limit" in message(put("/v1/adapters/x", json={"source": "org/huge"}))[1]
    assert "path" not in message(put("/v1/adapters/x", json={"source": "org/private"}))[1]


@pytest.mark.parametrize("what", ["tenant", "adapter"])
def test_suspension_aborts_and_refuses_until_it_ends(http, admin, engine, what):
    alice, bob = tenant(http, "alice"), tenant(http, "bob")

    def suspend(suspended):
        path = "/admin/tenants/alice" if what == "tenant" else "/admin/adapters/A"
        admin.request("PUT" if what == "tenant" else "PATCH", path, json={"suspended": suspended}).raise_for_status()

    with ThreadPoolExecutor() as pool:
        with Gate(engine) as gate:
            streamed, whole = (pool.submit(alice.ask, model="A", max_tokens=400, stream=each) for each in (True, False))
            other = pool.submit(bob.ask, max_tokens=9)
            eventually(lambda: gate.steps and open_sequences(engine) == 3)
            gate.allow(3)
            listed = admin.get("/admin/requests").json()["data"]
            assert sorted((each["tenant"], each["adapters"]) for each in listed) == [("alice", ["A"])] * 2 + [
                ("bob", [])
            ]
            suspend(True)
            assert message(whole.result())[0] == 403
            assert re.search(r"is suspended.*\n\ndata: \[DONE\]", streamed.result().text)
        assert other.result().json()["usage"]["completion_tokens"] == 9
    assert alice.ask(model="A").status_code == 403
    for path in "/v1/models", "/v1/adapters":
        assert alice.get(path).status_code == (403 if what == "tenant" else 200)
    eventually(lambda: is_idle(engine))
    assert engine.stats().generated_tokens < 30
    suspend(False)
    assert alice.ask(model="A").status_code == 200
    outcomes = [each["outcome"] for each in alice.get("/v1/usage/requests").json()["data"]]
    assert outcomes == ["suspended", "suspended", "completed"]


def test_rates_give_openai_s_headers_and_refill(http, monkeypatch):
    now = time.monotonic()
    monkeypatch.setattr("polyrank.tenants.quotas.time", SimpleNamespace(monotonic=lambda: now, time=time.time))
    client, other = tenant(http, "a", limits={"requests_per_minute": 2, "tokens_per_minute": 60}), tenant(http, "b")

    def left(response):
        return [
            response.status_code,
            *(int(response.headers[f"x-ratelimit-remaining-{each}"]) for each in ("requests", "tokens")),
        ]

    assert left(client.ask(max_tokens=40, logit_bias={9: 100}, stop_token_ids=[9])) == [
        200,
        1,
        56,
    ]  # the rest is given back
    assert left(client.ask(max_tokens=40, stream=True)) == [200, 0, 13]
    refused = client.ask()
    assert (left(refused), refused.headers["retry-after"], refused.headers["x-ratelimit-reset-requests"]) == (
        [429, 0, 13],
        "30",
        "60s",
    )
    assert other.ask().status_code == 200
    with (
        openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=client.key, max_retries=0) as sdk,
        pytest.raises(openai.RateLimitError, match="2 requests a minute"),
    ):
        sdk.completions.create(model="base", prompt="x")
    now += 30
    refused = client.ask(max_tokens=50)
    assert (left(refused), refused.headers["retry-after"]) == ([429, 0, 43], "10")
    now += 30
    assert client.ask(max_tokens=99).status_code == 200  # more than a minute's worth needs a full bucket


@pytest.mark.parametrize("limit", ["max_concurrent", "max_queued"])
def test_requests_in_flight(http, engine, limit):
    client = tenant(http, "a", limits={limit: 2})
    with ThreadPoolExecutor() as pool:
        with Gate(engine) as gate:
            answers = [pool.submit(client.ask, max_tokens=30) for _ in range(2)]
            eventually(lambda: open_sequences(engine) == 2)
            refused = client.ask()
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            gate.allow(3)
            eventually(
                lambda: (
                    {each["state"] for each in Client(http, "boss").get("/admin/requests").json()["data"]}
                    == {"running"}
                )
            )
            assert client.ask(model="missing").status_code == (429 if limit == "max_concurrent" else 404)
        assert [each.result().status_code for each in answers] == [200, 200]
    assert client.ask().status_code == 200


def test_adapter_count_and_bytes(http, lm):
    size = tenant(http, "probe").upload("x", lm.adapters["B"]).json()["size"]
    client = tenant(http, "a", limits={"max_adapters": 2, "max_adapter_bytes": 3 * size})
    statuses = [client.upload(name, lm.adapters["B"]).status_code for name in "xyzxxy"]
    assert statuses == [201, 201, 429, 200, 200, 429]  # x's third version replaces its first
    assert "bytes of adapters; the limit is" in message(refused := client.upload("y", lm.adapters["B"]))[1]
    assert "retry-after" in refused.headers


def test_a_full_server_sheds_the_heaviest_tenant_first(engine):
    with serving(engine, most_queued=4, **KEYS) as http, ThreadPoolExecutor(8) as pool:
        heavy, light, answers = tenant(http, "heavy"), tenant(http, "light"), []
        with Gate(engine):
            for count in range(1, 5):
                answers.append(pool.submit(heavy.ask))
                eventually(lambda count=count: open_sequences(engine) == count)
            assert message(heavy.ask()) == (429, "The server is full")
            answers.append(pool.submit(light.ask))
            assert answers[3].result().headers["retry-after"] == "1"
        assert [each.result().status_code for each in answers] == [200, 200, 200, 429, 200]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"host": "localhost:8000", "origin": "http://localhost:8000", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "[::1]:8000"}, 200),
        ({"origin": "https://page.invalid", "content-type": "text/plain"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:3000"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "rebound.invalid:8000", "origin": "http://rebound.invalid:8000"}, 403),
    ],
)
def test_a_web_page_cannot_drive_an_open_server(engine, headers, status):
    with serving(engine) as http:
        assert http.post("/v1/unload_lora_adapter", json={"lora_name": "A"}, headers=headers).status_code == status
    assert len(engine.adapters()) == (status == 403)


def test_the_tenants_command(http, lm, capsys):
    def run(*arguments, command="tenants"):
        main([command, *map(str, arguments), "--url", str(http.base_url), "--admin-key", "boss"])
        return capsys.readouterr().out

    run("add", "acme", "--weight", 3, "--sharing", "private", "--max-concurrent", 4, "--max-adapters", 1)
    for given, stored in ("text", "text"), ("server", None):
        assert json.loads(run("add", "acme", "--control-tokens", given))["control_tokens"] == stored
    run("add", "acme", "--max-concurrent", "none")
    assert 'acme\t3.0\tprivate\tactive\t{"max_adapters": 1}' in run("list")
    made = json.loads(run("key", "acme"))
    client = Client(http, made["key"])
    run("add", "own", lm.adapters["B"], "--tenant", "acme", command="adapters")
    statuses = []
    for step in [("suspend", "acme"), ("resume", "acme"), ("revoke", "acme", made["id"])]:
        run(*step)
        statuses.append(client.ask(model="own").status_code)
    assert statuses == [403, 200, 401]
    assert run("usage", "--start", "2020-01-01").splitlines()[1] == "acme,own,1,3,0,4"
    run("remove", "acme")
    for step in "show", "suspend":
        with pytest.raises(SystemExit, match="No tenant has the id"):
            run(step, "acme")
