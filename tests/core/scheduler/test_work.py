"""Work must not grow with what merely waits or idles. It is counted in lines of Python, never in time."""

import contextlib
import gc
import itertools
import random
import sys
from collections import Counter, deque
from concurrent.futures import Executor, Future
from dataclasses import replace

import pytest

from polyrank.core.kv_cache.manager import KVCacheManager, PrefixMatch
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.admission import ADAPTER_PATIENCE, MOST_MISSES
from polyrank.core.scheduler.output import RunnerOutput
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.fairness import FairEviction, Share
from polyrank.lora.memory.host import HostTier
from polyrank.lora.plan import AdapterPlan
from polyrank.tenants.scope import Scope
from tests.support.simulation import PAGE, ROOMY, fake_adapter, image

PARAMS = SamplingParams()
_fresh = itertools.count(1000)


@contextlib.contextmanager
def counting_lines():
    """Yields a list whose one item is the number of lines that this thread has run."""
    lines = [0]

    def trace(*_):
        lines[0] += 1
        return trace

    former = sys.gettrace()
    gc.disable()  # a collection runs other libraries' callbacks
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(former)
        gc.enable()


def fresh(length):
    return list(itertools.islice(_fresh, length))


def add(scheduler, tokens, max_tokens=999, adapter=None, tenant="default"):
    plan = AdapterPlan(((fake_adapter(str(adapter)), 1.0),) if adapter is not None else ())
    sequence = Sequence(list(tokens), PARAMS, max_tokens, plan=plan, scope=Scope(tenant))
    sequence.weights = {str(adapter): None}
    scheduler.add(sequence)
    return sequence


def run(scheduler, steps=1):
    for _ in range(steps):
        step = scheduler.schedule()
        scheduler.commit(step, RunnerOutput.repeating(step, 1))


def lines_of_each_step(scheduler, steps):
    counts = []
    for _ in range(steps):
        with counting_lines() as lines:
            run(scheduler)
        counts += lines
    return counts


@pytest.mark.parametrize("tenants", [1, 10**6], ids=["one tenant", "a tenant each"])
def test_a_step_s_work_does_not_grow_with_the_queue_for_adapter_slots(tenants):
    def most_lines(queue):
        scheduler = Scheduler(replace(ROOMY, adapter_slots=2))
        for number in range(2 + queue):
            add(scheduler, [1], adapter=number, tenant=str(number % tenants))
        lines = lines_of_each_step(scheduler, ADAPTER_PATIENCE + 4)
        base = add(scheduler, [2], max_tokens=1, tenant="0")
        run(scheduler)
        assert base.finish == "length"
        return max(lines), lines[-1]

    short = most_lines(2 * MOST_MISSES)
    assert most_lines(1024) == pytest.approx(short, rel=0.1)


def test_a_step_s_work_does_not_grow_with_the_tenants_that_wait_for_batch_slots():
    def lines(tenants):
        scheduler = Scheduler(ROOMY)
        for number in range(tenants):
            add(scheduler, fresh(2), tenant=str(number))
        run(scheduler)
        with counting_lines() as arrival:
            add(scheduler, fresh(2), tenant="late")
        return sum(lines_of_each_step(scheduler, 4)), arrival[0]

    assert lines(500) == pytest.approx(lines(20), rel=0.1)


def test_a_sequence_that_only_decodes_costs_a_step_no_more_than_appending_its_token():
    def lines(batch):
        scheduler = Scheduler(replace(ROOMY, sequences=batch, step_tokens=999))
        for number in range(batch):
            add(scheduler, fresh(1), tenant=str(number % 2))
        run(scheduler, 2)
        return lines_of_each_step(scheduler, 1)[0]

    assert lines(40) - lines(10) <= 4 * 30


def test_a_cached_prefix_is_not_matched_again_in_each_step_of_a_wait_for_kv():
    def lines(pages):
        scheduler = Scheduler(replace(ROOMY, kv_pages=pages + 20, step_tokens=9999))
        document = fresh(pages * PAGE)
        add(scheduler, document, max_tokens=1)
        run(scheduler)
        add(scheduler, fresh(10 * PAGE), max_tokens=8)
        waiter = add(scheduler, document + fresh(12 * PAGE), max_tokens=1)
        run(scheduler)
        counts = lines_of_each_step(scheduler, 6)
        assert waiter.cached_tokens is None
        run(scheduler, 2)
        assert waiter.cached_tokens == len(document)
        return sum(counts)

    assert lines(1000) == lines(100)


def test_a_wait_for_kv_ends_when_a_sequence_that_starts_shares_the_pages():
    scheduler = Scheduler(replace(ROOMY, kv_pages=30, step_tokens=999))
    document = fresh(12 * PAGE)
    blocker = add(scheduler, fresh(20 * PAGE))
    waiter = add(scheduler, document + fresh(8 * PAGE))
    run(scheduler)
    assert list(scheduler.running) == [blocker.id]
    scheduler.abort(blocker)
    scheduler.add(Sequence(list(document), PARAMS, 9, priority=-1))
    run(scheduler)
    assert waiter.cached_tokens == len(document)


@pytest.mark.parametrize("awaited", ["prefix", "adapter"])
def test_sequences_that_await_a_prefix_or_a_copy_cost_nothing_meanwhile(awaited):
    def lines(waiters):
        scheduler = Scheduler(replace(ROOMY, step_tiles=1))
        add(scheduler, [1])
        run(scheduler)
        for _ in range(1 + waiters):
            if awaited == "prefix":  # the image takes many steps, which all have tokens to spare
                scheduler.add(Sequence([7] * 30, PARAMS, 1, media=(image(9, 0),)))
            else:
                add(scheduler, [2], adapter=1)
        run(scheduler)
        counts = lines_of_each_step(scheduler, 4)
        assert len(scheduler.waiting) >= waiters
        return sum(counts)

    assert lines(100) == lines(3)


def test_evicting_kv_takes_no_longer_with_more_tenants():
    def lines(tenants):
        kv = KVCacheManager(pages=2000, page_tokens=1)
        for number in range(tenants):
            keys = fresh(2000 // tenants)
            table, _ = kv.admit(PrefixMatch(0, []), len(keys), Share(str(number)))
            kv.release(table, keys, len(keys))
        kv.pool.allocate(Share("0"), 1)
        with counting_lines() as counted:
            for _ in range(50):
                kv.pool.spares_others(Share("new"), 1)
                kv.pool.allocate(Share("new"), 1)
        return counted[0]

    assert lines(1000) < 1.5 * lines(10)


@pytest.mark.parametrize("seed", range(20))
def test_eviction_s_order_and_shares_equal_those_from_a_look_at_every_owner(seed):
    rng = random.Random(seed)
    owners = [Share(str(number), rng.choice([0.5, 1, 4])) for number in range(6)]
    cache = FairEviction()
    entries = {}
    for key in range(150):
        entries[key] = rng.choice(owners), rng.randint(1, 3)
        cache.take(*entries[key])
        if rng.random() < 0.7:
            cache.unpin(key, *entries[key])
        used = Counter()
        idle = Counter()
        for known, (owner, size) in entries.items():
            used[owner] += size
            idle[owner] += size * (known in cache)
        asker = rng.choice(owners)
        per_weight = used.total() / sum(owner.weight for owner in {asker, *used})
        over_share = {owner: max(0, used[owner] - int(per_weight * owner.weight)) for owner in used}
        spare = sum(idle[owner] if owner == asker else min(idle[owner], over_share[owner]) for owner in used)
        assert cache.can_spare(spare, asker, used.total())
        assert not cache.can_spare(spare + 1, asker, used.total())
        if idle.total() and rng.random() < 0.5:
            victim = cache.victim()
            owner, _ = entries[victim]
            assert used[owner] / owner.weight == max(used[other] / other.weight for other in +idle)
            assert victim == min(known for known in cache if entries[known][0] == owner)
            evicted = cache.evict(1, used.total())
            assert evicted == [victim]
            del entries[victim]


def test_a_full_cache_leaves_no_batch_slot_empty_among_many_tenants():
    scheduler = Scheduler(replace(ROOMY, sequences=32, step_tokens=999, kv_pages=16 * 8))
    for tenant in range(16):
        add(scheduler, fresh(8 * PAGE), max_tokens=1, tenant=str(tenant))
        run(scheduler)
    for number in range(32):
        add(scheduler, fresh(2), tenant=str(number % 16))
    run(scheduler)
    assert len(scheduler.running) == 32


@pytest.mark.parametrize(("kv_pages", "allocations"), [(200, 4), (40, 16)], ids=["plenty", "scarce"])
def test_a_decoding_sequence_allocates_ahead_only_while_pages_are_plenty(kv_pages, allocations, monkeypatch):
    scheduler = Scheduler(replace(ROOMY, kv_pages=kv_pages))
    sequence = add(scheduler, [1], max_tokens=17 * PAGE)
    run(scheduler)
    counts = []
    allocate = scheduler.kv.pool.allocate
    monkeypatch.setattr(scheduler.kv.pool, "allocate", lambda owner, n: counts.append(n) or allocate(owner, n))
    run(scheduler, sequence.max_tokens - 1)
    assert (len(counts), sum(counts)) == (allocations, 16)


class AtOnce(Executor):
    def __init__(self, *_, **__):
        pass

    def submit(self, function, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future


def test_the_host_tier_s_work_for_a_request_does_not_grow_with_its_queue(monkeypatch):
    monkeypatch.setattr("polyrank.lora.memory.host.ThreadPoolExecutor", AtOnce)

    def lines_per_request(requests):
        tier = HostTier(8, 99, lambda adapter: None)
        adapters = [fake_adapter(str(number)) for number in range(requests)]
        with counting_lines() as lines:
            leases = [tier.lease([adapter], Share(str(number // 4))) for number, adapter in enumerate(adapters)]
            granted = deque()
            for lease in leases:
                lease.granted.add_done_callback(lambda _, lease=lease: granted.append(lease))
            while granted:
                tier.release(granted.popleft())
        tier.close()
        assert (len(tier.waiting), tier.loads) == (0, requests)
        return lines[0] / requests

    assert lines_per_request(400) < 1.3 * lines_per_request(100)


def test_a_preempted_sequence_s_wait_for_adapter_slots_starts_anew():
    scheduler = Scheduler(replace(ROOMY, adapter_slots=1, step_load_pages=9))
    add(scheduler, [1], max_tokens=ADAPTER_PATIENCE + 2, adapter=1)
    waiter = add(scheduler, [1], adapter=2)
    run(scheduler, ADAPTER_PATIENCE + 4)
    other = add(scheduler, [1], adapter=3, tenant="other")
    waiter.state.preempting = True
    run(scheduler)
    assert list(scheduler.running) == [other.id]
    overtaker = add(scheduler, [1], adapter=3)
    run(scheduler)
    assert overtaker.id in scheduler.running
