"""Backups, restores and upgrades, as docs/operations.md describes them, and files that the database does not know."""

import itertools
import json
import os
import re
import shlex
import shutil
import sqlite3
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import sqlalchemy

from polyrank import ConfigError, StorageError
from polyrank.cli import main, parse
from polyrank.store import backup, schema
from polyrank.store.blobs import Blobs
from polyrank.store.catalog import Catalog
from polyrank.store.database import format_of
from polyrank.store.state import State
from polyrank.tenants.directory import Directory
from tests.support.engines import Gate, checked_engine, eventually, greedy, random_prompt
from tests.support.formats import downgrade
from tests.support.ledgers import flags, new_place, record, state_arguments
from tests.support.serving import serving
from tests.support.tenants import Client, tenant

PROMPT = random_prompt(9)


def state_command(name, *file, place):
    main(["state", name, *map(str, file), *flags(place)])


def store(state, content):
    """Stores a file as a registration does, and returns its digest."""
    with state.blobs.scratch() as scratch:
        Path(scratch, "file").write_bytes(content)
        blob = state.blobs.prepare(Path(scratch, "file"))
        with state.loose_files.uploading([blob]), state.database.write() as connection:
            state.blobs.put(blob)
            connection.execute(sqlalchemy.insert(schema.blobs).values(digest=blob.digest, size=blob.size))
    return blob.digest


def stored_names(place):
    with closing(State(*state_arguments(place), as_found=True)) as state:
        return set(state.blobs.names())


def tables(place):
    with closing(State(*state_arguments(place), as_found=True)) as state, state.database.read() as connection:
        found = {"format": format_of(connection)}
        for table in backup._tables(connection):
            nulls = (column.is_(None) for column in table.c)  # JSON's null reads as None too
            rows = connection.execute(sqlalchemy.select(table, *nulls))
            found[table.name] = sorted((tuple(row) for row in rows if row[0] != "polyrank.id"), key=repr)
    return found


@pytest.fixture(scope="module")
def made(lm, tmp_path_factory):
    """A stopped state with two adapters, a tenant, a key and a usage record."""
    folder = tmp_path_factory.mktemp("made")
    with checked_engine(lm, ["A", "B"], state_dir=folder) as engine:
        engine.tenants.put("acme", {"weight": 3})
        engine.tenants.create_key("acme")
        adapters = [{"name": "A", "version": 1}]
        engine.ledger.add_request(record("acme", time.time(), adapter="A", version="1", adapters=adapters))
    return folder


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made, tmp_path / "state")


@pytest.mark.parametrize(("source", "target"), [("sqlite", "postgres"), ("postgres", "sqlite")])
def test_a_backup_during_uploads_and_traffic_restores_to_the_same_answers_keys_and_bills(
    request, start, lm, tmp_path, monkeypatch, source, target
):
    origin, copy = new_place(request, source, tmp_path / "origin"), new_place(request, target, tmp_path / "copy")
    engine = start(lm, ["A"], max_lora_versions=1, **origin)
    stop, uploaded = threading.Event(), []

    def view(http):
        own, admin = Client(http, steady.key), Client(http, "boss")
        return [
            *(own.get(path).json() for path in ("/v1/usage?by=day,version,key", "/v1/usage/requests")),
            *(admin.get(path).json() for path in ("/admin/tenants/steady", "/admin/audit?tenant=steady")),
            Client(http, revoked.key).ask().status_code,
            [own.ask(model=name, logprobs=1).json()["choices"] for name in ("own", "A")],
            own.get("/v1/adapters").json(),  # last, since it says where each is cached
        ]

    def churn():
        """Each upload deletes the weights of the one before."""
        for name in itertools.takewhile(lambda _: not stop.is_set(), itertools.cycle("BCD")):
            busy.upload("x", lm.adapters[name]).raise_for_status()
            replies.append(busy.ask(model="x").json())
            uploaded.append(name)

    def copy_late(*arguments):
        """Lets an upload delete a file that the backup has just listed."""
        if next(passes) < 2:
            count = len(uploaded)
            eventually(lambda: len(uploaded) > count or churning.done())
        return copy_files(*arguments)

    copy_files, passes, replies = backup._copy_files, itertools.count(), []
    monkeypatch.setattr(backup, "_copy_files", copy_late)
    with serving(engine, admin="boss") as http, ThreadPoolExecutor() as pool:
        steady, revoked, busy = tenant(http, "steady", weight=2), tenant(http, "steady"), tenant(http, "busy")
        Client(http, "boss").delete(f"/admin/tenants/steady/keys/{revoked.key_id}").raise_for_status()
        steady.upload("own", lm.adapters["A"]).raise_for_status()
        steady.ask(model="own")
        engine.ledger.flush()
        engine.ledger.total_and_prune()
        steady.ask(model="A")
        churning = pool.submit(churn)
        try:
            eventually(lambda: uploaded or churning.done())
            engine.ledger.flush()
            state_command("backup", tmp_path / "backup", place=origin)
        finally:
            stop.set()
        churning.result()
        before = view(http)
    state_command("restore", tmp_path / "backup", place=copy)
    restored = start(lm, [], **copy)
    with serving(restored, admin="boss") as http:
        assert view(http) == before
        assert before[-3] == 401
        own = Client(http, busy.key)
        (bill,) = own.get("/v1/usage").json()["data"]
        billed = replies[: bill["requests"]]
        assert [row["id"] for row in own.get("/v1/usage/requests").json()["data"]] == [reply["id"] for reply in billed]
        assert bill["completion_tokens"] == sum(reply["usage"]["completion_tokens"] for reply in billed)
        (result,) = restored.batch([greedy(PROMPT, "x", tenant="busy")])
        assert result.adapters[0].version >= 3
        lm.check(result, uploaded[result.adapters[0].version - 1])
        own.upload("new", lm.adapters["B"]).raise_for_status()  # new rows get new numbers
        assert Client(http, steady.key).get("/v1/usage?by=tenant").json()["data"][0]["requests"] == 4


@pytest.mark.parametrize(("kind", "revision"), [("postgres", "2"), ("s3", "3")])
def test_a_state_moves_to_postgresql_and_back_unchanged_in_its_own_format(request, folder, tmp_path, kind, revision):
    if revision != "3":
        downgrade(f"sqlite:///{folder}/polyrank.sqlite", revision)
    places = [{"state_dir": folder}, new_place(request, kind, tmp_path / "shared"), {"state_dir": tmp_path / "back"}]
    expected = tables(places[0]), stored_names(places[0])
    for source, target in itertools.pairwise(places):
        state_command("backup", tmp_path / "backup", place=source)
        state_command("restore", tmp_path / "backup", place=target)
    assert (expected[0]["format"], len(expected[1])) == (revision, 2)
    for place in places[0], places[2]:
        assert (tables(place), stored_names(place)) == expected
    State(*state_arguments(places[1])).close()
    assert (tmp_path / "backup").stat().st_mode & 0o777 == 0o600


def test_backups_and_restores_overwrite_nothing_and_invent_nothing(folder, tmp_path):
    place, file = {"state_dir": folder}, tmp_path / "backup"
    state_command("backup", file, place=place)
    before = tables(place)
    for name, path, target, message in (
        ("restore", file, place, "already holds a state"),
        ("restore", folder / "polyrank.sqlite", {"state_dir": tmp_path / "new"}, "is not a backup"),
        ("backup", folder / "polyrank.sqlite", place, "is not a backup, so it is not replaced"),
        ("backup", file, {"state_dir": tmp_path / "new"}, "is not a state folder"),
        ("backup", file, {}, "Give either --state-dir"),
    ):
        with pytest.raises(SystemExit, match=message):
            state_command(name, path, place=target)
    assert (tables(place), sorted(os.listdir(tmp_path))) == (before, ["backup", "state"])


def test_a_restore_refuses_the_storage_of_another_database(request, folder, tmp_path):
    first, second = (new_place(request, "postgres", tmp_path / "shared") for _ in range(2))
    state_command("backup", tmp_path / "backup", place={"state_dir": folder})
    state_command("restore", tmp_path / "backup", place=first)
    with pytest.raises(SystemExit, match="the storage has another state's"):
        state_command("restore", tmp_path / "backup", place=second)
    State(*state_arguments(first)).close()


@pytest.mark.parametrize(
    ("prefix", "change", "message"),
    [
        ("blobs/", lambda data: data[:-1] + b"?", "does not have that SHA-256"),
        ("tables/versions", lambda data: data[:-9], "or is damaged"),
        ("polyrank-backup", lambda data: json.dumps(json.loads(data) | {"format": "99"}), "from a later release"),
    ],
)
def test_a_damaged_backup_restores_nothing_and_a_good_one_can_follow(folder, tmp_path, prefix, change, message):
    target = {"state_dir": tmp_path / "target"}
    state_command("backup", tmp_path / "good", place={"state_dir": folder})
    with zipfile.ZipFile(tmp_path / "good") as good, zipfile.ZipFile(tmp_path / "bad", "w") as bad:
        for name in good.namelist():
            bad.writestr(name, change(good.read(name)) if name.startswith(prefix) else good.read(name))
    with pytest.raises(SystemExit, match=message):
        state_command("restore", tmp_path / "bad", place=target)
    assert tables(target) == {"format": None}
    state_command("restore", tmp_path / "good", place=target)
    assert tables(target) == tables({"state_dir": folder})


def test_a_damaged_file_fails_the_commands_but_costs_only_itself(folder, tmp_path):
    damaged, whole = sorted((folder / "blobs").iterdir())
    damaged.write_bytes(b"rot")
    for name, place in ("backup", folder), ("restore", tmp_path / "target"):
        with pytest.raises(SystemExit, match=damaged.name):
            state_command(name, tmp_path / "backup", place={"state_dir": place})
    assert stored_names({"state_dir": tmp_path / "target"}) == {whole.name}


def test_a_backup_that_lacks_a_file_does_not_replace_one_that_may_have_it(folder, tmp_path):
    place = {"state_dir": folder}
    state_command("backup", tmp_path / "backup", place=place)
    whole = (tmp_path / "backup").read_bytes()
    lost = min((folder / "blobs").iterdir())
    lost.unlink()
    for _ in range(2):
        with pytest.raises(SystemExit, match=lost.name) as failure:
            state_command("backup", tmp_path / "backup", place=place)
        assert (tmp_path / "backup").read_bytes() == whole
    assert "backup.incomplete" in str(failure.value)
    with pytest.raises(SystemExit, match=lost.name):
        state_command("restore", tmp_path / "backup.incomplete", place={"state_dir": tmp_path / "target"})
    assert tables({"state_dir": tmp_path / "target"}) == tables(place)


def test_a_backup_that_fails_leaves_the_last_one_in_place(folder, tmp_path, monkeypatch):
    def unreachable(*_):
        raise StorageError("The adapters' storage cannot be used")

    state_command("backup", tmp_path / "backup", place={"state_dir": folder})
    before = (tmp_path / "backup").read_bytes()
    monkeypatch.setattr(Blobs, "opened", unreachable)
    with pytest.raises(SystemExit, match="cannot be used"):
        state_command("backup", tmp_path / "backup", place={"state_dir": folder})
    assert ((tmp_path / "backup").read_bytes(), sorted(os.listdir(tmp_path))) == (before, ["backup", "state"])


@pytest.mark.parametrize("new", [True, False], ids=["an empty database", "an older database"])
def test_a_copy_without_its_log_is_refused_untouched_and_opens_once_it_has_it(folder, tmp_path, new):
    origin, copy = tmp_path / "new" if new else folder, tmp_path / "copy"
    with closing(State(origin)) as state:
        digest = store(state, b"the only copy")
        shutil.copytree(origin / "blobs", copy / "blobs")
        shutil.copy(origin / "polyrank.sqlite", copy)
        log = (origin / "polyrank.sqlite-wal").read_bytes()
    before = (copy / "polyrank.sqlite").read_bytes(), set(os.listdir(copy / "blobs"))
    with pytest.raises(ConfigError, match=f"does not know 1 of the stored files .* {digest}.*sqlite-wal"):
        State(copy)
    assert ((copy / "polyrank.sqlite").read_bytes(), set(os.listdir(copy / "blobs"))) == before
    (copy / "polyrank.sqlite-wal").write_bytes(log)
    State(copy).close()
    assert set(os.listdir(copy / "blobs")) == before[1]


def test_an_earlier_release_s_leftovers_are_quarantined_and_the_state_opens(folder, tmp_path, capsys, caplog):
    place, leftover = {"state_dir": folder}, "ab" * 32
    downgrade(f"sqlite:///{folder}/polyrank.sqlite", "2")
    (folder / "blobs" / ".DS_Store").touch()  # which is not a stored file, and is left alone
    names = stored_names(place)
    (folder / "blobs" / leftover).write_bytes(b"left over")
    with pytest.raises(ConfigError, match="`polyrank state quarantine`"):
        State(folder)
    state_command("backup", tmp_path / "backup", place=place)
    assert "leaves out 1 stored files" in caplog.text
    assert tables(place)["format"] == "2"
    state_command("quarantine", place=place)
    assert leftover in capsys.readouterr().out
    State(folder).close()
    assert (stored_names(place), (folder / "quarantine" / leftover).read_bytes()) == (names, b"left over")


def test_a_start_on_shared_storage_spares_uploads_and_unknown_files(request, tmp_path, monkeypatch):
    place = new_place(request, "postgres", tmp_path / "shared")
    with closing(State(*state_arguments(place))) as state:
        stage = state.blobs.stage

        def stage_among_starts(blob):
            State(*state_arguments(place)).close()
            stage(blob)
            State(*state_arguments(place)).close()

        monkeypatch.setattr(state.blobs, "stage", stage_among_starts)
        digest = store(state, b"weights")
        with state.database.write() as connection:  # as if the database were put back to an earlier time
            connection.execute(sqlalchemy.delete(schema.blobs))
    with pytest.raises(ConfigError, match="does not know 1 of the stored files"):
        State(*state_arguments(place))
    state_command("quarantine", place=place)
    State(*state_arguments(place)).close()
    assert (tmp_path / "shared" / "quarantine" / digest).read_bytes() == b"weights"


def test_an_upload_that_outlasts_its_record_keeps_its_file(tmp_path, monkeypatch):
    """Another process's start forgets a record that seems a day old, as it may after a jump of the clock."""
    monkeypatch.setattr("polyrank.store.loose_files._LONGEST_JOB_SECONDS", -1)
    with closing(State(tmp_path)) as state:
        monkeypatch.setattr(state.blobs, "stage", lambda blob: State(tmp_path).close())
        digest = store(state, b"weights")
        assert state.blobs.names() == [digest]


def test_a_deletion_is_on_the_disk_before_its_record_is_gone(tmp_path, monkeypatch):
    """Otherwise a loss of power could bring the file back as an unknown one, and no server would start."""
    flushes = []

    def flush(path):
        with state.database.read() as connection:
            loose = connection.scalars(sqlalchemy.select(schema.loose_files.c.digest)).all()
        flushes.append((path.name, state.blobs.names(), loose))

    with closing(State(tmp_path)) as state:
        digest = store(state, b"weights")
        monkeypatch.setattr("polyrank.store.blobs.flush", flush)
        catalog = Catalog(state, None, 1)
        catalog.find_orphans()
        catalog.collect(catalog.orphans())
    assert flushes == [("blobs", [], [digest])]


def test_a_new_server_takes_over_with_no_request_failed_or_unbilled(start, lm, folder, tmp_path):
    old = start(lm, [], state_dir=folder)
    with ExitStack() as old_server, ThreadPoolExecutor() as pool:
        old_http = old_server.enter_context(serving(old, admin="boss"))
        before = tenant(old_http, "steady")
        with Gate(old) as gate:
            open_request = pool.submit(before.ask, model="A")
            eventually(lambda: gate.steps)
            state_command("backup", tmp_path / "backup", place={"state_dir": folder})
            with serving(start(lm, [], state_dir=folder), admin="boss") as http:
                after = Client(http, before.key)
                answer = after.ask(model="A").json()["choices"]
                old_http.server.should_exit = True
                eventually(lambda: not old_http.server.servers[0].is_serving())
                gate.allow(4)
                assert open_request.result().json()["choices"] == answer
                old_server.close()
                old.close()  # as its process does, which writes the last usage
                assert after.get("/v1/usage").json()["data"][0]["completion_tokens"] == 8


def test_a_server_of_format_2_can_go_on_after_the_migration(folder):
    """Its rows lack the new columns, and it refuses any setting of a tenant that it does not know."""
    downgrade(f"sqlite:///{folder}/polyrank.sqlite", "2")
    with closing(sqlite3.connect(folder / "polyrank.sqlite")) as old:
        names = [name for (name,) in old.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        columns = {name: {row[1] for row in old.execute(f"PRAGMA table_info({name})")} for name in names}
        with closing(State(folder)) as state, closing(Directory(state, lambda tenant: None)) as tenants:
            tenants.put("acme", {"limits": {"max_queued": 2}})
        for name in names:
            now = {row[1]: row for row in old.execute(f"PRAGMA table_info({name})")}
            assert columns[name] <= now.keys()
            assert all(not now[added][3] or now[added][4] for added in now.keys() - columns[name])  # null, or a default
        (settings,) = old.execute("SELECT settings FROM tenants WHERE id = 'acme'").fetchone()
    assert json.loads(settings) == {"weight": 3, "limits": {"max_queued": 2}}


def test_the_documented_commands_parse():
    page = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
    commands = re.findall(r"^polyrank (state .*)", page, re.MULTILINE)
    assert {parse(shlex.split(command)).run.__name__ for command in commands} == {"_backup", "_restore", "_quarantine"}
