"""A decoder with random weights on a runner, and made-up steps for it: no download, scheduler or HTTP."""

import random
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from polyrank.core.kv_cache.groups import NULL_PAGE
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import Chunk, Sample, SchedulerOutput
from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.input_batch import InputBatch
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import NO_WINDOW, PAGE_TOKENS, ceil_div
from polyrank.layers.batch import Batch
from polyrank.layers.linear import Linear
from polyrank.lora.layout import Layout
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Load
from polyrank.lora.targets import Target
from polyrank.lora.weights import LoraWeights, ModuleWeights
from polyrank.models.checkpoint import LoadedModel
from polyrank.models.decoder import Decoder
from polyrank.models.dialect import DIALECTS
from polyrank.models.weights import Weights

PROJECTIONS = "qkv", "output", "gate_up", "down"  # the linear layers of a layer, in order
_GREEDY = Sample(SamplingParams(temperature=0), 0, 0, (), None)


@dataclass(frozen=True)
class Work:
    """What no implementation can avoid: bytes of weights, adapters and KV from memory, and arithmetic."""

    bytes: float = 0
    flops: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.flops + other.flops)

    def seconds(self, rates: "Work") -> float:
        """At best, on a machine that does `rates` in a second."""
        return max(self.bytes / rates.bytes, self.flops / rates.flops)


class RandomWeights(Weights):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__({}, kernels, str)
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, dtype=self.kernels.dtype, device=self.kernels.device)
        spread = (3 / shape[-1]) ** 0.5
        return values.uniform_(-spread, spread, generator=self._generator) if len(shape) > 1 else values.fill_(1)


def random_changes(targets: Sequence[Target], rank: int, seed: int) -> LoraWeights:
    """A LoRA on every linear layer. Its matrices are windows on one run of noise, which is quick to make."""
    linears = [target for target in targets if target.kind == "linear"]
    widest = max(max(target.inputs, target.outputs) for target in linears)
    noise = torch.randn(rank * widest + len(linears) + 1, generator=torch.Generator().manual_seed(seed))
    return LoraWeights(
        {
            target.module: ModuleWeights(
                noise[at : at + rank * target.inputs].view(rank, -1),
                noise[at + 1 : at + 1 + rank * target.outputs].view(rank, -1).T,
                0.25 * (rank * target.inputs) ** -0.5,
            )
            for at, target in enumerate(linears)
        }
    )


def random_model(config: Any, weights: Weights, length: int) -> LoadedModel:
    """`config` is transformers' for a text model."""
    with weights:
        decoder = Decoder(
            config, DIALECTS[config.model_type], weights, path="model", tied=config.tie_word_embeddings, length=length
        )
    return LoadedModel(decoder, {}, Layout(weights.targets, weights.kernels.dtype))


def projections(model: LoadedModel, name: str) -> list[Linear]:
    """One of PROJECTIONS, from every layer of a `random_model`."""
    return list(model.decoder.linears()[PROJECTIONS.index(name) :: len(PROJECTIONS)])


class SyntheticModel:
    """There is an adapter in slot n for each of `ranks`.

    Sequences have pages of their own for `length` tokens, unless the pool is given a size in `kv_tokens`.
    """

    def __init__(
        self,
        model: LoadedModel,
        sequences: int,
        length: int,
        step_tokens: int,
        ranks: Sequence[int],
        eager: bool = False,
        kv_tokens: int | None = None,
    ) -> None:
        self.model, self.kernels, self.ranks = model, model.decoder.kernels, ranks
        self._sequence_pages = ceil_div(length, PAGE_TOKENS)
        self._adapter_pages = [model.layout.lora_pages(rank) for rank in ranks]
        slots, pages = max(1, len(ranks)), max(1, sum(self._adapter_pages))
        kv_pages = sequences * self._sequence_pages if kv_tokens is None else kv_tokens // PAGE_TOKENS + sequences
        limits = SchedulerLimits(sequences, step_tokens, 1, kv_pages, PAGE_TOKENS, slots, pages, 1, 1)
        self.pool = AdapterPool(self.kernels, model.layout, slots, pages, max(ranks, default=1))
        self.runner = ModelRunner(model, self.pool, limits, length, eager, processed_logprobs=False)
        generator = torch.Generator(self.kernels.device).manual_seed(0)
        for layer in self.runner.forward.kv:
            layer.uniform_(-1, 1, generator=generator)
        for slot in range(len(ranks)):
            self.load(slot, seed=slot)

    def adapter(self, slot: int, seed: int) -> Load:
        layout, first = self.model.layout, sum(self._adapter_pages[:slot])
        packed = layout.pack(random_changes(layout.targets, self.ranks[slot], seed))
        return Load(packed, slot, tuple(range(first, first + len(packed.pages))))

    def load(self, slot: int, seed: int) -> None:
        self.pool.load(self.adapter(slot, seed))

    def step(self, slots: Sequence[int | None], start: int, tokens: int = 1) -> SchedulerOutput:
        """A sequence for each of `slots` (None is the base model) computes `tokens` more after `start`, and draws."""
        return self.uneven_step([(slot, start, tokens) for slot in slots], least_pages=self._sequence_pages)

    def uneven_step(self, sequences: Sequence[tuple[int | None, int, int]], least_pages: int = 0) -> SchedulerOutput:
        """The same, with a slot, a start and a number of tokens for each sequence."""
        generator = random.Random(0)
        chunks = []
        first_page = NULL_PAGE + 1
        for batch_slot, (slot, start, tokens) in enumerate(sequences):
            pages = array("i", range(first_page, first_page + ceil_div(start + tokens, PAGE_TOKENS)))
            assert pages[-1] < self.runner.forward.kv.shape[1], "The step does not fit the KV pool"
            first_page += max(least_pages, len(pages))
            ids = generator.choices(range(self.model.decoder.vocabulary.size), k=tokens)
            chunks.append(
                Chunk(batch_slot, batch_slot, start, ids, pages, 0, () if slot is None else ((slot, 1.0),), (), _GREEDY)
            )
        return SchedulerOutput(chunks=chunks, sequences=set(range(len(sequences))))

    def batch(self, step: SchedulerOutput, lora_tile_rows: int) -> Batch:
        """The device's view of a step, for calling single kernels."""
        rows = InputBatch(step.chunks)
        attention_tile_rows = 1 if rows.decoding else self.runner.forward.prefill_tile_rows
        shape = BatchDescriptor.fitting(rows, attention_tile_rows, lora_tile_rows, kv_columns=1)
        return shape.view(torch.from_numpy(shape.fill(rows)).to(self.kernels.device), self.pool.table)

    def seconds(self, step: SchedulerOutput, repeats: int) -> float:
        """The mean of steps run as the engine runs them: each is launched before the last is waited for."""
        self.runner.launch(step)()
        wait: Callable[[], object] = dict
        start = time.perf_counter()
        for _ in range(repeats):
            earlier, wait = wait, self.runner.launch(step)
            earlier()
        wait()
        return (time.perf_counter() - start) / repeats

    def work(self, step: SchedulerOutput) -> dict[str, Work]:
        """Of `linear` (with the head), `adapters` and `attention`."""
        decoder, size, chunks = self.model.decoder, self.kernels.dtype.itemsize, step.chunks
        weights = [linear.weight for linear in decoder.linears()]
        assert decoder.vocabulary.head
        rows, head = sum(len(chunk.tokens) for chunk in chunks), decoder.vocabulary.head.linear.weight
        linear = Work(head.nbytes, 2 * len(chunks) * head.inputs * head.outputs)
        linear += Work(sum(each.nbytes for each in weights), 2 * rows * sum(w.inputs * w.outputs for w in weights))

        per_rank = sum(each.inputs + each.outputs for each in self.model.layout.targets if each.kind == "linear")
        uses = [(slot, len(chunk.tokens)) for chunk in chunks for slot, _ in chunk.stack]
        held = sum(self.ranks[slot] for slot in dict(uses))
        adapters = Work(held * per_rank * size, 2 * per_rank * sum(self.ranks[slot] * count for slot, count in uses))

        attention = Work()
        for spec in decoder.cache_specs:
            heads = spec.heads
            window = spec.window or NO_WINDOW
            keys = sum(min(chunk.end, window + len(chunk.tokens) - 1) for chunk in chunks)
            pairs = sum(min(at + 1, window) for chunk in chunks for at in range(chunk.start, chunk.end))
            attention += Work(2 * keys * heads.keys * heads.size * size, 4 * pairs * heads.queries * heads.size)
        return {"linear": linear, "adapters": adapters, "attention": attention}
