"""Executes the scheduler's steps on one device. It owns the memory and decides nothing."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from polyrank import tracing
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import Chunk, Results, RunnerOutput, SchedulerOutput, Score, Scored
from polyrank.core.worker import self_check
from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.encoder_runner import EncoderRunner
from polyrank.core.worker.forward_pass import ForwardPass
from polyrank.core.worker.graphs import StepGraphs
from polyrank.core.worker.input_batch import BatchSlots, InputBatch
from polyrank.core.worker.memory_plan import step_scratch_bytes
from polyrank.core.worker.pooler import Pooler, token_types
from polyrank.core.worker.sampler import Sampled, Sampler, SamplingMetadata, score
from polyrank.core.worker.sleep import ReleasedMemory
from polyrank.core.worker.staging import StagingBuffer
from polyrank.errors import LoadError
from polyrank.kernels.cuda import cache_one_block
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Load
from polyrank.models.checkpoint import LoadedModel

Wait = Callable[[], RunnerOutput]  # waits for the device, and returns a step's result


@dataclass(frozen=True)
class PreparedStep:
    """All that the host works out for a step."""

    step: SchedulerOutput
    rows: InputBatch
    descriptor: BatchDescriptor
    captured: bool
    staging: StagingBuffer
    sampling: SamplingMetadata | None = None


class ModelRunner:
    """Runs a whole model. `distributed/ranks.py` subclasses it for a rank that has a shard of one."""

    samples = True

    def __init__(
        self,
        model: LoadedModel,
        pool: AdapterPool,
        limits: SchedulerLimits,
        length: int,
        eager: bool,
        processed_logprobs: bool,
        check_graphs: bool = False,
    ) -> None:
        self.model = model
        self._pool = pool
        self._kernels = model.decoder.kernels
        self.device = self._kernels.device
        self.forward = ForwardPass(
            model.decoder,
            pool.table,
            limits.cache_groups,
            kv_pages=limits.kv_pages,
            max_rows=limits.max_chunk,
            max_outputs=limits.sequences,
            max_length=length,
            media_levels=model.media_levels,
        )
        self._logits = self.forward.logits  # of the whole vocabulary
        self._batch_slots = BatchSlots(limits.sequences)
        self.sampler = Sampler(self._kernels, limits.sequences, model.decoder.vocabulary.size, processed_logprobs)
        self.encoder_runner = EncoderRunner(model.encoders, pool, self.device)
        self._pooler = Pooler(model.heads, pool) if model.heads else None
        self.graphs = None
        if model.decoder.capturable and not eager:
            self.graphs = StepGraphs(self.forward, may_fall_back=check_graphs)
        self._check_graphs = check_graphs
        self._limits = limits
        self._length = length
        self._released = ReleasedMemory(self.device)
        self._cpu_queue: ThreadPoolExecutor | None = None
        self.steps_by_adapters: Counter[int] = Counter()  # by the distinct adapters or stacks in them

        # Called from any thread: when a background load has ended, and if no step can ever end again.
        self.on_copied: Callable[[int, Future[None]], None] = lambda number, copy: None
        self.on_lost: Callable[[str], None] = lambda reason: None

    def warm_up(self) -> None:
        """Sets up the thread that will launch steps. On a GPU, it compiles the kernels and captures every graph."""
        torch.set_grad_enabled(False)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not self._kernels.needs_warm_up:
            return
        self._compile_kernels()
        if self.graphs:
            self._capture_graphs(self.graphs)
        if self.device.type == "cuda":  # last, since each capture empties torch's cache
            cache_one_block(self.device, step_scratch_bytes(self.model.decoder, self._limits))

    def overlap(self) -> None:
        """Lets `launch` return before the step is done. A GPU does so anyway; on a CPU a thread is its queue."""
        if self.device.type == "cpu":
            self._cpu_queue = ThreadPoolExecutor(1, "polyrank-kernels", torch.set_grad_enabled, (False,))

    def launch(self, step: SchedulerOutput) -> Wait:
        """Starts a step."""
        with tracing.span("prepare", "runner"):
            prepared = self._prepare(step)
        if not self._cpu_queue:
            return self._execute(prepared)
        queued = self._cpu_queue.submit(self._execute, prepared)
        return lambda: queued.result()()

    def reset(self) -> None:
        """Waits for whatever is under way after a failed step. Raises if the device itself is lost."""
        if self._cpu_queue:
            self._cpu_queue.submit(lambda: None).result()
        self.encoder_runner.clear()
        self.forward.block_tables.clear()
        self._pool.wait_for_copies()
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def release_memory(self) -> None:
        """Gives up the device's memory, with all cached KV and all adapters there. It must follow `reset`."""
        if self.graphs and self.device.type == "cuda":
            self.graphs.drop_all()
        self._pool.vacate()
        forward = self.forward
        caches = [forward.cache.kv, forward.cache.states, self._pool.table.values, forward.logits]
        owners = self.model, forward, self.sampler, self._pooler, self._logits
        self._released.release(owners, [*caches, *forward.work.values()])

    def restore_memory(self, parts: Collection[str]) -> None:
        """Takes back these parts of `sleep.py`. Once it has all, `recapture` makes the runner ready for steps."""
        self._released.restore(parts)

    def recapture(self) -> None:
        if self.device.type == "cuda":
            self.warm_up()

    def close(self) -> None:
        """Lets go of all the device's memory now, however long the engine that owns this runner is kept."""
        if self._cpu_queue:
            self._cpu_queue.shutdown()
        self._pool.close()
        if self.graphs:
            self.graphs.close()
        del self.model, self.forward, self.sampler, self.encoder_runner, self._pool, self._pooler, self._logits
        del self._released

    def _compile_kernels(self) -> None:
        """Runs one row of padding with each tile height and each kind of adapter."""
        kernels = self._kernels
        attention_heights = 1, self.forward.prefill_tile_rows
        lora_heights = kernels.lora_tile_rows(1), kernels.lora_tile_rows(self.forward.max_rows)
        for attention_rows, lora_rows, head_lora in itertools.product(attention_heights, lora_heights, (False, True)):
            descriptor = self.forward.padded(1, lora_rows, adapted=True, embedding_head_lora=head_lora)
            self._run_padding(replace(descriptor, attention_tile_rows=attention_rows))
        for linear in self.model.linears():
            kernels.warm_up_linear(linear.weight, linear.bias, self._pool.table, linear.first_target, linear.widths)
        for layer, choices in self.model.decoder.experts():
            kernels.warm_up_experts(layer, choices, self._pool.table)
        if self.samples and self.device.type == "cuda":
            self_check.run_sampling_kernels(kernels, self.model.decoder.vocabulary.size)

    def _capture_graphs(self, graphs: StepGraphs) -> None:
        graphs.capture_all()
        if not self._check_graphs or graphs.fell_back:
            return
        if not self_check.graphs_are_right(graphs, self.forward, self.model.layout, self._length):
            graphs.fall_back("its replay gives wrong results")

    def _run_padding(self, descriptor: BatchDescriptor) -> None:
        rows = InputBatch([])
        staging = StagingBuffer()
        self.forward.stage(staging, descriptor, rows)
        self._execute(PreparedStep(SchedulerOutput(), rows, descriptor, captured=False, staging=staging))

    def _prepare(self, step: SchedulerOutput) -> PreparedStep:
        rows = self._batch_slots.input_batch(step)
        padded = self.graphs.descriptor(rows) if self.graphs else None
        descriptor = padded or self.forward.describe(rows)
        staging = StagingBuffer()
        self.forward.stage(staging, descriptor, rows)
        if len(rows.pending):
            staging["pending rows"] = rows.first_rows[rows.pending]
            staging["pending slots"] = rows.batch_slots[rows.pending]
        if rows.tokens:
            self.steps_by_adapters[len(rows.runs.counts)] += 1
        sampling_slots = rows.batch_slots[rows.sampling]
        sampling = None
        if self.samples and len(sampling_slots):
            sampling = self.sampler.prepare(staging, sampling_slots, rows.samples)
        return PreparedStep(step, rows, descriptor, padded is not None, staging, sampling)

    def _execute(self, prepared: PreparedStep) -> Wait:
        step = prepared.step
        for load in step.loads:
            with tracing.span("load adapter", "runner"):
                self._load(load)
        for op in step.encoder_ops:
            with tracing.span(type(op).__name__.lower(), "runner"):
                self.encoder_runner.execute(op)
        for save in step.saves:
            self.forward.cache.save_state(save)
        for restore in step.restores:
            self.forward.cache.restore_state(restore)
        if step.copies:
            self.forward.cache.copy_pages(step.copies)
        if prepared.descriptor.rows or prepared.rows.block_tables:
            self.forward.receive(prepared.staging)
        if prepared.descriptor.rows:
            with tracing.span("decode" if prepared.rows.decoding else "prefill", "runner"):
                self._receive_inputs(prepared)
                self._run_model(prepared)
                self._send_outputs(prepared)
        return self._sample_and_score(prepared)

    def _load(self, load: Load) -> None:
        if load.background:
            self._pool.load_in_background(load).add_done_callback(partial(self._report_copy, load.number))
            return
        try:
            self._pool.load(load)
        except Exception as error:
            raise LoadError(load.digest) from error

    def _report_copy(self, number: int, copy: Future[None]) -> None:
        self.on_copied(number, copy)

    def _receive_inputs(self, prepared: PreparedStep) -> None:
        """Fills in the tokens that the host did not know yet."""
        if len(prepared.rows.pending):
            staging = prepared.staging
            self.sampler.fill_in_last_sampled(self.forward.table, staging["pending rows"], staging["pending slots"])

    def _run_model(self, prepared: PreparedStep) -> None:
        forward = self.forward
        if prepared.rows.has_media and forward.media_embeddings is not None:
            self.encoder_runner.place_embeddings(forward.media_embeddings, prepared.rows.chunks)
        if prepared.captured and self.graphs:
            self.graphs.replay(prepared.descriptor)
            return
        batch = forward.batch(prepared.descriptor, prepared.rows)
        if (types := token_types(prepared.rows.chunks, len(batch.tokens), self.device)) is not None:
            batch = replace(batch, token_types=types)
        self._kernels.run(forward.calls(batch))

    def _send_outputs(self, prepared: PreparedStep) -> None:
        """For a rank with a shard of the model: passes on what it has computed."""

    def _gather_logits(self, rows: int) -> None:
        """For a rank with a shard of the vocabulary: puts the ranks' logits together."""

    def _sample_and_score(self, prepared: PreparedStep) -> Wait:
        wait_for_tokens: Callable[[], Sampled] = partial(Sampled, [], {})
        if prepared.sampling:
            with tracing.span("sample", "sampler"):
                logits = self._logits[: prepared.sampling.rows]
                wait_for_tokens = self.sampler.sample(logits, prepared.sampling, prepared.staging)
        waits: list[Callable[[], Results]] = []
        for row, chunk in prepared.rows.chunks:
            if isinstance(chunk.output, Score):
                waits.append(self._score(row, chunk, chunk.output))
        if self._pooler and prepared.rows.chunks:
            states = self.forward.work[self.model.decoder.hidden_states]
            waits += self._pooler.pool(prepared.rows.chunks, states, self._logits_of_row)
        return lambda: _runner_output(prepared.rows, wait_for_tokens(), [wait() for wait in waits])

    def _score(self, row: int, chunk: Chunk, request: Score) -> Callable[[], Results]:
        waits = []
        for tokens in self._compute_prompt_logits(row, chunk, request):
            waits.append(score(self._logits[: len(tokens)], tokens, request.alternatives))
        return lambda: {Scored(chunk.sequence): [token for wait in waits for token in wait()]}

    def _logits_of_row(self, row: int, chunk: Chunk) -> Tensor:
        """They are valid until the logits' buffer is next used."""
        list(self._compute_prompt_logits(row, chunk, Score(tokens=[0], alternatives=0, then=None)))
        return self._logits[0]

    def _compute_prompt_logits(self, row: int, chunk: Chunk, request: Score) -> Iterator[Sequence[int]]:
        """Passes a chunk's scored rows through the logits' buffer, which the sampler is done with. Yields each lot."""
        height = len(self.forward.logits)
        for first in range(0, len(request.tokens), height):
            tokens = request.tokens[first : first + height]
            adapters = self._pool.on_all_rows(chunk.stack, len(tokens)) if chunk.embedding_head_lora else None
            self.forward.compute_logits(row + first, len(tokens), adapters)
            self._gather_logits(len(tokens))
            yield tokens


def _runner_output(rows: InputBatch, sampled: Sampled, scores: list[Results]) -> RunnerOutput:
    sequences = rows.sequences[rows.sampling].tolist()
    tokens = list(sampled.ids)
    special = {*rows.samples, *sampled.reported}  # the rows of the logits that cannot go as integers
    if min(tokens, default=0) < 0:
        special.update(row for row, token in enumerate(tokens) if token < 0)
    others = {key: values for results in scores for key, values in results.items()}
    for row in sorted(special, reverse=True):
        sequence = sequences.pop(row)
        del tokens[row]
        # The later rows of a sequence are its draft tokens'. They count only up to the first that was not finite.
        own = sampled.of(row)
        others[sequence] = (*own, *others.get(sequence, ())) if own else ()
    return RunnerOutput(sequences, tokens, others)
