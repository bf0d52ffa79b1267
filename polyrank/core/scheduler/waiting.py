"""The sequences that wait, sorted by what they wait for, so that a step looks only at those that might start."""

import itertools
from collections.abc import Hashable, Mapping
from typing import NamedTuple, Protocol

from polyrank.core.scheduler.sequence import Sequence
from polyrank.fairness import FairQueues
from polyrank.fairness.queues import TenantQueues
from polyrank.lora.memory.slots import AdapterSlots

HOLD_BACK_STEPS = 32  # until a tenant that is at its share of the KV cache is looked at again

Lane = TenantQueues[Sequence]


class Event(Hashable, Protocol):
    """Something under way, before which a waiting sequence cannot start."""

    def is_over(self, running: Mapping[int, Sequence], adapters: AdapterSlots) -> bool: ...


class AdapterCopy(NamedTuple):
    """A background load of an adapter."""

    digest: str

    def is_over(self, running: Mapping[int, Sequence], adapters: AdapterSlots) -> bool:
        return not adapters.is_loading(self.digest)


class Prefill(NamedTuple):
    """A running sequence's work up to a position, which another is going to reuse."""

    sequence: int
    position: int

    def is_over(self, running: Mapping[int, Sequence], adapters: AdapterSlots) -> bool:
        sequence = running.get(self.sequence)
        return sequence is None or bool(sequence.finish) or sequence.state.computed_tokens >= self.position


class WaitingQueue:
    """The tenants' queues. Each sequence is also in one of three lanes, unless it is set aside until an event.

    A lane is a part of the queues, in the same order:

    - `ready`: the sequence uses no adapter, or holds its adapters on the device.
    - `untried`: it needs adapters, and admission has not looked for room for them yet.
    - `short_of_slots`: admission has found no room for its adapters.
    """

    def __init__(self) -> None:
        self.all: FairQueues[Sequence] = FairQueues()
        self.ready: Lane = TenantQueues(self.all.services)
        self.untried: Lane = TenantQueues(self.all.services)
        self.short_of_slots: Lane = TenantQueues(self.all.services)
        self.lanes = self.ready, self.untried, self.short_of_slots
        self.held_back: dict[str, int] = {}  # tenants that get no turn before a step, the earliest first
        self._lane_of: dict[Sequence, Lane] = {}
        self._events: dict[Sequence, Event] = {}
        self._set_aside: dict[Event, set[Sequence]] = {}
        # By scope: the KV pages that its sequences needed when they last found too few. This saves matching their
        # prefixes again in every step. A sequence of the scope that starts may share pages with them, and so voids it.
        self._pages_needed: dict[bytes, dict[Sequence, int]] = {}

    def __len__(self) -> int:
        return len(self.all)

    def add(self, sequence: Sequence, first: bool = False) -> None:
        """Queues a sequence behind its tenant's others of the same priority, or with `first` before them."""
        self.all.add(sequence.scope.share, sequence, sequence.priority, first)
        self.enter_lane(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.leave_lane(sequence)
        self.all.remove(sequence.scope.tenant, sequence)
        of_scope = self._pages_needed.get(sequence.scope.key)
        if of_scope and of_scope.pop(sequence, None) is not None and not of_scope:
            del self._pages_needed[sequence.scope.key]

    def remove_started(self, sequence: Sequence) -> None:
        self._pages_needed.pop(sequence.scope.key, None)
        self.remove(sequence)

    def enter_lane(self, sequence: Sequence) -> None:
        """Moves a waiting sequence to the lane that its state calls for."""
        if sequence.holds_adapters or not sequence.plan.stack:
            lane = self.ready
        elif sequence.blocked_since is None:
            lane = self.untried
        else:
            lane = self.short_of_slots
        if self._lane_of.get(sequence) is lane:
            return
        self.leave_lane(sequence)
        tenant = sequence.scope.tenant
        lane.put(tenant, sequence, self.all.queues[tenant].place_of[sequence])
        self._lane_of[sequence] = lane

    def leave_lane(self, sequence: Sequence) -> None:
        if sequence in self._lane_of:
            self._lane_of.pop(sequence).remove(sequence.scope.tenant, sequence)
        elif sequence in self._events:
            event = self._events.pop(sequence)
            self._set_aside[event].remove(sequence)
            if not self._set_aside[event]:
                del self._set_aside[event]

    def set_aside(self, sequence: Sequence, until: Event) -> None:
        self.leave_lane(sequence)
        self._events[sequence] = until
        self._set_aside.setdefault(until, set()).add(sequence)

    def hold_back(self, tenant: str, step_number: int) -> None:
        """Gives a tenant's whole queue no turn for a few steps, or until `let_in`."""
        self.held_back[tenant] = step_number + HOLD_BACK_STEPS
        for lane in self.lanes:
            lane.pause(tenant)

    def let_in(self, tenant: str) -> None:
        if self.held_back.pop(tenant, None) is not None:
            for lane in self.lanes:
                lane.resume(tenant)

    def wake(self, step_number: int, running: Mapping[int, Sequence], adapters: AdapterSlots) -> None:
        """Gives turns again to the tenants and sequences whose waits are over."""
        for tenant in list(itertools.takewhile(lambda name: self.held_back[name] <= step_number, self.held_back)):
            self.let_in(tenant)
        for event in [event for event in self._set_aside if event.is_over(running, adapters)]:
            for sequence in list(self._set_aside[event]):
                self.enter_lane(sequence)

    def pages_needed(self, sequence: Sequence) -> int | None:
        return self._pages_needed.get(sequence.scope.key, {}).get(sequence)

    def note_pages_needed(self, sequence: Sequence, pages: int) -> None:
        self._pages_needed.setdefault(sequence.scope.key, {})[sequence] = pages

    def forget_pages_needed(self) -> None:
        self._pages_needed.clear()

    def forget_device_state(self) -> None:
        for tenant in list(self.held_back):
            self.let_in(tenant)
        for sequence in self.all:
            sequence.holds_adapters = False
            self.enter_lane(sequence)

    def check(self) -> None:
        """Asserts that every sequence is in exactly one place."""
        aside = [sequence for sequences in self._set_aside.values() for sequence in sequences]
        placed = [*self.ready, *self.untried, *self.short_of_slots, *aside]
        assert sorted(sequence.id for sequence in placed) == sorted(sequence.id for sequence in self.all)
        assert all(sequence.holds_adapters or not sequence.plan.stack for sequence in self.ready)
        assert all(needs and needs.keys() <= set(placed) for needs in self._pages_needed.values())
