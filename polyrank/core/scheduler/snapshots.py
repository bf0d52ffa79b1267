"""Chooses where a prompt's recurrent state is saved, so that later requests can go on from there.

Each snapshot ends a chunk and takes as much memory as thousands of tokens' KV, so there are few: near the prompt's end,
where it leaves an earlier prompt, at an aLoRA's invocation, and at the boundaries where tenants may share. They lie
at the ends of pages. One more is saved wherever a sequence ends or is preempted: see `SchedulerState.free`.
"""

from collections.abc import Iterable

from polyrank.core.scheduler.output import StateCopy
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.state import SchedulerState
from polyrank.core.scheduler.waiting import Prefill

LEAST_PAGES_APART = 2  # fewer tokens are cheaper to compute again


def plan(scheduler: SchedulerState, sequence: Sequence, keys: list[int], cached_tokens: int) -> list[int]:
    """The positions at which to save the state of a sequence that is being admitted."""
    limits = scheduler.limits
    if not (limits.snapshot_pages and limits.prefix_caching):
        return []
    page = limits.page_tokens
    before_the_end = sequence.prompt_length - page  # a chat's next turn often rewrites this one's last tokens
    shared = {*sequence.prefix_keys.public_prefixes}
    wanted = {before_the_end, scheduler.kv.known_tokens(keys[:-1]), *sequence.plan.starts.values(), *shared}
    positions = [cached_tokens]
    for position in sorted(wanted):
        least = page if position in shared else LEAST_PAGES_APART * page  # another scope can use no other snapshot
        aligned = position // page * page
        if positions[-1] + least <= aligned < sequence.prompt_length and not sequence.block_around(aligned):
            positions.append(aligned)
    return positions[1:]


def save_those_due(scheduler: SchedulerState, sequences: Iterable[Sequence]) -> None:
    """Saves the states that the earlier steps have brought to such a position."""
    for sequence in sequences:
        state = sequence.state
        if state.snapshots_due and state.snapshots_due[0] == state.computed_tokens:
            pages = scheduler.kv.add_snapshot(state.block_table, state.snapshots_due.pop(0))
            if pages:
                scheduler.pending_saves.append(StateCopy(state.batch_slot, pages))


def next_due(scheduler: SchedulerState, keys: list[int], cached_tokens: int) -> Prefill | None:
    """The work of a running sequence that is about to save a snapshot further along these keys."""
    for other in scheduler.running.values():
        due = next((position for position in other.state.snapshots_due if position > cached_tokens), None)
        if due is not None and due <= len(keys) and not other.finish and other.cache_keys()[:due] == keys[:due]:
            return Prefill(other.id, due)
    return None
