"""On a CPU, an adapter is in memory once, and none of it is lost when the pool's pages change hands."""

import random
import weakref

import torch

from polyrank.lora.adapter import Packed
from polyrank.lora.memory.single_copy import SingleCopy
from tests.support.engines import greedy, random_prompt
from tests.support.internals import runner_of

PAGE = 4096
OVERHANG = 64


def packed(pages):
    values = torch.rand(pages * PAGE + OVERHANG) + 1
    return Packed(values.unfold(0, PAGE + OVERHANG, PAGE), torch.empty(0), torch.empty(0), {})


def is_freed(weights):
    return (weights.pages == 0).float().mean() > 0.5


def test_every_load_copies_the_right_values_whatever_has_overwritten_the_last():
    pool = torch.zeros(8, PAGE + OVERHANG)
    single_copy = SingleCopy(pool)
    choose = random.Random(0)
    adapters = []
    for _ in range(300):
        if len(adapters) < 4 or choose.random() < 0.3:
            weights = packed(choose.randint(1, 5))
            expected = weights.pages.clone()
            adapters = [*adapters[-5:], (weights, expected)]
            is_new = True
        else:
            weights, expected = choose.choice(adapters)
            is_new = False
        pages = choose.sample(range(len(pool)), len(expected))
        with single_copy.loading(weights, pages):
            pool[pages] = weights.pages
        assert torch.equal(pool[pages], expected)
        assert is_freed(weights) == is_new


def test_it_does_not_keep_an_adapter_that_the_host_tier_has_dropped():
    single_copy = SingleCopy(torch.zeros(2, PAGE + OVERHANG))
    weights = packed(2)
    with single_copy.loading(weights, [0, 1]):
        pass
    reference = weakref.ref(weights)
    del weights
    assert reference() is None


def test_an_engine_frees_the_host_copy_and_still_swaps_correctly(start, lm, monkeypatch):
    engine = start(lm, ["A", "B"], device="cpu", max_loras=1, enable_prefix_caching=False)
    pool = runner_of(engine)._pool
    load = pool.load
    freed = []

    def watched_load(instruction):
        before = instruction.packed.pages.count_nonzero()
        load(instruction)
        freed.append(bool(instruction.packed.pages.count_nonzero() < before / 2))

    monkeypatch.setattr(pool, "load", watched_load)
    for name in "ABA":
        lm.check(engine.batch([greedy(random_prompt(9), name)])[0], name)
    first, _, again = freed  # B is too small to have whole pages of memory
    assert first
    assert not again
