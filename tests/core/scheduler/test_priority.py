"""A request's priority orders its tenant's requests, and nobody else's."""

import random
from dataclasses import replace

import pytest

from polyrank import RequestError
from polyrank.core.request import Request
from polyrank.lora.memory.host import HostTier
from polyrank.server.schemas import ChatBody
from polyrank.tenants.scope import Scope
from tests.support.engines import greedy
from tests.support.internals import scheduler_of
from tests.support.simulation import ROOMY, Simulation, fake_adapter, naive_answer


@pytest.mark.parametrize("adapters", [False, True])
def test_the_lowest_priority_starts_first_and_equal_ones_by_arrival(adapters):
    simulation = Simulation(replace(ROOMY, sequences=1, adapter_slots=1))
    sequences = [
        simulation.add([number], 2, fake_adapter(str(number)) if adapters else None, priority=priority)
        for number, priority in enumerate([5, 0, -3, 0, 9])
    ]
    order = []
    while simulation.busy:
        order += [chunk.sequence for chunk in simulation.turn().chunks]
    assert list(dict.fromkeys(order)) == [sequences[index].id for index in (2, 1, 3, 0, 4)]


@pytest.mark.parametrize("cause", ["its own growth", "another tenant"])
def test_the_least_urgent_sequence_is_preempted_though_it_is_the_oldest(cause):
    simulation = Simulation(replace(ROOMY, sequences=3, kv_pages=12 if cause == "its own growth" else 99))
    oldest = simulation.add([1], 20, priority=1)
    simulation.turn()
    urgent = [simulation.add([number], 20) for number in (2, 3)]
    simulation.turn()
    if cause == "another tenant":
        simulation.add([4], 20, scope=Scope("other"), priority=99)
    while not simulation.scheduler.counts.preemptions:
        simulation.turn()
    assert [sequence.id in simulation.scheduler.running for sequence in (oldest, *urgent)] == [False, True, True]
    simulation.finish()
    assert simulation.answers[oldest.id] == naive_answer(oldest, simulation.limits)


def test_one_tenant_s_priorities_change_nothing_for_another():
    def steps_of_the_other(priority):
        simulation = Simulation(replace(ROOMY, sequences=4))
        for number in range(16):
            simulation.add([100 + number], 6, priority=priority())
        simulation.turn()
        others = [simulation.add([number], 6, scope=Scope("other")).id for number in range(6)]
        return [sorted(map(others.index, simulation.turn().sequences.intersection(others))) for _ in range(24)]

    expected = steps_of_the_other(lambda: 0)
    assert sum(map(len, expected)) == 36
    assert steps_of_the_other(lambda: -(10**9)) == steps_of_the_other(lambda: 10**9) == expected
    rng = random.Random(0)
    assert sum(map(len, steps_of_the_other(lambda: rng.randrange(9)))) == 36


def test_host_memory_goes_to_the_lowest_priority_first():
    tier = HostTier(1, 9, lambda adapter: None)
    held, usual, urgent = (tier.lease([fake_adapter(str(n))], priority=p) for n, p in enumerate([0, 0, -1]))
    tier.release(held)
    urgent.granted.result(60)
    assert not usual.granted.done()
    tier.close()


def test_a_body_s_priority_reaches_the_scheduler(start, lm):
    body = ChatBody.model_validate({"messages": [{"role": "user", "content": "x"}], "priority": -7})
    (request,) = body.requests("base")
    engine = start(lm, [], max_num_seqs=1)
    seen = []
    scheduler = scheduler_of(engine)
    add = scheduler.add
    scheduler.add = lambda sequence: (seen.append(sequence.priority), add(sequence))
    engine.batch([replace(greedy([1]), priority=request.priority)])
    assert seen == [-7]
    for wrong in "1", 1.5, 2**63:
        with pytest.raises(RequestError, match="priority"):
            Request(prompt="x", priority=wrong)
