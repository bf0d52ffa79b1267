"""Draws tokens with torch's operations, for the back ends that have no kernel for it. Nothing waits for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

_DIGITS = ((20, 1 << 11), (10, 1 << 10), (0, 1 << 10))  # of a positive float32: shift, and number of values
_ONE = 2.0**40  # masses are summed as integers, so that the order of a GPU's additions cannot matter


@dataclass(frozen=True)
class SamplingInputs:
    """A row's token is where `point` falls in its cumulative distribution, after top-k, top-p and min-p in turn."""

    settings: Tensor  # float64 [rows, 5]: temperature (0 for greedy), top-k (0 for none), top-p, min-p, point in [0, 1)
    # What the host knows of them:
    random: Tensor  # int64: the rows that have a temperature
    most_top_k: int
    top_p: bool  # some row has one
    top_p_alone: bool  # some row has one, and no top-k
    # int64 rows, and for each an int32 row with a bit for each allowed token
    masks: tuple[Tensor, Tensor] | None = None


def _nucleus_floors(weights: Tensor, top_p: Tensor) -> Tensor:
    """The highest floors that leave `top_p` of the mass, found digit by digit from histograms: no sort."""
    bits, mass = weights.view(torch.int32), (weights * _ONE).long()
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


def _sample_randomly(logits: Tensor, draws: SamplingInputs) -> tuple[Tensor, Tensor]:
    """The tokens, and the weights that they were drawn by."""
    temperature, top_k, top_p, min_p, point = draws.settings[draws.random].split(1, dim=1)
    shortlist = weights = ((logits - logits.amax(1, keepdim=True)) / temperature.float()).exp_().nan_to_num_(0)
    if draws.most_top_k:
        best = weights.topk(draws.most_top_k).values
        floors = best.gather(1, (top_k.long() - 1).clamp(min=0)) * (top_k > 0)
        weights.masked_fill_(weights < floors, 0)
        shortlist = weights if draws.top_p_alone else best.masked_fill_(best < floors, 0)
    floors = _nucleus_floors(shortlist, top_p).maximum(min_p.float()) if draws.top_p else min_p.float()
    mass = weights.masked_fill_(weights < floors, 0).cumsum(1, dtype=torch.float64)
    return torch.searchsorted(mass, point * mass[:, -1:], right=True)[:, 0].clamp(max=logits.shape[1] - 1), weights


def sample(tokens: Tensor, logits: Tensor, draws: SamplingInputs) -> None:
    if draws.masks:
        rows, words = draws.masks
        allowed = (words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=words.device) & 1).flatten(1)
        logits[rows] = logits[rows].masked_fill_(allowed[:, : logits.shape[1]] == 0, -torch.inf)
    peaks, chosen = logits.max(1)  # NaN, if there is one
    if len(draws.random):
        chosen[draws.random], logits[draws.random] = _sample_randomly(logits[draws.random], draws)
    tokens.copy_(torch.where(peaks.isfinite(), chosen, -1))
