"""Totals and pruning, checked against sums of the records themselves."""

import random
import time
from collections import Counter, defaultdict
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

import pytest
import sqlalchemy

from polyrank import RequestError
from polyrank.errors import UnreachableError
from polyrank.store import daily_totals, schema, usage_queries
from polyrank.store import ledger as ledger_module
from polyrank.store.ledger import Ledger
from polyrank.store.periods import DAY_SECONDS, Period
from polyrank.store.state import State
from polyrank.tenants.directory import Directory
from tests.support.ledgers import new_place, record, state_arguments, write_records

TODAY = time.time() // DAY_SECONDS * DAY_SECONDS
TOKENS = "prompt_tokens", "cached_tokens", "completion_tokens"
both_kinds = pytest.mark.parametrize("books", ["sqlite", "postgres"], indirect=True)


@pytest.fixture
def books(request, tmp_path, monkeypatch):
    """A ledger that keeps five days of records, and totals them only when it is told to."""
    monkeypatch.setattr(Ledger, "_total_regularly", lambda self: None)
    monkeypatch.setattr(ledger_module, "_PAUSE_SECONDS", 0)
    place = new_place(request, getattr(request, "param", "sqlite"), tmp_path)
    with closing(State(*state_arguments(place))) as state, closing(Ledger(state, retention_days=5)) as ledger:
        yield SimpleNamespace(state=state, database=state.database, ledger=ledger)


def random_records(rng, count):
    """Records of the last ten days, in no order of time, and some exactly at midnight."""
    return [
        record(
            rng.choice("ab"),
            TODAY - rng.randrange(10) * DAY_SECONDS + rng.choice([0, DAY_SECONDS - 0.25, rng.uniform(0, DAY_SECONDS)]),
            rng.randrange(1 << 30),
            rng.randrange(99),
            key=rng.choice([None, "one", "two"]),
            **rng.choice([{}, {"adapter": "x", "version": "1"}, {"adapter": "x", "version": "2"}, {"adapter": "x,y"}]),
        )
        for _ in range(count)
    ]


def within(records, period):
    start = max(period.start or 0, period.tenant_created or 0)
    end = period.end or float("inf")
    return [row for row in records if period.tenant in (None, row["tenant"]) and start <= row["time"] < end]


def check_totals(ledger, records, period, by):
    expected = defaultdict(Counter)
    for row in within(records, period):
        day = datetime.fromtimestamp(row["time"], UTC).date().isoformat()
        group = tuple((row | {"day": day})[name] for name in ("tenant", *by))
        expected[group].update({"requests": 1, **{name: row[name] for name in TOKENS}})
    found = {
        tuple(row[name] for name in ("tenant", *by)): {name: row[name] for name in ("requests", *TOKENS)}
        for row in ledger.usage(period, by)
    }
    assert found == expected


def paged_ids(ledger, period):
    ids = []
    while page := ledger.requests(period, ids[-1] if ids else None, 70):
        ids += [row["id"] for row in page]
    return ids


@both_kinds
def test_any_period_adds_up_however_many_of_the_records_are_totalled(books, monkeypatch):
    monkeypatch.setattr(daily_totals, "BATCH_RECORDS", 70)
    rng = random.Random(0)
    records = random_records(rng, 200)
    write_records(books.database, records)
    created = TODAY - 4.5 * DAY_SECONDS  # earlier records are those of another tenant with that id
    with books.database.write() as connection:
        connection.execute(sqlalchemy.insert(schema.tenants).values(id="a", created=created, settings={}))

    def moment():
        return TODAY - DAY_SECONDS * rng.choice([rng.randrange(10), rng.uniform(-1, 10)])

    for more_waits in True, True, False, False:
        for _ in range(8):
            start, end = sorted([moment(), moment()])
            if rng.random() < 0.2:
                end = start + 9000
            tenant, tenant_created = rng.choice([(None, None), ("a", None), ("b", None), ("a", created)])
            period = Period(tenant, rng.choice([start, start, None]), rng.choice([end, end, None]), tenant_created)
            by = [name for name in ("day", "adapter", "version", "key") if rng.random() < 0.5]
            check_totals(books.ledger, records, period, by)
            assert paged_ids(books.ledger, period) == [row["id"] for row in within(records, period)]
        assert daily_totals.total_next_batch(books.database) == more_waits


@both_kinds
def test_pruning_keeps_totals_and_says_what_it_can_no_longer_answer(books, monkeypatch):
    monkeypatch.setattr(daily_totals, "BATCH_RECORDS", 20)
    kept_from = TODAY - 5 * DAY_SECONDS
    records = [*random_records(random.Random(1), 100), record("a", kept_from - 1)]
    write_records(books.database, records)
    books.ledger.total_and_prune()
    recent = [row["id"] for row in records if row["time"] >= kept_from]
    with books.database.read() as connection:
        assert set(connection.scalars(sqlalchemy.select(schema.requests.c.id))) == {*recent, records[-1]["id"]}
    assert paged_ids(books.ledger, Period()) == recent
    records.append(record("b", TODAY))
    write_records(books.database, records[-1:])
    for period in Period(), Period("a", kept_from - 2 * DAY_SECONDS, kept_from + 5000):
        check_totals(books.ledger, records, period, ["day", "adapter", "version", "key"])
    with pytest.raises(RequestError, match="must be at midnight UTC"):
        books.ledger.usage(Period(start=kept_from - 5000))
    with pytest.raises(RequestError, match="have been pruned"):
        books.ledger.requests(Period(), next(row["id"] for row in records if row["time"] < kept_from), 10)


@both_kinds
def test_records_from_before_format_3_get_their_versions_from_their_adapters(books):
    adapters = [{"name": name, "version": version} for version, name in enumerate(["image", *"abcd"], 8)]
    expected = {None: None, "a": "9", "a,b": "9,10", "a,b,c": "9,10,11", "a,b,c,d": "9,10,11,12"}
    records = [record("t", TODAY, adapter=name, adapters=adapters[:size]) for size, name in enumerate(expected, 1)]
    write_records(books.database, records)
    for _ in range(2):
        for rows in books.ledger.usage(Period(), ["adapter", "version"]), books.ledger.requests(Period(), None, 9):
            assert {row["adapter"]: row["version"] for row in rows} == expected
        books.ledger.total_and_prune()


def test_numbers_are_not_used_again_once_every_record_is_old(books):
    records = [record("a", TODAY - 9 * DAY_SECONDS) for _ in range(3)]
    write_records(books.database, records)
    books.ledger.total_and_prune()
    records.append(record("a", TODAY))
    write_records(books.database, records[-1:])
    check_totals(books.ledger, records, Period(), ["day"])


def test_two_processes_that_total_at_once_count_each_record_once(books, monkeypatch):
    records = random_records(random.Random(2), 20)
    write_records(books.database, records)
    read_batch = daily_totals._batch_totals

    def overtaken(*arguments):
        rows = read_batch(*arguments)
        monkeypatch.setattr(daily_totals, "_batch_totals", read_batch)
        daily_totals.total_next_batch(books.database)
        return rows

    monkeypatch.setattr(daily_totals, "_batch_totals", overtaken)
    daily_totals.total_next_batch(books.database)
    check_totals(books.ledger, records, Period(), [])


@both_kinds
def test_a_commit_whose_answer_is_lost_is_not_billed_twice(books, monkeypatch):
    write = books.database.write

    @contextmanager
    def losing(*, committed):
        with write() as connection:
            yield connection
            if not committed:
                raise UnreachableError("The database is not available")
        raise UnreachableError("The database is not available")

    records = random_records(random.Random(3), 12)
    for start, committed in (0, False), (3, True), (6, False):
        monkeypatch.setattr(books.database, "write", partial(losing, committed=committed))
        for row in records[start : start + 3]:
            books.ledger.add_request(row)
        books.ledger.add_action({"time": 0, "actor": "admin", "action": "", "status": 200})
    monkeypatch.setattr(books.database, "write", write)
    for row in records[9:]:
        books.ledger.add_request(row)
    check_totals(books.ledger, records, Period(), [])
    assert books.ledger.tally(Period("a"), None).own == books.ledger.added_tokens["a"]


def test_a_tenant_that_is_made_again_sees_none_of_the_first_s_totals(books):
    with closing(Directory(books.state, lambda tenant: None)) as tenants:
        tenants.put("a", {})
        write_records(books.database, [record("a", time.time(), 100)])
        books.ledger.total_and_prune()
        write_records(books.database, [record("a", time.time(), 20)])
        tenants.delete("a")
        created = tenants.put("a", {})[0].created
    write_records(books.database, [record("a", time.time(), 3)])
    books.ledger.total_and_prune()
    for period, tokens in (Period("a", tenant_created=created), 3), (Period("a"), 123):
        assert [row["prompt_tokens"] for row in books.ledger.usage(period)] == [tokens]


def test_a_query_s_work_does_not_grow_with_the_records_of_other_days(books, monkeypatch):
    """The work is counted in instructions of SQLite's virtual machine."""
    monkeypatch.setattr("polyrank.store.database._INSTRUCTIONS_BETWEEN_CHECKS", 100)
    checks = []
    monkeypatch.setattr("polyrank.store.database.checkpoint", lambda: checks.append(1))
    write_records(books.database, [record("a", TODAY - 2 * DAY_SECONDS + 9) for _ in range(3000)])
    write_records(books.database, [record("a", TODAY - DAY_SECONDS + 9)])
    write_records(books.database, [record("a", TODAY + 9) for _ in range(3000)])
    yesterday = TODAY - DAY_SECONDS + 5

    def work():
        checks.clear()
        for tenant in None, "a":
            assert books.ledger.usage(Period(tenant))[0]["requests"] == 6001
            assert books.ledger.usage(Period(tenant, yesterday), ["day"])[0]["requests"] == 1
            assert len(books.ledger.requests(Period(tenant, yesterday, TODAY), None, 10)) == 1
        assert books.ledger.tally(Period("a", TODAY), None).tokens == 21000
        return len(checks)

    assert work() > 2000
    books.ledger.total_and_prune()
    assert work() < 40


@both_kinds
def test_a_query_that_is_too_long_or_too_large_is_refused(books, monkeypatch):
    write_records(books.database, [record("a", TODAY), record("b", TODAY)])
    monkeypatch.setattr(usage_queries, "MOST_TOTALS", 1)
    with pytest.raises(RequestError, match="more than 1 rows"):
        books.ledger.usage(Period())
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    with monkeypatch.context() as patch:
        patch.setattr(ledger_module, "READ_SECONDS", 0.02)
        patch.setattr(usage_queries, "records", lambda _, snapshot, *rest: snapshot.exec_driver_sql(endless).all())
        with pytest.raises(RequestError, match="takes more than"):
            books.ledger.requests(Period(), None, 1)
    assert len(books.ledger.usage(Period("a"))) == 1
