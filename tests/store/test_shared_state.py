"""Two servers on one state: SQLite in a folder, or PostgreSQL with a shared folder or S3."""

import asyncio
import json
import os
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from prometheus_client.parser import text_string_to_metric_families

from polyrank import ConfigError
from polyrank.store import members, schema
from polyrank.store.ledger import Period
from polyrank.store.state import State
from tests.support.engines import Gate, checked_engine, eventually, greedy, random_prompt
from tests.support.formats import downgrade
from tests.support.internals import (
    host_tier_of,
)
from tests.support.serving import serving
from tests.support.tenants import ADMIN, Client, tenant

PROMPT = random_prompt(9)


@pytest.fixture(params=["sqlite", "postgres"])
def pair(request, lm, tmp_path):
    """`one` and `two` are the servers' clients."""
    options, folder = {"state_dir": tmp_path / "state"}, tmp_path / "state"
    if request.param != "sqlite":
        options = {"database_url": request.getfixturevalue("postgres").new_database(), "storage_url": str(folder)}
    if request.param == "s3":
        folder, options["storage_url"] = request.getfixturevalue("s3") / "ours", "s3://bucket/ours"
    with ExitStack() as stack:
        engines = [stack.enter_context(checked_engine(lm, [], **options)) for _ in range(2)]
        one, two = (stack.enter_context(serving(each, admin="boss", gateway="gate")) for each in engines)
        eventually(lambda: all(each.members.together for each in engines))
        yield SimpleNamespace(
            engines=engines, one=one, two=two, options=options, files=lambda: list(folder.glob("blobs/*"))
        )


def clients(pair, name, **settings):
    first = tenant(pair.one, name, **settings)
    return first, Client(pair.two, first.key)


@pytest.mark.parametrize("pair", ["sqlite", "postgres", "s3"], indirect=True)
def test_an_answered_change_of_an_adapter_holds_for_the_next_request_elsewhere(pair, lm):
    (one, two), (first, second) = clients(pair, "acme"), pair.engines
    for version, name in enumerate("AB", 1):
        one.upload("x", lm.adapters[name]).raise_for_status()
        (result,) = second.batch([greedy(PROMPT, "x", tenant="acme")])
        lm.check(result, name)
        assert result.adapters[0].version == version
    two.post("/v1/adapters/x/rollback").raise_for_status()
    lm.check(first.batch([greedy(PROMPT, "x", tenant="acme")])[0], "A")
    pair.one.patch("/admin/adapters/x?tenant=acme", json={"suspended": True, "pinned": True}, headers=ADMIN)
    assert two.ask(model="x").status_code == 403
    eventually(lambda: host_tier_of(second).residency.pinned)
    assert len(pair.files()) == 2
    one.delete("/v1/adapters/x").raise_for_status()
    assert two.ask(model="x").status_code == 404
    eventually(lambda: not pair.files() and not any(each.stats().adapters_on_host for each in pair.engines))


def test_a_rollout_is_the_same_on_every_replica(pair, lm):
    one, two = clients(pair, "acme")

    def versions(client):
        replies = [client.ask(model="x", user=f"user-{number}", max_tokens=1).json() for number in range(6)]
        return [reply["adapters"][0]["version"] for reply in replies]

    one.upload("x", lm.adapters["A"]).raise_for_status()
    two.upload("x", lm.adapters["B"], staged="true").raise_for_status()
    one.put("/v1/adapters/x/traffic", json={"weights": {"1": 1, "2": 1}}).raise_for_status()
    assert versions(two) == versions(one) == [2, 1, 2, 1, 2, 2]  # a release that changes these moves users
    with Gate(pair.engines[1]) as gate, ThreadPoolExecutor() as pool:
        held = pool.submit(two.ask, model="x@2")
        eventually(lambda: gate.steps)
        one.patch("/v1/adapters/x@2", json={"suspended": True}).raise_for_status()
        assert held.result(30).status_code == 403
    assert versions(two) == [1] * 6
    assert two.post("/v1/adapters/x/rollback").json()["traffic"] is None
    one.delete("/v1/adapters/x@2").raise_for_status()
    eventually(lambda: len(pair.files()) == 1)


def test_an_answered_change_of_a_tenant_holds_for_the_next_request_elsewhere(pair):
    for _ in range(5):
        one, two = clients(pair, "acme")
        assert two.ask().status_code == 200
        pair.one.delete(f"/admin/tenants/acme/keys/{one.key_id}", headers=ADMIN).raise_for_status()
        assert two.ask().status_code == 401
    one, two = clients(pair, "acme", suspended=True)
    assert two.ask().status_code == 403
    pair.two.delete("/admin/tenants/acme", headers=ADMIN).raise_for_status()
    assert one.ask().status_code == 401


def test_racing_changes_all_count(pair, lm):
    def register(number):
        return pair.engines[number % 2].add_adapter("x", lm.adapters["ABCD"[number % 4]]).version

    def arrive(number):
        return Client((pair.one, pair.two)[number % 2], "gate", **{"x-polyrank-tenant": "new"}).ask().status_code

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(register, range(16))) == list(range(1, 17))
        assert set(pool.map(arrive, range(8))) == {200}
    assert len({each.tenants.get("new").created for each in pair.engines}) == 1


def test_an_adapter_outlives_its_name_while_another_process_holds_it(pair, lm):
    first, second = pair.engines

    async def run():
        first.add_adapter("x", lm.adapters["A"])
        generation = await second.prepare(greedy(PROMPT, "x"))  # which has not read it yet
        first.remove_adapter("x")
        await asyncio.sleep(4 * members.TICK_SECONDS)
        return await generation.complete()

    lm.check(asyncio.run(run()), "A")
    eventually(lambda: not pair.files())


def test_a_dead_process_holds_nothing_for_ever(pair, lm):
    first, second = pair.engines
    first.add_adapter("x", lm.adapters["A"])
    second.members._closed.set()
    time.sleep(2 * members.TICK_SECONDS)
    first.remove_adapter("x")
    assert len(pair.files()) == 1
    second.members.say(beat=first.members.database.now - members.DEAD_SECONDS)
    eventually(lambda: not pair.files())


def test_rates_are_counted_once_for_all(pair):
    both = clients(pair, "acme", limits={"requests_per_minute": 6})
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda number: both[number % 2].ask().status_code, range(16)))
    assert sorted(statuses) == [200] * 6 + [429] * 10
    one, two = clients(pair, "beta", limits={"tokens_per_minute": 20})
    assert int(one.ask().headers["x-ratelimit-remaining-tokens"]) in (13, 14)
    assert [two.ask().status_code, one.ask(max_tokens=9).status_code] == [200, 429]


def test_open_requests_are_counted_listed_and_stopped_everywhere(pair, lm):
    one, two = clients(pair, "acme", limits={"max_concurrent": 1})
    assert [(one, two)[number % 2].ask().status_code for number in range(6)] == [200] * 6
    pair.engines[0].add_adapter("x", lm.adapters["A"])
    for path in "/admin/adapters/x", "/admin/tenants/acme":
        with Gate(pair.engines[1]) as gate, ThreadPoolExecutor() as pool:
            held = pool.submit(two.ask, model="x")
            eventually(lambda: gate.steps)
            assert "1 concurrent" in one.ask().text
            (listed,) = pair.one.get("/admin/requests", headers=ADMIN).json()["data"]
            assert (listed["tenant"], listed["replica"]) == ("acme", pair.engines[1].members.id)
            change = pair.one.put if "tenants" in path else pair.one.patch
            change(path, json={"suspended": True}, headers=ADMIN).raise_for_status()
            assert held.result(30).status_code == 403
        change(path, json={"suspended": False}, headers=ADMIN)
        eventually(lambda: one.ask().status_code == 200)


def test_usage_and_metrics_cover_both(pair):
    one, two = clients(pair, "acme")
    for count in range(1, 5):
        two.ask(stream=count % 2 == 0).raise_for_status()
        assert one.get("/v1/usage").json()["data"][0]["requests"] == count
    one.ask()
    families = list(text_string_to_metric_families(pair.one.get("/metrics", headers=ADMIN).text))
    assert len({each.name for each in families}) == len(families)
    (tokens,) = (each.samples for each in families if each.name == "polyrank_generated_tokens")
    assert {each.labels["replica"]: each.value for each in tokens} == dict(
        zip((each.members.id for each in pair.engines), (4, 16), strict=True)
    )


def test_odd_text_and_numbers_are_no_trouble_to_either_database(pair):
    assert pair.one.put("/admin/tenants/a%00b", json={}, headers=ADMIN).status_code == 400
    for path in "usage?tenant=%00", "usage/requests?after=%00", "adapters?after=%00", f"audit?after={2**61}":
        assert pair.two.get(f"/admin/{path}", headers=ADMIN).json()["data"] == []
    assert len(pair.two.get("/admin/audit", headers=ADMIN).json()["data"]) == 1


@pytest.mark.parametrize("pair", ["postgres"], indirect=True)
def test_while_the_database_is_away_requests_are_refused_and_nothing_is_lost(pair, postgres):
    one, two = clients(pair, "acme", limits={"max_concurrent": 1})
    with ThreadPoolExecutor() as pool:
        with Gate(pair.engines[0]) as gate:
            held = pool.submit(one.ask)
            eventually(lambda: gate.steps)
            postgres.stop()
        try:
            assert held.result(60).status_code == 200
            refused = two.ask()
        finally:
            postgres.start()
    assert (refused.status_code, refused.json()["error"]["message"]) == (503, "The database is not available")
    eventually(lambda: two.ask().status_code == 200)
    eventually(lambda: two.get("/v1/usage").json()["data"][0]["requests"] == 2)


def test_a_database_and_storage_that_do_not_belong_together_are_refused(postgres, tmp_path):
    first, second = postgres.new_database(), postgres.new_database()
    with closing(State(None, first, str(tmp_path / "a"))) as state, state.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    for database, storage in (first, "b"), (second, "a"):
        with pytest.raises(ConfigError, match="does not belong to this database"):
            State(None, database, str(tmp_path / storage))
    for arguments, message in (
        ((tmp_path / "a",), "is the --storage-url of a database"),
        ((None, first), "both --database-url and --storage-url"),
        ((None, "mysql://me:secret@/x", "x"), "has the form postgresql://"),
        ((None, first.replace("tester", "nobody:secret"), str(tmp_path / "a")), 'role "nobody" does not exist'),
    ):
        with pytest.raises(ConfigError, match=message) as error:
            State(*arguments)
        assert "secret" not in str(error.value)


def test_a_start_leaves_another_process_s_scratch_alone(tmp_path):
    with closing(State(tmp_path)) as state, state.blobs.scratch() as scratch:
        State(tmp_path).close()
        assert os.path.isdir(scratch)


def test_format_1_opens_whole_even_on_several_ranks(start, lm, tmp_path):
    with start(lm, ["A"], state_dir=tmp_path) as engine:
        engine.tenants.put("acme", {"weight": 3})
        secret = engine.tenants.create_key("acme")[1]
    with closing(sqlite3.connect(tmp_path / "polyrank.sqlite")) as database, database:
        manifest = json.loads(database.execute("SELECT manifest FROM contents").fetchone()[0])
        del manifest["outline"]
        database.execute("UPDATE contents SET manifest = ?", [json.dumps(manifest)])
    downgrade(f"sqlite:///{tmp_path}/polyrank.sqlite", "1")
    engine = start(lm, [], state_dir=tmp_path, tensor_parallel_size=2, device="cpu")
    lm.check(engine.batch([greedy(PROMPT, "A")])[0], "A")
    assert engine.tenants.get(engine.tenants.authenticate(secret.encode()).tenant).weight == 3


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_format_2_gets_its_rollouts_and_the_versions_in_its_usage(kind, request, start, lm, tmp_path):
    url, options = f"sqlite:///{tmp_path}/polyrank.sqlite", {"state_dir": tmp_path}
    if kind == "postgres":
        url = request.getfixturevalue("postgres").new_database()
        options = {"database_url": url, "storage_url": str(tmp_path)}
    with start(lm, ["B", "B", "B", "A"], **options) as engine, serving(engine, admin="boss") as http:
        engine.roll_back_adapter("B")
        for fields in {}, {"model": "B"}, {"adapters": [{"name": "B@3"}, {"name": "A"}]}:
            Client(http, "boss").ask(**fields).raise_for_status()
        before = engine.adapter_versions("B"), engine.ledger.requests(Period(), None, 9)
        engine.ledger.total_and_prune()  # as it does by itself after a second
    assert [record["version"] for record in before[1]] == [None, "2", "3,1"]
    downgrade(url, "2")
    engine = start(lm, [], **options)
    assert (engine.adapter_versions("B"), engine.ledger.requests(Period(), None, 9)) == before
    assert engine.roll_back_adapter("B").version == 1
