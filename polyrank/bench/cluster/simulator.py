"""Replicas in simulated time. Their schedulers, caches and routing are the real ones; only the model is left out.

Each step takes the time that `StepCosts` gives it. HTTP, tokenising, Ray and the database take none.
"""

import heapq
import itertools
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from cachetools import LRUCache

from polyrank.bench.cluster.step_costs import GREEDY, StepCosts, numbered_adapter
from polyrank.bench.cluster.zipf import Fleet, Tally, figures
from polyrank.cluster.affinity import keys_of
from polyrank.cluster.policy import POLICIES
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import RunnerOutput, SchedulerOutput
from polyrank.core.scheduler.scheduler import Scheduler
from polyrank.core.scheduler.sequence import Sequence
from polyrank.errors import ConfigError
from polyrank.kernels.interface import PAGE_TOKENS
from polyrank.lora.plan import AdapterPlan
from polyrank.tenants.scope import Scope

_SCOPE = Scope()
_NO_WEIGHTS: Any = None


@lru_cache(1 << 15)
def _plan(adapter: int) -> AdapterPlan:
    return AdapterPlan(((numbered_adapter(adapter, 1), 1.0),))


class _Replica:
    def __init__(self, name: str, fleet: Fleet, costs: StepCosts) -> None:
        limits = SchedulerLimits(
            sequences=costs.sequences,
            step_tokens=costs.step_tokens,
            step_tiles=1,
            kv_pages=fleet.kv_tokens // PAGE_TOKENS,
            page_tokens=PAGE_TOKENS,
            adapter_slots=fleet.held,
            adapter_pages=fleet.held,
            encoder_rows=0,
            feature_values=0,
            step_load_pages=fleet.held,
        )
        self.scheduler = Scheduler(limits)
        self.name = name
        self.busy = False
        self._requests = 0
        self._open_seconds = 0.0
        self.host: LRUCache[int, float] = LRUCache(fleet.held_on_host)  # when each adapter has been read

    def count(self, seconds: float) -> None:
        self._requests += 1
        self._open_seconds += seconds

    def tally(self) -> Tally:
        counts = self.scheduler.counts
        return Tally(
            requests=self._requests,
            open_seconds=self._open_seconds,
            adapter_loads=counts.adapter_loads,
            prompt_tokens=counts.prompt_tokens,
            cached_tokens=counts.cached_tokens,
        )


class _Simulation:
    def __init__(self, fleet: Fleet, costs: StepCosts, routing: str) -> None:
        self._fleet = fleet
        self._costs = costs
        self._policy = POLICIES[routing]()
        self._traffic = fleet.traffic()
        self.replicas = {name: _Replica(name, fleet, costs) for name in map(str, range(fleet.replicas))}
        self._loads = dict.fromkeys(self.replicas, 0)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._arrivals: dict[int, float] = {}
        self._unanswered: set[int] = set()
        self.now = 0.0
        self._left = 0
        self.first_tokens: list[float] = []

    def run(self, requests: int) -> None:
        self._left = requests
        self.first_tokens = []
        for _ in range(self._fleet.users):
            self._send()
        while self._events:
            self.now, _, event = heapq.heappop(self._events)
            event()

    def _at(self, time: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def _send(self) -> None:
        if not self._left:
            return
        self._left -= 1
        adapter, prompt = next(self._traffic)
        plan = _plan(adapter)
        digest = plan.adapters[0].digest
        keys = keys_of({"prompt": prompt}, _SCOPE, [digest])
        replica = self.replicas[self._policy.choose(keys, self._loads)]
        sequence = Sequence(
            prompt, GREEDY, self._fleet.output_tokens, plan=plan, scope=_SCOPE, weights={digest: _NO_WEIGHTS}
        )
        self._loads[replica.name] += 1
        self._arrivals[sequence.id] = self.now
        self._unanswered.add(sequence.id)
        read = replica.host.setdefault(adapter, self.now + self._costs.read_seconds)
        self._at(max(read, self.now), partial(self._arrive, replica, sequence))

    def _arrive(self, replica: _Replica, sequence: Sequence) -> None:
        replica.scheduler.add(sequence)
        if not replica.busy:
            self._step(replica)

    def _step(self, replica: _Replica) -> None:
        step = replica.scheduler.schedule()
        replica.busy = step is not None
        if step:
            self._at(self.now + self._costs.of(step, replica.scheduler), partial(self._commit, replica, step))

    def _commit(self, replica: _Replica, step: SchedulerOutput) -> None:
        outputs = replica.scheduler.commit(step, RunnerOutput.repeating(step, token=1))
        for output in outputs.others:  # which has each sequence's first and last
            if output.sequence in self._unanswered:
                self._unanswered.remove(output.sequence)
                self.first_tokens.append(self.now - self._arrivals[output.sequence])
            if output.finish:
                replica.count(self.now - self._arrivals.pop(output.sequence))
                self._loads[replica.name] -= 1
                self._send()
        self._step(replica)


def simulate(fleet: Fleet, costs: StepCosts, routing: str) -> dict[str, Any]:
    if fleet.kv_tokens < fleet.prefix_tokens + fleet.own_tokens + fleet.output_tokens + 2 * PAGE_TOKENS:
        raise ConfigError("--kv-tokens is too small for a single request")
    simulation = _Simulation(fleet, costs, routing)
    simulation.run(fleet.warm_up)
    start = simulation.now
    before = [replica.tally() for replica in simulation.replicas.values()]
    simulation.run(fleet.requests)
    after = [replica.tally() for replica in simulation.replicas.values()]
    tallies = [later - earlier for later, earlier in zip(after, before, strict=True)]
    return figures(fleet, tallies, simulation.now - start, simulation.first_tokens)
