"""The scheduler's queues and its accounting of the device, which admission, preemption and commit all work on."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from polyrank.core.kv_cache.manager import KVCacheManager
from polyrank.core.scheduler.boundaries import Boundaries
from polyrank.core.scheduler.encoder_cache import EncoderCache
from polyrank.core.scheduler.limits import Counts, SchedulerLimits
from polyrank.core.scheduler.output import StateCopy
from polyrank.core.scheduler.progress import Progress
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.waiting import WaitingQueue
from polyrank.fairness.queues import Service
from polyrank.lora.memory.slots import AdapterSlots


@dataclass(eq=False, slots=True)
class TenantBatch:
    """One tenant's part of the running sequences."""

    number: int  # by which `Progress` knows it
    service: Service
    weight: float
    sequences: list[Sequence] = field(default_factory=list)  # oldest first
    adapters: Counter[str] = field(default_factory=Counter)  # how many of them use each digest


class SchedulerState:
    """Who waits, who runs, and who holds each batch slot, KV page, adapter slot and encoder output."""

    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.counts = Counts()
        self.waiting = WaitingQueue()
        self.running: dict[int, Sequence] = {}  # oldest first. One that has finished stays until its steps commit
        self.tenants: dict[str, TenantBatch] = {}  # the same sequences, by tenant
        self.suspects: set[Sequence] = set()  # were in a step that failed; each now runs alone until it samples
        self.held: set[Sequence] = set()  # neither running nor waiting, until their readers have caught up
        self.step_number = 0
        self._pinned: Collection[str] = ()
        self.forget_device_state()

    def forget_device_state(self) -> None:
        """Starts with empty pools and caches."""
        self.forget_caches()
        self.adapters = AdapterSlots(self.limits.adapter_slots, self.limits.adapter_pages)
        self.free_batch_slots = list(reversed(range(self.limits.sequences)))
        self.progress = Progress(self.limits.sequences)
        self._free_tenant_numbers = list(range(self.limits.sequences))
        self.waiting.forget_device_state()
        self.pin(self._pinned)

    def forget_caches(self) -> None:
        """Starts with an empty KV pool and an empty encoder cache. No sequence may be running."""
        limits = self.limits
        self.kv = KVCacheManager(
            pages=limits.kv_pages,
            page_tokens=limits.page_tokens,
            prefix_caching=limits.prefix_caching,
            groups=limits.cache_groups,
            max_chunk=limits.max_chunk,
            snapshot_pages=limits.snapshot_pages,
        )
        # The next step does these first, so no sequence has changed their batch slots or read their pages by then.
        self.pending_saves: list[StateCopy] = []
        self.boundaries = Boundaries(self.kv, limits)
        self.encoder_cache = EncoderCache(limits.encoder_rows, limits.feature_values, self.counts)
        self.waiting.forget_pages_needed()

    def pin(self, digests: Collection[str]) -> None:
        """Sets which adapters stay on the device once they are there."""
        self._pinned = digests
        self.adapters.residency.pinned = digests

    def running_with(self, numbers: list[int]) -> list[Sequence]:
        return [self.running[number] for number in numbers]

    def running_of(self, tenant: str) -> list[Sequence]:
        """The tenant's unfinished running sequences, oldest first."""
        sequences = self.tenants[tenant].sequences if tenant in self.tenants else []
        return [sequence for sequence in sequences if not sequence.finish]

    def start(self, sequence: Sequence) -> None:
        """Puts a sequence that has been given its state into the batch."""
        self.running[sequence.id] = sequence
        scope = sequence.scope
        if scope.tenant not in self.tenants:
            number = self._free_tenant_numbers.pop()
            self.tenants[scope.tenant] = TenantBatch(number, sequence.state.service, scope.weight)
        batch = self.tenants[scope.tenant]
        batch.weight = scope.weight
        self.progress.add(sequence.state.batch_slot, sequence.id, batch.number, scope.weight)
        batch.sequences.append(sequence)
        for adapter in sequence.plan.adapters:
            batch.adapters[adapter.digest] += 1

    def requeue(self, sequence: Sequence) -> None:
        """Puts a sequence that is out of the batch at the front of its queue, unless it is held."""
        if sequence.held:
            self.release_adapters(sequence)
            sequence.blocked_since = None
            self.held.add(sequence)
        else:
            self.waiting.add(sequence, first=True)

    def release_adapters(self, sequence: Sequence) -> None:
        if sequence.holds_adapters:
            self.adapters.release(sequence.plan)
        sequence.holds_adapters = False

    def free(self, sequence: Sequence) -> None:
        """Takes a sequence with no step in flight out of the batch. Its KV and state go to the prefix cache."""
        state = sequence.state
        keys = sequence.cache_keys()
        self.boundaries.record(sequence)
        tokens = min(state.computed_tokens, len(keys))
        if pages := self.kv.release(state.block_table, keys, tokens, snapshot=self._is_worth_a_snapshot(sequence)):
            self.pending_saves.append(StateCopy(state.batch_slot, pages))
        if sequence.finish:
            self.release_adapters(sequence)
        self.encoder_cache.release(sequence)
        self.free_batch_slots.append(state.batch_slot)
        self.progress.remove(state.batch_slot)
        del sequence.state
        del self.running[sequence.id]
        self._remove_from_tenant(sequence)
        self.waiting.let_in(sequence.scope.tenant)

    def check(self) -> None:
        """Asserts that the accounting is consistent. It is slow, and meant for tests."""
        states = [sequence.state for sequence in self.running.values()]
        self.kv.check(state.block_table for state in states)
        sequences = [*self.running.values(), *self.waiting.all]
        self.adapters.check(sequence.plan for sequence in sequences if sequence.holds_adapters)
        batch_slots = self.free_batch_slots + [state.batch_slot for state in states]
        assert sorted(batch_slots) == list(range(self.limits.sequences))
        assert self.progress.sequences_in(self.progress.in_use) == list(self.running)
        assert not any(sequence.state.decode_until for sequence in self.running.values() if sequence.finish)
        self.waiting.check()
        assert all(sequence.held and not sequence.holds_adapters for sequence in self.held)
        by_tenant = [sequence.id for batch in self.tenants.values() for sequence in batch.sequences]
        assert sorted(by_tenant) == sorted(self.running)
        for batch in self.tenants.values():
            digests = [adapter.digest for sequence in batch.sequences for adapter in sequence.plan.adapters]
            assert dict(batch.adapters) == Counter(digests)

    def _remove_from_tenant(self, sequence: Sequence) -> None:
        batch = self.tenants[sequence.scope.tenant]
        batch.sequences.remove(sequence)
        if not batch.sequences:
            del self.tenants[sequence.scope.tenant]
            self._free_tenant_numbers.append(batch.number)
        for adapter in sequence.plan.adapters:
            batch.adapters[adapter.digest] -= 1
            if not batch.adapters[adapter.digest]:
                del batch.adapters[adapter.digest]

    def _is_worth_a_snapshot(self, sequence: Sequence) -> bool:
        """Not if the state has gone past the known tokens, as it may in the steps that were in flight at the end."""
        limits = self.limits
        if not (limits.snapshot_pages and limits.prefix_caching) or sequence.finish == "error":
            return False
        return limits.page_tokens <= sequence.state.computed_tokens <= len(sequence.tokens)
