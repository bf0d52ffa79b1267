"""The state folder: what survives, what is collected, and what happens when the disk fails."""

import os
import random
import resource
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import filelock
import psutil
import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from safetensors.torch import load_file, save_file

from polyrank import AdapterError, ConfigError, NotFoundError, StorageError
from polyrank.store import schema
from polyrank.store.state import State
from tests.support import tiny
from tests.support.engines import Gate, eventually, greedy, is_idle, random_prompt
from tests.support.internals import (
    registry_of,
)
from tests.support.killed_registration import states_after_kills
from tests.support.kinds import KINDS, KindsOracle, check_kinds
from tests.support.media import ROOMY
from tests.support.oracle import Oracle
from tests.support.pictures import picture, says
from tests.support.serving import serving

PROMPT = random_prompt(9)


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def files(state):
    assert not os.listdir(state / "scratch")
    return sorted(os.listdir(state / "blobs"))


def answers_as(engine, oracle, selector, adapter):
    (result,) = engine.batch([greedy(PROMPT, selector, 3)])
    oracle.check(result, adapter)
    return result.adapters[0].version


def test_every_kind_survives_a_restart_without_its_source(start, lm, tmp_path, state):
    oracle = KindsOracle(lm.source, tmp_path / "sources")
    for name, settings in KINDS.items():
        oracle.make_adapter(name, **settings)
    tokenizer = tiny.tokenizer("<tool>", chat_template="<tool>{{ messages[0].content }}")
    tokenizer.save_pretrained(oracle.adapters["dora"])
    with start(oracle, state_dir=state, dtype="bfloat16", max_added_tokens=2) as first:
        registered = first.adapters()
    oracle.adapters = {name: each.rename(tmp_path / name) for name, each in oracle.adapters.items()}
    engine = start(oracle, [], state_dir=state, **ROOMY)  # in another type, and with other limits
    assert engine.adapters() == registered
    assert engine.stats().adapters_on_host == 0
    check_kinds(engine, oracle, PROMPT)
    assert engine.chat([{"role": "user", "content": "a"}], "dora", max_tokens=1).prompt_token_ids == [258, 97]
    engine.close()
    with pytest.raises(AdapterError, match="--max-added-tokens"):
        start(oracle, [], state_dir=state, max_added_tokens=0).generate([1], "tokens")


def test_a_kill_at_any_step_of_a_registration_loses_and_leaves_nothing(start, lm, tmp_path, state):
    with start(lm, ["C"], state_dir=state) as engine:
        for adapter in "DA":  # the next registration drops the first of these
            engine.add_adapter("x", lm.adapters[adapter])
    versions = []
    for killed in states_after_kills(lm.source, state, lm.adapters["B"], tmp_path / "out"):
        with start(lm, [], state_dir=killed) as engine:
            versions.append(engine.adapter("x").version)
            answers_as(engine, lm, "x", "DAB"[versions[-1] - 1])
            answers_as(engine, lm, "C", "C")
            assert len(files(killed)) == 3
    assert versions == sorted(versions)
    assert min(versions.count(2), versions.count(3)) > 5


def test_versions_rollback_and_retention_over_http(start, lm, state):
    engine = start(lm, [], state_dir=state, max_lora_versions=2)
    with serving(engine) as http:

        def put(adapter):
            return http.put("/admin/adapters/a/b", json={"source": str(lm.adapters[adapter])}).json()["version"]

        def roll_back(**body):
            response = http.post("/admin/adapters/a/b/rollback", **{"json": body} if body else {})
            return response.json().get("version", response.status_code)

        def stored():
            return [each["version"] for each in http.get("/admin/adapters/a/b").json()["versions"]]

        assert [put("A"), roll_back(), put("B")] == [1, 400, 2]
        assert http.patch("/admin/adapters/a/b@1", json={"kept": True}).json()["kept"]
        assert ([put("C"), put("D")], stored(), len(files(state))) == ([3, 4], [1, 3, 4], 3)
        assert [answers_as(engine, lm, *each) for each in [("a/b", "D"), ("a/b@1", "A"), ("a/b@3", "C")]] == [4, 1, 3]
        assert [roll_back(), roll_back(), roll_back(), roll_back(version=2), roll_back(version=3)] == [
            3,
            1,
            400,
            404,
            3,
        ]
        reply = http.post("/v1/completions", json={"model": "a/b", "prompt": "x", "max_tokens": 1}).json()
        assert reply["adapters"] == [{"name": "a/b", "version": 3, "digest": engine.adapter("a/b@3").digest}]
        with pytest.raises(NotFoundError, match="these are stored: 1, 3, 4"):
            engine.generate("x", "a/b@2")
        assert (put("B"), stored()) == (5, [1, 3, 4, 5])
        assert http.delete("/admin/adapters/a/b@5").status_code == 409
        http.delete("/admin/adapters/a/b")
    eventually(lambda: not files(state) and engine.stats().adapter_disk_bytes == 0)


def test_content_is_stored_once_and_goes_with_its_last_name_or_request(start, lm, state):
    engine = start(lm, ["A"], state_dir=state, max_cpu_loras=1)
    for name in "x", "y":
        engine.add_adapter(name, lm.adapters["B"])
    assert len(files(state)) == 2
    engine.remove_adapter("x")
    with Gate(engine) as gate, ThreadPoolExecutor() as pool:
        first = pool.submit(answers_as, engine, lm, "A", "A")
        eventually(lambda: gate.steps)
        queued = pool.submit(engine.batch, [greedy(PROMPT, "y")])  # not yet read from the disk
        eventually(lambda: engine.stats().waiting)
        engine.remove_adapter("y")
        assert len(files(state)) == 2
        gate.allow(4)
        first.result()
        gate.allow(7)
    lm.check(queued.result()[0], "B")
    eventually(lambda: len(files(state)) == 1)


def test_a_launch_does_not_undo_a_later_replacement(start, vlm, state):
    def launch(default):
        return start(vlm, [], state_dir=state, default_mm_loras={"image": vlm.adapters[default]})

    with launch("A") as engine:
        engine.add_adapter("image", vlm.adapters["tower"])
    with launch("A") as engine:
        vlm.check(engine.batch([greedy(says(picture(1)))])[0], "tower", vlm.inputs(says(picture(1)))[1])
    assert launch("B").adapter("image").version == 3


def test_a_folder_of_another_model_format_or_process_is_refused(start, lm, tmp_path, state):
    tuned = shutil.copytree(lm.source, tmp_path / "tuned")
    shard = min(tuned.glob("*.safetensors"))
    save_file({name: each * 1.01 for name, each in load_file(shard).items()}, shard)
    start(lm, ["A"], state_dir=state).close()
    with filelock.FileLock(state / "polyrank.lock"), pytest.raises(ConfigError, match="Another process"):  # as format 1
        start(lm, state_dir=state)
    with pytest.raises(ConfigError, match=f"made for another base model, {lm.source}"):
        start(Oracle(tuned, None), state_dir=state)
    start(Oracle(shutil.copytree(lm.source, tmp_path / "moved"), None), state_dir=state).close()
    with closing(sqlite3.connect(state / "polyrank.sqlite")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(ConfigError, match="format 999, from a later release"):
        start(lm, state_dir=state)
    (state / "polyrank.sqlite").write_bytes(b"garbage" * 999)
    with pytest.raises(ConfigError, match="not a database"):
        start(lm, state_dir=state)
    (state / "polyrank.sqlite").unlink()
    with pytest.raises(ConfigError, match="Restore it"):
        start(lm, state_dir=state)
    assert len(files(state)) == 1


def test_the_migrations_give_today_s_tables(state):
    with closing(State(state)) as opened, opened.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_a_damaged_file_fails_its_own_requests_until_it_is_registered_again(start, lm, state):
    start(lm, ["A"], state_dir=state).close()
    (blob,) = (state / "blobs").iterdir()
    blob.write_bytes(blob.read_bytes()[:-4] + bytes(4))
    engine = start(lm, ["B"], state_dir=state)
    with pytest.raises(StorageError, match="damaged"):
        engine.generate("x", "A")
    answers_as(engine, lm, "B", "B")
    engine.add_adapter("A", lm.adapters["A"])
    answers_as(engine, lm, "A@1", "A")


@pytest.mark.parametrize("full", ["files", "database", "budget"])
def test_a_full_disk_gets_a_507_and_changes_nothing(start, lm, state, full):
    engine = start(lm, ["B"], state_dir=state, lora_disk_bytes=20_000 if full == "budget" else None)
    before, limits = files(state), resource.getrlimit(resource.RLIMIT_FSIZE)
    database = registry_of(engine).catalog._database._engine

    def cap(connection, *_):
        connection.execute("PRAGMA max_page_count = 1")

    source = lm.adapters["A"]
    if full == "database":
        sqlalchemy.event.listen(database, "checkout", cap)
        source = f"{source}/{'./' * 1990}"  # its record needs a new page
    with serving(engine) as http:
        try:
            if full == "files":
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
            response = http.put("/admin/adapters/B", json={"source": str(source)})
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert response.status_code == 507
    assert ("--lora-disk-bytes" if full == "budget" else "is its disk full?") in response.text
    assert (files(state), answers_as(engine, lm, "B", "B")) == (before, 1)


def test_a_temporary_state_ends_with_its_engine(start, lm):
    engine = start(lm)
    folder = registry_of(engine)._blobs._folder
    assert len(os.listdir(folder)) == 4
    engine.close()
    assert not folder.parent.exists()


def test_swaps_under_load_keep_disk_and_memory_flat(start, lm, tmp_path):
    swap_under_load(start, lm, tmp_path, 400)


def swap_under_load(start, lm, tmp_path, swaps):
    state = tmp_path / "state"
    engine = start(lm, [], state_dir=state, max_lora_versions=3, kv_cache_memory_bytes=32 * 8192)
    stop = threading.Event()
    folder = shutil.copytree(lm.adapters["C"], tmp_path / "trained")
    tensors = {name: each.clone() for name, each in load_file(folder / "adapter_model.safetensors").items()}
    engine.add_adapter("policy", folder)
    swapping = threading.Semaphore(0)

    def sample():
        """Each swap has a request, which may meet any of its steps. Unpaced, they would starve the registrations."""
        versions, rng = [], random.Random(0)
        while swapping.acquire() and not stop.is_set():
            time.sleep(rng.uniform(0, 0.02))
            versions.append(engine.generate(PROMPT, "policy", max_tokens=4).adapters[0].version)
        return versions

    def swap(count):
        for _ in range(count):
            next(iter(tensors.values())).add_(1e-3)
            save_file(tensors, folder / "adapter_model.safetensors")
            swapping.release()
            engine.add_adapter("policy", folder)
        return psutil.Process().memory_info().rss, sum(map(os.path.getsize, state.glob("polyrank.*")))

    with ThreadPoolExecutor() as pool:
        sampler = pool.submit(sample)
        try:
            (memory, database), (later_memory, later_database) = swap(200), swap(swaps - 200)
        finally:
            stop.set()
            swapping.release()
    assert sampler.result() == sorted(sampler.result())
    assert len(set(sampler.result())) > 20
    eventually(lambda: is_idle(engine) and len(files(state)) == 3 and engine.stats().adapters_on_device <= 3)
    assert engine.stats().adapters_on_host <= 3
    assert later_database < database + (1 << 20)
    assert later_memory - memory < 800 * engine.adapter("policy").size / 10
