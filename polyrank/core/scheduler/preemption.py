"""Preempts running sequences when KV pages, batch slots or adapter slots run out.

A preempted sequence returns to the front of its queue. Its KV stays in the prefix cache, so little is lost.
"""

from collections.abc import Callable, Iterable

from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.state import SchedulerState

# A tenant that holds more than its share is preempted for one that already runs something, once that one has had
# GRACE fewer weighted tokens of service. Any tenant is preempted for one that holds nothing and is TIME_SLICE behind.
GRACE = 256
TIME_SLICE = 4096

Usage = Callable[[SchedulerState, list[Sequence]], int]  # how much of one resource these sequences hold


def batch_slots(scheduler: SchedulerState, sequences: list[Sequence]) -> int:
    return len(sequences)


def kv_pages(scheduler: SchedulerState, sequences: list[Sequence]) -> int:
    return sum(scheduler.kv.held_pages(sequence.state.block_table) for sequence in sequences)


def adapter_slots(scheduler: SchedulerState, sequences: list[Sequence]) -> int:
    return len({adapter.digest for sequence in sequences for adapter in sequence.plan.adapters})


def by_tenant(sequences: Iterable[Sequence]) -> dict[str, list[Sequence]]:
    """Groups those that have not finished, in their order."""
    tenants: dict[str, list[Sequence]] = {}
    for sequence in sequences:
        if not sequence.finish:
            tenants.setdefault(sequence.scope.tenant, []).append(sequence)
    return tenants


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


def claim(scheduler: SchedulerState, claimant: Sequence, need: int, usage: Usage) -> None:
    """For a sequence that waits for a resource: marks another tenant's for preemption, if the shares are then fairer.

    That is the newest sequence of the tenant that holds most for its weight.
    """
    tenant = claimant.scope.tenant
    others = [sequence for sequence in scheduler.running.values() if sequence.scope.tenant != tenant]
    if not others or _room_is_coming(scheduler):
        return
    own_usage = usage(scheduler, scheduler.running_of(tenant))
    heaviest = _heaviest(scheduler, by_tenant(others).values(), usage)
    victim = next((sequence for sequence in reversed(heaviest) if usage(scheduler, [sequence])), None)
    if victim is None:
        return
    lead = scheduler.waiting.served(victim.scope.tenant) - scheduler.waiting.served(tenant)
    usage_left = usage(scheduler, [sequence for sequence in heaviest if sequence is not victim])
    above_share = usage_left / victim.scope.weight >= (own_usage + need) / claimant.scope.weight
    past_grace = lead >= (GRACE if own_usage else 0)
    slice_is_over = not own_usage and lead >= TIME_SLICE and victim.state.has_sampled
    if (above_share and past_grace) or slice_is_over:
        victim.state.preempting = True


def _allocate(scheduler: SchedulerState, sequence: Sequence, length: int) -> Sequence | None:
    """Grows the sequence's block table, or returns the sequence that must be preempted first."""
    kv = scheduler.kv
    table = sequence.state.block_table
    computed = sequence.state.computed_tokens
    # A commit may take `computed` back as far as the last known token.
    kv.free_behind_windows(table, min(computed, len(sequence.tokens) - 1))
    missing = kv.pages_to_grow(table, length, computed)
    if not missing:
        return None
    if missing > kv.pool.available:
        return _heaviest(scheduler, by_tenant(scheduler.running.values()).values(), kv_pages)[-1]
    if not kv.pool.spares_others(table.owner, missing):
        own = scheduler.running_of(sequence.scope.tenant)
        if len(own) > 1:
            return own[-1]
    kv.grow(table, length, computed)
    return None


def _heaviest(scheduler: SchedulerState, tenants: Iterable[list[Sequence]], usage: Usage) -> list[Sequence]:
    """The sequences of the tenant that holds most for its weight."""
    return max(tenants, key=lambda sequences: usage(scheduler, sequences) / sequences[-1].scope.weight, default=[])


def _room_is_coming(scheduler: SchedulerState) -> bool:
    return any(sequence.finish or sequence.state.preempting for sequence in scheduler.running.values())


def _preempt(scheduler: SchedulerState, sequence: Sequence) -> None:
    if scheduler.suspects or sequence.state.preempting:  # others may be waiting for its adapter slots
        scheduler.release_adapters(sequence)
    scheduler.free(sequence)
    scheduler.waiting.add(sequence.scope.share, sequence, first=True)
    scheduler.counts.preemptions += 1
