"""Samples a batch on the device, each row by its own settings, without waiting for the result.

The order is transformers': bias, penalties, temperature, top-k, top-p, min-p. A token is chosen by one uniform number
that depends only on the sequence's seed and the token's index, so neither neighbours nor preemption can change it.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from polyrank.core.step import LAST_SAMPLED, Draw, Token
from polyrank.core.transfer import download, upload
from polyrank.kernels.interface import Kernels

_GREEDY_BELOW = 1e-5
_SHORTLIST = 512


def uniform(seed: int, index: int) -> float:
    digest = hashlib.blake2b(b"%d %d" % (seed, index), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _argmax(logits: Tensor) -> Tensor:
    # torch's is not vectorised on the CPU. Both choose a NaN if there is one.
    return torch.from_numpy(logits.numpy().argmax(1)) if logits.is_cpu else logits.argmax(1)


def _floors(probabilities: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The least probability that passes top-k and then top-p, and whether each row's `width` best settled it."""
    best = probabilities.topk(width).values
    mass = best.cumsum(1)
    limited = top_k > 0
    last = torch.where(limited, top_k - 1, width - 1)
    wanted = top_p * torch.where(limited, mass.gather(1, last), 1)
    nucleus = torch.searchsorted(mass, wanted)
    floors = best.gather(1, torch.where(top_p < 1, nucleus.minimum(last), last))
    unfiltered = ~limited & (top_p >= 1)
    return floors.masked_fill(unfiltered, 0), limited | unfiltered | (nucleus < width)


class Sampler:
    """Its state is kept by seat: the last token, to feed the next step, and token counts, for penalties."""

    def __init__(self, kernels: Kernels, seats: int, vocabulary: int, processed_logprobs: bool = False) -> None:
        self._processed = processed_logprobs
        self._device = kernels.device
        self._vocabulary = vocabulary
        self._last = torch.zeros(seats, dtype=torch.int32, device=self._device)
        self._seen = kernels.empty((seats, vocabulary), torch.int32)  # twice the count in the answer, +1 if in prompt

    def feed(self, tokens: Tensor) -> None:
        """Put the sampled tokens in place of their stand-ins."""
        seats = (LAST_SAMPLED - tokens).clamp(min=0)
        tokens.copy_(torch.where(tokens < 0, self._last[seats], tokens))

    def sample(self, logits: Tensor, seats: Sequence[int], draws: Sequence[Draw]) -> Callable[[], list[list[Token]]]:
        """Overwrites `logits`. The function returned waits for the tokens; a row that is not finite has none."""
        logits = logits.float()
        reported = [row for row, draw in enumerate(draws) if draw.params.logprobs is not None]
        if reported and not self._processed:
            logprobs = logits[self._indices(reported)].log_softmax(1)
        self._bias(logits, draws)
        if penalised := [row for row, draw in enumerate(draws) if draw.params.penalised]:
            self._penalise(logits, penalised, seats, draws)

        tokens = _argmax(logits)
        finite = logits.gather(1, tokens[:, None])[:, 0].isfinite()
        if random := [row for row, draw in enumerate(draws) if (draw.params.temperature or 0) >= _GREEDY_BELOW]:
            rows = self._indices(random)
            tokens[rows], weights = self._draw(logits[rows], [draws[row] for row in random])
            if reported and self._processed:
                logits[rows] = weights.log()
        if reported and self._processed:
            logprobs = logits[self._indices(reported)].log_softmax(1)

        places = self._indices(seats)
        self._last[places] = tokens.int()
        if penalised:
            rows = self._indices(penalised)
            self._seen[places[rows], tokens[rows]] += 2
        tensors = [tokens, finite]
        if reported:
            most = min(self._vocabulary, max(draws[row].params.logprobs or 0 for row in reported))
            tensors += [logprobs.gather(1, tokens[self._indices(reported), None]), *logprobs.topk(most)]
        wait = download(tensors)

        def result() -> list[list[Token]]:
            ids, valid, *report = wait()
            chosen = [Token(each) for each in ids]
            for row, (own,), values, top in zip(reported, *report, strict=True):
                alternatives = tuple(pair for pair in zip(top, values, strict=True) if pair[1] > -torch.inf)[
                    : draws[row].params.logprobs
                ]
                chosen[row] = Token(ids[row], own, alternatives)
            return [[token] if ok else [] for token, ok in zip(chosen, valid, strict=True)]

        return result

    def _indices(self, values: Any) -> Tensor:
        return upload(values, torch.int64, self._device)

    def _columns(self, rows: Sequence[Sequence[float]], dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
        return torch.split(upload(rows, dtype, self._device), 1, dim=1)

    def _bias(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        places, amounts = [], []
        for row, draw in enumerate(draws):
            if draw.params.logit_bias or draw.banned:
                biases = draw.params.logit_bias | dict.fromkeys(draw.banned, -torch.inf)
                places += [row * self._vocabulary + token for token in biases]
                amounts += list(biases.values())
        if places:
            logits.view(-1).index_add_(0, self._indices(places), upload(amounts, torch.float32, self._device))

    def _penalise(self, logits: Tensor, rows: list[int], seats: Sequence[int], draws: Sequence[Draw]) -> None:
        for row in rows:
            if history := draws[row].history:
                prompt, answer = map(self._indices, history)
                seen = self._seen[seats[row]].zero_().index_fill_(0, prompt, 1)
                seen.index_add_(0, answer, torch.full_like(answer, 2, dtype=torch.int32))
        params = [draws[row].params for row in rows]
        repetition, frequency, presence = self._columns(
            [(each.repetition_penalty or 1, each.frequency_penalty, each.presence_penalty) for each in params]
        )
        index, seen = self._indices(rows), self._seen[self._indices([seats[row] for row in rows])]
        values, counts = logits[index], seen >> 1
        values = torch.where(seen > 0, torch.where(values > 0, values / repetition, values * repetition), values)
        logits[index] = values - frequency * counts - presence * (counts > 0)

    def _draw(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
        """The tokens, and the weights that they were drawn by."""
        params = [draw.params for draw in draws]
        top_ps = [1 if each.top_p is None else each.top_p for each in params]
        top_ks = [each.top_k if each.top_k and 0 < each.top_k < self._vocabulary else 0 for each in params]
        temperature, min_p, top_p = self._columns(
            [(each.temperature or 1, each.min_p or 0, p) for each, p in zip(params, top_ps, strict=True)]
        )
        probabilities = (logits / temperature).softmax(1)
        floors = min_p * probabilities.amax(1, keepdim=True)
        if any(top_ks) or min(top_ps) < 1:
            floors = floors.maximum(self._filter_floors(probabilities, top_ks, top_p, top_ps))
        mass = probabilities.masked_fill_(probabilities < floors, 0).cumsum(1, dtype=torch.float64)
        (points,) = self._columns([(uniform(draw.seed, draw.index),) for draw in draws], torch.float64)
        tokens = torch.searchsorted(mass, points * mass[:, -1:], right=True)[:, 0].clamp(max=self._vocabulary - 1)
        return tokens, probabilities

    def _filter_floors(self, probabilities: Tensor, top_ks: list[int], top_p: Tensor, top_ps: list[float]) -> Tensor:
        top_k = self._indices(top_ks)[:, None]
        if all(k or p >= 1 for k, p in zip(top_ks, top_ps, strict=True)):
            return _floors(probabilities, top_k, top_p, max(top_ks))[0]
        if not probabilities.is_cpu:  # finding out whether a shortlist sufficed would wait for the device
            return _floors(probabilities, top_k, top_p, self._vocabulary)[0]
        floors, settled = _floors(probabilities, top_k, top_p, min(self._vocabulary, max(_SHORTLIST, *top_ks)))
        rest = ~settled[:, 0]
        floors[rest] = _floors(probabilities[rest], top_k[rest], top_p[rest], self._vocabulary)[0]
        return floors
