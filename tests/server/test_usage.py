"""Usage, the records of requests and the audit log."""

import csv
import io
import logging
import sqlite3
import time
from contextlib import closing

from polyrank import StorageError
from tests.support.engines import Gate, eventually, is_idle
from tests.support.pictures import encoded, picture, says
from tests.support.serving import serving
from tests.support.tenants import ASK, Client, tenant

TOKENS = "prompt_tokens", "cached_tokens", "completion_tokens"


def test_usage_adds_up_to_the_responses_and_outlives_everything(start, lm, tmp_path):
    engine = start(lm, state_dir=tmp_path)
    with serving(engine, admin="boss") as http:
        alice, bob, admin = tenant(http, "alice"), tenant(http, "bob"), Client(http, "boss")
        replies = [alice.ask(model="A", n=2), alice.ask(model="A", prompt=[[5, 6, 7], [8]]), bob.ask()]
        middle = time.time()
        replies.append(alice.ask(adapters=[{"name": "A"}, {"name": "B"}]))
        assert alice.ask(model="missing").status_code == 404
        usages = [each.json()["usage"] for each in replies]
        records = admin.get("/admin/usage/requests").json()["data"]
        assert [[each[name] for name in ("id", *TOKENS)] for each in records] == [
            [
                reply.json()["id"],
                each["prompt_tokens"],
                each["prompt_tokens_details"]["cached_tokens"],
                each["completion_tokens"],
            ]
            for reply, each in zip(replies, usages, strict=True)
        ]
        assert (records[0]["adapters"], records[0]["key"]) == (replies[0].json()["adapters"], alice.key_id)
        assert [each["tenant"] for each in bob.get("/v1/usage").json()["data"]] == ["bob"]
        assert bob.get("/v1/usage", params={"tenant": "alice"}).status_code == 400
        admin.delete("/admin/adapters/A")
        admin.delete("/admin/tenants/alice")
    engine.close()
    with serving(start(lm, [], state_dir=tmp_path), admin="boss") as http:

        def usage(**query):
            return [
                list(each.values()) for each in Client(http, "boss").get("/admin/usage", params=query).json()["data"]
            ]

        assert usage() == [["alice", "A", 2, 7, 2, 16], ["alice", "A,B", 1, 3, 0, 4], ["bob", None, 1, 3, 0, 4]]
        assert usage(start=middle) == [usage()[1]]
        assert usage(end=middle, tenant="alice", start="2020-01-01T00:00:00+02:00") == [usage()[0]]


def test_an_aborted_stream_counts_what_was_generated(start, vlm):
    engine = start(vlm)
    body = {"model": "A", "messages": says(encoded(picture(1))), "max_tokens": 300, "ignore_eos": True, "stream": True}
    with serving(engine) as http:
        with Gate(engine) as gate:
            with http.stream("POST", "/v1/chat/completions", json=body) as response:
                gate.allow(4)  # a step for each tile, and the last of the five draws
                events = (line for line in response.iter_lines() if line)
                for _ in range(7):
                    gate.allow(1)
                    next(events)
            eventually(lambda: http.get("/v1/usage/requests").json()["data"])
        eventually(lambda: is_idle(engine))
        (record,) = http.get("/v1/usage/requests").json()["data"]
    assert (record["outcome"], record["completion_tokens"], record["media"]) == ("aborted", 7, {"image": 1})
    assert record["prompt_tokens"] == engine.stats().prompt_tokens


def test_records_are_paged_by_a_cursor_that_tells_nothing_of_others(start, lm):
    with serving(start(lm), admin="boss") as http:
        alice, bob = tenant(http, "alice"), tenant(http, "bob")
        ids = [client.ask().json()["id"] for client in [alice, bob] * 5]
        pages = [{"next": None, "has_more": True}]
        while pages[-1]["has_more"]:
            after = {"after": pages[-1]["next"]} if pages[-1]["next"] else {}
            pages.append(alice.get("/v1/usage/requests", params={"limit": 2, **after}).json())
        assert [[each["id"] for each in page["data"]] for page in pages[1:]] == [ids[0:4:2], ids[4:8:2], ids[8:9]]
        answers = [alice.get("/v1/usage/requests", params={"after": each}).json() for each in (ids[1], "unknown")]
        assert answers[0] == answers[1]


def test_csv_is_safe_in_a_spreadsheet(start, lm):
    names = ["=1+1", "+x", "-x", 'a;=1;"=2', 'plain "é"']
    with serving(start(lm, []), admin="boss") as http:
        client = tenant(http, "a")
        for name in names:
            client.upload(name, lm.adapters["B"])
            client.ask(model=name).raise_for_status()
        for route in "/v1/usage", "/v1/usage/requests":
            response = client.get(route, params={"format": "csv"})
            cells = {row["adapter"] for row in csv.DictReader(io.StringIO(response.text))}
            assert cells == {"'=1+1", "'+x", "'-x", "a;'=1;'\"=2", 'plain "é"'}
            assert response.headers["content-type"].startswith("text/csv")


def test_records_reach_the_disk_by_themselves_and_wait_out_a_full_one(start, lm, tmp_path, monkeypatch):
    def stored():
        with closing(sqlite3.connect(tmp_path / "polyrank.sqlite")) as database:
            return database.execute("SELECT count(*) FROM requests").fetchone()[0]

    def full():
        failures.append(1)
        raise StorageError("full")

    engine, failures = start(lm, [], state_dir=tmp_path), []
    with serving(engine) as http:
        with monkeypatch.context() as patch:
            patch.setattr(engine.ledger._database, "write", full)
            assert http.post("/v1/completions", json=ASK).status_code == 200
            eventually(lambda: failures)
            assert stored() == 0
        eventually(lambda: stored() == 1)


def test_the_audit_log_has_each_action_and_no_log_has_a_prompt_or_a_key(start, lm, caplog):
    caplog.set_level(logging.DEBUG, "polyrank")
    with serving(start(lm, []), admin="boss") as http:
        alice, admin = tenant(http, "alice", weight=2), Client(http, "boss")
        digest = alice.upload("x", lm.adapters["B"]).json()["digest"]
        for fields in {}, {"max_tokens": 9999}, {"colour": "a private prompt"}:
            alice.ask(prompt="a private prompt", **fields)
        alice.delete("/admin/tenants/alice")
        admin.post("/v1/unload_lora_adapter", json={"lora_name": "y"})
        response = admin.get("/admin/audit")
        everything = response.text + caplog.text + admin.get("/admin/usage/requests").text + admin.get("/metrics").text
        assert [each["id"] for each in admin.get("/admin/audit", params={"after": 2, "limit": 1}).json()["data"]] == [3]
    assert [
        [each[name] for name in ("actor", "action", "tenant", "status", "details")] for each in response.json()["data"]
    ] == [
        ["admin", "PUT /admin/tenants/alice", "alice", 201, {"weight": 2}],
        ["admin", "POST /admin/tenants/alice/keys", "alice", 201, {"key": alice.key_id, "expire_others_in": None}],
        [alice.key_id, "PUT /v1/adapters/x", "alice", 201, {"name": "x", "version": 1, "digest": digest}],
        ["admin", "POST /v1/unload_lora_adapter", None, 404, {"name": "y"}],
    ]
    assert not any(secret in everything for secret in ("private prompt", alice.key, "boss"))
