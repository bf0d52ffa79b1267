"""Shares out the rest of a step between tenants: chunks of their running prompts first, then their waiting ones."""

import math
import time

from polyrank.core.kv_cache.manager import BlockTable, PrefixMatch
from polyrank.core.scheduler import preemption, snapshots
from polyrank.core.scheduler.output import StateCopy
from polyrank.core.scheduler.sequence import AdapterPhase, RunningState, Sequence
from polyrank.core.scheduler.state import SchedulerState
from polyrank.core.scheduler.step_builder import StepBuilder
from polyrank.core.scheduler.waiting import AdapterCopy, Lane, Prefill
from polyrank.fairness.queues import TenantQueues

# Steps for which others may overtake a sequence whose adapters find no room. Then only the base model's may.
ADAPTER_PATIENCE = 16
LOOK_AHEAD = 2  # sequences that cannot start yet, but whose adapters are loaded meanwhile
MOST_MISSES = 64  # sequences whose adapters find no room in one step; then it looks for room for no others
MOST_MATCHED = 1 << 17  # prompt tokens looked up in the prefix cache in one step; then no other sequence starts


class Admission:
    """One step's pass over the queues. Its work follows the sequences that start, not those that wait."""

    def __init__(self, scheduler: SchedulerState, builder: StepBuilder) -> None:
        self._scheduler = scheduler
        self._waiting = scheduler.waiting
        self._builder = builder
        self._lanes: list[Lane] = []  # from which sequences may still start
        self._blocked: list[Sequence] = []  # found unable to start yet; after the first, none starts
        self._short_of_slots: list[str] = []  # the tenant of each sequence whose adapters have found no room
        self._matched = 0

    def run(self, prefilling: list[Sequence], may_admit: bool) -> None:
        """Gives each turn to the tenant that has had the least service."""
        scheduler = self._scheduler
        waiting = self._waiting
        waiting.wake(scheduler.step_number, scheduler.running, scheduler.adapters)
        prompts: Lane = TenantQueues(waiting.all.services)
        for sequence in prefilling:
            prompts.put(sequence.scope.tenant, sequence, (-math.inf, sequence.priority, len(prompts)))
        if may_admit and not scheduler.suspects:
            self._lanes = list(waiting.lanes)

        while turns := [turn for lane in (prompts, *self._lanes) if (turn := lane.next_turn())]:
            sequence = min(turns).item
            if sequence.id in scheduler.running:
                prompts.remove(sequence.scope.tenant, sequence)
                self._builder.add_chunk(sequence, self._builder.token_budget)
            else:
                self._try_to_start(sequence)
        if may_admit and scheduler.suspects:
            self._start_one_suspect()

        for sequence in self._blocked:
            waiting.enter_lane(sequence)
        for tenant in self._short_of_slots:
            if tenant not in waiting.held_back:
                waiting.short_of_slots.resume(tenant)

    def _start_one_suspect(self) -> None:
        """The sequences of a failed step run one at a time, and no other starts meanwhile."""
        scheduler = self._scheduler
        if scheduler.running:
            return
        served = self._waiting.all.served
        for sequence in sorted(scheduler.suspects, key=lambda suspect: (served(suspect.scope.tenant), suspect.id)):
            self._try_to_start(sequence)
            if scheduler.running or self._blocked:
                return

    def _try_to_start(self, sequence: Sequence) -> None:
        """Starts the sequence, or else sees to it that it gets no other turn in this step."""
        scheduler = self._scheduler
        if not sequence.holds_adapters and not self._acquire_adapters(sequence):
            return
        if not self._blocked and not scheduler.free_batch_slots:
            preemption.claim(scheduler, sequence, 1, preemption.batch_slots)
        if self._blocked or not scheduler.free_batch_slots or not self._builder.token_budget:
            self._block(sequence)
            return
        for adapter in sequence.plan.adapters:
            if scheduler.adapters.is_loading(adapter.digest):
                self._waiting.set_aside(sequence, until=AdapterCopy(adapter.digest))
                return
        self._admit(sequence)

    def _block(self, sequence: Sequence) -> None:
        self._blocked.append(sequence)
        if len(self._blocked) < LOOK_AHEAD:
            self._waiting.leave_lane(sequence)  # until the end of this pass
        else:
            self._lanes = []

    def _acquire_adapters(self, sequence: Sequence) -> bool:
        """Holds the sequence's adapters on the device if they fit, and loads those that are not there."""
        scheduler = self._scheduler
        plan = sequence.plan
        if not scheduler.adapters.residency.fits(plan.adapters):
            self._wait_for_slots(sequence)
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
        sequence.blocked_since = None
        return True

    def _wait_for_slots(self, sequence: Sequence) -> None:
        """Of a tenant's sequences that are short of adapter slots, only the first is tried again in each step."""
        scheduler = self._scheduler
        waiting = self._waiting
        if sequence.blocked_since is None:
            sequence.blocked_since = scheduler.step_number
            waiting.enter_lane(sequence)
        waiting.short_of_slots.pause(sequence.scope.tenant)
        self._short_of_slots.append(sequence.scope.tenant)
        is_overdue = scheduler.step_number - sequence.blocked_since >= ADAPTER_PATIENCE
        if is_overdue:
            preemption.claim(scheduler, sequence, len(sequence.plan.stack), preemption.adapter_slots)
        if is_overdue or len(self._short_of_slots) >= MOST_MISSES:
            self._lanes = [waiting.ready]

    def _admit(self, sequence: Sequence) -> None:
        """Starts the sequence, unless the KV pool has no room for it or another is computing its prefix."""
        scheduler = self._scheduler
        kv = scheduler.kv
        pages_needed = self._waiting.pages_needed(sequence)
        if pages_needed is not None and not self._find_room(sequence, pages_needed):
            return

        length = len(sequence.tokens)
        self._matched += length
        if self._matched >= MOST_MATCHED:
            self._lanes = []
        rope_offset = scheduler.limits.rope_offset(length)
        keys = sequence.prefix_keys.of_tokens(sequence.tokens, rope_offset)
        own_match = self._match_own_scope(sequence, keys)
        if isinstance(own_match, Prefill):
            self._waiting.set_aside(sequence, until=own_match)
            return
        match = self._match_other_scopes(sequence, keys, rope_offset, own_match)
        if isinstance(match, Prefill):
            self._waiting.set_aside(sequence, until=match)
            return
        pages_needed = kv.pages_to_admit(match, length)
        if not self._find_room(sequence, pages_needed):
            self._waiting.note_pages_needed(sequence, pages_needed)
            return

        snapshots_due = snapshots.plan(scheduler, sequence, keys, match.tokens)
        table, copies = kv.admit(match, length, sequence.scope.owner)
        self._builder.step.copies += copies
        if sequence.cached_tokens is None:
            self._count_first_admission(sequence, own_match.tokens, match.tokens)
        self._start(sequence, table, keys, match, snapshots_due)

    def _find_room(self, sequence: Sequence, pages_needed: int) -> bool:
        """Returns whether the sequence may take this many KV pages. If not, it waits, and may claim others' pages."""
        scheduler = self._scheduler
        kv = scheduler.kv
        room_to_grow = kv.columns * len(scheduler.running)
        if pages_needed + room_to_grow > kv.pool.available:
            self._block(sequence)
            uncached_pages = kv.pages_to_admit(PrefixMatch(0, []), len(sequence.tokens))
            preemption.claim(scheduler, sequence, uncached_pages, preemption.kv_pages)
            return False
        own = len(scheduler.running_of(sequence.scope.tenant))
        if own and not kv.pool.spares_others(sequence.scope.owner, pages_needed + kv.columns * own):
            self._waiting.enter_lane(sequence)
            self._waiting.hold_back(sequence.scope.tenant, scheduler.step_number)
            return False
        return True

    def _match_own_scope(self, sequence: Sequence, keys: list[int]) -> PrefixMatch | Prefill:
        """Returns the match, or the work to wait for if a running sequence is about to compute more of the prefix."""
        kv = self._scheduler.kv
        first_wanted = sequence.first_wanted_row()
        reusable = keys[: -1 if first_wanted is None else first_wanted]  # the rest is computed, for its hidden states
        match = kv.match(reusable)
        if under_way := self._prefill_under_way(reusable, match.tokens):
            return under_way
        while block := sequence.block_around(match.tokens):
            match = kv.match(keys[: block.start])
        return match

    def _match_other_scopes(
        self, sequence: Sequence, keys: list[int], rope_offset: int, own_match: PrefixMatch
    ) -> PrefixMatch | Prefill:
        scheduler = self._scheduler
        if sequence.first_wanted_row() is not None or not scheduler.limits.prefix_caching:
            return own_match
        running = scheduler.running.values()
        return scheduler.boundaries.extend(
            own_match, sequence, keys, rope_offset, running, self._builder.written_tokens
        )

    def _prefill_under_way(self, keys: list[int], cached_tokens: int) -> Prefill | None:
        """The work of a running sequence that is about to compute the next pages of these keys."""
        limits = self._scheduler.limits
        if limits.snapshot_pages:
            return snapshots.next_due(self._scheduler, keys, cached_tokens)
        page = limits.page_tokens
        stop = (cached_tokens // page + 1) * page
        if stop > len(keys) or not limits.prefix_caching:
            return None
        for other in self._scheduler.running_with(self._scheduler.progress.short_of(stop)):
            if other.state.keys[0] != keys[0] or other.finish:
                continue
            theirs = other.cache_keys()
            if theirs[:stop] != keys[:stop]:
                continue
            while stop + page <= len(keys) and theirs[stop : stop + page] == keys[stop : stop + page]:
                stop += page
            return Prefill(other.id, stop)
        return None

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
        batch_slot = scheduler.free_batch_slots.pop()
        sequence.state = RunningState(
            batch_slot=batch_slot,
            counters=scheduler.progress.counters(batch_slot),
            service=scheduler.waiting.all.services[sequence.scope.tenant],
            weight=sequence.scope.weight,
            block_table=table,
            phases=phases,
            rope_offset=scheduler.limits.rope_offset(len(keys)),
            keys=keys,
            snapshots_due=snapshots_due,
        )
        sequence.state.computed_tokens = match.tokens
        sequence.state.length = len(sequence.tokens)
        if match.snapshot:
            self._builder.step.restores.append(StateCopy(batch_slot, match.snapshot.pages))
        scheduler.start(sequence)
        self._builder.step.other_sequences.add(sequence.id)
        self._builder.written_tokens[sequence.id] = 0  # this step may yet have to copy or compute its cached prefix
        self._builder.add_chunk(sequence, self._builder.token_budget)
        scheduler.waiting.remove_started(sequence)
