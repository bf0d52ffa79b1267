"""Builds one step within its budgets, and charges each tenant for its part."""

from collections import abc

from polyrank.core.scheduler.output import LAST_SAMPLED, Chunk, Encode, Pool, Project, Sample, SchedulerOutput, Score
from polyrank.core.scheduler.progress import Slots
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.state import SchedulerState
from polyrank.lora.memory.slots import Stack
from polyrank.lora.targets import Part
from polyrank.multimodal.item import Positions

# Service is counted in computed prompt tokens. These are the costs of a sampled token and of a tower's embedding.
SAMPLE_COST = 2
EMBEDDING_COST = 4


class StepBuilder:
    """The step that is being scheduled, and what is left of its budgets."""

    def __init__(self, scheduler: SchedulerState) -> None:
        limits = scheduler.limits
        self._scheduler = scheduler
        self.step = SchedulerOutput()
        self.token_budget = limits.step_tokens
        # With nothing running, a load delays nobody, so none need go to the background.
        self.load_budget = limits.step_load_pages if scheduler.running else limits.adapter_pages
        self.written_tokens: dict[int, int] = {}  # for each sequence with a chunk: its KV from earlier steps
        self._tile_budget = limits.step_tiles
        self._over_budget = False  # a bidirectional block has exceeded the token budget, as one in a step may

    def finish(self) -> SchedulerOutput | None:
        """Returns the step, or None if it is empty."""
        step = self.step
        scheduler = self._scheduler
        if not (step.other_sequences or step.decodes or step.loads):
            return None
        step.batch_slots.extend(step.decode_slots)
        step.batch_slots.extend([scheduler.running[number].state.batch_slot for number in step.other_sequences])
        scheduler.progress.count_step(step.batch_slots, 1)
        if scheduler.limits.stages > 1:
            step.decode_tokens = [sequence.tokens[-1] for sequence in scheduler.running_with(step.decodes)]
        step.saves = scheduler.pending_saves
        scheduler.pending_saves = []
        return step

    def add_decodes(self, batch_slots: Slots) -> None:
        """The fast path of `add_chunk`, for sequences that only decode. Most of a large batch is here at every step."""
        if not batch_slots:
            return
        self.step.decode_slots = batch_slots
        self.step.decodes = self._scheduler.progress.sequences_in(batch_slots)
        self.token_budget -= len(batch_slots)
        costs = self._scheduler.progress.add_decodes(batch_slots, SAMPLE_COST)
        for tenant in self._scheduler.tenants.values():
            tenant.service.served += costs[tenant.number]

    def send_block_table(self, sequence: Sequence) -> None:
        """Tells the runner of the new page of a sequence that stays on the fast path."""
        state = sequence.state
        self.step.block_tables[state.batch_slot] = state.block_table.pages[:]
        state.allocated_until = min(state.decode_until, self._scheduler.kv.capacity(state.block_table))
        self._publish(sequence, state.computed_tokens + 1)

    def add_chunk(self, sequence: Sequence, most_tokens: int) -> None:
        """Schedules the next tokens of a running sequence. It samples if they reach its end."""
        state = sequence.state
        start = state.computed_tokens
        length = state.length
        cost = self._token_cost(sequence)
        end = self._chunk_end(sequence, length, min(most_tokens, max(1, most_tokens // cost)))
        end, media = self._encode_media(sequence, start, end)
        if end == start:
            return

        tokens = (LAST_SAMPLED,) if sequence.samples_in_flight else sequence.tokens[start:end]
        sample = self.sample_for(sequence) if end == length and not sequence.pool else None
        output: Sample | Score | Pool | None = sample
        if sequence.pool:
            output = sequence.pool
            state.length += end == length  # the vector takes the place of a token
        scored = []
        if sequence.report.unscored(sequence.prompt_length) is not None:
            scored = sequence.tokens[start + 1 : min(end + 1, sequence.prompt_length)]
        if scored:
            output = Score(scored, alternatives=sequence.report.alternatives, then=sample)
        chunk = Chunk(
            sequence=sequence.id,
            batch_slot=state.batch_slot,
            start=start,
            tokens=tokens,
            pages=state.block_table.pages[:],
            rope_offset=sequence.rope_offset_at(start),
            stack=state.phases[0].stack,
            media=media,
            output=output,
            embedding_head_lora=state.phases[0].embedding_head_lora,
        )
        self.step.chunks.append(chunk)
        self.step.other_sequences.add(sequence.id)
        self.written_tokens.setdefault(sequence.id, start)

        rows_with_logits = len(scored) + (sample is not None)
        state.charge(len(tokens) * cost + (SAMPLE_COST - 1) * rows_with_logits)
        self.token_budget -= min(len(tokens) * cost, most_tokens)
        self._over_budget |= len(tokens) > most_tokens
        state.computed_tokens = end
        state.decode_until = self._fast_path_end(sequence, chunk)
        state.allocated_until = min(state.decode_until, self._scheduler.kv.capacity(state.block_table))
        self._publish(sequence, end)

    def sample_for(self, sequence: Sequence, drafts: abc.Sequence[int] = ()) -> Sample:
        """Asks for the sequence's next token, which then counts as in flight."""
        state = sequence.state
        params = sequence.params
        index = state.length - sequence.prompt_length
        history = None
        if params.penalised and not state.has_sampled:
            history = sequence.tokens[: sequence.prompt_length], sequence.tokens[sequence.prompt_length :]
        state.length += 1
        state.has_sampled = True
        banned = tuple(sequence.stop_tokens) if index < params.min_tokens else ()
        return Sample(params, sequence.seed, index, banned, history, drafts, sequence.constraint)

    def _publish(self, sequence: Sequence, tokens: int) -> None:
        keys = sequence.cache_keys()
        self._scheduler.kv.publish(sequence.state.block_table, keys, min(tokens, len(keys)))

    def _token_cost(self, sequence: Sequence) -> int:
        """The budget that each of the sequence's next tokens takes.

        Tokens far into a prompt take longer. Beside another tenant they count more, so that its steps do not lengthen.
        """
        if len(self._scheduler.tenants) == 1:
            return 1
        scored = sequence.report.unscored(sequence.prompt_length) is not None
        return self._scheduler.limits.token_cost.in_plain_tokens(sequence.state.computed_tokens, scored)

    def _chunk_end(self, sequence: Sequence, length: int, most_tokens: int) -> int:
        """A chunk has one stack of adapters, passes no snapshot's position, and splits no bidirectional block."""
        state = sequence.state
        while len(state.phases) > 1 and state.phases[1].start <= state.computed_tokens:
            del state.phases[0]
        phase_end = state.phases[1].start if len(state.phases) > 1 else length
        end = min(phase_end, state.computed_tokens + most_tokens, *state.snapshots_due[:1])
        block = sequence.block_around(end)
        if block is None:
            return end
        return block.start if self._over_budget else block.stop

    def _fast_path_end(self, sequence: Sequence, chunk: Chunk) -> int:
        """The position before which the runner can repeat this chunk's settings by itself."""
        limits = self._scheduler.limits
        sample = chunk.sample
        if not sample or sample.banned or chunk.media or limits.speculation or chunk.end <= sequence.prompt_length:
            return 0
        if sequence.state.stale_steps:  # their tokens must not be appended
            return 0
        if limits.rope_switch and not sequence.state.rope_offset:
            return min(sequence.max_length - 1, limits.rope_switch)
        return sequence.max_length - 1

    def _encode_media(self, sequence: Sequence, start: int, end: int) -> tuple[int, list[tuple[bytes, Positions]]]:
        """Encodes the items in [start, end). Returns how far the chunk can go with those ready, and which they are."""
        ready: list[tuple[bytes, Positions]] = []
        for index, item in enumerate(sequence.media):
            needed = item.positions.within(start, end)
            if not needed:
                continue
            if not self._encode_item(sequence, index):
                return needed[0], ready
            ready.append((sequence.prefix_keys.media[index].embeddings, item.positions))
        return end, ready

    def _encode_item(self, sequence: Sequence, index: int) -> bool:
        """Schedules what a media item still needs, as far as the budget allows. Returns whether it is then ready."""
        scheduler = self._scheduler
        item = sequence.media[index]
        ops = self.step.encoder_ops
        earlier_ops = len(ops)

        def stack_on(part: Part) -> Stack:
            return scheduler.adapters.stack(sequence.plan.acting_on(part))

        is_ready = scheduler.encoder_cache.advance(sequence, index, self._tile_budget, stack_on, ops)
        for op in ops[earlier_ops:]:
            self.step.other_sequences.add(sequence.id)
            if isinstance(op, Project):
                scheduler.counts.projector_runs += not op.tiles.start
            elif isinstance(op, Encode):
                scheduler.counts.encoder_runs += op.first
                self._tile_budget -= len(op.tiles)
                embeddings = item.positions.embeddings * len(op.tiles) / len(item.data.pieces)
                sequence.state.charge(EMBEDDING_COST * embeddings)
        return is_ready
