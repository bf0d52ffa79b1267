"""Bills by month, day and key; monthly budgets; and taking access away on a full disk."""

import contextlib
import json
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from polyrank import StorageError
from polyrank.cli import main
from polyrank.store.state import State
from polyrank.tenants import budgets
from polyrank.tenants.directory import Directory
from tests.support.engines import Gate, checked_engine, eventually
from tests.support.ledgers import record, write_records
from tests.support.serving import serving
from tests.support.tenants import Client, tenant


@pytest.fixture(scope="module")
def server(lm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("billing")
    with checked_engine(lm, ["B"], state_dir=folder) as engine, serving(engine, admin="boss") as http:
        yield SimpleNamespace(
            engine=engine, http=http, admin=Client(http, "boss"), folder=folder, database=engine.members.database
        )


@pytest.fixture
def command(server, capsys):
    def run(*words):
        main(["tenants", *words, "--url", str(server.http.base_url), "--admin-key", "boss"])
        return capsys.readouterr().out

    return run


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def test_a_month_s_bill_and_its_days(server, command):
    times = ["2020-11-30T23:59:59.9", "2020-12-01", "2020-12-01T12:00", "2020-12-31T23:59:59.9", "2021-01-01"]
    write_records(server.database, [record("old", at(text), 10**power, 1) for power, text in enumerate(times)])
    for _ in range(2):
        assert command("usage", "--month", "2020-12").split() == [
            "tenant,adapter,requests,prompt_tokens,cached_tokens,completion_tokens",
            "old,,3,1110,555,3",
        ]
        assert command("usage", "--month", "2020-12", "--by", "day").split()[1:] == [
            "old,2020-12-01,2,110,55,2",
            "old,2020-12-31,1,1000,500,1",
        ]
        server.engine.ledger.total_and_prune()
    for start in "2020-12-01T12:00", "2020-12-01T14:00+02:00", "1606824000", "1606824000000":
        assert command("usage", "--start", start, "--end", "2021-01-01", "--by", "tenant").split()[1:] == [
            "old,2,1100,550,2"
        ]
    assert len(server.admin.get("/admin/usage/requests", params={"month": "2020-12"}).json()["data"]) == 3


@pytest.mark.parametrize(
    ("query", "message"),
    [
        *(
            ({"start": text}, "could be a date or a Unix time")
            for text in ("20261201", "2026", "202612", "20261201120000")
        ),
        ({"end": "2026-12"}, "or give month"),
        ({"start": "01/12/2026"}, "its day or its month first"),
        ({"start": "2026-12-02", "end": "2026-12-01"}, "must be after start"),
        ({"start": "2026-12-01", "end": "2026-12-01"}, "does not include it"),
        ({"month": "2026-13"}, "YYYY-MM"),
        ({"month": "2026-12", "end": "2026-12-05"}, "either month, or start and end"),
    ],
)
def test_a_range_that_is_reversed_or_ambiguous_gets_a_message(server, query, message):
    for route in "/admin/usage", "/v1/usage/requests", "/admin/audit":
        response = server.admin.get(route, params=query)
        assert response.status_code == 400
        assert message in response.json()["error"]["message"]


def test_the_command_fails_on_a_date_with_no_dashes(command):
    with pytest.raises(SystemExit, match="start: 20261201 could be a date or a Unix time"):
        command("usage", "--start", "20261201")


def test_a_mistyped_tenant_gets_an_error_and_a_removed_one_its_bill(server, command):
    tenant(server.http, "idle")
    write_records(server.database, [record("gone", at("2019-01-01"))])
    for name, month, rows in ("idle", "2019-01", 0), ("gone", "2019-01", 1), ("gone", "2019-02", 0):
        assert len(command("usage", "--tenant", name, "--month", month).split()[1:]) == rows
    with pytest.raises(SystemExit, match="No tenant has the id 'ilde'"):
        command("usage", "--tenant", "ilde")


def test_dots_in_a_command_s_argument_do_not_reach_another_route(server, command):
    tenant(server.http, "dotted")
    with pytest.raises(SystemExit, match="no key with the id"):
        command("revoke", "dotted", "..")
    assert server.engine.tenants.find("dotted")


def test_labels_name_keys_in_lists_and_bills(server, command):
    first = tenant(server.http, "labelled")
    made = json.loads(command("key", "labelled", "--label", "staging"))
    command("label", "labelled", first.key_id, "production")
    for client in first, first, Client(server.http, made["key"]):
        client.ask().raise_for_status()
    assert [key["label"] for key in json.loads(command("show", "labelled"))["keys"]] == ["production", "staging"]
    command("revoke", "labelled", made["id"])
    rows = first.get("/v1/usage", params={"by": "key"}).json()["data"]
    assert {row["key"]: (row["label"], row["requests"]) for row in rows} == {
        first.key_id: ("production", 2),
        made["id"]: ("staging", 1),
    }
    assert json.loads(command("label", "labelled", first.key_id, ""))["label"] is None
    assert server.admin.post("/admin/tenants/labelled/keys", json={"label": "a\nb"}).status_code == 400
    assert first.get("/v1/usage", params={"by": "colour"}).status_code == 400


def test_a_budget_counts_running_requests_and_other_processes_until_the_month_ends(server, command, monkeypatch):
    client = tenant(server.http, "thrifty", limits={"tokens_per_month": 30})  # a request is 7 tokens
    client.ask().raise_for_status()
    with ThreadPoolExecutor() as pool, Gate(server.engine) as gate:
        held = pool.submit(client.ask, max_tokens=14, stop_token_ids=list(range(256)))  # reserves 17, and uses 4
        eventually(lambda: gate.steps)
        refused = client.ask()
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert "7 are used, and running requests have reserved 17" in refused.text
    assert held.result().json()["usage"]["total_tokens"] == 4
    write_records(server.database, [record("thrifty", time.time(), 4, 1), record("another", time.time(), 999)])
    assert [client.ask().status_code for _ in range(3)] == [200, 200, 429]
    server.engine.ledger.total_and_prune()
    server.http.server.config.app.state.budgets._tallies.clear()  # as after a restart
    refused = client.ask(max_tokens=1)
    assert "30 are used" in refused.text
    assert refused.headers["x-should-retry"] == "false"
    command("add", "thrifty", "--tokens-per-month", "37")
    assert [client.ask().status_code for _ in range(2)] == [200, 429]

    class NextMonth(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.fromtimestamp(time.time() + int(refused.headers["retry-after"]), zone)

    monkeypatch.setattr(budgets, "datetime", NextMonth)
    assert client.ask().status_code == 200


def test_one_tenant_s_reads_of_usage_hold_up_nobody_else(server, monkeypatch):
    greedy = tenant(server.http, "greedy")
    other = tenant(server.http, "other", limits={"tokens_per_month": 99})
    started, release, usage = [], threading.Event(), server.engine.ledger.usage

    def slow(period, by):
        if period.tenant == "greedy":
            started.append(1)
            release.wait(60)
        return usage(period, by)

    monkeypatch.setattr(server.engine.ledger, "usage", slow)
    with ThreadPoolExecutor(8) as pool:
        reads = [pool.submit(greedy.get, "/v1/usage") for _ in range(8)]
        try:
            eventually(lambda: len(list(server.engine.ledger.query_threads._jobs)) == 7)
            assert other.ask().status_code == 200
            assert other.get("/v1/usage").json()["data"][0]["requests"] == 1
            assert len(started) == 1
        finally:
            release.set()
    assert [read.result().status_code for read in reads] == [200] * 8


@contextlib.contextmanager
def no_file_can_be_written():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_revoking_and_suspending_apply_on_a_full_disk_and_are_stored_later(server):
    leaked, unpaid, changed = (tenant(server.http, name) for name in ("leaked", "unpaid", "changed"))
    spare = tenant(server.http, "leaked")
    with ThreadPoolExecutor() as pool, Gate(server.engine) as gate:
        running = pool.submit(unpaid.ask)
        eventually(lambda: gate.steps)
        with no_file_can_be_written():
            answers = [
                server.admin.delete(f"/admin/tenants/leaked/keys/{leaked.key_id}"),
                server.admin.put("/admin/tenants/unpaid", json={"suspended": True, "limits": {}}),
                server.admin.put("/admin/tenants/changed", json={"suspended": True, "weight": 2}),
                server.admin.put("/admin/tenants/unpaid", json={"suspended": False}),
            ]
            server.engine.tenants._read(None)  # as when another process changes these tenants
            statuses = [client.get("/v1/models").status_code for client in (leaked, spare, unpaid, changed)]
            aborted = running.result(30)
    assert [answer.status_code for answer in answers] == [200, 200, 507, 507]
    assert all("a restart would undo it" in answer.json()["warning"] for answer in answers[:2])
    assert (statuses, aborted.status_code) == ([401, 200, 403, 403], 403)
    server.admin.put("/admin/tenants/changed", json={"suspended": False}).raise_for_status()
    eventually(lambda: not any(map(server.engine.tenants.has_unstored_withdrawals, ("leaked", "unpaid"))))
    with contextlib.closing(State(server.folder)) as state:
        stored = Directory(state, purge=None)
    assert [bool(stored.authenticate(client.key.encode())) for client in (leaked, spare)] == [False, True]
    assert (stored.get("unpaid").suspended, stored.get("changed").suspended) == (True, False)


def test_the_reserve_makes_room_to_store_a_revocation_at_once(server, monkeypatch):
    client = tenant(server.http, "reserved")
    reserve, write = server.folder / "reserve", server.database.write
    size = reserve.stat().st_size

    def write_if_room(*arguments, **options):
        if reserve.stat().st_size == size:
            raise StorageError("full")
        return write(*arguments, **options)

    monkeypatch.setattr(server.database, "write", write_if_room)
    assert "warning" not in server.admin.delete(f"/admin/tenants/reserved/keys/{client.key_id}").json()
    with contextlib.closing(State(server.folder)) as state:
        assert not Directory(state, purge=None).authenticate(client.key.encode())
