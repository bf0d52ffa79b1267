"""One request's trouble in the engine stays its own: a failed adapter load, or a reader that falls behind."""

import asyncio
import random
from dataclasses import replace

import pytest

from polyrank import EngineError
from tests.support.engines import eventually, greedy, is_idle, random_prompt
from tests.support.internals import runner_of, scheduler_of
from tests.support.simulation import ROOMY, Simulation, fake_adapter, naive_answer


@pytest.mark.parametrize(("depth", "in_background"), [(1, False), (2, False), (1, True)])
def test_a_failed_adapter_load_fails_only_its_own_requests(start, lm, depth, in_background):
    engine = start(lm, "AB", depth=depth)
    scheduler = scheduler_of(engine)
    scheduler.limits = replace(scheduler.limits, step_load_pages=0 if in_background else 1 << 20)
    pool = runner_of(engine)._pool
    copy = pool._copy
    doomed = engine.adapter("B").digest
    failures = []

    def fragile(load):
        if load.digest == doomed:
            failures.append(load.background)
            raise MemoryError("no room")
        copy(load)

    async def scenario():
        requests = [greedy(random_prompt(9), "A", 200), greedy([1, 2], "B"), greedy([4], None)]
        running, *later = await engine.prepare_all(requests)
        started = asyncio.Event()
        neighbour = asyncio.create_task(running.run(lambda delta: started.set()))
        await started.wait()
        outcomes = await asyncio.gather(*(generation.complete() for generation in later), return_exceptions=True)
        await neighbour
        return running.result, *outcomes

    pool._copy = fragile
    neighbour, broken, plain = asyncio.run(scenario())
    assert isinstance(broken, EngineError) and "no room" in str(broken)
    assert failures == [in_background]
    lm.check(neighbour, "A")
    lm.check(plain, None)

    pool._copy = copy
    lm.check(engine.batch([greedy([1, 2], "B")])[0], "B")
    eventually(lambda: is_idle(engine))
    assert engine.healthy


@pytest.mark.parametrize("seed", range(12))
def test_held_sequences_keep_nothing_on_the_device_and_end_with_the_same_answers(seed):
    luck = random.Random(seed)
    limits = replace(ROOMY, sequences=3, adapter_slots=2, snapshot_pages=seed % 3 == 0)
    simulation = Simulation(limits, depth=1 + seed % 2)
    scheduler = simulation.scheduler
    adapters = [None, *(fake_adapter(str(number)) for number in range(3))]
    sequences = [simulation.add([1, 2, number], 12, luck.choice(adapters)) for number in range(6)]
    for _ in range(25):
        scheduler.set_held(luck.choice(sequences), luck.random() < 0.5)
        simulation.turn()

    for sequence in sequences:
        scheduler.set_held(sequence, True)
    simulation.finish()
    assert scheduler.held == {sequence for sequence in sequences if not sequence.finish} != set()
    assert scheduler.kv.pool.available == scheduler.kv.pool.size
    aborted = min(scheduler.held, key=lambda sequence: sequence.id)
    scheduler.abort(aborted)

    for sequence in sequences:
        scheduler.set_held(sequence, False)
    simulation.finish()
    assert not scheduler.held
    for sequence in set(sequences) - {aborted}:
        assert simulation.answers[sequence.id] == naive_answer(sequence, limits)
