"""A decoder with random weights on a runner, and made-up steps for it: no download, scheduler or HTTP."""

import math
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
from polyrank.core.worker.block_tables import BlockTables
from polyrank.core.worker.input_batch import InputBatch
from polyrank.core.worker.model_runner import ModelRunner
from polyrank.core.worker.staging import StagingBuffer
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import NO_WINDOW, PAGE_TOKENS, ceil_div
from polyrank.layers.batch import Batch
from polyrank.layers.cache_spec import attention_specs
from polyrank.layers.linear import Linear
from polyrank.lora.layout import Layout
from polyrank.lora.memory.pool import AdapterPool
from polyrank.lora.memory.slots import Load
from polyrank.lora.targets import Target
from polyrank.lora.weights import LoraWeights, ModuleWeights
from polyrank.models.checkpoint import LoadedModel
from polyrank.models.families import native_family
from polyrank.models.placement import WHOLE
from polyrank.models.weights import Weights

PROJECTIONS = "qkv", "output", "gate_up", "down"  # the linear layers of a layer, in order
_GREEDY = Sample(SamplingParams(temperature=0), 0, 0, (), None)


@dataclass(frozen=True)
class Work:
    """The work that no implementation can avoid: bytes of weights, adapters and KV read from memory, and arithmetic."""

    bytes: float = 0
    flops: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.bytes + other.bytes, self.flops + other.flops)

    def seconds(self, rates: "Work") -> float:
        """Returns the least time that this takes on a machine that does `rates` in a second."""
        return max(self.bytes / rates.bytes, self.flops / rates.flops)


class RandomWeights(Weights):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__({}, kernels, str)
        self._generator = torch.Generator(kernels.device).manual_seed(0)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        values = torch.empty(shape, dtype=self.kernels.dtype, device=self.kernels.device)
        spread = (3 / shape[-1]) ** 0.5
        return values.uniform_(-spread, spread, generator=self._generator) if len(shape) > 1 else values.fill_(1)


def _is_adapted(target: Target) -> bool:
    """Experts have one LoRA for gate and up together, as PEFT makes it."""
    if target.kind == "experts":
        return target.module.endswith(("gate_up_proj", "down_proj"))
    return target.kind == "linear"


def random_lora_weights(targets: Sequence[Target], rank: int, seed: int) -> LoraWeights:
    """Returns a LoRA on every linear layer and expert. Its matrices are views of one run of noise, to be quick."""
    adapted = [target for target in targets if _is_adapted(target)]
    widest = max(max(1, target.experts) * max(target.inputs, target.outputs) for target in adapted)
    noise = torch.randn(rank * widest + len(adapted) + 1, generator=torch.Generator().manual_seed(seed))

    def factor(offset: int, target: Target, width: int) -> Tensor:
        shape = (target.experts, rank, width) if target.experts else (rank, width)
        return noise[offset : offset + math.prod(shape)].view(shape)

    return LoraWeights(
        {
            target.module: ModuleWeights(
                factor(offset, target, target.inputs),
                factor(offset + 1, target, target.outputs).mT,
                0.25 * (rank * target.inputs) ** -0.5,
            )
            for offset, target in enumerate(adapted)
        }
    )


def random_model(config: Any, weights: Weights, length: int) -> LoadedModel:
    """Builds a decoder from `weights`, given transformers' config for a text model."""
    with weights:
        decoder = native_family(config.model_type).load_model(
            config, weights, tied=config.tie_word_embeddings, length=length, added_tokens=0, placement=WHOLE
        )
    return LoadedModel(decoder, {}, Layout(weights.targets, weights.kernels.dtype))


def projections(model: LoadedModel, name: str) -> list[Linear]:
    """Returns one of PROJECTIONS from every layer of a `random_model` that is like Llama."""
    return list(model.decoder.linears()[PROJECTIONS.index(name) :: len(PROJECTIONS)])


class SyntheticModel:
    """A model on a runner, with a random adapter of rank `ranks[n]` in each slot n.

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
        self.model = model
        self.kernels = model.decoder.kernels
        self.ranks = ranks
        self._sequence_pages = ceil_div(length, PAGE_TOKENS)
        self._adapter_pages = [model.layout.lora_pages(rank) for rank in ranks]
        slots = max(1, len(ranks))
        pages = max(1, sum(self._adapter_pages))
        kv_pages = sequences * self._sequence_pages if kv_tokens is None else kv_tokens // PAGE_TOKENS + sequences
        limits = SchedulerLimits(
            sequences=sequences,
            step_tokens=step_tokens,
            step_tiles=1,
            kv_pages=kv_pages,
            page_tokens=PAGE_TOKENS,
            adapter_slots=slots,
            adapter_pages=pages,
            encoder_rows=1,
            feature_values=1,
        )
        self.pool = AdapterPool(self.kernels, model.layout, slots, pages, max(ranks, default=1))
        self.runner = ModelRunner(model, self.pool, limits, length, eager, processed_logprobs=False)
        generator = torch.Generator(self.kernels.device).manual_seed(0)
        for layer in self.runner.forward.kv:
            layer.copy_(torch.empty_like(layer, dtype=self.kernels.dtype).uniform_(-1, 1, generator=generator))
        self.runner.forward.cache.states.uniform_(-1, 1, generator=generator)
        for slot in range(len(ranks)):
            self.load(slot, seed=slot)

    def adapter(self, slot: int, seed: int) -> Load:
        layout = self.model.layout
        first = sum(self._adapter_pages[:slot])
        packed = layout.pack(random_lora_weights(layout.targets, self.ranks[slot], seed))
        return Load(packed, slot, tuple(range(first, first + len(packed.pages))))

    def load(self, slot: int, seed: int) -> None:
        self.pool.load(self.adapter(slot, seed))

    def step(self, slots: Sequence[int | None], start: int, tokens: int = 1) -> SchedulerOutput:
        """Returns a step with a sequence for each of the adapter `slots`, where None is the base model.

        Each sequence computes `tokens` more after `start`, and samples.
        """
        return self.uneven_step([(slot, start, tokens) for slot in slots], least_pages=self._sequence_pages)

    def uneven_step(self, sequences: Sequence[tuple[int | None, int, int]], least_pages: int = 0) -> SchedulerOutput:
        """Like `step`, but with an adapter slot, a start and a number of tokens for each sequence."""
        generator = random.Random(0)
        chunks = []
        first_page = NULL_PAGE + 1
        for batch_slot, (slot, start, tokens) in enumerate(sequences):
            pages = array("i", range(first_page, first_page + ceil_div(start + tokens, PAGE_TOKENS)))
            assert pages[-1] < self.runner.forward.kv.shape[1], "The step does not fit the KV pool"
            first_page += max(least_pages, len(pages))
            ids = generator.choices(range(self.model.decoder.vocabulary.size), k=tokens)
            chunk = Chunk(
                sequence=batch_slot,
                batch_slot=batch_slot,
                start=start,
                tokens=ids,
                pages=pages,
                rope_offset=0,
                stack=() if slot is None else ((slot, 1.0),),
                media=(),
                output=_GREEDY,
            )
            chunks.append(chunk)
        return SchedulerOutput(chunks=chunks)

    def batch(self, step: SchedulerOutput, lora_tile_rows: int) -> Batch:
        """Returns the device's view of a step, for calling single kernels."""
        rows = InputBatch(step.chunks)
        attention_tile_rows = 1 if rows.decoding else self.runner.forward.prefill_tile_rows
        recurrent = self.runner.forward.recurrent
        descriptor = BatchDescriptor.fitting(rows, attention_tile_rows, lora_tile_rows, 1, recurrent)
        block_tables = BlockTables(self.kernels.device, len(step.chunks), 1, self._sequence_pages * PAGE_TOKENS)
        staging = StagingBuffer()
        block_tables.stage(staging, rows.block_tables)
        staging["table"] = descriptor.fill(rows, block_tables)
        staging.send(self.kernels.device)
        block_tables.update(staging)
        return descriptor.view(staging["table"], block_tables, self.pool.table)

    def seconds(self, step: SchedulerOutput, repeats: int) -> float:
        """Returns the mean time of a step. As in the engine, each is launched before the last is waited for."""
        self.runner.launch(step)()
        wait: Callable[[], object] = dict
        start = time.perf_counter()
        for _ in range(repeats):
            earlier = wait
            wait = self.runner.launch(step)
            earlier()
        wait()
        return (time.perf_counter() - start) / repeats

    def work(self, step: SchedulerOutput) -> dict[str, Work]:
        """Returns the step's work by kind: `linear` (with the head), `adapters` and `attention`.

        It leaves out experts and recurrent states.
        """
        decoder = self.model.decoder
        size = self.kernels.dtype.itemsize
        chunks = step.chunks
        weights = [linear.weight for linear in decoder.linears()]
        assert decoder.vocabulary.head
        rows = sum(len(chunk.tokens) for chunk in chunks)
        head = decoder.vocabulary.head.linear.weight
        linear = Work(head.nbytes, 2 * len(chunks) * head.inputs * head.outputs)
        parameters = sum(weight.inputs * weight.outputs for weight in weights)
        linear += Work(sum(weight.nbytes for weight in weights), 2 * rows * parameters)

        targets = self.model.layout.targets
        per_rank = sum(target.inputs + target.outputs for target in targets if target.kind == "linear")
        uses = [(slot, len(chunk.tokens)) for chunk in chunks for slot, _ in chunk.stack]
        held = sum(self.ranks[slot] for slot in dict(uses))
        adapters = Work(held * per_rank * size, 2 * per_rank * sum(self.ranks[slot] * count for slot, count in uses))

        attention = Work()
        for spec in attention_specs(decoder.cache_specs):
            heads = spec.heads
            window = spec.window or NO_WINDOW
            keys = sum(min(chunk.end, window + len(chunk.tokens) - 1) for chunk in chunks)
            pairs = sum(min(position + 1, window) for chunk in chunks for position in range(chunk.start, chunk.end))
            attention += Work(
                2 * keys * heads.keys * heads.size * spec.dtype.itemsize, 4 * pairs * heads.queries * heads.size
            )
        return {"linear": linear, "adapters": adapters, "attention": attention}
