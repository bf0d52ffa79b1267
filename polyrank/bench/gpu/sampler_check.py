"""Checks the sampler on the device against the same sampler on the CPU's reference kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from polyrank.bench.gpu.parts import Figures
from polyrank.bench.gpu.plan import LLAMA, Plan
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.output import Sample, Token
from polyrank.core.worker.sampler import Sampler
from polyrank.core.worker.staging import StagingBuffer
from polyrank.errors import PolyrankError
from polyrank.kernels.base import Kernels
from polyrank.kernels.reference import ReferenceKernels

_SETTINGS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 20},
    {"temperature": 1, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 2, "presence_penalty": 1},
    {"temperature": 1, "logit_bias": {3: 12.0}},
)
_ROWS = 4 * len(_SETTINGS)
_STEPS = 3  # on the same logits, so that penalties change the answer
_LOGPROB_BOUND = 1e-4


def _sample(kernels: Kernels, logits: Tensor) -> list[Token]:
    sampler = Sampler(kernels, _ROWS, logits.shape[1])
    samples = {}
    for row in range(_ROWS):
        params = SamplingParams(**_SETTINGS[row % len(_SETTINGS)], logprobs=2)
        samples[row] = Sample(params, seed=row, index=0, banned=(), history=([1, 2], [5]))
    tokens: list[Token] = []
    for step in range(_STEPS):
        staging = StagingBuffer()
        sampling = sampler.prepare(staging, np.arange(_ROWS), {} if step else samples)
        staging.send(kernels.device)
        sampled = sampler.sample(logits.to(kernels.device, copy=True), sampling, staging)()
        tokens += [own[0] if own else Token(-1) for own in map(sampled.of, range(_ROWS))]
    return tokens


def check_sampler(plan: Plan) -> Figures:
    logits = (4 * torch.randn(_ROWS, plan.config(LLAMA).vocab_size)).to(plan.dtype)
    actual = _sample(plan.kernels(), logits)
    expected = _sample(ReferenceKernels(torch.device("cpu"), plan.dtype), logits)
    pairs = list(zip(actual, expected, strict=True))
    different = sum(own.id != right.id for own, right in pairs)
    error = max(abs((own.logprob or 0) - (right.logprob or 0)) for own, right in pairs)
    yield "tokens", len(pairs)
    yield "different_tokens", different
    yield "logprob_error", error
    if different or not error <= _LOGPROB_BOUND:
        raise PolyrankError(f"The sampler differs from the reference in {different} tokens, and by {error:.3g}")
