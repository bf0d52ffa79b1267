"""The KV cache manager against a naive model: a list of everything that was ever stored."""

import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from polyrank.core.kv_cache.groups import FULL_ATTENTION_ONLY, CacheGroup, place_layers, plan_groups
from polyrank.core.kv_cache.manager import KVCacheManager

SIZE = 3
GROUPS = [FULL_ATTENTION_ONLY, (CacheGroup(4),), (CacheGroup(), CacheGroup(2, columns=2))]


def shared(keys, others):
    return len(list(itertools.takewhile(bool, map(int.__eq__, keys, others))))


class CacheMachine(RuleBasedStateMachine):
    """The KV of a position is modelled as its column and the whole prefix up to it, so any wrong match shows."""

    @initialize(pages=st.sampled_from([5, 9, 1200]), groups=st.sampled_from(GROUPS))
    def create(self, pages, groups):
        self.columns = [group for group in groups for _ in range(group.columns)]
        self.cache = KVCacheManager(pages * len(self.columns), SIZE, groups=groups, max_chunk=99)
        self.never_evicts = pages == 1200
        self.memory = {}
        self.running = []
        self.stored = [[]]

    def place(self, table, column, at):
        return table.pages[at // SIZE * len(self.columns) + column], at % SIZE

    def compute(self, table, keys, start):
        for at, column in itertools.product(range(start, len(keys)), range(len(self.columns))):
            self.memory[self.place(table, column, at)] = column, keys[: at + 1]
        self.cache.publish(table, keys, len(keys))
        self.cache.begin_step()
        self.cache.free_behind_windows(table, len(keys))

    @rule(keys=st.lists(st.integers(0, 1), min_size=1, max_size=14))
    def admit(self, keys):
        match = self.cache.match(keys[:-1])
        assert match.tokens <= max(shared(keys, other) for other in self.stored + [keys for _, keys in self.running])
        if self.never_evicts:
            assert match.tokens >= max(shared(keys[:-1], other) for other in self.stored)
        cost = self.cache.pages_to_admit(match, len(keys))
        available = self.cache.pool.available
        if cost <= available:
            table, copies = self.cache.admit(match, len(keys))
            assert self.cache.pool.available == available - cost
            places = itertools.product(copies, range(SIZE))
            self.memory |= {(to, place): self.memory.get((source, place)) for (source, to), place in places}
            self.compute(table, keys, match.tokens)
            self.running.append((table, keys))

    @precondition(lambda self: self.running)
    @rule(choice=st.integers(0, 99), key=st.integers(0, 1))
    def extend(self, choice, key):
        table, keys = self.running[choice % len(self.running)]
        if self.cache.pages_to_grow(table, len(keys) + 1, len(keys)) <= self.cache.pool.available:
            self.cache.grow(table, len(keys) + 1, len(keys))
            keys.append(key)
            self.compute(table, keys, len(keys) - 1)

    @precondition(lambda self: self.running)
    @rule(choice=st.integers(0, 99))
    def release(self, choice):
        table, keys = self.running.pop(choice % len(self.running))
        self.cache.release(table, keys, len(keys))
        self.stored.append(keys)

    @invariant()
    def no_wrong_match_and_no_leak(self):
        self.cache.check(table for table, _ in self.running)
        for (table, keys), (column, group) in itertools.product(self.running, enumerate(self.columns)):
            for at in range(group.first_position(len(keys)), len(keys)):
                assert self.memory[self.place(table, column, at)] == (column, keys[: at + 1])
        assert self.running or self.cache.pool.available == self.cache.pool.size


TestCache = CacheMachine.TestCase
TestCache.settings = settings(max_examples=200, stateful_step_count=40, derandomize=True, deadline=None, database=None)


def store(cache, keys):
    table, _ = cache.admit(cache.match(keys[:-1]), len(keys))
    cache.release(table, keys, len(keys))


def test_eviction_takes_the_end_of_the_least_recently_used_prompt():
    cache = KVCacheManager(5, 2)
    first, second = [1, 2, 3, 4], [5, 6, 7, 8]
    for keys in first, second, first, [9, 9, 9, 9]:
        store(cache, keys)
    assert (cache.match(first).tokens, cache.match(second).tokens) == (4, 2)


def test_without_prefix_caching_nothing_is_kept():
    cache = KVCacheManager(4, 2, prefix_caching=False)
    store(cache, [1, 2, 3, 4])
    assert cache.match([1, 2, 3]).tokens == 0
    cache.check([])


def gemma_3_windows(layers, window):
    return [None if index % 6 == 5 else window for index in range(layers)]


@pytest.mark.parametrize(("layers", "window"), [(18, 512), (26, 512), (34, 1024), (48, 1024), (62, 1024)])
def test_every_size_of_gemma_3_holds_within_a_tenth_of_its_need_at_16_windows(layers, window):
    windows = gemma_3_windows(layers, window)
    groups = plan_groups(windows, 32768)
    places = place_layers(groups, windows)
    assert len(set(places)) == layers
    length = 16 * window + 7
    cache = KVCacheManager(9999, 16, groups=groups, max_chunk=512)
    table, _ = cache.admit(cache.match([]), length)
    for computed in [*range(0, length, 512), length]:
        cache.free_behind_windows(table, computed)
        cache.grow(table, length, computed)
    held = (cache.pool.size - cache.pool.available) * 16 * (1 + max(place.depth for place in places))
    needed = sum(layer_window or length for layer_window in windows)
    assert needed <= held <= 1.1 * needed


def test_a_window_that_no_sequence_outgrows_is_full_attention():
    windows = gemma_3_windows(26, 512)
    assert plan_groups(windows, 512) == FULL_ATTENTION_ONLY
    assert [place.depth for place in place_layers(FULL_ATTENTION_ONLY, windows)] == list(range(26))
