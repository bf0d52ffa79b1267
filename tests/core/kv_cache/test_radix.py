"""The radix cache against a naive model: a list of everything that was ever stored."""

import itertools

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from polyrank.core.kv_cache.radix import RadixCache

SIZE = 3


def shared(keys, others):
    return len(list(itertools.takewhile(bool, map(int.__eq__, keys, others))))


class CacheMachine(RuleBasedStateMachine):
    """The KV of a position is modelled as the whole prefix up to it, so any wrong hit shows."""

    @initialize(pages=st.sampled_from([5, 9, 400]))
    def create(self, pages):
        self.cache, self.never_evicts = RadixCache(pages, SIZE), pages == 400
        self.memory, self.leases, self.stored = {}, [], [[]]

    def contents(self, lease, tokens):
        return [self.memory.get((lease.pages[at // SIZE], at % SIZE)) for at in range(tokens)]

    def compute(self, lease, keys, start):
        for at in range(start, len(keys)):
            self.memory[lease.pages[at // SIZE], at % SIZE] = keys[: at + 1]
        self.cache.publish(lease, keys, len(keys))
        self.cache.begin_step()

    @rule(keys=st.lists(st.integers(0, 1), min_size=1, max_size=14))
    def admit(self, keys):
        hit = self.cache.match(keys[:-1])
        assert hit.tokens <= max(shared(keys, other) for other in self.stored + self.running_keys())
        if self.never_evicts:
            assert hit.tokens >= max(shared(keys[:-1], other) for other in self.stored)
        cost, available = self.cache.cost(hit, len(keys)), self.cache.available
        if cost <= available:
            lease, copies = self.cache.lease(hit, len(keys))
            assert self.cache.available == available - cost
            for source, destination in copies:
                for place in range(SIZE):
                    self.memory[destination, place] = self.memory.get((source, place))
            self.compute(lease, keys, hit.tokens)
            self.leases.append((lease, keys))

    def running_keys(self):
        return [keys for _, keys in self.leases]

    @precondition(lambda self: self.leases)
    @rule(choice=st.integers(0, 99), key=st.integers(0, 1))
    def extend(self, choice, key):
        lease, keys = self.leases[choice % len(self.leases)]
        if self.cache.grow(lease, len(keys) + 1):
            keys.append(key)
            self.compute(lease, keys, len(keys) - 1)

    @precondition(lambda self: self.leases)
    @rule(choice=st.integers(0, 99))
    def release(self, choice):
        lease, keys = self.leases.pop(choice % len(self.leases))
        self.cache.release(lease, keys, len(keys))
        self.stored.append(keys)

    @invariant()
    def no_wrong_hit_and_no_leak(self):
        self.cache.check(lease for lease, _ in self.leases)
        for lease, keys in self.leases:
            assert self.contents(lease, len(keys)) == [keys[: at + 1] for at in range(len(keys))]
        assert self.leases or self.cache.available == self.cache.pages


TestCache = CacheMachine.TestCase
TestCache.settings = settings(max_examples=150, stateful_step_count=40, derandomize=True, deadline=None, database=None)


def store(cache, keys):
    lease, _ = cache.lease(cache.match(keys[:-1]), len(keys))
    cache.release(lease, keys, len(keys))


def test_eviction_takes_the_end_of_the_least_recently_used_prompt():
    cache = RadixCache(5, 2)
    first, second = [1, 2, 3, 4], [5, 6, 7, 8]
    for keys in first, second, first, [9, 9, 9, 9]:
        store(cache, keys)
    assert (cache.match(first).tokens, cache.match(second).tokens) == (4, 2)


def test_without_reuse_nothing_is_kept():
    cache = RadixCache(4, 2, reuse=False)
    store(cache, [1, 2, 3, 4])
    assert cache.match([1, 2, 3]).tokens == 0
    cache.check([])
