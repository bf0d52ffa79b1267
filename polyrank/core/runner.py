"""Carries out the scheduler's steps on one device. It owns the memory and decides nothing."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

import torch

from polyrank.core.batch import Shape, stack_runs
from polyrank.core.encodings import Encodings
from polyrank.core.graphs import DecodeGraphs
from polyrank.core.limits import Limits
from polyrank.core.sampler import Sampler
from polyrank.core.step import LAST_SAMPLED, Chunk, Step, StepResult
from polyrank.core.transfer import staged, upload
from polyrank.kernels.interface import ceil_div
from polyrank.lora.pool import AdapterPool
from polyrank.lora.slots import Load
from polyrank.models.checkpoint import Model

_PAGES_PER_COPY = 1024  # of one layer each; bounds the memory in between


class Runner:
    def __init__(
        self, model: Model, pool: AdapterPool, limits: Limits, length: int, eager: bool, processed_logprobs: bool
    ) -> None:
        self._model, self._pool, self._decoder = model, pool, model.decoder
        self._kernels = kernels = model.decoder.kernels
        self.device = kernels.device
        page = kernels.kv_page_shape(self._decoder.heads)
        self.kv = kernels.empty((len(self._decoder.layers), 1 + limits.kv_pages, *page), kernels.dtype)
        rows, pages = limits.step_tokens + limits.longest_block, limits.sequences * ceil_div(length, limits.page_tokens)
        self._work = self._decoder.activations(rows, limits.sequences)
        self._table = kernels.empty((Shape(rows, rows, rows, 1, rows, 1, rows).size(pages),), torch.int32)
        self._sampler = Sampler(kernels, limits.sequences, self._decoder.vocabulary, processed_logprobs)
        self.on_copied: Callable[[int, Future[None]], None] = lambda number, copy: None  # for loads in the background
        self.encodings = Encodings(model, pool)
        self.graphs = None
        if not eager:
            self.graphs = DecodeGraphs(self._decoder, self._work, self.kv, self._table, pool.table, limits.sequences)

    def warm_up(self) -> None:
        """On the engine's thread: compile the kernels and capture every graph, on steps that are all padding."""
        kernels = self._kernels
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not kernels.needs_warm_up:
            return
        for attention_rows, extras in itertools.product((1, kernels.attention_tile_rows(self._decoder.heads)), (0, 1)):
            for longest_run in 1, len(self._work.residual):
                self._run_eagerly(Shape(1, 1, 1, attention_rows, 1, kernels.lora_tile_rows(longest_run), extras), [])
        if self.graphs:
            for shape in self.graphs.shapes():
                self._upload(shape, [])
                self.graphs.replay(shape)

    def reset(self) -> None:
        """After a failed step. Raises if the device itself is lost."""
        self.encodings.clear()
        self._pool.wait_for_copies()
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Start a step. The function returned waits for its result."""
        for load in step.loads:
            self._load(load)
        for order in step.media:
            self.encodings.carry_out(order)
        if step.copies:
            sources, destinations = upload(step.copies, torch.int64, self.device).T
            for layers in self.kv.split(max(1, _PAGES_PER_COPY // len(sources))):
                layers[:, destinations] = layers[:, sources]
        chunks = sorted(step.chunks, key=lambda chunk: chunk.stack)  # rows with the same adapters share tiles
        if chunks:
            self._forward(chunks)
        drawing = [chunk for chunk in chunks if chunk.draw]
        if not drawing:
            return dict
        seats, draws = [chunk.seat for chunk in drawing], [chunk.draw for chunk in drawing if chunk.draw]
        wait = self._sampler.sample(self._work.logits[: len(drawing)], seats, draws)
        return lambda: {chunk.sequence: tokens for chunk, tokens in zip(drawing, wait(), strict=True)}

    def _load(self, load: Load) -> None:
        if load.background:
            self._pool.load_in_background(load).add_done_callback(partial(self.on_copied, load.number))
        else:
            self._pool.load(load)

    def _forward(self, chunks: Sequence[Chunk]) -> None:
        runs = [rows for _, rows, _ in stack_runs(chunks)]
        decoding = all(len(chunk.tokens) == 1 and not chunk.media for chunk in chunks)
        if decoding and self.graphs:
            shape = self.graphs.shape(len(chunks), adapted=bool(runs), extras=any(chunk.extras for chunk in chunks))
            self._upload(shape, chunks)
            self.graphs.replay(shape)
        else:
            attention_tile_rows = 1 if decoding else self._kernels.attention_tile_rows(self._decoder.heads)
            lora_tile_rows = self._kernels.lora_tile_rows(max(runs, default=1))
            self._run_eagerly(Shape.fitting(chunks, attention_tile_rows, lora_tile_rows), chunks)

    def _upload(self, shape: Shape, chunks: Sequence[Chunk]) -> None:
        table = staged(shape.fill(chunks), torch.int32, self.device)
        self._table[: len(table)].copy_(table, non_blocking=True)
        if any(chunk.tokens[0] == LAST_SAMPLED for chunk in chunks):
            self._sampler.feed(shape.view(self._table, self._pool.table).tokens)

    def _run_eagerly(self, shape: Shape, chunks: Sequence[Chunk]) -> None:
        self._upload(shape, chunks)
        batch, work = shape.view(self._table, self._pool.table, chunks), self._work.first(shape.rows, shape.outputs)
        self._kernels.run(lambda: self._decoder.embed(batch, work))
        later = self.encodings.place(chunks, work)[: len(self._decoder.layers)]
        for index, additions in enumerate(later):
            self._kernels.run(partial(self._decoder.layer, index, batch, work, self.kv))
            for rows, values in additions:
                work.residual.index_add_(0, rows, values.float())
        self._kernels.run(lambda: self._decoder.forward(batch, work, self.kv, first_layer=len(later)))
