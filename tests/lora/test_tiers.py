"""Adapters on their way from the disk to the host to the device, and the whole life cycle under random use."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from polyrank import AdapterError, EngineError, NotFoundError
from polyrank.lora.adapter import Adapter, Manifest
from polyrank.lora.memory.host import PATIENCE, HostTier
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.registry.registry import AdapterRegistry
from tests.support.engines import Gate, checked_engine, eventually, greedy, is_idle, random_prompt
from tests.support.internals import (
    host_tier_of,
    registry_of,
    unread_messages,
)


def test_a_batch_with_more_adapters_than_the_host_holds(start, lm):
    engine = start(lm, max_cpu_loras=2, max_loras=1)
    requests = [greedy(random_prompt(9, seed), name) for seed, name in enumerate("ABCDABCD")]
    for result, request in zip(engine.batch(requests), requests, strict=True):
        lm.check(result, request.adapter)
    stats = engine.stats()
    assert (stats.adapters_on_host, stats.adapters_on_device) == (2, 1)
    assert stats.adapter_host_loads == stats.adapter_host_evictions >= 2
    assert stats.adapter_loads == stats.adapter_evictions + 1
    with pytest.raises(AdapterError, match="--lora-host-memory-bytes"):
        start(lm, ["C"], lora_host_memory_bytes=40000)
    with pytest.raises(AdapterError, match="--max-cpu-loras"):
        start(lm, max_cpu_loras=1).generate("x", adapters=["A", "B"])


@pytest.mark.parametrize(
    ("owner", "method"), [(AdapterRegistry, "read"), (AdapterPool, "load")], ids=["disk", "device"]
)
def test_a_slow_copy_delays_only_its_own_request(start, lm, monkeypatch, owner, method):
    """sglang#8162"""
    monkeypatch.setattr("polyrank.core.worker.memory_plan._CPU_STEP_LOAD_BYTES", 0)
    engine, copying, release, copy = (
        start(lm, max_cpu_loras=2),
        threading.Event(),
        threading.Event(),
        getattr(owner, method),
    )
    with ThreadPoolExecutor() as pool:
        with Gate(engine) as gate:
            stream = pool.submit(engine.batch, [greedy([1], "A", 300)])
            gate.allow(1)
            monkeypatch.setattr(owner, method, lambda *given: (copying.set(), release.wait(60), copy(*given))[2])
            cold = pool.submit(engine.batch, [greedy([1], "C")])
            eventually(lambda: copying.is_set() or unread_messages(engine))
        lm.check(stream.result()[0], "A")
        assert (copying.is_set(), cold.done()) == (True, False)
        release.set()
        lm.check(cold.result()[0], "C")


def test_a_pinned_adapter_is_never_loaded_again(start, lm):
    engine = start(lm, max_cpu_loras=2, max_loras=2)
    engine.update_adapter("A", pinned=True)

    def loads(names):
        before = engine.stats()
        for name in names:
            engine.generate("x", name, max_tokens=1)
            eventually(lambda: is_idle(engine))
        return (
            engine.stats().adapter_loads - before.adapter_loads,
            engine.stats().adapter_host_loads - before.adapter_host_loads,
        )

    assert [loads("ABCD"), loads("A")] == [(4, 2), (0, 0)]
    engine.update_adapter("A", pinned=False)
    assert [loads("BCD"), loads("A")] == [(3, 3), (1, 1)]


def test_no_request_starves_for_the_host():
    busy, other = (Adapter(Manifest(digest=digest, parts=()), 1) for digest in "12")
    tier = HostTier(1, 9, lambda adapter: adapter.digest)
    held, waiter = tier.lease([busy]), tier.lease([other])
    assert held.granted.result()["1"].result() == "1"
    for _ in range(PATIENCE):
        held, former = tier.lease([busy]), held
        tier.release(former)
        assert (held.granted.done(), waiter.granted.done()) == (True, False)
    late = tier.lease([busy])
    tier.release(held)
    assert waiter.granted.result(60)["2"].result() == "2"
    assert not late.granted.done()
    tier.close()
    assert isinstance(late.granted.exception(), EngineError)


def test_a_slow_lookup_holds_up_no_other_and_its_content_is_not_deleted(start, lm, monkeypatch):
    engine = start(lm, ["A", "B"])
    registry = registry_of(engine)
    find = registry.catalog.find
    wait_for_earlier = registry._lookups.wait_for_earlier
    found = threading.Event()
    collecting = threading.Event()

    def slow_find(owner, name, version=None):
        record = find(owner, name, version)
        if record and not found.is_set():
            found.set()
            assert collecting.wait(60)
            time.sleep(0.05)  # a collector that did not wait would delete the content meanwhile
        return record

    monkeypatch.setattr(registry.catalog, "find", slow_find)
    monkeypatch.setattr(registry._lookups, "wait_for_earlier", lambda: (collecting.set(), wait_for_earlier()))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(registry.resolve, [("A", 1.0)], "", False)
        assert found.wait(60)
        assert registry.resolve([("B", 1.0)], "", False).named
        assert not slow.done()
        registry.remove("A", "")
        (level,) = slow.result().named
    assert len(registry.read(level.adapter).pages)


NAMES = st.sampled_from("xyz")


def test_any_interleaving_gives_right_answers_and_balanced_accounting(lm, monkeypatch):
    """The engine checks the scheduler's accounting at every step."""
    monkeypatch.setattr(
        "polyrank.core.worker.memory_plan._CPU_STEP_LOAD_BYTES", 40000
    )  # only B is copied within a step
    limits = {
        "max_loras": 2,
        "max_cpu_loras": 2,
        "max_lora_versions": 2,
        "max_num_seqs": 3,
        "max_num_batched_tokens": 8,
    }

    class LifeCycle(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.versions, self.current, self.earlier, self.running = {}, {}, {}, []

        @initialize()
        def register_all(self):
            for name, adapter in zip("xyz", "ABC", strict=True):
                self.register(name, adapter, None)

        @rule(name=NAMES, adapter=st.sampled_from("ABCD"), pinned=st.sampled_from([None, None, True, False]))
        def register(self, name, adapter, pinned):
            versions = self.versions.setdefault(name, {})
            earlier = self.earlier[name] = [*self.earlier[name], self.current[name]] if versions else []
            self.current[name] = number = max(versions, default=0) + 1
            assert engine.add_adapter(name, lm.adapters[adapter], pinned=pinned).version == number
            versions[number] = adapter
            for dropped in set(sorted(versions)[:-2]) - set(earlier[-1:]):
                del versions[dropped]
            earlier[:] = [version for version in earlier if version in versions]

        @rule(name=NAMES)
        def delete(self, name):
            if self.versions.pop(name, None):
                engine.remove_adapter(name)

        @rule(name=NAMES)
        def roll_back(self, name):
            if name in self.versions and self.earlier[name]:
                self.current[name] = self.earlier[name].pop()
                assert engine.roll_back_adapter(name).version == self.current[name]

        @rule(
            names=st.lists(NAMES, max_size=2, unique=True), length=st.sampled_from([3, 20, 40]), delayed=st.booleans()
        )
        def generate(self, names, length, delayed):
            request = greedy(random_prompt(length), max_tokens=20, adapters=names)
            if not self.versions.keys() >= set(names):
                with pytest.raises(NotFoundError):
                    portal.call(engine.prepare, request)
                return
            generation = portal.call(engine.prepare, request)

            async def run():
                await asyncio.sleep(0.05 * delayed)  # its names may change before its weights are read
                return await generation.complete()

            self.running.append(
                (portal.start_task_soon(run), tuple(self.versions[name][self.current[name]] for name in names))
            )

        @rule()
        def generate_with_each(self):
            for name in list(self.versions):
                self.generate([name], 3, delayed=False)

        @precondition(lambda self: self.running)
        @rule()
        def abort(self):
            self.running.pop()[0].cancel()

        @invariant()
        def the_names_are_as_modelled(self):
            assert [(each.name, each.version) for each in engine.adapters()] == [
                (name, self.current[name]) for name in sorted(self.versions)
            ]

        def teardown(self):
            for name in list(self.versions):
                self.delete(name)
            for answer, stack in self.running:
                lm.check(answer.result(60), stack)
            self.running.clear()
            host = host_tier_of(engine)
            eventually(
                lambda: (
                    is_idle(engine)
                    and not (os.listdir(blobs) or host.residency.sizes or engine.stats().adapters_on_device)
                )
            )
            host.residency.check([])

    with (
        checked_engine(lm, [], depth=2, kv_cache_memory_bytes=8 * 8192, **limits) as engine,
        start_blocking_portal() as portal,
    ):
        blobs = registry_of(engine)._blobs._folder
        run_state_machine_as_test(
            LifeCycle,
            settings=settings(max_examples=30, stateful_step_count=30, deadline=None, derandomize=True, database=None),
        )
        assert min(engine.stats().adapter_evictions, engine.stats().adapter_host_loads) > 0
