"""Samples a batch on the device, each row by its own settings, without waiting for the result.

The order is transformers': bias, penalties, grammar, temperature, top-k, top-p, min-p. A token is chosen by one uniform
number that depends only on the sequence's seed and the token's index, so neither neighbours, preemption nor
speculation can change it.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.output import LAST_SAMPLED, Sample, Token
from polyrank.core.worker.staging import StagingBuffer, download, upload
from polyrank.kernels.interface import Kernels, ceil_div
from polyrank.kernels.sampling import SamplingInputs
from polyrank.structure.constraint import Constraint

_GREEDY_BELOW = 1e-5
# The columns of a seat's settings. The first five are those of `SamplingInputs`.
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _POINT = range(5)
_REPETITION, _FREQUENCY, _PRESENCE, _PENALISED, _BIASED, _TOP, _CONSTRAINED = range(5, 12)


def stream_of(seed: int) -> int:
    return int.from_bytes(hashlib.blake2b(b"%d" % seed, digest_size=8).digest())


def uniform(streams: NDArray[np.uint64], indices: NDArray[np.uint64]) -> NDArray[np.float64]:
    """SplitMix64, which can jump to any index."""
    mixed = streams + (indices + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return ((mixed ^ mixed >> np.uint64(31)) >> np.uint64(16)).astype(np.float64) / 2**48


@cache
def _bare(token: int) -> tuple[Token, ...]:
    return (Token(token),) if token >= 0 else ()


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> Callable[[], list[Token]]:
    """The log-probabilities of given tokens, one for each row. The function returned waits for them."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    own = logprobs.gather(1, upload(tokens, torch.int64, logits.device)[:, None])
    wait = download([own, *logprobs.topk(min(alternatives, logits.shape[1]))])
    return lambda: [
        Token(token, logprob, tuple(zip(top, values, strict=True)))
        for token, (logprob,), values, top in zip(tokens, *wait(), strict=True)
    ]


@dataclass(frozen=True)
class Sampling:
    """What the host knows of a step's draws. The rest is in the step's parcel."""

    tops: NDArray[np.float64]  # the alternatives that each row wants
    reported: list[int]  # the rows that want log-probabilities
    most_top: int
    filters: tuple[int, bool, bool]  # see `SamplingInputs`
    constrained: list[tuple[int, Constraint, int]]  # row, and the index of its token


class Sampler:
    """Its state is kept by seat: settings, the last token, to feed the next step, and token counts, for penalties."""

    def __init__(self, kernels: Kernels, batch_slots: int, vocabulary: int, processed_logprobs: bool = False) -> None:
        self._kernels, self._vocabulary, self._processed = kernels, vocabulary, processed_logprobs
        self._params: list[SamplingParams | None] = [None] * batch_slots
        self._constraints: list[Constraint | None] = [None] * batch_slots
        self._indices = np.zeros(batch_slots, np.uint64)  # of the next draw
        self._settings = np.zeros((batch_slots, _CONSTRAINED + 1))
        self._streams = np.zeros(batch_slots, np.uint64)
        self._last = torch.zeros(batch_slots, dtype=torch.int32, device=kernels.device)
        self._seen = kernels.empty(
            (batch_slots, vocabulary), torch.int32
        )  # twice the count in the answer, +1 if in prompt

    def _assign_slot(self, batch_slot: int, draw: Sample) -> None:
        params = self._params[batch_slot] = draw.params
        self._streams[batch_slot], self._constraints[batch_slot] = stream_of(draw.seed), draw.constraint
        temperature, top_k = params.temperature or 0, params.top_k or 0
        self._settings[batch_slot] = (
            *(temperature * (temperature >= _GREEDY_BELOW), top_k if 0 < top_k < self._vocabulary else 0),
            *(1 if params.top_p is None else params.top_p, params.min_p or 0, 0),
            *(params.repetition_penalty or 1, params.frequency_penalty, params.presence_penalty, params.penalised),
            *(bool(params.logit_bias), -1 if params.logprobs is None else params.logprobs, draw.constraint is not None),
        )

    def prepare(self, staging: StagingBuffer, batch_slots: NDArray[np.int64], draws: Mapping[int, Sample]) -> Sampling:
        """The host's part, which may run while the device is busy. A row with no draw goes on from its seat's last."""
        indices = self._indices[batch_slots]
        for row, draw in draws.items():
            self._assign_slot(batch_slots[row], draw)
            indices[row] = draw.index
        self._indices[batch_slots], staging["batch_slots"] = indices + np.uint64(1), batch_slots
        settings = self._settings.take(batch_slots, axis=0)
        random = staging["random"] = settings[:, _TEMPERATURE].nonzero()[0]
        filters = 0, False, False
        if len(random):
            settings[:, _POINT] = uniform(self._streams[batch_slots], indices)
            top_k, nucleus = settings[random, _TOP_K], settings[random, _TOP_P] < 1
            filters = int(top_k.max()), bool(nucleus.any()), bool((nucleus & (top_k == 0)).any())
        staging["settings"] = settings[:, : _POINT + 1]

        banned = {row: draw.banned for row, draw in draws.items() if draw.banned}
        if biased := {*settings[:, _BIASED].nonzero()[0].tolist(), *banned}:
            self._prepare_biases(staging, {row: (batch_slots[row], banned.get(row, ())) for row in sorted(biased)})
        if len(penalised := settings[:, _PENALISED].nonzero()[0]):
            staging["penalised"], staging["penalties"] = penalised, settings[penalised, _REPETITION:_PENALISED]
            self._prepare_counts(staging, [(batch_slots[row], draws.get(row)) for row in penalised.tolist()])
        if len(reported := (settings[:, _TOP] >= 0).nonzero()[0]):
            staging["reported"] = reported
        tops = settings[:, _TOP]
        most_top, constrained = min(self._vocabulary, int(tops[reported].max(initial=0))), []
        if len(masked := settings[:, _CONSTRAINED].nonzero()[0]):
            staging["masked"] = masked
            rows: list[int] = masked.tolist()
            constrained = [
                (row, own, int(indices[row])) for row in rows if (own := self._constraints[batch_slots[row]])
            ]
        return Sampling(tops, reported.tolist(), most_top, filters, constrained)

    def _prepare_biases(self, staging: StagingBuffer, rows: Mapping[int, tuple[int, Sequence[int]]]) -> None:
        """`rows` have their seats and their banned tokens."""
        places, amounts = [], []
        for row, (batch_slot, banned) in rows.items():
            params = self._params[batch_slot]
            assert params
            biases = params.logit_bias | dict.fromkeys(banned, -np.inf)
            places += [row * self._vocabulary + token for token in biases]
            amounts += list(biases.values())
        staging["biased"], staging["biases"] = np.array(places, np.int64), np.array(amounts, np.float32)

    def _prepare_counts(self, staging: StagingBuffer, draws: list[tuple[int, Sample | None]]) -> None:
        def flat(rows: list[tuple[int, Sequence[int]]]) -> NDArray[np.int64]:
            return np.concatenate([row * self._vocabulary + np.array(tokens, np.int64) for row, tokens in rows])

        if fresh := [(batch_slot, draw.history) for batch_slot, draw in draws if draw and draw.history]:
            staging["fresh"] = np.array([batch_slot for batch_slot, _ in fresh], np.int64)
            staging["prompts"], staging["answers"] = (
                flat([(batch_slot, both[n]) for batch_slot, both in fresh]) for n in (0, 1)
            )
        if guessed := [(row, draw.guessed) for row, (_, draw) in enumerate(draws) if draw and draw.guessed]:
            staging["guessed"] = flat(guessed)

    def remember(self, batch_slots: Sequence[int], tokens: Sequence[int]) -> None:
        """The last tokens of these seats, which another rank has drawn."""
        places, values = upload([batch_slots, tokens], torch.int32, self._kernels.device)
        self._last.index_copy_(0, places.long(), values)

    def feed(self, tokens: Tensor) -> None:
        """Put the sampled tokens in place of their stand-ins."""
        batch_slots = (LAST_SAMPLED - tokens).clamp_(min=0)
        torch.where(tokens < 0, self._last.index_select(0, batch_slots), tokens, out=tokens)

    def sample(
        self, logits: Tensor, sampling: Sampling, staging: StagingBuffer
    ) -> Callable[[], list[tuple[Token, ...]]]:
        """Overwrites `logits`. The function returned waits for the tokens; a row that is not finite has none."""
        logits, batch_slots = logits.float(), staging["batch_slots"]
        if sampling.reported and not self._processed:
            logprobs = logits[staging["reported"]].log_softmax(1)
        if "biased" in staging:
            logits.view(-1).index_add_(0, staging["biased"], staging["biases"])
        if "penalised" in staging:
            self._penalise(logits, staging)
        masks = (staging["masked"], self._masks(sampling)) if sampling.constrained else None
        drawn = self._last.new_empty(len(logits))
        self._kernels.sample(
            drawn, logits, SamplingInputs(staging["settings"], staging["random"], *sampling.filters, masks)
        )
        if sampling.reported and self._processed:
            logits[staging["random"]] = logits[staging["random"]].log()
            logprobs = logits[staging["reported"]].log_softmax(1)

        tokens, tensors = drawn.clamp(min=0), [drawn]
        self._last.index_copy_(0, batch_slots, tokens)
        if "penalised" in staging:
            self._seen[batch_slots[staging["penalised"]], tokens[staging["penalised"]]] += 2
        if sampling.reported:
            tensors += [logprobs.gather(1, tokens[staging["reported"], None].long()), *logprobs.topk(sampling.most_top)]
        wait = download(tensors)
        if sampling.constrained:
            wait = cache(wait)
        for row, constraint, _ in sampling.constrained:
            constraint.expect(partial(lambda row: wait()[0][row], row))

        def result() -> list[tuple[Token, ...]]:
            ids, *report = wait()
            chosen = list(map(_bare, ids))
            for row, (own,), values, top in zip(sampling.reported, *report, strict=True):
                alternatives = tuple(pair for pair in zip(top, values, strict=True) if pair[1] > -torch.inf)
                if chosen[row]:
                    chosen[row] = (Token(ids[row], own, alternatives[: int(sampling.tops[row])]),)
            return chosen

        return result

    def _masks(self, sampling: Sampling) -> Tensor:
        """They need the last step's tokens. By now the device has this step's forward pass to get on with."""
        words = max(ceil_div(self._vocabulary, 32), *(constraint.words for _, constraint, _ in sampling.constrained))
        masks = np.zeros((len(sampling.constrained), words), np.int32)
        for mask, (_, constraint, index) in zip(masks, sampling.constrained, strict=True):
            constraint.fill(mask, index)
        return upload(masks, torch.int32, self._kernels.device)

    def _penalise(self, logits: Tensor, staging: StagingBuffer) -> None:
        def count(seen: Tensor, places: Tensor) -> None:
            seen.view(-1).index_add_(0, places, torch.full_like(places, 2, dtype=torch.int32))

        if "fresh" in staging:
            self._seen.index_fill_(0, staging["fresh"], 0).view(-1).index_fill_(0, staging["prompts"], 1)
            count(self._seen, staging["answers"])
        rows = staging["penalised"]
        seen = self._seen[staging["batch_slots"][rows]]
        if "guessed" in staging:
            count(seen, staging["guessed"])
        repetition, frequency, presence = staging["penalties"].float().split(1, dim=1)
        values, counts = logits[rows], seen >> 1
        values = torch.where(seen > 0, torch.where(values > 0, values / repetition, values * repetition), values)
        logits[rows] = values - frequency * counts - presence * (counts > 0)
