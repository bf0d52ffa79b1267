"""Decides what each step computes, and keeps all the books: KV pages, adapter slots and encoder outputs.

`schedule` hands out a step; `commit` takes its result, later and in order. Several steps may be in flight. There is no
prefill or decode phase: each sequence is given tokens until its KV has caught up with its length, and then it draws.
Running answers get their token first. The rest of a step goes to the tenants that have had least service.
"""

import heapq
import itertools
import math
import operator
import time
from collections import Counter, abc
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from polyrank.core.kv_cache.radix import BlockTable, RadixCache
from polyrank.core.scheduler import victims
from polyrank.core.scheduler.boundaries import Boundaries
from polyrank.core.scheduler.encoder_cache import EncoderCache
from polyrank.core.scheduler.limits import Counts, SchedulerLimits
from polyrank.core.scheduler.ngram_proposer import NgramProposer, SpeculativeConfig
from polyrank.core.scheduler.output import (
    LAST_SAMPLED,
    Chunk,
    Encode,
    EncoderOp,
    Project,
    RunnerOutput,
    Sample,
    SchedulerOutput,
    Scored,
    Token,
)
from polyrank.core.scheduler.sequence import EngineOutput, RunningState, Sequence
from polyrank.fairness import FairQueues
from polyrank.lora.memory.slots import AdapterSlots, Stack
from polyrank.lora.targets import Part
from polyrank.multimodal.item import Positions

# Steps for which others may overtake a sequence whose adapters find no room. Then only the base model's may.
ADAPTER_PATIENCE = 16
LOOK_AHEAD = 2  # sequences that cannot start yet, but whose adapters are loaded meanwhile
# Service is counted in computed prompt tokens. These are the costs of a drawn token, and of an embedding from a tower.
DRAW_COST, EMBEDDING_COST = 2, 4

_FED_BACK = (LAST_SAMPLED,)
_new = tuple.__new__  # makes a named tuple in half the time of its constructor


@dataclass
class _Draft:
    step: SchedulerOutput
    tokens: int  # left in the budget
    pieces: int
    load_pages: int
    overdrawn: bool = False
    starving: bool = False  # somebody has waited too long for adapters, so nobody else may take their room
    ahead: int = 0  # sequences found that cannot start yet; after the first, none starts
    repeated: list[int] = field(default_factory=list)  # steady sequences, whose steps are counted already
    admitted: list[Sequence] = field(default_factory=list)
    held_back: set[str] = field(default_factory=set)  # tenants that would push others' KV out of their shares


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.counts = Counts()
        self.waiting: FairQueues[Sequence] = FairQueues()
        self.running: dict[int, Sequence] = {}  # oldest first. One that has finished stays until its steps commit
        self._suspects: set[Sequence] = set()  # were in a step that failed; each now runs alone until it draws
        self._clock = 0
        self._pinned: Collection[str] = ()
        self._empty_the_device()

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence.scope.share, sequence)

    def pin(self, digests: Collection[str]) -> None:
        self._pinned = self.adapters.residency.pinned = digests

    def abort(self, sequence: Sequence) -> None:
        if sequence.finish:
            return
        sequence.finish = "abort"
        self._suspects.discard(sequence)
        if sequence.tenancy is None:
            self.waiting.remove(sequence.scope.tenant, sequence)
            self._give_up_adapters(sequence)
        elif not sequence.tenancy.steps:
            self._vacate(sequence)

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if nothing can be done before a commit, an arrival or the end of a load."""
        self._clock += 1
        self.kv.begin_step()
        load_pages = self.limits.step_load_pages if self.running else self.limits.adapter_pages  # or nobody is delayed
        draft = _Draft(SchedulerOutput(), self.limits.step_tokens, self.limits.step_tiles, load_pages)
        steady, others = self._sort_running()
        self._preempt_those_due(others)
        ready, room = self._grow_running(others)
        if self.limits.stages > 1:
            resting = self._resting([*steady, *ready])
            steady, ready = ([each for each in group if each not in resting] for group in (steady, ready))
        prefilling = []
        for sequence in ready:
            tenancy = self._tenancy(sequence)
            if tenancy.scheduled < tenancy.steady_until:
                self._turn_page(tenancy, draft.step)
                steady.append(sequence)
            elif tenancy.scheduled < len(sequence.tokens) - 1:
                prefilling.append(sequence)
            else:
                self._advance(sequence, draft, 1)
        self._repeat(steady, draft)
        self._share_out(draft, prefilling, room)
        if self.limits.speculation:
            self._speculate(draft, self.limits.speculation)
        for number in draft.step.sequences:
            self._tenancy(self.running[number]).steps += 1
        draft.step.sequences.update(draft.repeated)
        if self.limits.stages > 1:
            draft.step.known = [self.running[number].tokens[-1] for number in draft.repeated]
        return draft.step if draft.step.sequences or draft.step.loads else None

    def commit(self, step: SchedulerOutput, result: RunnerOutput) -> list[EngineOutput]:
        progress, running, ended, single = [], self.running, [], 0
        for chunk in step.chunks:
            if chunk.media:
                self.encoded.release(running[chunk.sequence], chunk.end)
            if chunk.scored and (scores := running[chunk.sequence].report.scores) is not None:
                scores += result[Scored(chunk.sequence)][len(scores) - chunk.start :]
        calm = not self._suspects
        for number in step.sequences:
            sequence, tokens = running[number], result.get(number)
            tenancy = sequence.tenancy
            assert tenancy
            tenancy.steps -= 1
            if tenancy.stale_steps:
                tenancy.stale_steps -= 1
            elif tokens is None or sequence.finish:
                pass
            elif len(tokens) == 1 and calm and not tenancy.guessing:  # nearly always, so it is kept short
                tenancy.draws -= 1
                tenancy.keys.append(token := tokens[0][0])
                if tenancy.scheduled < tenancy.steady_until and token not in sequence.stop_tokens:
                    sequence.tokens.append(token)
                else:
                    sequence.append(token)
                progress.append(_new(EngineOutput, (number, tokens, sequence.finish, sequence.cached_tokens, None)))
                single += 1
            else:
                progress.append(self._accept(sequence, tokens, step.guesses.get(number, [])))
            if sequence.finish and not tenancy.steps:
                ended.append(sequence)
        for sequence in sorted(ended, key=operator.attrgetter("id")):
            self._vacate(sequence)
        self.counts.generated_tokens += single
        return progress

    def recover(self, failed: SchedulerOutput, error: str) -> list[EngineOutput]:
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
            progress.append(EngineOutput(involved[0].id, [], "error", error=error))
        for sequence in self.running.values():
            sequence.tenancy = None
        self.running.clear()
        for sequence in (each for each in reversed(survivors) if not each.finish):
            self.waiting.add(sequence.scope.share, sequence, first=True)
        for sequence in self.waiting:
            sequence.reserved = False
        self._empty_the_device()
        return progress

    def check(self) -> None:
        """The books balance."""
        tenancies = [self._tenancy(sequence) for sequence in self.running.values()]
        self.kv.check(tenancy.lease for tenancy in tenancies)
        self.adapters.check(each.plan for each in (*self.running.values(), *self.waiting) if each.reserved)
        assert sorted(self._batch_slots + [tenancy.batch_slot for tenancy in tenancies]) == list(
            range(self.limits.sequences)
        )

    def _empty_the_device(self) -> None:
        limits = self.limits
        self.kv = RadixCache(limits.kv_pages, limits.page_tokens, limits.prefix_caching)
        self._boundaries = Boundaries(self.kv)
        self.adapters = AdapterSlots(limits.adapter_slots, limits.adapter_pages)
        self.pin(self._pinned)
        self.encoded = EncoderCache(limits.encoder_rows, limits.feature_values, self.counts)
        self._batch_slots = list(reversed(range(limits.sequences)))

    @staticmethod
    def _tenancy(sequence: Sequence) -> RunningState:
        assert sequence.tenancy
        return sequence.tenancy

    def _rope_offset(self, length: int) -> int:
        switch = self.limits.rope_switch
        return switch if switch and length > switch else 0

    def _length(self, sequence: Sequence) -> int | None:
        """With the draws in flight. None if it needs no more steps."""
        tenancy = self._tenancy(sequence)
        if sequence.finish or tenancy.guessing or sequence.answer_length + tenancy.draws >= sequence.max_tokens:
            return None
        return len(sequence.tokens) + tenancy.draws

    def _sort_running(self) -> tuple[list[Sequence], list[Sequence]]:
        """Those that only need their next token, and the others."""
        steady, others, calm = [], [], not self._suspects
        for sequence in self.running.values():
            tenancy = sequence.tenancy
            assert tenancy
            tenancy.settled = tenancy.scheduled
            if tenancy.scheduled < tenancy.paged_until and calm and not (sequence.finish or tenancy.yielding):
                steady.append(sequence)
            else:
                others.append(sequence)
        return steady, others

    def _resting(self, able: list[Sequence]) -> set[Sequence]:
        """In a pipeline, an answer can go on only when its last token has come out at the far end. So the answers take
        turns, in as many groups as there are stages. A prompt's chunks follow each other without waiting."""
        answers = {
            each: tenancy
            for each in able
            if (tenancy := each.tenancy) and not tenancy.yielding and tenancy.scheduled >= len(each.tokens) - 1
        }
        ready = (each for each, tenancy in answers.items() if not tenancy.draws)
        return set(answers).difference(itertools.islice(ready, math.ceil(len(answers) / self.limits.stages)))

    def _turn_page(self, tenancy: RunningState, step: SchedulerOutput) -> None:
        step.grown[tenancy.batch_slot] = pages = tenancy.lease.pages[:]
        tenancy.paged_until = min(tenancy.steady_until, len(pages) * self.limits.page_tokens)
        self.kv.publish(tenancy.lease, tenancy.keys, min(tenancy.scheduled + 1, len(tenancy.keys)))

    def _repeat(self, steady: list[Sequence], draft: _Draft) -> None:
        """In place of `_advance`. Most of a large batch passes here at every step, so it is kept short."""
        batch_slots, repeated, shares = draft.step.repeats, draft.repeated, []
        for sequence in steady:
            tenancy = sequence.tenancy
            if not tenancy or tenancy.yielding:  # it has had to give way meanwhile
                continue
            batch_slots.append(tenancy.batch_slot)
            repeated.append(sequence.id)
            shares.append(tenancy.share)
            tenancy.scheduled += 1
            tenancy.draws += 1
            tenancy.steps += 1
        draft.tokens -= len(repeated)
        for share, count in Counter(shares).items():
            self.waiting.charge(share, DRAW_COST * count)

    def _speculate(self, draft: _Draft, settings: SpeculativeConfig) -> None:
        """Guesses take the seats and tokens that the step has left, and only pages that nobody needs."""
        step = draft.step
        spare = min(draft.tokens, self.limits.sequences - len(self.running))
        known = [chunk for chunk in step.chunks if chunk.draw and chunk.draw.index and chunk.tokens[0] != LAST_SAMPLED]
        for later, chunk in zip(reversed(range(len(known))), known, strict=True):
            if (sequence := self.running[chunk.sequence]).constraint:
                continue
            tenancy, length = self._tenancy(sequence), chunk.end
            most = min(spare - spare * later // (later + 1), sequence.max_tokens - sequence.answer_length - 1)
            if self.limits.rope_switch and length <= self.limits.rope_switch:
                most = min(most, self.limits.rope_switch - length)
            tenancy.lookup = tenancy.lookup or NgramProposer(settings)
            guesses = tenancy.lookup.guess(sequence.tokens, most) if most else []
            if (missing := self.kv.pages_for(length + len(guesses)) - len(tenancy.lease.pages)) > 0:
                if not self.kv.spares_others(tenancy.lease.owner, missing + len(self.running)):
                    continue
                self.kv.grow(tenancy.lease, length + len(guesses))
            if not guesses:
                continue
            tenancy.guessing, step.guesses[sequence.id] = True, guesses
            pages, rope_offset = tenancy.lease.pages[:], tenancy.rope_offset - sequence.shift_before(length)
            first = chunk._replace(pages=pages, rope_offset=rope_offset, media=(), scored=())
            for at, guess in enumerate(guesses):
                draw = self._draw(sequence, guesses[: at + 1])
                step.chunks.append(first._replace(start=length + at, tokens=[guess], draw=draw))
            spare -= len(guesses)
            self.waiting.charge(sequence.scope.share, len(guesses))
            self.counts.guessed_tokens += len(guesses)

    def _preempt_those_due(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            tenancy = self._tenancy(sequence)
            if (tenancy.yielding or self._suspects or self.limits.rope_switch) and (length := self._length(sequence)):
                cleared = bool(self._suspects) and sequence not in self._suspects
                tenancy.yielding |= cleared or self._rope_offset(length) != tenancy.rope_offset
                if tenancy.yielding and not tenancy.steps:
                    self._preempt(sequence)

    def _grow_running(self, sequences: list[Sequence]) -> tuple[list[Sequence], bool]:
        """Those that have pages for their next token, and whether there is room to admit others."""
        grown, room = [], True
        for sequence in sequences:
            while sequence.tenancy and not sequence.tenancy.yielding and (length := self._length(sequence)):
                if not (victim := self._grow(sequence, length)):
                    grown.append(sequence)
                    break
                room = False
                if self._room_is_coming():
                    break
                if self._tenancy(victim).steps:
                    self._tenancy(victim).yielding = True
                    break
                self._preempt(victim)
        return [each for each in grown if each.tenancy and not each.tenancy.yielding], room

    def _grow(self, sequence: Sequence, length: int) -> Sequence | None:
        """Returns who must give way first, if anybody."""
        lease = self._tenancy(sequence).lease
        if (missing := self.kv.pages_for(length) - len(lease.pages)) <= 0:
            return None
        if missing > self.kv.available:
            return victims.heaviest(victims.by_tenant(self.running.values()).values(), victims.kv_pages)[-1]
        if not self.kv.spares_others(lease.owner, missing) and len(own := self._running_of(sequence)) > 1:
            return own[-1]
        self.kv.grow(lease, length)
        return None

    def _running_of(self, sequence: Sequence) -> list[Sequence]:
        """Those of its tenant."""
        return victims.by_tenant(self.running.values()).get(sequence.scope.tenant, [])

    def _room_is_coming(self) -> bool:
        return any(each.finish or self._tenancy(each).yielding for each in self.running.values())

    def _claim(self, sequence: Sequence, need: int, holding: victims.Holding) -> None:
        """It waits for a resource. Another tenant may have to give some up."""
        if self._room_is_coming():
            return
        if victim := victims.giving_way(sequence, need, holding, self.running.values(), self.waiting):
            self._tenancy(victim).yielding = True

    def _share_out(self, draft: _Draft, prefilling: list[Sequence], room: bool) -> None:
        """Turn by turn, the tenant that has had least goes on with its prompts, and then starts new ones."""
        prompts, queues = victims.by_tenant(prefilling), self.waiting.queues if room else {}

        def may_start(sequence: Sequence) -> bool:
            alone = not (self._suspects and self.running)
            return alone and draft.ahead < LOOK_AHEAD and sequence.scope.tenant not in draft.held_back

        def turns(name: str) -> Iterator[Sequence]:
            return itertools.chain(prompts.get(name, ()), itertools.takewhile(may_start, queues.get(name, ())))

        heap = [(self.waiting.served(name), name, turns(name)) for name in prompts.keys() | queues.keys()]
        heapq.heapify(heap)
        while heap:
            _, name, rest = heapq.heappop(heap)
            if sequence := next(rest, None):
                if sequence.tenancy:
                    self._advance(sequence, draft, draft.tokens)
                else:
                    self._try_to_start(sequence, draft)
                heapq.heappush(heap, (self.waiting.served(name), name, rest))
        for sequence in draft.admitted:
            self.waiting.remove(sequence.scope.tenant, sequence)

    def _try_to_start(self, sequence: Sequence, draft: _Draft) -> None:
        if self._suspects and sequence not in self._suspects:
            return
        if not sequence.reserved and not (draft.starving and sequence.plan.stack) and self._reserve(sequence, draft):
            draft.starving = True
            self._claim(sequence, len(sequence.plan.stack), victims.adapters)
        if not sequence.reserved:
            return
        if not draft.ahead and not self._batch_slots:
            self._claim(sequence, 1, victims.batch_slots)
        if draft.ahead or not self._batch_slots or not draft.tokens:
            draft.ahead += 1
        elif self.adapters.has_landed(sequence.plan):
            self._admit(sequence, draft)

    def _reserve(self, sequence: Sequence, draft: _Draft) -> bool:
        """Hold its adapters if they fit. Returns whether it has waited too long for that."""
        if not self.adapters.residency.fits(sequence.plan.adapters):
            sequence.blocked_since = sequence.blocked_since or self._clock
            return self._clock - sequence.blocked_since >= ADAPTER_PATIENCE
        pages = self.adapters.missing_pages(sequence.plan)
        loads, evictions = self.adapters.acquire(
            sequence.plan, sequence.weights, sequence.scope.share, background=pages > draft.load_pages
        )
        draft.load_pages -= pages if pages <= draft.load_pages else 0
        draft.step.loads += loads
        self.counts.adapter_loads += len(loads)
        self.counts.adapter_evictions += evictions
        sequence.reserved = True
        return False

    def _admit(self, sequence: Sequence, draft: _Draft) -> None:
        """Unless the KV pool has no room for it, or its prefix is being computed."""
        length, owner = len(sequence.tokens), sequence.scope.owner
        keys = sequence.cache_keys(rope_offset := self._rope_offset(length))
        unscored = sequence.report.unscored(sequence.prompt_length)
        reusable = keys[: -1 if unscored is None else unscored]  # the rest is computed, for its logits
        own = self.kv.match(reusable)
        if self._being_computed(reusable, own.tokens):
            return
        if block := sequence.block_around(own.tokens):
            own = self.kv.match(keys[: block.start])
        shares = self.limits.prefix_caching and sequence.public_prefixes and unscored is None
        hit = self._boundaries.extend(own, sequence, keys, rope_offset, self.running.values()) if shares else own
        if not hit:
            return
        pages = self.kv.cost(hit, length) + len(self.running)  # a spare page each, to grow into
        if pages > self.kv.available:
            draft.ahead += 1
            self._claim(sequence, self.kv.pages_for(length), victims.kv_pages)
        elif not self.kv.spares_others(owner, pages) and self._running_of(sequence):
            draft.held_back.add(sequence.scope.tenant)
        else:
            lease, copies = self.kv.lease(hit, length, owner)
            draft.step.copies += copies
            draft.admitted.append(sequence)
            if sequence.cached_tokens is None:
                self.counts.kv.lookups += length
                self.counts.kv.own += own.tokens
                self.counts.kv.cross_tenant += hit.tokens - own.tokens
            self._seat(sequence, draft.step, lease, keys, hit.tokens)
            self._advance(sequence, draft, draft.tokens)

    def _being_computed(self, keys: list[int], cached: int) -> bool:
        """Whether a running sequence is about to compute the next page of these keys."""
        stop = (cached // self.limits.page_tokens + 1) * self.limits.page_tokens
        if stop > len(keys) or not self.limits.prefix_caching:
            return False
        others = (self._tenancy(other) for other in self.running.values() if not other.finish)
        return any(other.scheduled < stop and other.keys[:stop] == keys[:stop] for other in others)

    def _seat(self, sequence: Sequence, step: SchedulerOutput, lease: BlockTable, keys: list[int], cached: int) -> None:
        step.sequences.add(sequence.id)
        phases = [
            (start, self.adapters.stack(plan), any(adapter.manifest.extras for adapter in plan.adapters))
            for start, plan in sequence.plan.phases()
        ]
        batch_slot, rope_offset = self._batch_slots.pop(), self._rope_offset(len(keys))
        sequence.tenancy = RunningState(batch_slot, sequence.scope.share, lease, phases, rope_offset, keys, cached)
        self.running[sequence.id] = sequence
        if sequence.cached_tokens is None:
            sequence.cached_tokens, sequence.report.started = cached, time.time()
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
        tokens = _FED_BACK if tenancy.draws else sequence.tokens[start:end]
        draw = self._draw(sequence) if end == length else None
        pages, rope_offset = tenancy.lease.pages[:], tenancy.rope_offset - sequence.shift_before(start)
        chunk = Chunk(sequence.id, tenancy.batch_slot, start, tokens, pages, rope_offset, stack, media, draw, extras)
        if sequence.report.unscored(sequence.prompt_length) is not None:
            scored = sequence.tokens[start + 1 : min(end + 1, sequence.prompt_length)]
            chunk = chunk._replace(scored=scored, alternatives=sequence.params.logprobs or 0)
        draft.step.chunks.append(chunk)
        tenancy.steady_until = 0
        if draw and not (draw.banned or media or self.limits.speculation) and end > sequence.prompt_length:
            regime = self.limits.rope_switch if self.limits.rope_switch and not tenancy.rope_offset else math.inf
            tenancy.steady_until = int(min(sequence.prompt_length + sequence.max_tokens - 1, regime))
        tenancy.paged_until = min(tenancy.steady_until, len(pages) * self.limits.page_tokens)
        draft.step.sequences.add(sequence.id)
        self.waiting.charge(sequence.scope.share, end - start + (DRAW_COST - 1) * (bool(draw) + len(chunk.scored)))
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
            orders: list[EncoderOp] = []
            done = self.encoded.advance(sequence, index, draft.pieces, stack_on, orders)
            for order in orders:
                draft.step.sequences.add(sequence.id)
                draft.step.media.append(order)
                self.counts.projector_runs += isinstance(order, Project)
                if isinstance(order, Encode):
                    self.counts.encoder_runs += order.first
                    draft.pieces -= len(order.pieces)
                    embeddings = item.positions.embeddings * len(order.pieces) / len(item.data.pieces)
                    self.waiting.charge(sequence.scope.share, EMBEDDING_COST * embeddings)
            if not done:
                return needed[0], ready
            ready.append((sequence.media_keys[index], item.positions))
        return end, ready

    def _draw(self, sequence: Sequence, guessed: abc.Sequence[int] = ()) -> Sample:
        tenancy, params, split = self._tenancy(sequence), sequence.params, sequence.prompt_length
        index = sequence.answer_length + tenancy.draws
        history = None
        if params.penalised and not tenancy.has_drawn:
            history = sequence.tokens[:split], sequence.tokens[split:]
        tenancy.draws += 1
        tenancy.has_drawn = True
        banned = tuple(sequence.stop_tokens) if index < params.min_tokens else ()
        return Sample(params, sequence.seed, index, banned, history, guessed, sequence.constraint)

    def _accept(self, sequence: Sequence, tokens: abc.Sequence[Token], guesses: list[int]) -> EngineOutput:
        """A token after a guess counts if the token before it was that guess. It was drawn as it would have been."""
        tenancy = self._tenancy(sequence)
        tenancy.draws -= 1
        self._suspects.discard(sequence)
        right = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, guesses, (each.id for each in tokens))))
        if guesses:
            tokens = tokens[: right + 1]
            self.counts.accepted_guesses += right
        if guesses or len(tokens) != 1:  # later steps were scheduled for exactly one
            tenancy.scheduled = len(sequence.tokens) + max(0, min(right, len(tokens) - 1))
            tenancy.stale_steps, tenancy.draws, tenancy.has_drawn, tenancy.guessing = tenancy.steps, 0, False, False
            tenancy.steady_until = tenancy.paged_until = 0
        if not tokens:
            sequence.finish = "error"
            return EngineOutput(sequence.id, [], "error", error="The model's output is not finite for this request")
        accepted = []
        for token in tokens:
            if not sequence.finish:
                sequence.append(token.id)
                tenancy.keys.append(token.id)
                accepted.append(token)
        self.counts.generated_tokens += len(accepted)
        return EngineOutput(sequence.id, accepted, sequence.finish, sequence.cached_tokens or 0)

    def _preempt(self, sequence: Sequence) -> None:
        """Its KV goes to the prefix cache, so whatever is not evicted meanwhile need not be computed again."""
        if self._suspects or self._tenancy(sequence).yielding:  # others must find room
            self._give_up_adapters(sequence)
        self._vacate(sequence)
        self.waiting.add(sequence.scope.share, sequence, first=True)
        self.counts.preemptions += 1

    def _give_up_adapters(self, sequence: Sequence) -> None:
        if sequence.reserved:
            self.adapters.release(sequence.plan)
        sequence.reserved = False

    def _vacate(self, sequence: Sequence) -> None:
        tenancy = self._tenancy(sequence)
        self._boundaries.record(sequence)
        self.kv.release(tenancy.lease, tenancy.keys, min(tenancy.scheduled, len(tenancy.keys)))
        if sequence.finish:
            self._give_up_adapters(sequence)
        self.encoded.release(sequence)
        self._batch_slots.append(tenancy.batch_slot)
        sequence.tenancy = None
        del self.running[sequence.id]
