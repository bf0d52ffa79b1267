"""Staged versions, splits, promotion, rollback and retention."""

import csv
import json
import random
import re
import shlex
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from polyrank import AdapterError, ConflictError, ForbiddenError, LimitError, NotFoundError, RequestError
from polyrank.cli import main
from polyrank.server.request_metrics import MOST_VERSIONS, RequestMetrics
from polyrank.store.rollout import Rollout, preferences
from tests.support.engines import Gate, checked_engine, eventually, greedy, random_prompt
from tests.support.internals import host_tier_of
from tests.support.pictures import picture, says
from tests.support.serving import serving
from tests.support.tenants import ADMIN, Client, tenant

PROMPT = random_prompt(9)
USERS = [f"user-{number}" for number in range(4000)]


@pytest.fixture(scope="module")
def engine(lm):
    with closing(checked_engine(lm, [], max_lora_versions=3)) as engine:
        yield engine


@pytest.fixture(scope="module")
def http(engine):
    with serving(engine, admin="boss") as http:
        yield http


@pytest.fixture
def admin(http):
    return Client(http, "boss")


@pytest.fixture
def add(engine, lm):
    """Adds versions to `x`, which is removed after the test."""

    def add(adapters, **options):
        return [engine.add_adapter("x", lm.adapters[adapter], **options) for adapter in adapters][-1]

    yield add
    engine.remove_adapter("x")


def stored(engine, name="x", **owner):
    return {version.version: version.status for version in engine.adapter_versions(name, **owner)}


def version_of(response):
    return response.raise_for_status().json()["adapters"][0]["version"]


def user_of(version, name, traffic):
    return next(user for user in USERS if preferences(name, traffic, user)[0] == version)


def test_rejected_candidates_never_push_the_serving_version_out(engine, add, lm):
    add("A")
    for number in range(2, 10):
        assert add("B").version == number
        assert engine.roll_back_adapter("x", 1).version == 1
    assert stored(engine) == {1: "promoted", 7: "rolled_back", 8: "rolled_back", 9: "rolled_back"}
    lm.check(engine.batch([greedy(PROMPT, "x")])[0], "A")


def test_staging_keeps_all_that_serves_and_the_way_back(engine, add):
    add("AB")
    add("B", staged=True)
    engine.split_adapter("x", {2: 9, 3: 1})
    assert add("B" * 8, staged=True).version == 11
    assert list(stored(engine)) == [1, 2, 3, 9, 10, 11]
    assert [engine.roll_back_adapter("x").version for _ in range(2)] == [2, 1]


def test_a_rollback_never_returns_to_a_rejected_or_a_staged_version(engine, add, lm):
    add("AB")
    engine.roll_back_adapter("x")
    add("B", staged=True)
    add("C")
    assert engine.roll_back_adapter("x").version == 1
    lm.check(engine.batch([greedy(PROMPT, "x")])[0], "A")
    with pytest.raises(AdapterError, match="no version to return to"):
        engine.roll_back_adapter("x")


@pytest.mark.parametrize(
    ("steps", "current", "target"),
    [
        ("add add back add", 3, 1),
        ("add add add promote:1", 1, 3),
        ("add add add promote:1 back", 3, 2),
        ("add add add back:1", 1, None),
        ("add add back back:2", 2, 1),
        ("add add back add back:2", 2, 1),
        ("add add add suspend:2", 3, 1),
        ("add add stage split:2,3", 2, 2),
        ("add add stage split:2,3 suspend:2", 2, 1),
        ("add add stage split:2,3 promote:3", 3, 2),
        ("add add split:1,2 back", 1, None),
        ("add add split:1,2 back:2", 2, 1),
        ("add add promote:1 split:1,2", 1, 1),
        ("add add promote:1 split:1,2 back", 1, None),
        ("add stage split:1,2 add", 3, 1),
        ("stage stage promote:2", 2, None),
    ],
)
def test_where_a_rollback_returns_to(steps, current, target):
    rollout = Rollout("x")
    for step in steps.split():
        action, _, argument = step.partition(":")
        if action in ("add", "stage"):
            rollout.add(len(rollout.versions) + 1, action == "stage", most_versions=8)
        elif action == "back":
            rollout.roll_back(int(argument) if argument else None)
        elif action == "promote":
            rollout.promote(int(argument))
        elif action == "split":
            rollout.split({int(number): 1 for number in argument.split(",")})
        else:
            rollout.versions[int(argument)].suspended_by = "operator"
        assert action in ("split", "suspend", "stage") or rollout.traffic is None
    assert (rollout.current, rollout.rollback_target) == (current, target)


def test_retention_changes_neither_who_serves_nor_where_a_rollback_goes():
    rng = random.Random(0)
    rollout = Rollout("x")
    rollout.add(1, False, 1)
    for number in range(2, 2000):
        some = rng.sample(list(rollout.versions), min(2, len(rollout.versions)))
        if rng.random() < 0.3:
            rollout.split(dict.fromkeys(some, 1))
        elif rng.random() < 0.3:
            rollout.promote(some[0])
        elif rng.random() < 0.5 and rollout.rollback_target:
            rollout.roll_back(None)
        before = rollout.current, rollout.traffic, rollout.rollback_target
        staged = rng.random() < 0.6
        rollout.add(number, staged, most_versions=1)
        after = rollout.current, rollout.traffic, rollout.rollback_target
        assert after == (before if staged else (number, None, before[0]))
        assert len(rollout.versions) <= 5


def test_shares_follow_the_weights_and_widening_one_moves_users_only_to_it():
    narrow, wide = ([preferences("x", {"1": 60, "2": 30, "3": last}, user)[0] for user in USERS] for last in (10, 90))
    anonymous = [preferences("x", {"1": 0.6, "2": 0.3, "3": 0.1}, None)[0] for _ in range(10_000)]
    for drawn, shares in (narrow, (0.6, 0.3, 0.1)), (wide, (1 / 3, 1 / 6, 0.5)), (anonymous, (0.6, 0.3, 0.1)):
        assert [drawn.count(version) / len(drawn) for version in (1, 2, 3)] == pytest.approx(shares, abs=0.03)
    assert {after for before, after in zip(narrow, wide, strict=True) if before != after} == {3}


def test_a_user_keeps_its_version_on_every_route(engine, add, admin, lm):
    add("A")
    add("B", staged=True)
    traffic = admin.put("/admin/adapters/x/traffic", json={"weights": {"1": 1, "2": 1}}).json()["traffic"]
    chat = {"model": "x", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
    for version, adapter in enumerate("AB", 1):
        user = user_of(version, "x", traffic)
        lm.check(engine.batch([greedy(PROMPT, "x", 2, user=user)])[0], adapter)
        for _ in range(2):
            responses = [
                admin.ask(model="x", user=user, max_tokens=1),
                admin.ask(adapters=[{"name": "x", "scale": 0.5}], user=user, max_tokens=1),
                admin.post("/v1/chat/completions", json=chat | {"safety_identifier": user}),
                admin.post("/v1/messages", json=chat | {"metadata": {"user_id": user}}),
                admin.post("/v1/responses", json={"model": "x", "input": "a", "max_output_tokens": 1, "user": user}),
            ]
            assert [version_of(response) for response in responses] == [version] * 5
        assert version_of(admin.ask(model=f"x@{3 - version}", user=user)) == 3 - version
    assert {engine.generate(PROMPT, "x", max_tokens=1).adapters[0].version for _ in range(30)} == {1, 2}
    assert version_of(admin.post("/v1/chat/completions", content=json.dumps(chat | {"user": "é\0" * 9999})))


def test_suspending_one_version_stops_that_one_alone(engine, add, admin):
    add("A")
    add("B", staged=True)
    user = user_of(2, "x", engine.split_adapter("x", {1: 1, 2: 1}).traffic)
    with ThreadPoolExecutor() as pool, Gate(engine):
        spared, aborted = (pool.submit(admin.ask, model=model, user=user) for model in ("x@1", "x"))
        eventually(lambda: sum(bool(one["adapters"]) for one in admin.get("/admin/requests").json()["data"]) == 2)
        admin.patch("/admin/adapters/x@2", json={"suspended": True}).raise_for_status()
        assert aborted.result(30).json()["error"]["message"] == "The adapter 'x@2' is suspended"
    assert version_of(spared.result()) == version_of(admin.ask(model="x", user=user)) == 1
    assert admin.ask(model="x@2").status_code == 403
    assert admin.post("/admin/adapters/x/promote", json={"version": 2}).status_code == 409
    engine.update_adapter("x@1", suspended=True)
    assert admin.ask(model="x").status_code == 403
    engine.update_adapter("x@2", suspended=False)
    assert version_of(admin.ask(model="x")) == 2
    engine.update_adapter("x", suspended=True)
    engine.update_adapter("x@2", suspended=False)
    with pytest.raises(ForbiddenError, match="'x' is suspended"):
        engine.generate(PROMPT, "x@2")


def test_only_a_version_that_is_not_serving_can_be_removed(engine, add, admin):
    add("AB")
    add("CD", staged=True)
    engine.split_adapter("x", {2: 1, 3: 1})
    before, size = engine.stats().adapter_disk_bytes, engine.adapter("x@4").size
    assert [admin.delete(f"/admin/adapters/x@{number}").status_code for number in (2, 3, 4, 4)] == [409, 409, 200, 404]
    eventually(lambda: engine.stats().adapter_disk_bytes <= before - size)
    assert engine.split_adapter("x", {2: 5, 3: 0}).traffic is None
    engine.remove_adapter("x@3")
    assert (add("A", staged=True).version, list(stored(engine))) == (5, [1, 2, 5])


def test_bad_changes_are_refused_and_change_nothing(engine, add, admin):
    add("AB")
    before = engine.adapter_versions("x")
    for weights, status in [
        ({}, 400),
        ({"1": 0}, 400),
        ({"1": -1, "2": 5}, 400),
        ({"1": 1e300, "2": 1}, 400),
        ({"1": 10**400, "2": 1}, 400),
        ({"1": "9", "2": True}, 400),
        ({"one": 1}, 400),
        (dict.fromkeys(map(str, range(1, 10)), 1), 400),
        ({"1": 1, "7": 0}, 404),
        ({"9" * 99: 1}, 404),
    ]:
        assert admin.put("/admin/adapters/x/traffic", json={"weights": weights}).status_code == status, weights
    for name, version, status in ("x", None, 400), ("x", 0, 404), ("x", 2**70, 404), ("x@1", 1, 404), ("y", 1, 404):
        assert admin.post(f"/admin/adapters/{name}/promote", json={"version": version}).status_code == status
    with pytest.raises(RequestError, match="weights"):
        engine.split_adapter("x", {1: float("nan"), 2: 1})
    assert engine.adapter_versions("x") == before


def test_a_name_may_end_like_a_route(http, admin, engine, lm):
    assert admin.put("/admin/adapters/web/traffic", json={"source": str(lm.adapters["A"])}).status_code == 201
    assert admin.put("/admin/adapters/web/traffic/traffic", json={"weights": {"1": 1}}).json()["name"] == "web/traffic"
    assert admin.delete("/admin/adapters/web/traffic").status_code == 200
    assert tenant(http, "web").upload("web/traffic", lm.adapters["A"]).json()["name"] == "web/traffic"


def test_a_tenant_rolls_out_its_own_and_no_other_s(http, engine, add, admin, lm):
    shared = add("A")
    acme = tenant(http, "acme")
    assert acme.put("/v1/adapters/x/traffic", json={"weights": {"1": 1}}).status_code == 404
    assert acme.post("/v1/adapters/x/promote", json={"version": 1}).status_code == 404
    own = acme.upload("x", lm.adapters["B"], staged="true").json()
    assert (own["status"], own["current"], own["serving"]) == ("staged", False, False)
    assert [listed["version"] for listed in acme.get("/v1/adapters").json()["data"]] == [1]
    digests = [acme.ask(model=model).json()["adapters"][0]["digest"] for model in ("x", "x@1")]
    assert digests == [shared.digest, own["digest"]]
    assert [acme.get(f"/v1/models/{model}").json()["owned_by"] for model in ("x", "x@1")] == ["polyrank", "acme"]
    assert acme.put("/v1/adapters/x/traffic", json={"weights": {"1": 1}}).status_code == 409
    acme.post("/v1/adapters/x/promote", json={"version": 1}).raise_for_status()
    assert acme.ask(model="x").json()["adapters"][0]["digest"] == own["digest"]

    def suspend(selector, suspended):
        return acme.patch(f"/v1/adapters/{selector}", json={"suspended": suspended}).status_code

    assert [suspend("x@1", True), acme.ask(model="x").status_code, suspend("x@1", False)] == [200, 403, 200]
    admin.patch("/admin/adapters/x@1?tenant=acme", json={"suspended": True}).raise_for_status()
    assert [suspend("x@1", True), suspend("x@1", False), suspend("x", False)] == [403, 403, 400]
    assert engine.adapter("x") == shared


def test_a_name_with_only_staged_versions_serves_nothing_by_itself(engine, admin, lm):
    engine.add_adapter("new", lm.adapters["A"], staged=True)
    assert "new" not in [model["id"] for model in admin.get("/v1/models").json()["data"]]
    assert [admin.get(f"/v1/models/{model}").status_code for model in ("new", "new@1")] == [404, 200]
    with pytest.raises(NotFoundError, match="Promote one, or ask for 'new@1'"):
        engine.generate(PROMPT, "new")
    engine.remove_adapter("new@1")
    assert engine.add_adapter("new", lm.adapters["A"], replace=False).version == 1


def test_the_limit_on_bytes_counts_the_versions_that_retention_spares(engine, lm):
    size = engine.add_adapter("sized", lm.adapters["B"]).size
    engine.tenants.put("small", {"limits": {"max_adapter_bytes": 3 * size}})
    for staged in False, True, True:
        engine.add_adapter("x", lm.adapters["B"], tenant="small", staged=staged)
    with pytest.raises(LimitError, match=f"That makes {4 * size:,} bytes"):
        engine.add_adapter("x", lm.adapters["B"], tenant="small", staged=True)
    engine.promote_adapter("x", 3, tenant="small")
    engine.add_adapter("x", lm.adapters["B"], tenant="small")
    assert list(stored(engine, tenant="small")) == [2, 3, 4]


def test_a_pin_covers_the_versions_that_serve(engine, add):
    first, second = add("A", pinned=True), add("B", staged=True)
    assert host_tier_of(engine).residency.pinned == {first.digest}
    engine.split_adapter("x", {1: 1, 2: 1})
    assert host_tier_of(engine).residency.pinned == {first.digest, second.digest}


def test_a_modality_s_adapter_is_staged_and_split_like_any(start, vlm):
    engine = start(vlm, ["B"])

    def acting(**fields):
        return [adapter.selector for adapter in engine.batch([greedy(says(picture(1)), None, 1, **fields)])[0].adapters]

    engine.add_adapter("new", vlm.adapters["A"], modality="image", staged=True)
    engine.add_adapter("old", vlm.adapters["A"], modality="image")
    engine.add_adapter("new", vlm.adapters["tower"], staged=True)
    assert acting() == ["old@1"]
    engine.promote_adapter("new", 1)
    engine.add_adapter("old", vlm.adapters["A"], staged=True)
    traffic = engine.split_adapter("new", {1: 1, 2: 1}).traffic
    assert [acting(user=user_of(version, "new", traffic)) for version in (1, 2)] == [["new@1"], ["new@2"]]
    with pytest.raises(ConflictError, match="cannot change the modality"):
        engine.add_adapter("B", vlm.adapters["A"], modality="image", staged=True)


def test_a_training_loop_s_versions_make_a_bounded_number_of_series(add):
    adapter, metrics = add("B"), RequestMetrics(registry := CollectorRegistry())
    for version in range(2, 100):
        for used in 1, version:
            metrics.started("t", [replace(adapter, version=used)], 0, 0)
    versions = {sample.labels.get("version") for family in registry.collect() for sample in family.samples}
    assert versions == {None, "1", *map(str, range(101 - MOST_VERSIONS, 100))}


def test_the_documented_canary(http, admin, engine, lm, capsys, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    section = page.partition("## A canary")[2].partition("\n## ")[0]
    stage, split, usage, roll_back, widen, promote, suspend = re.findall(r"polyrank ([^`\n]+)", section)
    monkeypatch.setenv("POLYRANK_ADMIN_KEY", "boss")
    monkeypatch.setenv("POLYRANK_URL", str(http.base_url))
    served = Counter()

    def run(command):
        main(shlex.split(command.replace("./candidate", str(lm.adapters["B"]))))
        return capsys.readouterr().out

    def canary_users():
        versions = {user: version_of(admin.ask(model="support", user=user, max_tokens=1)) for user in USERS[:16]}
        served.update(map(str, versions.values()))
        return {user for user, version in versions.items() if version == 2}

    engine.add_adapter("support", lm.adapters["A"])
    run(stage)
    lm.check(engine.batch([greedy(PROMPT, "support@2")])[0], "B")
    assert not canary_users()
    run(split)
    few = canary_users()
    rows = [row for row in csv.DictReader(run(usage).splitlines()) if row["adapter"] == "support"]
    assert {row["version"]: int(row["requests"]) for row in rows} == served
    families = text_string_to_metric_families(http.get("/metrics", headers=ADMIN).text)
    samples = [sample for family in families for sample in family.samples if sample.labels.get("adapter") == "support"]
    for name in "requests_total", "first_token_seconds_count", "request_seconds_count":
        counts = {one.labels["version"]: one.value for one in samples if one.name == f"polyrank_version_{name}"}
        assert counts == served
    run(roll_back)
    assert not canary_users()
    run(widen)
    assert set() < few < canary_users() < set(USERS[:16])
    run(promote)
    assert len(canary_users()) == 16
    run(suspend)
    assert admin.ask(model="support").status_code == 403
    assert json.loads(run(roll_back))["version"] == 1
    assert json.loads(run("adapters keep support@2"))["kept"]
    assert run("adapters remove support@2") and stored(engine, "support") == {1: "promoted"}
