"""Continuous batching: decides what each step computes.

There is no prefill or decode phase. Each sequence gets tokens from the step's budget until its computed tokens have
caught up with its length, and then it samples. Decoding sequences get their token first, so a long prompt stalls no
stream. The rest of the budget goes, as chunked prefill, to the tenants that have had the least service.
"""

import math
from array import array

from polyrank.core.scheduler import preemption, snapshots, speculation
from polyrank.core.scheduler.admission import Admission
from polyrank.core.scheduler.commit import commit, recover
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import EngineOutput, RunnerOutput, SchedulerOutput, StepOutputs
from polyrank.core.scheduler.prefill_pacer import PrefillPacer
from polyrank.core.scheduler.progress import Slots
from polyrank.core.scheduler.sequence import Sequence
from polyrank.core.scheduler.state import SchedulerState
from polyrank.core.scheduler.step_builder import StepBuilder


class Scheduler(SchedulerState):
    """`schedule` hands out a step, and `commit` takes its result later. Several steps may be in flight."""

    def __init__(self, limits: SchedulerLimits) -> None:
        super().__init__(limits)
        self.prefill_pacer = PrefillPacer()

    def add(self, sequence: Sequence) -> None:
        if sequence.held:
            self.held.add(sequence)
        else:
            self.waiting.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        if sequence.finish:
            return
        sequence.finish = "abort"
        self.suspects.discard(sequence)
        if sequence in self.held:
            self.held.remove(sequence)
        elif sequence.id not in self.running:
            self.waiting.remove(sequence)
            self.release_adapters(sequence)
        elif sequence.state.steps_in_flight:
            sequence.state.leave_fast_path()
        else:
            self.free(sequence)

    def set_held(self, sequence: Sequence, held: bool) -> None:
        """Stops a sequence whose reader has fallen behind, or lets it go on.

        It is preempted, so it keeps nothing on the device from others, and usually finds its KV in the prefix cache.
        """
        if sequence.finish or sequence.held == held:
            return
        sequence.held = held
        self.suspects.discard(sequence)
        if sequence.id in self.running:
            sequence.state.preempting |= held
            return
        if held:
            self.waiting.remove(sequence)
        else:
            self.held.remove(sequence)
        self.requeue(sequence)

    def schedule(self) -> SchedulerOutput | None:
        """Returns the next step, or None if nothing can be done before a commit, an arrival or the end of a load."""
        self.step_number += 1
        self.kv.begin_step()
        builder = StepBuilder(self)

        decoding, others = self._split_off_fast_path()
        if self.limits.snapshot_pages:
            snapshots.save_those_due(self, others)
        preemption.preempt_those_due(self, others)
        ready, pool_is_full = preemption.allocate_or_preempt(self, others)
        if pool_is_full:
            decoding, _ = self.progress.split(decoding)
        if self.limits.stages > 1:
            decoding, ready = self._take_turns_in_pipeline(decoding, ready)

        prefilling = []
        for sequence in ready:
            state = sequence.state
            if state.computed_tokens < state.decode_until:
                builder.send_block_table(sequence)
                decoding.append(state.batch_slot)
            elif state.computed_tokens < len(sequence.tokens) - 1:
                prefilling.append(sequence)
            else:
                builder.add_chunk(sequence, 1)
        builder.add_decodes(decoding)

        self._add_prompts(builder, prefilling, may_admit=not pool_is_full)
        if self.limits.speculation:
            speculation.add_draft_tokens(self, builder, self.limits.speculation)
        return builder.finish()

    def commit(self, step: SchedulerOutput, result: RunnerOutput) -> StepOutputs:
        return commit(self, step, result)

    def recover(self, failed: SchedulerOutput, error: str) -> list[EngineOutput]:
        return recover(self, failed, error)

    def fail_load(self, digest: str, error: str) -> list[EngineOutput]:
        """Ends the sequences that an adapter was being copied for. The next that needs it has it copied afresh."""
        failed = [
            sequence
            for sequence in (*self.running.values(), *self.waiting.all)
            if sequence.holds_adapters
            and not sequence.finish
            and any(adapter.digest == digest for adapter in sequence.plan.adapters)
        ]
        for sequence in failed:
            self.abort(sequence)
        self.adapters.evict(digest)
        return [EngineOutput(sequence.id, [], "error", error=error) for sequence in failed]

    def _add_prompts(self, builder: StepBuilder, prefilling: list[Sequence], may_admit: bool) -> None:
        budget = builder.token_budget
        is_empty = budget == self.limits.step_tokens
        if self.prefill_pacer.must_wait(self, prefilling) and not is_empty:
            return
        Admission(self, builder).run(prefilling, may_admit)
        builder.step.has_prompts = builder.token_budget < budget or bool(builder.step.encoder_ops)

    def _split_off_fast_path(self) -> tuple[Slots, list[Sequence]]:
        """Returns the batch slots of the running sequences that need nothing but their next token, and the others."""
        if self.suspects:
            return array("q"), list(self.running.values())
        decoding, others = self.progress.split(self.progress.in_use)
        return decoding, self.running_with(others)

    def _take_turns_in_pipeline(self, slots: Slots, ready: list[Sequence]) -> tuple[Slots, list[Sequence]]:
        """Returns both without the decoding sequences that sit this step out.

        One can go on only when its last token has left the last stage. So they take turns, in as many groups as there
        are stages. A prompt's chunks follow each other without waiting.
        """
        fast = self.running_with(self.progress.sequences_in(slots))
        decoding = fast + [sequence for sequence in ready if sequence.state.computed_tokens >= len(sequence.tokens) - 1]
        have_their_token = [sequence for sequence in decoding if not sequence.samples_in_flight]
        group_size = math.ceil(len(decoding) / self.limits.stages)
        deferred = set(decoding).difference(have_their_token[:group_size])
        slots = array("q", [sequence.state.batch_slot for sequence in fast if sequence not in deferred])
        return slots, [sequence for sequence in ready if sequence not in deferred]
