"""Samples tokens with torch's operations, for back ends that have no kernel for it. Nothing waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

_DIGITS = ((20, 1 << 11), (10, 1 << 10), (0, 1 << 10))  # of a positive float32: shift, and number of values
UNIT_MASS = 2.0**40  # masses are summed as integers, so that the order of a GPU's additions cannot matter


@dataclass(frozen=True)
class SamplingInputs:
    """The sampling settings of a batch of rows.

    A row's token is where `point` falls in its cumulative distribution, after top-k, top-p and min-p in turn.
    """

    settings: Tensor  # float64 [rows, 5]: temperature (0 for greedy), top-k (0 for none), top-p, min-p, point in [0, 1)
    # Summaries of `settings`, which the host knows without reading the device:
    random: Tensor  # int64: the rows that have a temperature
    most_top_k: int
    top_p: bool  # some row has a top-p
    # The constrained rows (int64), and for each a row of int32 words with a bit for each allowed token.
    masks: tuple[Tensor, Tensor] | None = None


@dataclass(frozen=True)
class Penalties:
    """The rows that have penalties, and the tokens that their sequences have had."""

    rows: Tensor  # int64 [penalised]
    amounts: Tensor  # float32 [penalised, 3]: repetition, frequency and presence
    drafts: Tensor  # int64 [penalised, at least 1]: more tokens of the answer, which `seen` lacks; -1 for none
    batch_slots: Tensor  # int64, for every row of the logits
    seen: Tensor  # int32 [batch slots, vocabulary]: twice a token's count in the answer, plus 1 if it is in the prompt


def penalise(logits: Tensor, penalties: Penalties) -> None:
    seen = penalties.seen[penalties.batch_slots[penalties.rows]]
    seen.scatter_add_(1, penalties.drafts.clamp(min=0), 2 * (penalties.drafts >= 0).int())
    repetition, frequency, presence = penalties.amounts.split(1, dim=1)
    values = logits[penalties.rows]
    counts = seen >> 1
    values = torch.where(seen > 0, torch.where(values > 0, values / repetition, values * repetition), values)
    logits[penalties.rows] = values - frequency * counts - presence * (counts > 0)


def _nucleus_floors(weights: Tensor, top_p: Tensor) -> Tensor:
    """Returns each row's highest cut-off that keeps `top_p` of its mass.

    It is found digit by digit from histograms, as in a radix select, so nothing is sorted.
    """
    bits = weights.view(torch.int32)
    mass = (weights * UNIT_MASS).long()
    spare = mass.sum(1, keepdim=True)
    spare -= (top_p * spare).ceil().long().clamp(min=1)  # what may lie below the floor
    floors = torch.zeros_like(spare)
    for shift, values in _DIGITS:
        digits = (bits >> shift & values - 1).long()
        histogram = mass.new_zeros(len(mass), values).scatter_add_(1, digits, mass)
        below = histogram.cumsum(1)
        digit = torch.searchsorted(below, spare, right=True).clamp(max=values - 1)
        spare -= (below - histogram).gather(1, digit)
        floors |= digit << shift
        mass *= digits == digit
    return floors.int().view(torch.float32).masked_fill(top_p >= 1, 0)


def _sample_randomly(logits: Tensor, inputs: SamplingInputs) -> tuple[Tensor, Tensor]:
    """Returns the tokens, and the weights that they were sampled by."""
    temperature, top_k, top_p, min_p, point = inputs.settings[inputs.random].split(1, dim=1)
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature.float()).exp_().nan_to_num_(0)
    if inputs.most_top_k:
        best = weights.topk(inputs.most_top_k).values
        floors = best.gather(1, (top_k.long() - 1).clamp(min=0)) * (top_k > 0)
        weights.masked_fill_(weights < floors, 0)
    floors = _nucleus_floors(weights, top_p).maximum(min_p.float()) if inputs.top_p else min_p.float()
    mass = weights.masked_fill_(weights < floors, 0).cumsum(1, dtype=torch.float64)
    tokens = torch.searchsorted(mass, point * mass[:, -1:], right=True)[:, 0]
    return tokens.clamp(max=logits.shape[1] - 1), weights


def sample(tokens: Tensor, logits: Tensor, inputs: SamplingInputs) -> None:
    if inputs.masks:
        rows, words = inputs.masks
        allowed = (words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=words.device) & 1).flatten(1)
        logits[rows] = logits[rows].masked_fill_(allowed[:, : logits.shape[1]] == 0, -torch.inf)
    peaks, chosen = logits.max(1)  # a row with a NaN has NaN as its peak
    if len(inputs.random):
        chosen[inputs.random], logits[inputs.random] = _sample_randomly(logits[inputs.random], inputs)
    tokens.copy_(torch.where(peaks.isfinite(), chosen, -1))
