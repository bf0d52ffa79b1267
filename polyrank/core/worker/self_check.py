"""The checks that an engine makes as it starts on a GPU: of each kind of kernel, and of two replayed graphs.

They use the model's own weights and the pools' own sizes, so they test the compiled kernels that will serve.
"""

import logging
import random
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from polyrank.core.kv_cache.groups import FULL_ATTENTION_ONLY, NULL_PAGE
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.limits import SchedulerLimits
from polyrank.core.scheduler.output import Chunk, Sample
from polyrank.core.worker.batch_descriptor import BatchDescriptor
from polyrank.core.worker.forward_pass import ForwardPass
from polyrank.core.worker.graphs import StepGraphs
from polyrank.core.worker.input_batch import InputBatch
from polyrank.core.worker.staging import upload
from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import ENTRY, EXPERT_ENTRY, PAGE_TOKENS, ROW_ALIGN, LoraTable, ceil_div, round_up
from polyrank.kernels.reference import relative_error
from polyrank.kernels.sampling import Penalties, SamplingInputs
from polyrank.lora.layout import Layout
from polyrank.lora.memory.pool import empty_table
from polyrank.models.checkpoint import LoadedModel

logger = logging.getLogger(__name__)

# Errors are shares of a result's largest value. A wrong kernel's is near 1, so the bounds leave room for any rounding.
_KERNEL_EPSILONS = 4
_LEAST_KERNEL_BOUND = 4e-3  # a program may have allowed TF32, which the reference's float32 matmuls then use
_GRAPH_BOUND = 1 / 16
_LONG_CHUNK = 1040  # tokens that reach FlashAttention, tall tiles, and dequantised weights
_MIDDLE_CHUNK = 140  # tokens that reach the tallest tiles of quantised matmuls
_GRAPH_TOKENS = 7  # of the mixed step; they share one page
_ADAPTER_RANK = 12
_ADAPTER_SPREAD = 1 / 8
_ADAPTER_STACK = ((0, 1.0),)
_SAMPLE = Sample(SamplingParams(), 0, 0, (), None)
# Temperature, top-k, top-p, min-p and point, as in `SamplingInputs`.
_SAMPLING_SETTINGS = (0, 0, 1, 0, 0), (1, 0, 0.9, 0, 0.8), (2, 7, 0.95, 0, 0.6), (1.5, 0, 1, 0.1, 0.9)


def _fill_with_noise(tensor: Tensor, spread: float = 1) -> Tensor:
    generator = torch.Generator(tensor.device).manual_seed(0)
    noise = torch.empty_like(tensor, dtype=torch.float32)  # torch cannot draw FP8
    return tensor.copy_(noise.uniform_(-spread, spread, generator=generator))


def _write_test_adapter(table: LoraTable, layout: Layout) -> None:
    """Puts a random LoRA on every linear layer and expert into slot 0. Each of its pages is page 0, to fit any pool."""
    page = _fill_with_noise(table.values[0], _ADAPTER_SPREAD)
    page[table.page_size :] = page[: layout.overhang]
    table.pages[0] = 0
    rank = min(_ADAPTER_RANK, table.max_summed_rank)
    entries = torch.zeros(table.entries.shape[1:], dtype=torch.int64)
    scales = torch.zeros(len(entries))
    for number, target in enumerate(layout.targets):
        if target.kind in ("linear", "experts"):
            entries[number, ENTRY.index("rank")] = rank
            entries[number, ENTRY.index("a")] = ROW_ALIGN
            entries[number, ENTRY.index("b")] = ROW_ALIGN + table.page_size // 2
            scales[number] = _ADAPTER_SPREAD**-2 * (rank * target.inputs) ** -0.5  # adds a third of the input's size
        if target.kind == "experts":  # each expert's rows start one after the previous expert's
            for field, width in ("a_stride", target.inputs), ("b_stride", target.outputs):
                stride = round_up(width, ROW_ALIGN)
                fits = target.experts * stride <= (table.pages.shape[1] - 1) * table.page_size
                entries[number, EXPERT_ENTRY.index(field)] = stride if fits else 0
    table.entries[0] = entries
    table.scales[0] = scales


def _chunk(layout: Layout, start: int, length: int, adapted: bool, kv_columns: int = 1, batch_slot: int = 0) -> Chunk:
    """Random tokens of one sequence, which has the first pages of the cache."""
    tokens = random.Random(start).choices(range(max(1, layout.vocabulary)), k=length)
    pages = array("i", range(NULL_PAGE + 1, NULL_PAGE + 1 + kv_columns * ceil_div(start + length, PAGE_TOKENS)))
    stack = _ADAPTER_STACK if adapted else ()
    return Chunk(
        sequence=0,
        batch_slot=batch_slot,
        start=start,
        tokens=tokens,
        pages=pages,
        rope_offset=0,
        stack=stack,
        media=(),
        output=_SAMPLE,
    )


def run_sampling_kernels(kernels: Kernels, vocabulary: int) -> None:
    """Calls each of the sampler's kernels, with every kind of setting."""

    def on_device(values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        return upload(values, dtype, kernels.device)

    rows = len(_SAMPLING_SETTINGS)
    # The best logits are about 1/4 apart in any vocabulary, so that rounding is most unlikely to change a token.
    logits = _fill_with_noise(kernels.empty((rows, vocabulary), torch.float32), spread=vocabulary / 8)
    penalties = Penalties(
        rows=on_device([2]),
        amounts=on_device([[1.5, vocabulary / 32, vocabulary / 64]], torch.float32),
        drafts=on_device([[0]]),
        batch_slots=on_device([0] * rows),
        seen=torch.arange(vocabulary, dtype=torch.int32, device=kernels.device)[None] % 4,
    )
    kernels.penalise(logits, penalties)
    inputs = SamplingInputs(
        settings=on_device(_SAMPLING_SETTINGS, torch.float64),
        random=on_device([1, 2, 3]),
        most_top_k=min(7, vocabulary),
        top_p=True,
        masks=(on_device([3]), on_device([[0x33333333] * ceil_div(vocabulary, 32)], torch.int32)),
    )
    kernels.sample(kernels.empty((rows,), torch.int32), logits, inputs)


def _run(forward: ForwardPass, chunks: Sequence[Chunk], padded: BatchDescriptor | None = None) -> None:
    rows = InputBatch(chunks)
    descriptor = padded or forward.describe(rows)
    forward.upload(descriptor, rows)
    _fill_with_noise(forward.work[forward.model.residual])  # a later pipeline stage has no embedding to fill it
    batch = forward.batch(descriptor, None if padded else rows)
    forward.model.forward(batch, forward.work.first(descriptor.rows), forward.caches)


def check_kernels(model: LoadedModel, limits: SchedulerLimits, length: int) -> None:
    """Raises if a kernel of one layer of each kind differs from the reference. It runs before the pools are made."""
    from polyrank.kernels.triton.comparison import compared

    kernels = model.decoder.kernels
    layout = model.layout
    adapters = empty_table(kernels, layout, 1, limits.adapter_pages, limits.adapter_rank, stored_pages=1)
    _write_test_adapter(adapters, layout)
    longest = min(_LONG_CHUNK, max(2, limits.step_tokens), length)
    short = max(1, min(5, longest - 1))
    pages = ceil_div(longest, PAGE_TOKENS)
    forward = ForwardPass(
        model.decoder.abridged(),
        adapters,
        FULL_ATTENTION_ONLY,
        kv_pages=pages,
        max_rows=longest,
        max_outputs=2,
        max_length=longest,
    )
    _fill_with_noise(forward.kv)
    _fill_with_noise(forward.cache.states)
    with compared(kernels) as errors:
        _run(forward, [_chunk(layout, 0, longest, adapted=True)])
        if longest > _MIDDLE_CHUNK:
            _run(forward, [_chunk(layout, 0, _MIDDLE_CHUNK, adapted=True)])
        decode = _chunk(layout, 0, 1, adapted=False, batch_slot=1)
        padded = forward.padded_mixed(min(short + 2, longest), adapted=True, embedding_head_lora=False)
        _run(forward, [_chunk(layout, longest - short, short, adapted=True), decode], padded)
        _run(forward, [_chunk(layout, longest - 1, 1, adapted=True), decode])
        run_sampling_kernels(kernels, model.decoder.vocabulary.size)

    bound = max(_LEAST_KERNEL_BOUND, _KERNEL_EPSILONS * torch.finfo(kernels.dtype).eps)
    wrong = [f"{name} by {error:.2g}" for name, error in errors.items() if error > bound]
    if wrong:
        raise ConfigError(
            f"The self-check has found wrong results on {torch.cuda.get_device_name(kernels.device)}. These kernels "
            f"differ from the reference by more than {bound:.2g} of their largest value: {', '.join(wrong)}. "
            "Please report this. --kernels reference avoids them, slowly"
        )
    logger.info("The self-check of the kernels has passed")


def graphs_are_right(graphs: StepGraphs, forward: ForwardPass, layout: Layout, length: int) -> bool:
    """Whether graphs, which were captured on padding, give what their checked kernels give eagerly on real steps.

    It tries a decode step and a mixed one. They overwrite the first pages of each pool, so no request may have run yet.
    """
    _write_test_adapter(forward.adapters, layout)
    tokens = min(_GRAPH_TOKENS, forward.max_rows, length)
    sequences = min(3, forward.max_outputs, tokens)
    errors = []
    for prompt_tokens in 1, tokens - sequences + 1:
        chunks = [_chunk(layout, 0, prompt_tokens, adapted=True, kv_columns=forward.kv_columns)]
        for slot in range(1, sequences):
            start = chunks[-1].end
            chunks.append(_chunk(layout, start, 1, adapted=slot < 2, kv_columns=forward.kv_columns, batch_slot=slot))
        errors.append(_replay_error(graphs, forward, InputBatch(chunks)))

    faults = forward.logits.new_tensor([max(errors) > _GRAPH_BOUND], dtype=torch.float32)
    if forward.model.all_reduce:  # a collective must be captured on all of its ranks, or on none
        forward.model.all_reduce(faults)
    return not faults.item()


def _replay_error(graphs: StepGraphs, forward: ForwardPass, rows: InputBatch) -> float:
    model = forward.model
    descriptor = graphs.descriptor(rows)
    assert descriptor
    forward.upload(descriptor, rows)
    residual = forward.work[model.residual][: descriptor.rows]
    result = forward.logits[: len(rows.counts)] if model.placement.last else residual[: rows.tokens]

    results = []
    for run in graphs.run_eagerly, graphs.replay:
        forward.kv[:, NULL_PAGE + 1 : NULL_PAGE + 1 + forward.kv_columns] = 0
        forward.cache.states[: len(rows.counts)] = 0
        result.zero_()
        _fill_with_noise(residual)
        run(descriptor)
        results.append(result.float().nan_to_num(0, 0, 0))  # tokens that only adapters add have -inf
    expected, replayed = results
    return relative_error(replayed, expected)
