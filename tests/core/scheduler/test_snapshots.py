"""Where the scheduler saves a hybrid model's recurrent state, and who may go on from it."""

from dataclasses import replace

import pytest

from polyrank.lora.targets import ALORA
from polyrank.tenants.scope import Scope
from tests.support.simulation import PAGE, ROOMY, Simulation, fake_adapter, naive_answer

HYBRID = replace(ROOMY, snapshot_pages=3)
PROMPT = list(range(100, 150))


def cached_tokens(simulation, tokens, **fields):
    """Runs one sequence to its end, and checks its answer."""
    sequence = simulation.add(tokens, **fields)
    simulation.finish()
    assert simulation.answers[sequence.id] == naive_answer(sequence, simulation.limits)
    return sequence.cached_tokens


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("stop_tokens", [(), (0,), (1,), (2,)])
def test_the_next_turn_goes_on_from_the_end_of_the_answer(depth, stop_tokens):
    simulation = Simulation(HYBRID, depth)
    first = simulation.add(PROMPT, max_tokens=30, stop_tokens=frozenset(stop_tokens))
    simulation.finish()
    history = PROMPT + simulation.answers[first.id]
    assert cached_tokens(simulation, [*history, 7, 8]) >= len(history) - 1


def test_a_next_turn_that_rewrites_the_prompt_s_end_goes_on_from_just_before_it():
    simulation = Simulation(HYBRID)
    cached_tokens(simulation, PROMPT)
    assert cached_tokens(simulation, [*PROMPT[:-PAGE], 7, 8]) > len(PROMPT) - 2 * PAGE


def test_the_third_prompt_with_a_common_start_finds_a_snapshot_there():
    simulation = Simulation(HYBRID)
    assert [cached_tokens(simulation, PROMPT[:22] + [ending] * 30) for ending in (1, 2, 3)] == [0, 0, 20]


def test_identical_prompts_that_arrive_together_are_computed_once_but_for_their_ends():
    simulation = Simulation(HYBRID)
    for _ in range(5):
        simulation.add(PROMPT, max_tokens=1)
    simulation.finish()
    assert simulation.computed <= len(PROMPT) + 4 * 2 * PAGE


@pytest.mark.parametrize(
    "other",
    [{"adapter": fake_adapter("2")}, {}, {"adapter": fake_adapter("1"), "scope": Scope(salt="s")}],
    ids=["another adapter", "the base model", "another salt"],
)
def test_a_snapshot_serves_only_its_own_adapters_and_scope(other):
    simulation = Simulation(HYBRID)
    cached_tokens(simulation, PROMPT, adapter=fake_adapter("1"))
    assert cached_tokens(simulation, PROMPT, **other) == 0
    assert cached_tokens(simulation, PROMPT, adapter=fake_adapter("1")) == 44


@pytest.mark.parametrize(("sharing", "expected"), [({}, 28), ({"sharing": "private"}, 0)])
def test_another_tenant_goes_on_only_from_a_boundary_that_it_may_share(sharing, expected):
    simulation = Simulation(HYBRID)
    cached_tokens(simulation, PROMPT, boundaries=(30,))
    assert cached_tokens(simulation, PROMPT, boundaries=(30,), scope=Scope("another", **sharing)) == expected


def test_activated_loras_share_the_base_s_state_up_to_their_invocation():
    simulation = Simulation(HYBRID)
    adapters = [fake_adapter(digest, 1, (ALORA,), trigger=(1,)) for digest in "12"]
    assert [cached_tokens(simulation, PROMPT + [1] + [5] * 20, adapter=adapter) for adapter in adapters] == [0, 48]


def test_a_preempted_sequence_goes_on_from_where_it_stopped_while_its_snapshot_lasts(monkeypatch):
    monkeypatch.setattr("polyrank.core.scheduler.preemption.GRACE", 4)
    monkeypatch.setattr("polyrank.core.scheduler.preemption.TIME_SLICE", 12)
    simulation = Simulation(replace(HYBRID, sequences=1))
    first = simulation.add(PROMPT, max_tokens=60)
    simulation.turn()
    simulation.add([1], max_tokens=1, scope=Scope("another"))
    simulation.finish()
    assert simulation.scheduler.counts.preemptions == 1
    assert simulation.answers[first.id] == naive_answer(first, HYBRID)
    assert simulation.computed == len(PROMPT) + 59 + 1
