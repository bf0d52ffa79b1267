"""Carries out the scheduler's steps on one device. It owns the memory and decides nothing."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

from polyrank import tracing
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import Chunk, RunnerOutput, SchedulerOutput, Scored, Token
from polyrank.core.worker import self_check
from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.encoder_runner import EncoderRunner
from polyrank.core.worker.graphs import DecodeGraphs
from polyrank.core.worker.input_batch import BatchSlots, InputBatch
from polyrank.core.worker.sampler import Sampler, Sampling, score
from polyrank.core.worker.staging import StagingBuffer, upload
from polyrank.kernels.interface import ceil_div
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Load
from polyrank.models.checkpoint import LoadedModel

_PAGES_PER_COPY = 1024  # of one layer each; bounds the memory in between


@dataclass(frozen=True)
class Prepared:
    """All that the host works out for a step."""

    step: SchedulerOutput
    rows: InputBatch
    shape: BatchDescriptor
    captured: bool
    staging: StagingBuffer
    sampling: Sampling | None = None


def _by_sequence(step: SchedulerOutput, drawing: Sequence[int], tokens: list[tuple[Token, ...]]) -> RunnerOutput:
    if not step.guesses:
        return dict(zip(drawing, tokens, strict=True))
    groups = defaultdict(list)
    for sequence, own in zip(drawing, tokens, strict=True):
        groups[sequence].append(own)
    return {sequence: [token for (token,) in itertools.takewhile(bool, own)] for sequence, own in groups.items()}


class ModelRunner:
    draws = True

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
        self._graph_check_rows = min(3, limits.sequences, length) if check_graphs else 0
        self._model, self._pool, self._decoder = model, pool, model.decoder
        self._kernels = kernels = model.decoder.kernels
        self.device = kernels.device
        page = kernels.kv_page_shape(self._decoder.heads)
        self.kv = kernels.empty((len(self._decoder.layers), 1 + limits.kv_pages, *page), kernels.dtype)
        rows, pages = limits.step_tokens + limits.longest_block, limits.sequences * ceil_div(length, limits.page_tokens)
        self._work = self._decoder.activations(rows, limits.sequences)
        self._logits = self._work.logits  # of the whole vocabulary
        self._table = kernels.empty((BatchDescriptor(rows, rows, rows, 1, rows, 1, rows).size(pages),), torch.int32)
        self._batch_slots = BatchSlots(limits.sequences)
        self._sampler = Sampler(kernels, limits.sequences, self._decoder.vocabulary, processed_logprobs)
        self.on_copied: Callable[[int, Future[None]], None] = lambda number, copy: None  # for loads in the background
        self.on_lost: Callable[[str], None] = lambda reason: None  # from any thread, if no step can ever end again
        self.encoder_runner = EncoderRunner(model, pool)
        self._queue: ThreadPoolExecutor | None = None
        self.mixes: Counter[int] = Counter()  # steps, by the distinct adapters or stacks in them
        self.graphs = None
        if not eager:
            self.graphs = DecodeGraphs(
                self._decoder,
                self._work,
                self.kv,
                self._table,
                pool.table,
                limits.sequences,
                may_fall_back=check_graphs,
            )

    def warm_up(self) -> None:
        """On the engine's thread: compile the kernels and capture every graph, on steps that are all padding."""
        kernels = self._kernels
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not kernels.needs_warm_up:
            return
        for attention_rows, extras in itertools.product((1, kernels.attention_tile_rows(self._decoder.heads)), (0, 1)):
            for longest_run in 1, len(self._work.residual):
                self._pad(
                    BatchDescriptor(1, 1, 1, attention_rows, 1, kernels.lora_tile_rows(longest_run), extras), False
                )
        for linear in self._model.linears():
            kernels.warm_up_linear(linear.weight, linear.bias, self._pool.table, linear.first_target, linear.widths)
        if self.graphs:
            for shape in self.graphs.shapes():
                self._pad(shape, captured=True)
            if self._graph_check_rows and not self.graphs.fell_back:
                buffers = self._work, self.kv, self._table, self._pool.table
                if not self_check.graphs_are_right(self.graphs, self._model, *buffers, self._graph_check_rows):
                    self.graphs.fall_back("its replay gives wrong results")

    def _pad(self, shape: BatchDescriptor, captured: bool) -> None:
        rows, staging = InputBatch([]), StagingBuffer()
        staging["table"] = shape.fill(rows)
        self._execute(Prepared(SchedulerOutput(), rows, shape, captured, staging))

    def overlap(self) -> None:
        """Let `launch` return before the step is done. A GPU does; on a CPU a thread stands in for its queue."""
        if self.device.type == "cpu":
            self._queue = ThreadPoolExecutor(1, "polyrank-kernels", torch.set_grad_enabled, (False,))

    def close(self) -> None:
        """Let go of all the device's memory now, however long the engine that owns this runner is kept."""
        if self._queue:
            self._queue.shutdown()
        self._pool.close()
        if self.graphs:
            self.graphs.close()
        del self._model, self._decoder, self._pool, self.encoder_runner, self._sampler
        del self.kv, self._work, self._logits, self._table

    def reset(self) -> None:
        """After a failed step. Raises if the device itself is lost."""
        if self._queue:
            self._queue.submit(int).result()
        self.encoder_runner.clear()
        self._pool.wait_for_copies()
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def launch(self, step: SchedulerOutput) -> Callable[[], RunnerOutput]:
        """Start a step. The function returned waits for its result."""
        with tracing.span("prepare", "runner"):
            prepared = self._prepare(step)
        if not self._queue:
            return self._execute(prepared)
        queued = self._queue.submit(self._execute, prepared)
        return lambda: queued.result()()

    def _prepare(self, step: SchedulerOutput) -> Prepared:
        rows, staging, kernels = self._batch_slots.rows(step), StagingBuffer(), self._kernels
        if captured := bool(rows.decoding and rows.tokens and self.graphs):
            assert self.graphs
            shape = self.graphs.shape(rows.tokens, adapted=len(rows.runs.counts) > 0, extras=rows.extras)
        else:
            attention_tile_rows = 1 if rows.decoding else kernels.attention_tile_rows(self._decoder.heads)
            longest_run = int(rows.runs.counts.max(initial=1))
            shape = BatchDescriptor.fitting(rows, attention_tile_rows, kernels.lora_tile_rows(longest_run))
        staging["table"] = shape.fill(rows)
        self.mixes[len(rows.runs.counts)] += bool(rows.tokens)
        batch_slots = rows.batch_slots[rows.drawing]
        sampling = self._sampler.prepare(staging, batch_slots, rows.draws) if len(batch_slots) and self.draws else None
        return Prepared(step, rows, shape, captured, staging, sampling)

    def _execute(self, prepared: Prepared) -> Callable[[], RunnerOutput]:
        step, rows = prepared.step, prepared.rows
        for load in step.loads:
            with tracing.span("load adapter", "runner"):
                self._load(load)
        for order in step.media:
            with tracing.span(type(order).__name__.lower(), "runner"):
                self.encoder_runner.execute(order)
        if step.copies:
            sources, destinations = upload(step.copies, torch.int64, self.device).T
            for layers in self.kv.split(max(1, _PAGES_PER_COPY // len(sources))):
                layers[:, destinations] = layers[:, sources]
        if prepared.shape.rows:
            with tracing.span("decode" if rows.decoding else "prefill", "runner"):
                self._forward(prepared)
                self._hand_on(prepared)
        return self._finish(prepared)

    def _finish(self, prepared: Prepared) -> Callable[[], RunnerOutput]:
        step, rows, staging, sampling = prepared.step, prepared.rows, prepared.staging, prepared.sampling
        results = []
        if sampling:
            with tracing.span("sample", "sampler"):
                wait = self._sampler.sample(self._logits[: len(sampling.tops)], sampling, staging)
            results.append(lambda: _by_sequence(step, rows.sequences[rows.drawing].tolist(), wait()))
        results += [self._score(row, chunk) for row, chunk in rows.chunks if chunk.scored]
        if len(results) == 1:
            return results[0]
        return lambda: {key: tokens for result in results for key, tokens in result().items()}

    def _score(self, row: int, chunk: Chunk) -> Callable[[], RunnerOutput]:
        waits = [
            score(self._logits[: len(each)], each, chunk.alternatives) for each in self._compute_logits(row, chunk)
        ]
        return lambda: {Scored(chunk.sequence): [token for wait in waits for token in wait()]}

    def _compute_logits(self, row: int, chunk: Chunk) -> Iterator[Sequence[int]]:
        """The sampler is done with the logits' buffer, so the chunk's scored rows pass through that in turn."""
        height = len(self._work.logits)
        for first in range(0, len(chunk.scored), height):
            tokens = chunk.scored[first : first + height]
            logits, states = self._work.logits[: len(tokens)], self._work.normed[row + first :][: len(tokens)]
            adapters = self._pool.on_all_rows(chunk.stack, len(tokens)) if chunk.extras else None
            self._kernels.run(partial(self._decoder.compute_logits, logits, states, adapters))
            self._collect(len(tokens))
            yield tokens

    def _load(self, load: Load) -> None:
        if load.background:
            self._pool.load_in_background(load).add_done_callback(partial(self._landed, load.number))
        else:
            self._pool.load(load)

    def _landed(self, number: int, copy: Future[None]) -> None:
        self.on_copied(number, copy)

    def _take_in(self, prepared: Prepared) -> None:
        if prepared.rows.fed_back:
            self._sampler.feed(self._table[: prepared.shape.rows])

    def _hand_on(self, prepared: Prepared) -> None:
        """For a rank with a piece of the model: pass on what it has computed."""

    def _collect(self, rows: int) -> None:
        """For a rank with a part of the vocabulary: put the parts' logits together."""

    def _forward(self, prepared: Prepared) -> None:
        shape = prepared.shape
        prepared.staging.send(self.device)
        table = prepared.staging["table"]
        self._table[: len(table)].copy_(table)  # where the graphs read it
        self._take_in(prepared)
        if prepared.captured and self.graphs:
            return self.graphs.replay(shape)
        batch = shape.view(self._table, self._pool.table, prepared.rows)
        work = self._work.first(shape.rows, shape.outputs)
        self._kernels.run(lambda: self._decoder.embed(batch, work))
        self.encoder_runner.rotate(prepared.rows.chunks, work)
        later = self.encoder_runner.place(prepared.rows.chunks, work)[: len(self._decoder.layers)]
        for index, additions in enumerate(later):
            self._kernels.run(partial(self._decoder.layer, index, batch, work, self.kv))
            for rows, values in additions:
                work.residual.index_add_(0, rows, values.float())
        return self._kernels.run(lambda: self._decoder.forward(batch, work, self.kv, first_layer=len(later)))
