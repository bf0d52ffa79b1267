"""Shares out the rest of a step between tenants: chunks of their running prompts first, then their waiting ones."""

import heapq
import time
from collections.abc import Iterator

from polyrank.core.kv_cache.manager import BlockTable, PrefixMatch
from polyrank.core.scheduler import preemption, snapshots
from polyrank.core.scheduler.output import StateCopy
from polyrank.core.scheduler.sequence import AdapterPhase, RunningState, Sequence
from polyrank.core.scheduler.state import SchedulerState
from polyrank.core.scheduler.step_builder import StepBuilder

# Steps for which others may overtake a sequence whose adapters find no room. Then only the base model's may.
ADAPTER_PATIENCE = 16
LOOK_AHEAD = 2  # sequences that cannot start yet, but whose adapters are loaded meanwhile


class Admission:
    """One step's pass over the queues."""

    def __init__(self, scheduler: SchedulerState, builder: StepBuilder) -> None:
        self._scheduler = scheduler
        self._builder = builder
        self._admitted: list[Sequence] = []
        self._blocked = 0  # sequences found that cannot start yet; after the first, none starts
        self._adapters_are_claimed = False  # a sequence has waited too long for adapter slots, so no other takes one
        self._held_back: set[str] = set()  # tenants that would push others' KV out of their shares

    def run(self, prefilling: list[Sequence], may_admit: bool) -> None:
        """Gives each turn to the tenant that has had the least service."""
        waiting = self._scheduler.waiting
        prompts = preemption.by_tenant(prefilling)
        queues = waiting.queues if may_admit else {}

        def turns_of(tenant: str) -> Iterator[Sequence]:
            yield from prompts.get(tenant, ())
            for sequence in queues.get(tenant, ()):
                if not self._may_try(tenant):
                    return
                yield sequence

        heap = [(waiting.served(tenant), tenant, turns_of(tenant)) for tenant in prompts.keys() | queues.keys()]
        heapq.heapify(heap)
        while heap:
            _, tenant, turns = heapq.heappop(heap)
            sequence = next(turns, None)
            if sequence is None:
                continue
            if sequence.id in self._scheduler.running:
                self._builder.add_chunk(sequence, self._builder.token_budget)
            else:
                self._try_to_start(sequence)
            heapq.heappush(heap, (waiting.served(tenant), tenant, turns))
        for sequence in self._admitted:
            waiting.remove(sequence.scope.tenant, sequence)

    def _may_try(self, tenant: str) -> bool:
        suspect_is_running = self._scheduler.suspects and self._scheduler.running
        return not suspect_is_running and self._blocked < LOOK_AHEAD and tenant not in self._held_back

    def _try_to_start(self, sequence: Sequence) -> None:
        scheduler = self._scheduler
        if scheduler.suspects and sequence not in scheduler.suspects:
            return
        if not sequence.holds_adapters and not self._acquire_adapters(sequence):
            return
        if not self._blocked and not scheduler.free_batch_slots:
            preemption.claim(scheduler, sequence, 1, preemption.batch_slots)
        if self._blocked or not scheduler.free_batch_slots or not self._builder.token_budget:
            self._blocked += 1
        elif scheduler.adapters.has_landed(sequence.plan):
            self._admit(sequence)

    def _acquire_adapters(self, sequence: Sequence) -> bool:
        """Holds the sequence's adapters on the device if they fit, and loads those that are not there."""
        scheduler = self._scheduler
        plan = sequence.plan
        if self._adapters_are_claimed and plan.stack:
            return False
        if not scheduler.adapters.residency.fits(plan.adapters):
            sequence.blocked_since = sequence.blocked_since or scheduler.step_number
            if scheduler.step_number - sequence.blocked_since >= ADAPTER_PATIENCE:
                self._adapters_are_claimed = True
                preemption.claim(scheduler, sequence, len(plan.stack), preemption.adapter_slots)
            return False
        pages = scheduler.adapters.missing_pages(plan)
        in_background = pages > self._builder.load_budget
        loads, evictions = scheduler.adapters.acquire(plan, sequence.weights, sequence.scope.share, in_background)
        if not in_background:
            self._builder.load_budget -= pages
        self._builder.step.loads += loads
        scheduler.counts.adapter_loads += len(loads)
        scheduler.counts.adapter_evictions += evictions
        sequence.holds_adapters = True
        return True

    def _admit(self, sequence: Sequence) -> None:
        """Starts the sequence, unless the KV pool has no room for it or another is computing its prefix."""
        scheduler = self._scheduler
        kv = scheduler.kv
        length = len(sequence.tokens)
        owner = sequence.scope.owner
        rope_offset = scheduler.limits.rope_offset(length)
        keys = sequence.prefix_keys.of_tokens(sequence.tokens, rope_offset)
        own_match = self._match_own_scope(sequence, keys)
        match = own_match and self._match_other_scopes(sequence, keys, rope_offset, own_match)
        if not own_match or not match:
            return

        room_to_grow = kv.columns * len(scheduler.running)
        pages = kv.pages_to_admit(match, length) + room_to_grow
        if pages > kv.pool.available:
            self._blocked += 1
            uncached_pages = kv.pages_to_admit(PrefixMatch(0, []), length)
            preemption.claim(scheduler, sequence, uncached_pages, preemption.kv_pages)
            return
        if not kv.pool.spares_others(owner, pages) and scheduler.running_of(sequence.scope.tenant):
            self._held_back.add(sequence.scope.tenant)
            return

        snapshots_due = snapshots.plan(scheduler, sequence, keys, match.tokens)
        table, copies = kv.admit(match, length, owner)
        self._builder.step.copies += copies
        if sequence.cached_tokens is None:
            self._count_first_admission(sequence, own_match.tokens, match.tokens)
        self._start(sequence, table, keys, match, snapshots_due)

    def _match_own_scope(self, sequence: Sequence, keys: list[int]) -> PrefixMatch | None:
        """Returns None if a running sequence is about to compute more of the prefix."""
        kv = self._scheduler.kv
        first_wanted = sequence.first_wanted_row()
        reusable = keys[: -1 if first_wanted is None else first_wanted]  # the rest is computed, for its hidden states
        match = kv.match(reusable)
        if self._is_being_computed(reusable, match.tokens):
            return None
        while block := sequence.block_around(match.tokens):
            match = kv.match(keys[: block.start])
        return match

    def _match_other_scopes(
        self, sequence: Sequence, keys: list[int], rope_offset: int, own_match: PrefixMatch
    ) -> PrefixMatch | None:
        scheduler = self._scheduler
        if sequence.first_wanted_row() is not None or not scheduler.limits.prefix_caching:
            return own_match
        running = scheduler.running.values()
        return scheduler.boundaries.extend(
            own_match, sequence, keys, rope_offset, running, self._builder.written_tokens
        )

    def _is_being_computed(self, keys: list[int], cached_tokens: int) -> bool:
        """Whether a running sequence is about to compute the next page of these keys."""
        limits = self._scheduler.limits
        if limits.snapshot_pages:
            return snapshots.is_coming(self._scheduler, keys, cached_tokens)
        stop = (cached_tokens // limits.page_tokens + 1) * limits.page_tokens
        if stop > len(keys) or not limits.prefix_caching:
            return False
        for other in self._scheduler.running.values():
            if other.state.computed_tokens < stop and not other.finish and other.cache_keys()[:stop] == keys[:stop]:
                return True
        return False

    def _count_first_admission(self, sequence: Sequence, own_tokens: int, cached_tokens: int) -> None:
        counts = self._scheduler.counts
        sequence.cached_tokens = cached_tokens
        sequence.report.started = time.time()
        counts.prompt_tokens += sequence.prompt_length
        counts.cached_tokens += cached_tokens
        counts.kv.lookups += len(sequence.tokens)
        counts.kv.own += own_tokens
        counts.kv.cross_tenant += cached_tokens - own_tokens

    def _start(
        self, sequence: Sequence, table: BlockTable, keys: list[int], match: PrefixMatch, snapshots_due: list[int]
    ) -> None:
        scheduler = self._scheduler
        phases = []
        for start, plan in sequence.plan.phases():
            embedding_head_lora = any(adapter.manifest.extras for adapter in plan.adapters)
            phases.append(AdapterPhase(start, scheduler.adapters.stack(plan), embedding_head_lora))
        sequence.state = RunningState(
            batch_slot=scheduler.free_batch_slots.pop(),
            share=sequence.scope.share,
            block_table=table,
            phases=phases,
            rope_offset=scheduler.limits.rope_offset(len(keys)),
            keys=keys,
            computed_tokens=match.tokens,
            snapshots_due=snapshots_due,
        )
        if match.snapshot:
            self._builder.step.restores.append(StateCopy(sequence.state.batch_slot, match.snapshot.pages))
        scheduler.running[sequence.id] = sequence
        self._admitted.append(sequence)
        self._builder.step.sequences.add(sequence.id)
        self._builder.written_tokens[sequence.id] = 0  # this step may yet have to copy or compute its cached prefix
        self._builder.add_chunk(sequence, self._builder.token_budget)
