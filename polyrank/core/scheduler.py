"""Decides what each step computes, and keeps all the books: KV pages, adapter slots and encoder outputs.

`schedule` hands out a step; `commit` takes its result, later and in order. Several steps may be in flight. There is no
prefill or decode phase: each sequence is given tokens until its KV has caught up with its length, and then it draws.
"""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass

from polyrank.core.encoder_cache import EncoderCache
from polyrank.core.radix import Lease, RadixCache
from polyrank.core.sequence import Progress, Sequence, Tenancy
from polyrank.core.step import LAST_SAMPLED, Chunk, Draw, Encode, Order, Project, Step, StepResult, Token
from polyrank.lora.slots import AdapterSlots, Stack
from polyrank.lora.targets import Part
from polyrank.multimodal.item import Positions

# Steps for which others may overtake a sequence whose adapters find no room. Then only the base model's may.
ADAPTER_PATIENCE = 16
LOOK_AHEAD = 2  # sequences that cannot start yet, but whose adapters are loaded meanwhile


@dataclass(frozen=True)
class Limits:
    sequences: int
    step_tokens: int  # at least `sequences`
    step_pieces: int  # of media, through the encoders
    kv_pages: int
    page_tokens: int
    adapter_slots: int
    adapter_pages: int
    encoder_rows: int
    feature_values: int
    longest_block: int = 0  # of tokens that no chunk may part; one of them in a step may overdraw `step_tokens`
    prefix_caching: bool = True
    rope_switch: int | None = None  # see `Rope`
    adapter_rank: int = 0  # the highest
    step_load_pages: int = 0  # of adapters that a step waits for; more are copied in the background


@dataclass
class Counts:
    preemptions: int = 0
    adapter_loads: int = 0
    adapter_evictions: int = 0
    encoder_runs: int = 0
    projector_runs: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


@dataclass
class _Draft:
    step: Step
    tokens: int  # left in the budget
    pieces: int
    load_pages: int
    overdrawn: bool = False


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.counts = Counts()
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # oldest first. One that has finished stays until its steps commit
        self._suspects: set[Sequence] = set()  # were in a step that failed; each now runs alone until it draws
        self._clock = 0
        self._pinned: Collection[str] = ()
        self._empty_the_device()

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def pin(self, digests: Collection[str]) -> None:
        self._pinned = self.adapters.residency.pinned = digests

    def abort(self, sequence: Sequence) -> None:
        if sequence.finish:
            return
        sequence.finish = "abort"
        self._suspects.discard(sequence)
        if sequence.tenancy is None:
            self.waiting.remove(sequence)
            self._give_up_adapters(sequence)
        elif not sequence.tenancy.steps:
            self._vacate(sequence)

    def schedule(self) -> Step | None:
        """The next step, or None if nothing can be done before a commit, an arrival or the end of a load."""
        self._clock += 1
        self.kv.begin_step()
        load_pages = self.limits.step_load_pages if self.running else self.limits.adapter_pages  # or nobody is delayed
        draft = _Draft(Step(), self.limits.step_tokens, self.limits.step_pieces, load_pages)
        if self._continue_running(draft):
            self._admit_waiting(draft)
        for number in draft.step.sequences:
            self._tenancy(self.running[number]).steps += 1
        return draft.step if draft.step.sequences or draft.step.loads else None

    def commit(self, step: Step, result: StepResult) -> list[Progress]:
        progress = []
        for chunk in step.chunks:
            sequence = self.running[chunk.sequence]
            tenancy = self._tenancy(sequence)
            if chunk.media:
                self.encoded.release(sequence, chunk.end)
            if tenancy.stale_steps:
                tenancy.stale_steps -= 1
            elif chunk.draw and not sequence.finish:
                progress.append(self._accept(sequence, chunk, list(result[chunk.sequence])))
        for number in step.sequences:
            sequence = self.running[number]
            tenancy = self._tenancy(sequence)
            tenancy.steps -= 1
            if sequence.finish and not tenancy.steps:
                self._vacate(sequence)
        return progress

    def recover(self, failed: Step, error: str) -> list[Progress]:
        """A step failed, and those after it are dropped. Nothing on the device is trusted any more.

        A sequence that failed alone is to blame. If there were several, each is tried alone.
        """
        survivors = [sequence for sequence in self.running.values() if not sequence.finish]
        involved = [sequence for sequence in survivors if sequence.id in failed.sequences]
        progress = []
        if len(failed.sequences) > 1:
            self._suspects.update(involved)
        elif involved:
            involved[0].finish = "error"
            self._suspects.discard(involved[0])
            progress.append(Progress(involved[0].id, [], "error", error=error))
        for sequence in self.running.values():
            sequence.tenancy = None
        self.running.clear()
        self.waiting.extendleft(sequence for sequence in reversed(survivors) if not sequence.finish)
        for sequence in self.waiting:
            sequence.reserved = False
        self._empty_the_device()
        return progress

    def check(self) -> None:
        """The books balance."""
        tenancies = [self._tenancy(sequence) for sequence in self.running.values()]
        self.kv.check(tenancy.lease for tenancy in tenancies)
        self.adapters.check(each.plan for each in (*self.running.values(), *self.waiting) if each.reserved)
        assert sorted(self._seats + [tenancy.seat for tenancy in tenancies]) == list(range(self.limits.sequences))

    def _empty_the_device(self) -> None:
        limits = self.limits
        self.kv = RadixCache(limits.kv_pages, limits.page_tokens, limits.prefix_caching)
        self.adapters = AdapterSlots(limits.adapter_slots, limits.adapter_pages)
        self.pin(self._pinned)
        self.encoded = EncoderCache(limits.encoder_rows, limits.feature_values)
        self._seats = list(reversed(range(limits.sequences)))

    @staticmethod
    def _tenancy(sequence: Sequence) -> Tenancy:
        assert sequence.tenancy
        return sequence.tenancy

    def _rope_offset(self, length: int) -> int:
        switch = self.limits.rope_switch
        return switch if switch and length > switch else 0

    def _continue_running(self, draft: _Draft) -> bool:
        """Returns whether there is room to admit others."""
        queue = deque(self.running.values())
        room = True
        while queue:
            sequence = queue.popleft()
            tenancy = self._tenancy(sequence)
            length = len(sequence.tokens) + tenancy.draws
            if sequence.finish or sequence.answer_length + tenancy.draws >= sequence.max_tokens:
                continue
            cleared = self._suspects and sequence not in self._suspects
            if cleared or self._rope_offset(length) != tenancy.rope_offset:
                if not tenancy.steps:
                    self._preempt(sequence)
                continue
            while sequence.tenancy and not self.kv.grow(tenancy.lease, length):
                room = False
                victim = queue.pop() if queue else sequence
                if self._tenancy(victim).steps or any(each.finish for each in self.running.values()):
                    return False  # the next commit frees pages, or lets the victim go
                self._preempt(victim)
            if sequence.tenancy:
                self._advance(sequence, draft, draft.tokens - len(queue))  # a long prompt stalls no stream
        return room

    def _admit_waiting(self, draft: _Draft) -> None:
        admitted, starving, ahead = [], False, 0
        for sequence in self.waiting:
            if ahead == LOOK_AHEAD or (self._suspects and self.running):
                break
            if self._suspects and sequence not in self._suspects:
                continue
            if not sequence.reserved and not (starving and sequence.plan.stack):
                starving = self._reserve(sequence, draft) or starving
            if not sequence.reserved:
                continue
            if ahead or not self._seats or not draft.tokens:
                ahead += 1
            elif self.adapters.has_landed(sequence.plan):
                ahead += not self._admit(sequence, draft)
                admitted += [sequence] if sequence.tenancy else []
        for sequence in admitted:
            self.waiting.remove(sequence)

    def _reserve(self, sequence: Sequence, draft: _Draft) -> bool:
        """Hold its adapters if they fit. Returns whether it has waited too long for that."""
        if not self.adapters.residency.fits(sequence.plan.adapters):
            sequence.blocked_since = sequence.blocked_since or self._clock
            return self._clock - sequence.blocked_since >= ADAPTER_PATIENCE
        pages = self.adapters.missing_pages(sequence.plan)
        loads, evictions = self.adapters.acquire(sequence.plan, sequence.weights, background=pages > draft.load_pages)
        draft.load_pages -= pages if pages <= draft.load_pages else 0
        draft.step.loads += loads
        self.counts.adapter_loads += len(loads)
        self.counts.adapter_evictions += evictions
        sequence.reserved = True
        return False

    def _admit(self, sequence: Sequence, draft: _Draft) -> bool:
        """Returns False if the KV pool has no room for it. It may also wait for its prefix to be computed."""
        length = len(sequence.tokens)
        keys = sequence.cache_keys(self._rope_offset(length))
        hit = self.kv.match(keys[:-1])  # the last token is always computed, for its logits
        if self._being_computed(keys[:-1], hit.tokens):
            return True
        if block := sequence.block_around(hit.tokens):
            hit = self.kv.match(keys[: block.start])
        if self.kv.cost(hit, length) + len(self.running) > self.kv.available:  # a spare page each, to grow into
            return False
        lease, copies = self.kv.lease(hit, length)
        draft.step.copies += copies
        self._seat(sequence, draft.step, lease, keys, hit.tokens)
        self._advance(sequence, draft, draft.tokens)
        return True

    def _being_computed(self, keys: list[int], cached: int) -> bool:
        """Whether a running sequence is about to compute the next page of these keys."""
        stop = (cached // self.limits.page_tokens + 1) * self.limits.page_tokens
        if stop > len(keys) or not self.limits.prefix_caching:
            return False
        others = (self._tenancy(other) for other in self.running.values() if not other.finish)
        return any(other.scheduled < stop and other.keys[:stop] == keys[:stop] for other in others)

    def _seat(self, sequence: Sequence, step: Step, lease: Lease, keys: list[int], cached: int) -> None:
        step.sequences.add(sequence.id)
        phases = [
            (start, self.adapters.stack(plan), any(adapter.manifest.extras for adapter in plan.adapters))
            for start, plan in sequence.plan.phases()
        ]
        sequence.tenancy = Tenancy(self._seats.pop(), lease, phases, self._rope_offset(len(keys)), keys, cached)
        self.running[sequence.id] = sequence
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
            self.counts.prompt_tokens += sequence.prompt_length
            self.counts.cached_tokens += cached

    def _advance(self, sequence: Sequence, draft: _Draft, budget: int) -> None:
        tenancy = self._tenancy(sequence)
        start, length = tenancy.scheduled, len(sequence.tokens) + tenancy.draws
        while len(tenancy.phases) > 1 and tenancy.phases[1][0] <= start:
            del tenancy.phases[0]
        (_, stack, extras), *later = tenancy.phases
        end = min(later[0][0] if later else length, start + budget)
        if block := sequence.block_around(end):
            end = block.start if draft.overdrawn else block.stop
        end, media = self._encode_media(sequence, draft, start, end)
        if end == start:
            return
        tokens = [LAST_SAMPLED] if tenancy.draws else sequence.tokens[start:end]
        draw = self._draw(sequence) if end == length else None
        pages, rope_offset = tenancy.lease.pages[:], tenancy.rope_offset - sequence.shift_before(start)
        draft.step.chunks.append(
            Chunk(sequence.id, tenancy.seat, start, tokens, pages, rope_offset, stack, media, draw, extras)
        )
        draft.step.sequences.add(sequence.id)
        draft.tokens -= min(end - start, budget)
        draft.overdrawn |= end - start > budget
        tenancy.scheduled = end
        self.kv.publish(tenancy.lease, tenancy.keys, min(end, len(tenancy.keys)))

    def _encode_media(
        self, sequence: Sequence, draft: _Draft, start: int, end: int
    ) -> tuple[int, list[tuple[bytes, Positions]]]:
        """Encode the items in [start, end). Returns how far the chunk can go with those ready, and which they are."""

        def stack_on(part: Part) -> Stack:
            return self.adapters.stack(sequence.plan.acting_on(part))

        ready: list[tuple[bytes, Positions]] = []
        for index, item in enumerate(sequence.media):
            if not (needed := item.positions.within(start, end)):
                continue
            orders: list[Order] = []
            done = self.encoded.advance(sequence, index, draft.pieces, stack_on, orders)
            for order in orders:
                draft.step.sequences.add(sequence.id)
                draft.step.media.append(order)
                self.counts.projector_runs += isinstance(order, Project)
                if isinstance(order, Encode):
                    self.counts.encoder_runs += order.first
                    draft.pieces -= len(order.pieces)
            if not done:
                return needed[0], ready
            ready.append((sequence.media_keys[index], item.positions))
        return end, ready

    def _draw(self, sequence: Sequence) -> Draw:
        tenancy, params, split = self._tenancy(sequence), sequence.params, sequence.prompt_length
        index = sequence.answer_length + tenancy.draws
        history = None
        if params.penalised and not tenancy.has_drawn:
            history = sequence.tokens[:split], sequence.tokens[split:]
        tenancy.draws += 1
        tenancy.has_drawn = True
        banned = tuple(sequence.stop_tokens) if index < params.min_tokens else ()
        return Draw(params, sequence.seed, index, banned, history)

    def _accept(self, sequence: Sequence, chunk: Chunk, tokens: list[Token]) -> Progress:
        tenancy = self._tenancy(sequence)
        tenancy.draws -= 1
        self._suspects.discard(sequence)
        if len(tokens) != 1:  # later steps were scheduled for exactly one
            tenancy.scheduled, tenancy.stale_steps = chunk.end, tenancy.steps - 1
            tenancy.draws, tenancy.has_drawn = 0, False
        if not tokens:
            sequence.finish = "error"
            return Progress(sequence.id, [], "error", error="The model's output is not finite for this request")
        accepted = []
        for token in tokens:
            if not sequence.finish:
                sequence.append(token.id)
                tenancy.keys.append(token.id)
                accepted.append(token)
        self.counts.generated_tokens += len(accepted)
        return Progress(sequence.id, accepted, sequence.finish, sequence.cached_tokens or 0)

    def _preempt(self, sequence: Sequence) -> None:
        """Its KV goes to the prefix cache, so whatever is not evicted meanwhile need not be computed again."""
        self._vacate(sequence)
        if self._suspects:  # they must find room
            self._give_up_adapters(sequence)
        self.waiting.appendleft(sequence)
        self.counts.preemptions += 1

    def _give_up_adapters(self, sequence: Sequence) -> None:
        if sequence.reserved:
            self.adapters.release(sequence.plan)
        sequence.reserved = False

    def _vacate(self, sequence: Sequence) -> None:
        tenancy = self._tenancy(sequence)
        self.kv.release(tenancy.lease, tenancy.keys, min(tenancy.scheduled, len(tenancy.keys)))
        if sequence.finish:
            self._give_up_adapters(sequence)
        self.encoded.release(sequence)
        self._seats.append(tenancy.seat)
        sequence.tenancy = None
        del self.running[sequence.id]
