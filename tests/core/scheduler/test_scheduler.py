"""The scheduler drives a simulated device whose answers depend on every page, slot and encoder output that it reads."""

import random
from dataclasses import replace

import pytest

from polyrank.core.kv_cache.groups import CacheGroup, peak_pages
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.admission import ADAPTER_PATIENCE
from polyrank.core.scheduler.limits import SchedulerLimits, TokenCost
from polyrank.core.scheduler.ngram_proposer import SpeculativeConfig
from polyrank.core.scheduler.output import LAST_SAMPLED, EngineOutput, RunnerOutput, Token
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.targets import ALORA, DECODER
from polyrank.multimodal.item import Stage
from polyrank.tenants.scope import Scope
from tests.support.simulation import (
    PAGE,
    POISON,
    PROJECTOR,
    ROOMY,
    TOWER,
    Simulation,
    fake_adapter,
    image,
    naive_answer,
)

WINDOWED = [
    (CacheGroup(), CacheGroup(5, columns=2)),
    (CacheGroup(3), CacheGroup(columns=2), CacheGroup(8)),
    (CacheGroup(6),),
]
SCOPES = [
    Scope(),
    Scope(),
    Scope(salt="s"),
    Scope("b", weight=3),
    Scope("c", sharing="group:g"),
    Scope("d", sharing="group:g"),
]


def add_random_sequence(simulation, rng):
    adapters = [fake_adapter(str(n), 1 + n % 3) for n in range(4)]
    adapters += [
        fake_adapter("4", 2, (TOWER,)),
        fake_adapter("5", 1, (TOWER, DECODER)),
        fake_adapter("6", 1, (PROJECTOR,)),
    ]
    adapters += [fake_adapter("7", 1, (ALORA,), trigger=(1,)), fake_adapter("8", 2, (ALORA,), trigger=(0,))]
    adapters.append(fake_adapter("9", 1, (DECODER, ALORA), trigger=(1,), alters=("decoder",)))
    stack = rng.sample(adapters, rng.choice([0, 0, 1, 1, 1, 2]))
    tokens, media = [0] * rng.choice([0, 9]) + rng.choices(range(2), k=rng.randint(1, 4)), []
    for _ in range(rng.choice([0, 0, 1, 2])):
        stage, variant = rng.choice([Stage.INPUTS, Stage.INPUTS, *Stage]), rng.choice(["", "", "other"])
        media.append(image(rng.randrange(3), len(tokens), stage, bool(simulation.limits.longest_block), variant))
        tokens += [7] * len(media[-1].positions.mask)
    return simulation.add(
        tokens + [POISON] * (rng.random() < 0.02),
        max_tokens=rng.randint(1, 13),
        plan=AdapterPlan(
            tuple((adapter, 1.0 if adapter.manifest.alters else rng.choice([1.0, 1.0, 0.5])) for adapter in stack)
        ),
        media=tuple(media),
        stop_tokens=frozenset(rng.choice([(), (), (2,)])),
        scope=rng.choice(SCOPES),
        boundaries=rng.choice([(), (1,), (min(9, len(tokens)),)]),
    )


# A seed also picks the kind of model: plain, in a pipeline, hybrid in a pipeline, or hybrid. CI runs some of each.
SEEDS_IN_CI = [*range(120), *range(260, 300), *range(340, 360), *range(370, 420)]
SEEDS = [seed if seed in SEEDS_IN_CI else pytest.param(seed, marks=pytest.mark.slow) for seed in range(460)]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_answer_is_the_naive_one_and_nothing_leaks(seed, monkeypatch):
    monkeypatch.setattr("polyrank.core.scheduler.preemption.GRACE", 4)
    monkeypatch.setattr("polyrank.core.scheduler.preemption.TIME_SLICE", 12)
    rng = random.Random(seed)
    batch_slots = rng.choice([1, 3, 8])
    limits = SchedulerLimits(
        sequences=batch_slots,
        step_tokens=batch_slots + rng.choice([0, 3, 40]),
        step_tiles=rng.choice([1, 5]),
        kv_pages=rng.choice([11, 16, 60]),
        page_tokens=PAGE,
        adapter_slots=rng.choice([2, 4]),
        adapter_pages=rng.choice([5, 9]),
        encoder_rows=rng.choice([1, 4, 50]),
        feature_values=rng.choice([0, 4, 50]),
        token_cost=TokenCost(matmuls=8, attention=seed % 2),
        longest_block=rng.choice([0, 3]),
        prefix_caching=rng.random() < 0.85,
        rope_switch=rng.choice([None, 14]),
        step_load_pages=rng.choice([0, 2, 99]),
        speculation=SpeculativeConfig(prompt_lookup_min=1) if seed % 3 == 1 else None,
    )
    depth = rng.randint(1, 3)
    is_hybrid = seed >= 340
    if is_hybrid:
        limits = replace(limits, snapshot_pages=rng.choice([1, 3]), speculation=None)
    if 260 <= seed < 370:  # a pipeline
        limits = replace(limits, stages=(depth := depth + 1))
    if seed % 5 < 2:  # sliding windows, with as little room as the longest sequence may need
        limits = replace(limits, cache_groups=rng.choice(WINDOWED))
        least = peak_pages(limits.cache_groups, 44, limits.max_chunk, PAGE)
        limits = replace(limits, kv_pages=least + rng.choice([0, 9, 150]))
    simulation = Simulation(limits, depth, speculation=rng if seed % 3 == 0 and not is_hybrid else None)
    simulation.scheduler.pin(rng.sample("0123", rng.choice([0, 0, 1, 3])))
    for _ in range(30):
        add_random_sequence(simulation, rng)
        for _ in range(rng.choice([0, 0, 1, 6])):
            simulation.turn()
        if rng.random() < 0.2:
            simulation.scheduler.abort(rng.choice(list(simulation.sequences.values())))
    simulation.finish()

    for number, sequence in simulation.sequences.items():
        answer, expected = simulation.answers[number], naive_answer(sequence, limits)
        if sequence.finish == "abort":
            assert answer == expected[: len(answer)]
        else:
            assert (number in simulation.errors) == (POISON in sequence.tokens)
            assert answer == ([] if number in simulation.errors else expected)
    scheduler = simulation.scheduler
    assert scheduler.kv.pool.available == limits.kv_pages
    assert scheduler.encoder_cache.embeddings.held == scheduler.encoder_cache.features.held == 0
    assert sum(map(len, simulation.encoded.values())) <= max(limits.encoder_rows, 3) + max(limits.feature_values, 3)
    for digest in "0123456789":
        scheduler.adapters.evict(digest)
    assert scheduler.adapters.residency.used_pages == 0


@pytest.mark.parametrize("step_tokens", [8, 200])
@pytest.mark.parametrize("media", [(), (image(2, 0),)])
def test_identical_prompts_that_arrive_together_are_computed_once(step_tokens, media):
    simulation = Simulation(replace(ROOMY, step_tokens=step_tokens, step_tiles=1))
    for _ in range(5):
        simulation.add(range(41), max_tokens=1, media=media)
    simulation.finish()
    assert simulation.computed == 41 + 4
    assert simulation.scheduler.counts.encoder_runs == len(media)


def test_scopes_share_nothing():
    simulation, sequences = Simulation(ROOMY), []
    for scope in Scope(), Scope(salt="a"), Scope("other", sharing="private"), Scope(salt="a"):
        sequences.append(simulation.add(range(11), scope=scope, media=(image(0, 2),)))
        simulation.finish()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 10]
    assert simulation.scheduler.counts.encoder_runs == 3


def test_a_long_prompt_or_a_large_image_stalls_no_stream():
    """vllm#9238"""
    simulation = Simulation(replace(ROOMY, step_tokens=8, step_tiles=1))
    large = simulation.add([7] * 90, media=(image(20, 0),))
    stream = simulation.add([1], max_tokens=99)
    steps = 0
    while not simulation.answers[large.id]:
        simulation.turn()
        steps += 1
    assert len(simulation.answers[stream.id]) == steps > 21


def test_an_adapter_without_a_slot_starts_within_the_bound_and_delays_no_base_request():
    """sglang#15129: one slot and endless traffic for another adapter."""
    simulation, busy, length = Simulation(replace(ROOMY, adapter_slots=1)), fake_adapter("1"), 4
    simulation.add([1], length, busy)
    simulation.turn()
    waiter = simulation.add([1], length, fake_adapter("2"))
    for _ in range(ADAPTER_PATIENCE + length + 1):
        simulation.add([1], length, busy)
        base = simulation.add([2], max_tokens=1)
        simulation.turn()
        assert base.finish == "length"
    assert simulation.answers[waiter.id]


def test_the_least_recently_used_adapter_is_evicted():
    simulation, loads = Simulation(replace(ROOMY, adapter_slots=2)), []
    for digest in "121312":
        simulation.add([1], 1, fake_adapter(digest))
        loads.append(len(simulation.turn().loads))
    assert loads == [1, 1, 0, 1, 0, 1]


def test_a_pinned_adapter_stays_unless_a_request_could_never_run():
    simulation, loads = Simulation(replace(ROOMY, adapter_slots=2, adapter_pages=4)), []
    simulation.scheduler.pin({"1"})
    for digest, pages in zip("1231411", [1, 1, 1, 1, 4, 1, 1], strict=True):
        simulation.add([1], 1, fake_adapter(digest, pages))
        loads.append(len(simulation.turn().loads))
    assert loads == [1, 1, 1, 0, 1, 1, 0]
    for digest in "23":
        simulation.add([1], 9, fake_adapter(digest))
    assert len(simulation.turn().chunks) == 1  # the other waits, though evicting the pinned one would make room


def test_a_queued_request_s_adapter_is_loaded_ahead_and_a_copy_delays_nobody_else():
    simulation = Simulation(replace(ROOMY, sequences=2))
    stream = simulation.add([1], 30)
    simulation.turn()
    cold, warm = simulation.add([1], 1, fake_adapter("1")), simulation.add([2], 9)
    queued = simulation.add([1], 1, fake_adapter("2"))
    step = simulation.turn()
    assert [load.background for load in step.loads] == [True, True]
    assert step.sequences == {stream.id, warm.id}
    while not simulation.answers[queued.id]:
        assert not simulation.turn().loads
    assert simulation.answers[cold.id]


def test_activated_loras_share_the_base_s_kv_up_to_their_triggers():
    simulation, document = Simulation(ROOMY), [5, 6] * 20
    for digest in "123":
        simulation.add([*document, 1, 2], 1, fake_adapter(digest, 1, (ALORA,), trigger=(1,)))
    simulation.add([*document, 1, 2], 1)
    simulation.finish()
    assert simulation.computed == 40 + 4 * 2


def test_pages_are_freed_only_when_the_last_step_on_them_commits():
    scheduler = Scheduler(ROOMY)
    sequence = Sequence([1, 2, 3, 4], SamplingParams(), max_tokens=9)
    scheduler.add(sequence)
    first, second = scheduler.schedule(), scheduler.schedule()
    assert list(second.chunks[0].tokens) == [LAST_SAMPLED]
    scheduler.abort(sequence)
    assert scheduler.commit(first, RunnerOutput.repeating(first, 1)).expanded() == []
    assert scheduler.kv.pool.available == ROOMY.kv_pages - 2
    scheduler.commit(second, RunnerOutput.repeating(second, 1))
    assert scheduler.kv.pool.available == ROOMY.kv_pages


def test_only_outputs_that_are_one_more_token_go_as_integers():
    scheduler = Scheduler(ROOMY)
    sequence = Sequence([1], SamplingParams(), max_tokens=9, stop_tokens=frozenset([7]))
    scheduler.add(sequence)
    number = sequence.id

    def commit(plain=(), others=()):
        result = RunnerOutput([number] * len(plain), plain, {number: others} if others else {})
        return scheduler.commit(scheduler.schedule(), result)

    assert commit(others=[Token(2)]) == ([], [], [EngineOutput(number, [Token(2)], None)])
    assert commit(others=[Token(3)]) == ([number], [3], [])
    assert commit(plain=[4]) == ([number], [4], [])
    assert commit(others=[Token(5, -1.0)]) == ([], [], [EngineOutput(number, [Token(5, -1.0)], None)])
    assert commit(plain=[7]) == ([], [], [EngineOutput(number, (Token(7),), "stop")])
    assert (sequence.tokens, scheduler.counts.generated_tokens) == ([1, 2, 3, 4, 5, 7], 5)


SLIDING = replace(ROOMY, kv_pages=400, step_tokens=8, cache_groups=(CacheGroup(), CacheGroup(8, columns=3)))


@pytest.mark.parametrize("depth", [1, 2])
def test_a_sliding_window_holds_only_its_own_pages_in_prefill_and_in_decode(depth):
    simulation = Simulation(SLIDING, depth)
    sequence = simulation.add(range(100, 200), max_tokens=40)
    held = []
    while not sequence.finish:
        simulation.turn()
        held.append(SLIDING.kv_pages - simulation.scheduler.kv.pool.available)
    assert max(held) <= peak_pages(SLIDING.cache_groups, 140, 8, PAGE) == 35 + 3 * 5
    assert held[-3] <= 35 + 3 * 3


@pytest.mark.parametrize("scope", [Scope(), Scope("another")], ids=["own", "at a boundary"])
def test_a_prefix_matches_far_behind_the_window_of_the_prompt_that_computed_it(scope):
    simulation = Simulation(SLIDING)
    simulation.add(range(100, 200), boundaries=(30,))
    simulation.finish()
    later = simulation.add([*range(100, 130), 1, 2], scope=scope, boundaries=(30,))
    simulation.finish()
    assert later.cached_tokens == 30
    assert simulation.answers[later.id] == naive_answer(later, SLIDING)


def test_a_prefix_whose_window_was_evicted_is_computed_once_more_and_then_matches_again():
    simulation = Simulation(replace(SLIDING, kv_pages=80))
    cached = []
    for tokens in range(100, 200), [*range(100, 118), 1], [*range(100, 118), 2]:
        sequence = simulation.add(tokens, max_tokens=1)
        simulation.finish()
        cached.append(sequence.cached_tokens)
    assert cached == [0, 0, 18]
