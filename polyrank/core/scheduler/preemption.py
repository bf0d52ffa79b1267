"""Preempts running sequences when KV pages, batch slots or adapter slots run out.

A preempted sequence returns to the front of its queue, among those of its priority. Its KV stays in the prefix
cache, so little is lost.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.state import SchedulerState, TenantBatch

# A tenant that holds more than its share is preempted for one that already runs something, once that one has had
# GRACE fewer weighted tokens of service. Any tenant is preempted for one that holds nothing and is TIME_SLICE behind.
GRACE = 256
TIME_SLICE = 4096

GROW_AHEAD = 4  # pages for which a decoding sequence allocates at once, while the pool has plenty


class Resource(NamedTuple):
    """How to measure one of the resources for which a sequence may be preempted."""

    held_by: Callable[[SchedulerState, TenantBatch], int]
    freed_by: Callable[[SchedulerState, Sequence], int | None]  # if it were preempted; None if it holds none


def _pages_of_sequence(scheduler: SchedulerState, sequence: Sequence) -> int:
    return scheduler.kv.held_pages([sequence.state.block_table])


def _pages_of_tenant(scheduler: SchedulerState, batch: TenantBatch) -> int:
    return scheduler.kv.held_pages([sequence.state.block_table for sequence in batch.sequences])


def _adapters_used_only_by(scheduler: SchedulerState, sequence: Sequence) -> int | None:
    if not sequence.plan.stack:
        return None
    users = scheduler.tenants[sequence.scope.tenant].adapters
    own_uses = Counter(adapter.digest for adapter in sequence.plan.adapters)
    return sum(users[digest] == uses for digest, uses in own_uses.items())


batch_slots = Resource(held_by=lambda _, batch: len(batch.sequences), freed_by=lambda _, sequence: 1)
kv_pages = Resource(held_by=_pages_of_tenant, freed_by=_pages_of_sequence)
adapter_slots = Resource(held_by=lambda _, batch: len(batch.adapters), freed_by=_adapters_used_only_by)


def can_step(scheduler: SchedulerState, sequence: Sequence) -> bool:
    """Whether the sequence is still running, and is not about to be preempted."""
    return sequence.id in scheduler.running and not sequence.state.preempting


def preempt_those_due(scheduler: SchedulerState, sequences: list[Sequence]) -> None:
    """Preempts those that were marked for it, that cross LongRoPE's switch, or that must leave a suspect alone."""
    any_may_be_due = scheduler.suspects or scheduler.limits.rope_switch
    for sequence in sequences:
        state = sequence.state
        if not (state.preempting or any_may_be_due):
            continue
        length = sequence.next_length()
        if length is None:
            continue
        if scheduler.suspects and sequence not in scheduler.suspects:
            state.preempting = True
        if scheduler.limits.rope_offset(length) != state.rope_offset:
            state.preempting = True
        if state.preempting and not state.steps_in_flight:
            _preempt(scheduler, sequence)


def preempt_all(scheduler: SchedulerState) -> None:
    """Returns every running sequence to the queue, in its old order. No step may be in flight."""
    for sequence in reversed(list(scheduler.running.values())):
        _preempt(scheduler, sequence)


def allocate_or_preempt(scheduler: SchedulerState, sequences: list[Sequence]) -> tuple[list[Sequence], bool]:
    """Gives running sequences the pages for their next tokens. Returns those that have them, and whether any lacked."""
    allocated = []
    pool_is_full = False
    for sequence in sequences:
        while can_step(scheduler, sequence):
            length = sequence.next_length()
            if length is None:
                break
            victim = _allocate(scheduler, sequence, length)
            if victim is None:
                allocated.append(sequence)
                break
            pool_is_full = True
            if _room_is_coming(scheduler):
                break
            if victim.state.steps_in_flight:
                victim.state.preempting = True
                break
            _preempt(scheduler, victim)
    if pool_is_full:
        allocated = [sequence for sequence in allocated if can_step(scheduler, sequence)]
    return allocated, pool_is_full


def claim(scheduler: SchedulerState, claimant: Sequence, need: int, resource: Resource) -> None:
    """For a sequence that waits for a resource: marks another tenant's for preemption, if the shares are then fairer.

    The tenant that holds most for its weight gives way. Whether it must is judged by its newest sequence, so that its
    priorities decide only which one goes.
    """
    tenant = claimant.scope.tenant
    own = scheduler.tenants.get(tenant)
    heaviest = _heaviest(scheduler, [batch for batch in scheduler.tenants.values() if batch is not own], resource)
    if heaviest is None:
        return
    served = scheduler.waiting.all.served
    lead = served(heaviest.sequences[0].scope.tenant) - served(tenant)
    own_usage = resource.held_by(scheduler, own) if own else 0
    if lead < (GRACE if own_usage else 0):
        return
    for newest in reversed(heaviest.sequences):
        freed = resource.freed_by(scheduler, newest)
        if freed is not None:
            break
    else:
        return
    usage_left = resource.held_by(scheduler, heaviest) - freed
    above_share = usage_left / heaviest.weight >= (own_usage + need) / claimant.scope.weight
    slice_is_over = not own_usage and lead >= TIME_SLICE and newest.state.has_sampled
    if not (above_share or slice_is_over) or _room_is_coming(scheduler):
        return
    holders = [sequence for sequence in heaviest.sequences if resource.freed_by(scheduler, sequence) is not None]
    victim = _least_urgent([sequence for sequence in holders if above_share or sequence.state.has_sampled])
    victim.state.preempting = True


def _allocate(scheduler: SchedulerState, sequence: Sequence, length: int) -> Sequence | None:
    """Grows the sequence's block table, or returns the sequence that must be preempted first."""
    kv = scheduler.kv
    table = sequence.state.block_table
    computed = sequence.state.computed_tokens
    # A commit may take `computed` back as far as the last known token.
    kv.free_behind_windows(table, min(computed, len(sequence.tokens) - 1))
    if computed < sequence.state.decode_until and _grow_ahead(scheduler, sequence, length):
        return None
    missing = kv.pages_to_grow(table, length, computed)
    if not missing:
        return None
    if missing > kv.pool.available:
        heaviest = _heaviest(scheduler, list(scheduler.tenants.values()), kv_pages)
        assert heaviest
        return _least_urgent(heaviest.sequences)
    if not kv.pool.spares_others(table.owner, missing):
        own = scheduler.running_of(sequence.scope.tenant)
        if len(own) > 1:
            return _least_urgent(own)
    kv.grow(table, length, computed)
    return None


def _grow_ahead(scheduler: SchedulerState, sequence: Sequence, length: int) -> bool:
    """Allocates several pages if nobody would miss them, which costs the host little more than one."""
    kv = scheduler.kv
    limits = scheduler.limits
    state = sequence.state
    most_pages = GROW_AHEAD * kv.columns
    if kv.has_windows:  # they would keep the pages behind the window for longer
        return False
    if kv.pool.available < 2 * most_pages * limits.sequences:
        return False
    if not kv.pool.spares_others(state.block_table.owner, most_pages):
        return False
    ahead = min(length + (GROW_AHEAD - 1) * limits.page_tokens, state.decode_until)
    kv.grow(state.block_table, ahead, state.computed_tokens)
    return True


def _heaviest(scheduler: SchedulerState, batches: list[TenantBatch], resource: Resource) -> TenantBatch | None:
    """The sequences of the tenant that holds most for its weight."""
    held_by = resource.held_by
    loads = [held_by(scheduler, batch) / batch.weight for batch in batches]
    return batches[loads.index(max(loads))] if loads else None


def _least_urgent(sequences: list[Sequence]) -> Sequence:
    """Of one tenant's sequences, oldest first: the newest of those with the highest `priority`."""
    return max(reversed(sequences), key=lambda sequence: sequence.priority)


def _room_is_coming(scheduler: SchedulerState) -> bool:
    return any(sequence.finish or sequence.state.preempting for sequence in scheduler.running.values())


def _preempt(scheduler: SchedulerState, sequence: Sequence) -> None:
    if scheduler.suspects or sequence.state.preempting:  # others may be waiting for its adapter slots
        scheduler.release_adapters(sequence)
    scheduler.free(sequence)
    scheduler.requeue(sequence)
    scheduler.counts.preemptions += not sequence.held
