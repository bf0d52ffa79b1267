"""Weighted fair shares, on the scheduler's simulated device and in the pools that it does not run."""

import itertools
import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from polyrank.core.scheduler.limits import TokenCost
from polyrank.core.scheduler.preemption import TIME_SLICE
from polyrank.fairness import FairEviction, FairExecutor, Share
from polyrank.lora.memory.host import HostTier
from polyrank.tenants.scope import Scope
from tests.support.engines import eventually
from tests.support.internals import scheduler_of
from tests.support.pictures import picture, says
from tests.support.simulation import PAGE, ROOMY, Simulation, fake_adapter, image

FLOOD, LIGHT = Scope("flood"), Scope("light")
_fresh = itertools.count(1000)


def prompt(length):
    return [next(_fresh) for _ in range(length)]


def steps_until_answered(simulation, sequence):
    for steps in range(5000):
        if simulation.answers[sequence.id]:
            return steps
        simulation.turn()
    pytest.fail("It was never answered")


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    ("limits", "flood", "bound"),
    [
        ({}, lambda n: {"tokens": prompt(3), "max_tokens": 50}, 4),
        ({"sequences": 99, "step_tokens": 99, "kv_pages": 60}, lambda n: {"tokens": prompt(30), "max_tokens": 50}, 6),
        ({"step_tokens": 8}, lambda n: {"tokens": prompt(200), "max_tokens": 1}, 4),
        ({"step_tiles": 1}, lambda n: {"tokens": prompt(99), "media": (replace(image(40, 0), digest=b"%d" % n),)}, 4),
        ({}, lambda n: {"tokens": prompt(3), "max_tokens": 90, "adapter": fake_adapter(str(n))}, 22),
    ],
    ids=["seats", "KV", "prefill", "encoder", "adapters"],
)
def test_a_light_tenant_starts_soon_whatever_a_flood_holds(limits, flood, bound, depth):
    simulation = Simulation(replace(ROOMY, **limits), depth)
    for n in range(40):
        simulation.add(**flood(n), scope=FLOOD)
    for _ in range(6):
        simulation.turn()
    light = simulation.add(prompt(16), 1, fake_adapter("99"), media=(image(0, 0),), scope=LIGHT)
    assert steps_until_answered(simulation, light) <= bound + 2 * depth
    assert len(simulation.scheduler.waiting) > 25


def test_one_seat_is_shared_in_slices_of_time(monkeypatch):
    monkeypatch.setattr("polyrank.core.scheduler.preemption.TIME_SLICE", 40)
    simulation = Simulation(replace(ROOMY, sequences=1))
    long = simulation.add([1], 90, scope=FLOOD)
    simulation.turn()
    assert 10 < steps_until_answered(simulation, simulation.add([2], 1, scope=LIGHT)) < 25 < TIME_SLICE
    simulation.finish()
    assert len(simulation.answers[long.id]) == 90


def backlogged(scopes, steps, shapes, simulation=None):
    """Service by tenant, as the scheduler should count it, and the simulation."""
    simulation, served = simulation or Simulation(ROOMY), Counter()
    for _ in range(steps):
        for scope, (length, answer) in zip(scopes, shapes, strict=True):
            while len(simulation.scheduler.waiting.all.queues.get(scope.tenant, ())) < 9:
                simulation.add(prompt(length), answer, scope=scope)
        step = simulation.turn()
        assert len(step.chunks) == ROOMY.sequences or sum(len(each.tokens) for each in step.chunks) == ROOMY.step_tokens
        for chunk in step.chunks:
            served[simulation.sequences[chunk.sequence].scope.tenant] += len(chunk.tokens) + bool(chunk.sample)
    return served, simulation


@pytest.mark.parametrize("shapes", [[(8, 4)] * 3, [(30, 1), (2, 12), (9, 5)]])
def test_backlogged_tenants_are_served_by_weight_and_no_step_is_left_empty(shapes):
    scopes = [Scope(name, weight=weight) for name, weight in zip("abc", (1, 2, 4), strict=True)]
    served, _ = backlogged(scopes, 400, shapes)
    for scope in scopes:
        assert served[scope.tenant] == pytest.approx(served.total() * scope.weight / 7, rel=0.05)


def test_idling_earns_no_credit():
    _, simulation = backlogged([FLOOD], 200, [(8, 4)])
    served, _ = backlogged([FLOOD, LIGHT], 100, [(8, 4)] * 2, simulation)
    assert served["light"] == pytest.approx(served["flood"], rel=0.1)


def test_hits_cost_nothing_and_encoding_costs_more():
    simulation, tokens = Simulation(ROOMY), prompt(41)

    def cost(**fields):
        before = simulation.scheduler.waiting.all.served("light")
        simulation.add(tokens, 3, scope=LIGHT, **fields)
        simulation.finish()
        return simulation.scheduler.waiting.all.served("light") - before

    assert [cost(), cost(), cost(media=(image(4, 0),))] == [41 + 5, 1 + 5, 40 + 5 + 4 * 5]


@pytest.mark.parametrize("flood", [(30, 1), (2, 60)], ids=["prompts", "answers"])
def test_a_flood_cannot_flush_another_s_kv_below_its_share(flood):
    simulation, kept = Simulation(replace(ROOMY, kv_pages=60)), prompt(20 * PAGE + 1)
    simulation.add(kept, 1, scope=LIGHT)
    simulation.finish()
    for _ in range(16):
        simulation.add(prompt(flood[0]), flood[1], scope=FLOOD)
    simulation.finish()
    again = simulation.add(kept, 1, scope=LIGHT)
    simulation.finish()
    assert again.cached_tokens == 20 * PAGE


def test_a_dormant_owner_loses_its_share(monkeypatch):
    cache = FairEviction()
    for key, owner in enumerate("abbb"):
        cache.take(Share(owner), 1)
        cache.unpin(key, Share(owner), 1)
    assert (cache.victim(), cache.can_spare(4, Share("b"), 4)) == (1, False)
    monkeypatch.setattr("polyrank.fairness.eviction.DORMANT_SECONDS", -1)
    assert (cache.victim(), cache.can_spare(4, Share("b"), 4)) == (0, True)


def test_a_flood_flushes_neither_another_s_media_nor_its_adapter(start, vlm):
    tiles = 5 * 3 * 64 * 64 * 4
    sizes = {"mm_processor_cache_gb": 4.5 * tiles / 2**30, "encoder_cache_tokens": 80, "enable_prefix_caching": False}
    engine = start(vlm, max_loras=3, max_cpu_loras=3, **sizes)
    engine.tenants.put("light", {"weight": 4})

    def work():
        before = engine.stats()
        engine.chat(says(picture(0)), "B", max_tokens=1, tenant="light")
        fields = "processor_runs", "encoder_runs", "adapter_loads", "adapter_host_loads"
        return [getattr(engine.stats(), name) - getattr(before, name) for name in fields]

    assert work()[:3] == [1, 1, 1]
    for seed, name in zip(range(1, 13), itertools.cycle(["A", "tower", "projector", "projector2"]), strict=False):
        engine.chat(says(picture(seed)), name, max_tokens=1)
    assert work() == [0, 0, 0, 0]


def test_worker_threads_take_turns_by_tenant():
    pool, release, order = FairExecutor(1, "test"), threading.Event(), []
    jobs = [pool.submit(Share("flood"), release.wait)]
    eventually(jobs[0].running)
    jobs += [pool.submit(Share(name), order.append, name) for name in ["flood"] * 9 + ["light"]]
    release.set()
    assert [job.result(60) for job in jobs[1:]] == [None] * 10
    assert order.index("light") == 0


def test_the_host_s_room_goes_first_to_the_tenant_that_has_least():
    tier = HostTier(2, 9, lambda adapter: None)
    flood = [tier.lease([fake_adapter(str(n))], Share("flood")) for n in range(9)]
    light = tier.lease([fake_adapter("99")], Share("light"))
    tier.release(flood[0])
    light.granted.result(60)
    assert not flood[2].granted.done()
    tier.close()


@pytest.mark.parametrize(("neighbour", "ends"), [(FLOOD, [63, 126, 189, 200]), (LIGHT, [63, 126, 157, 188, 200])])
def test_a_long_prompt_has_smaller_chunks_beside_another_tenant(neighbour, ends):
    simulation = Simulation(replace(ROOMY, token_cost=TokenCost(matmuls=100, attention=1)))
    steps_until_answered(simulation, simulation.add(prompt(3), max_tokens=50, scope=neighbour))
    long = simulation.add(prompt(200), max_tokens=2, scope=FLOOD)
    for end in ends:
        simulation.turn()
        assert long.state.computed_tokens == end
    simulation.finish()


def test_a_token_s_cost_follows_the_model_s_shape(start, lm):
    config = lm.model.config
    layers = [module for module in lm.model.model.layers.modules() if hasattr(module, "in_features")]
    matmuls = sum(layer.in_features * layer.out_features for layer in layers)
    attention = 2 * config.num_hidden_layers * config.num_attention_heads * config.head_dim
    cost = scheduler_of(start(lm)).limits.token_cost
    assert cost.in_plain_tokens(0, scored=False) == 1
    assert cost.in_plain_tokens(3 * matmuls // attention + 1, scored=False) == 4
    assert cost.in_plain_tokens(0, scored=True) == 1 + config.vocab_size * config.hidden_size // matmuls


def timed_turn(simulation):
    """A step takes 1 s, and 9 s more with a part of a prompt. Returns its seconds."""
    step = simulation.turn()
    seconds = 1 + 9 * any(len(chunk.tokens) > 1 for chunk in step.chunks)
    simulation.scheduler.prefill_pacer.count(step, seconds)
    return seconds


@pytest.mark.parametrize(
    ("streaming", "prompting", "steps_between"),
    [
        (LIGHT, [FLOOD], 18),
        (LIGHT, [Scope("flood", weight=2)], 9),
        (Scope("light", weight=3), [FLOOD], 18),
        (FLOOD, [FLOOD], 0),
        (LIGHT, [FLOOD, Scope("third")], 0),
    ],
    ids=["equals", "heavier prompts", "heavier answer", "its own answer", "several have prompts"],
)
def test_one_tenant_s_prompts_leave_another_s_answer_two_thirds_of_the_time(streaming, prompting, steps_between):
    simulation = Simulation(replace(ROOMY, step_tokens=8))
    simulation.add([1], 99, scope=streaming)
    timed_turn(simulation)
    timed_turn(simulation)
    for scope in prompting * 10:
        simulation.add(prompt(70), 1, scope=scope)
    assert [timed_turn(simulation) for _ in range(3 + 3 * steps_between)] == [10, *[1] * steps_between] * 3


def test_the_engine_times_its_steps_for_the_pacer(start, lm, monkeypatch):
    monkeypatch.setattr("polyrank.core.scheduler.loop.time", SimpleNamespace(monotonic=itertools.count().__next__))
    engine = start(lm, async_scheduling=False)
    counted = []
    monkeypatch.setattr(
        scheduler_of(engine).prefill_pacer, "count", lambda step, seconds: counted.append((step.has_prompts, seconds))
    )
    engine.generate("Hello", max_tokens=3, ignore_eos=True)
    eventually(lambda: counted == [(True, 1), (False, 1), (False, 1)])


def test_tokens_far_into_a_prompt_cost_more_service_beside_another_tenant():
    simulation = Simulation(replace(ROOMY, token_cost=TokenCost(matmuls=100, attention=1)))
    steps_until_answered(simulation, simulation.add(prompt(3), max_tokens=50, scope=LIGHT))
    long = simulation.add(prompt(200), max_tokens=1, scope=FLOOD)
    before = simulation.scheduler.waiting.all.served("flood")
    steps_until_answered(simulation, long)
    assert simulation.scheduler.waiting.all.served("flood") - before == 126 + 2 * 74 + 1
