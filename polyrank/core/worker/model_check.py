"""The general model's check at start: on two short prompts, it must give plain transformers' logits.

The prompts share their steps and come in chunks. So a model fails if it takes positions from anywhere but its
`position_ids`, or mixes tokens anywhere but in attention.
"""

import random
from array import array
from collections.abc import Callable

import torch
from torch import Tensor

from polyrank.core.kv_cache.groups import FULL_ATTENTION_ONLY, NULL_PAGE
from polyrank.core.scheduler.output import Chunk
from polyrank.core.worker.forward_pass import ForwardPass
from polyrank.core.worker.input_batch import InputBatch
from polyrank.kernels.interface import PAGE_TOKENS, ceil_div
from polyrank.lora.memory.pool import empty_table
from polyrank.models.checkpoint import LoadedModel

_TOKENS = 20
# By the weights' type: the most that logits may differ, as a share of their spread. Both are root mean squares.
_BOUNDS = {torch.float32: 2e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
_W8A8_BOUND = 0.2  # the plain model's weights and activations are not quantised


def find_disagreement(model: LoadedModel, plain_logits: Callable[[Tensor], Tensor], length: int) -> str | None:
    """Says how far the model's logits are from `plain_logits` of the same tokens, unless rounding explains that."""
    generator = random.Random(0)
    prompts = [generator.choices(range(model.layout.vocabulary), k=min(_TOKENS, length)) for _ in range(2)]
    expected = plain_logits(torch.tensor(prompts))
    kernels = model.decoder.kernels
    # The rounding of an FP8 cache would exceed the bounds.
    actual = chunked_logits(model, prompts, kv_dtype=kernels.dtype)[..., : expected.shape[-1]]

    error = _root_mean_square(actual - expected)
    spread = _root_mean_square(expected - expected.mean(-1, keepdim=True))
    rounding_of_logits = torch.finfo(kernels.dtype).eps * _root_mean_square(expected)
    is_w8a8 = any(linear.weight.w8a8 for linear in model.decoder.linears())
    bound = _W8A8_BOUND if is_w8a8 else _BOUNDS[kernels.dtype]
    if error <= bound * spread + rounding_of_logits:
        return None
    return f"its logits differ from plain transformers' by {error:.2g}, where their spread is {spread:.2g}"


def _root_mean_square(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


def chunked_logits(model: LoadedModel, prompts: list[list[int]], kv_dtype: torch.dtype | None = None) -> Tensor:
    """Computes both prompts in three steps, the last of which decodes. Returns [prompts, tokens, vocabulary]."""
    length = len(prompts[0])
    pages = ceil_div(length, PAGE_TOKENS)
    forward = ForwardPass(
        model.decoder,
        empty_table(model.decoder.kernels, model.layout, slots=1, pages=1, max_rank=1),
        FULL_ATTENTION_ONLY,
        kv_pages=2 * pages,
        max_rows=2 * length,
        max_outputs=2 * length,
        max_length=length,
        kv_dtype=kv_dtype,
    )
    logits = torch.empty(2, length, forward.logits.shape[1])
    computed = [0, 0]
    for ends in (2 * length // 3, length // 4), (length - 1, length - 1), (length, length):
        chunks = []
        for number, end in enumerate(ends):
            first_page = NULL_PAGE + 1 + number * pages
            chunk = Chunk(
                sequence=number,
                batch_slot=number,
                start=computed[number],
                tokens=prompts[number][computed[number] : end],
                pages=array("i", range(first_page, first_page + pages)),
                rope_offset=0,
                stack=(),
                media=(),
                output=None,
            )
            if chunk.tokens:
                chunks.append(chunk)
            computed[number] = end
        if chunks:
            _run_step(forward, InputBatch(chunks), logits)
    return logits


def _run_step(forward: ForwardPass, rows: InputBatch, logits: Tensor) -> None:
    descriptor = forward.describe(rows)
    forward.upload(descriptor, rows)
    forward.model.kernels.run(forward.calls(forward.batch(descriptor, rows)))
    forward.compute_logits(0, rows.tokens, adapters=None)
    for row, chunk in rows.chunks:
        logits[chunk.sequence, chunk.start : chunk.end] = forward.logits[row : row + len(chunk.tokens)]
