"""Samples a batch on the device, each row by its own settings, without waiting for the result.

The order is transformers': bias, penalties, grammar, temperature, top-k, top-p, min-p. A token is chosen by one uniform
number that depends only on the sequence's seed and the token's index, so neither neighbours, preemption nor
speculation can change it.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.output import Sample, Token, only_token
from polyrank.core.worker.staging import StagingBuffer, download, upload
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import ceil_div
from polyrank.kernels.sampling import Penalties, SamplingInputs
from polyrank.structure.token_filter import AnyConstraint

_GREEDY_BELOW = 1e-5
# The columns of a batch slot's settings. The first five are those of `SamplingInputs`.
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _POINT = range(5)
_REPETITION, _FREQUENCY, _PRESENCE, _PENALISED, _BIASED, _LOGPROBS, _CONSTRAINED = range(5, 12)

_Integers = NDArray[np.int64]


def stream_of(seed: int) -> int:
    """The 64-bit state from which a seed's random numbers follow."""
    return int.from_bytes(hashlib.blake2b(b"%d" % seed, digest_size=8).digest())


def uniform(streams: NDArray[np.uint64], indices: NDArray[np.uint64]) -> NDArray[np.float64]:
    """The random numbers in [0, 1) at these indices of their streams. It is SplitMix64, which can jump to any index."""
    mixed = streams + (indices + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return ((mixed ^ mixed >> np.uint64(31)) >> np.uint64(16)).astype(np.float64) / 2**48


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> Callable[[], list[Token]]:
    """Computes the log-probabilities of given tokens, one for each row. The function returned waits for them."""
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    own = logprobs.gather(1, upload(tokens, torch.int64, logits.device)[:, None])
    best = logprobs.topk(min(alternatives, logits.shape[1]))
    likelier = logprobs.gt_(own).sum(1)  # in place, and exact in float32
    wait = download([own, likelier, *best])
    return lambda: [
        Token(token, logprob, tuple(zip(top, values, strict=True)), int(count) + 1)
        for token, (logprob,), count, values, top in zip(tokens, *wait(), strict=True)
    ]


class ConstrainedRow(NamedTuple):
    row: int
    constraint: AnyConstraint
    token_index: int  # in the answer


@dataclass(frozen=True)
class SamplingMetadata:
    """What the host knows of a step's samples. The rest is in the step's staging buffer."""

    rows: int
    alternatives: Mapping[int, int]  # by row, for those that want log-probabilities
    filters: tuple[int, bool]  # `most_top_k` and `top_p` of `SamplingInputs`
    constrained: list[ConstrainedRow]


class Sampled(NamedTuple):
    """What the rows of a step's logits gave."""

    ids: list[int]  # negative for a row that was not finite
    reported: dict[int, Token]  # by row, for those that want log-probabilities

    def of(self, row: int) -> tuple[Token, ...]:
        """A row's token, or none if the row was not finite."""
        if self.ids[row] < 0:
            return ()
        return (self.reported[row],) if row in self.reported else only_token(self.ids[row])


class Sampler:
    """Keeps its state by batch slot: the settings, the last token, and the token counts that penalties need."""

    def __init__(self, kernels: Kernels, batch_slots: int, vocabulary: int, processed_logprobs: bool = False) -> None:
        self._kernels = kernels
        self._vocabulary = vocabulary
        self._processed_logprobs = processed_logprobs
        self._params: list[SamplingParams | None] = [None] * batch_slots
        self._constraints: list[AnyConstraint | None] = [None] * batch_slots
        self._next_indices = np.zeros(batch_slots, np.uint64)
        self._settings = np.zeros((batch_slots, _CONSTRAINED + 1))
        self._streams = np.zeros(batch_slots, np.uint64)
        self._last_tokens = torch.zeros(batch_slots, dtype=torch.int32, device=kernels.device)
        self._seen = kernels.empty((batch_slots, vocabulary), torch.int32)  # `Penalties.seen`

    def prepare(
        self, staging: StagingBuffer, batch_slots: _Integers, samples: Mapping[int, Sample]
    ) -> SamplingMetadata:
        """Does the host's part, while the device may be busy. A row with no `Sample` goes on from its slot's last."""
        indices = self._next_indices[batch_slots]
        for row, sample in samples.items():
            self._assign_slot(batch_slots[row], sample)
            indices[row] = sample.index
        self._next_indices[batch_slots] = indices + np.uint64(1)
        settings = self._settings.take(batch_slots, axis=0)
        staging["batch_slots"] = batch_slots

        random_rows = settings[:, _TEMPERATURE].nonzero()[0]
        filters = 0, False
        if len(random_rows):
            settings[:, _POINT] = uniform(self._streams[batch_slots], indices)
            filters = int(settings[random_rows, _TOP_K].max()), bool(settings[random_rows, _TOP_P].min() < 1)
        staging["random"] = random_rows
        staging["settings"] = settings[:, : _POINT + 1]

        self._prepare_biases(staging, settings, batch_slots, samples)
        self._prepare_penalties(staging, settings, batch_slots, samples)
        alternatives = {}
        reported = (settings[:, _LOGPROBS] >= 0).nonzero()[0]
        if len(reported):
            staging["reported"] = reported
            alternatives = dict(zip(reported.tolist(), map(int, settings[reported, _LOGPROBS]), strict=True))
        constrained = []
        masked = settings[:, _CONSTRAINED].nonzero()[0]
        if len(masked):
            staging["masked"] = masked
            for row in masked.tolist():
                constraint = self._constraints[batch_slots[row]]
                assert constraint
                constrained.append(ConstrainedRow(row, constraint, int(indices[row])))
        return SamplingMetadata(len(batch_slots), alternatives, filters, constrained)

    def remember(self, batch_slots: Sequence[int], tokens: Sequence[int]) -> None:
        """Sets the last tokens of these batch slots, which another rank has sampled."""
        places, values = upload([batch_slots, tokens], torch.int32, self._kernels.device)
        self._last_tokens.index_copy_(0, places.long(), values)

    def fill_in_last_sampled(self, tokens: Tensor, rows: Tensor, batch_slots: Tensor) -> None:
        """Sets these rows of `tokens` to the last tokens of these batch slots."""
        tokens.index_copy_(0, rows, self._last_tokens.index_select(0, batch_slots))

    def sample(self, logits: Tensor, metadata: SamplingMetadata, staging: StagingBuffer) -> Callable[[], Sampled]:
        """Overwrites `logits`. The function returned waits for the tokens."""
        logits = logits.float()
        batch_slots = staging["batch_slots"]
        if metadata.alternatives and not self._processed_logprobs:
            logprobs = logits[staging["reported"]].log_softmax(1)
        if "biased" in staging:
            logits.view(-1).index_add_(0, staging["biased"], staging["biases"])
        if "penalised" in staging:
            self._penalise(logits, staging)
        masks = (staging["masked"], self._grammar_masks(metadata)) if metadata.constrained else None
        sampled = self._last_tokens.new_empty(len(logits))
        inputs = SamplingInputs(staging["settings"], staging["random"], *metadata.filters, masks)
        self._kernels.sample(sampled, logits, inputs)
        if metadata.alternatives and self._processed_logprobs:
            logits[staging["random"]] = logits[staging["random"]].log()
            logprobs = logits[staging["reported"]].log_softmax(1)

        tokens = sampled.clamp(min=0)
        self._last_tokens.index_copy_(0, batch_slots, tokens)
        if "penalised" in staging:
            self._seen.view(-1).index_add_(0, staging["seen starts"] + tokens, staging["seen steps"])
        results = [sampled]
        if metadata.alternatives:
            results.append(logprobs.gather(1, tokens[staging["reported"], None].long()))
            results += logprobs.topk(min(self._vocabulary, max(metadata.alternatives.values())))
        wait = download(results)
        if metadata.constrained:
            wait = cache(wait)
        for row, constraint, _ in metadata.constrained:
            constraint.expect(partial(_sampled_token, wait, row))
        return lambda: _as_tokens(metadata, *wait())

    def _assign_slot(self, batch_slot: int, sample: Sample) -> None:
        params = sample.params
        temperature = params.temperature or 0
        top_k = params.top_k or 0
        self._params[batch_slot] = params
        self._streams[batch_slot] = stream_of(sample.seed)
        self._constraints[batch_slot] = sample.constraint
        self._settings[batch_slot] = (
            temperature if temperature >= _GREEDY_BELOW else 0,
            top_k if 0 < top_k < self._vocabulary else 0,
            1 if params.top_p is None else params.top_p,
            params.min_p or 0,
            0,  # the point, which each step draws anew
            params.repetition_penalty or 1,
            params.frequency_penalty,
            params.presence_penalty,
            params.penalised,
            bool(params.logit_bias),
            -1 if params.logprobs is None else params.logprobs,
            sample.constraint is not None,
        )

    def _prepare_biases(
        self,
        staging: StagingBuffer,
        settings: NDArray[np.float64],
        batch_slots: _Integers,
        samples: Mapping[int, Sample],
    ) -> None:
        """Stages `logit_bias`, and -inf for banned tokens, as amounts to add at places of the flattened logits."""
        banned = {row: sample.banned for row, sample in samples.items() if sample.banned}
        rows = {*settings[:, _BIASED].nonzero()[0].tolist(), *banned}
        if not rows:
            return
        places = []
        amounts: list[float] = []
        for row in sorted(rows):
            params = self._params[batch_slots[row]]
            assert params
            biases = params.logit_bias | dict.fromkeys(banned.get(row, ()), -np.inf)
            places += [row * self._vocabulary + token for token in biases]
            amounts += biases.values()
        staging["biased"] = np.array(places, np.int64)
        staging["biases"] = np.array(amounts, np.float32)

    def _prepare_penalties(
        self,
        staging: StagingBuffer,
        settings: NDArray[np.float64],
        batch_slots: _Integers,
        samples: Mapping[int, Sample],
    ) -> None:
        """Stages the penalties, the histories of sequences that are new in their slots, and the draft tokens."""
        rows = settings[:, _PENALISED].nonzero()[0]
        if not len(rows):
            return
        staging["penalised"] = rows
        staging["penalties"] = settings[rows, _REPETITION:_PENALISED].astype(np.float32)
        staging["seen starts"] = batch_slots * self._vocabulary
        staging["seen steps"] = 2 * settings[:, _PENALISED].astype(np.int32)
        prompts = {}  # by batch slot
        answers = {}
        drafts = {}  # by the row's place among the penalised
        for place, row in enumerate(rows.tolist()):
            sample = samples.get(row)
            if sample and sample.history:
                prompts[batch_slots[row]], answers[batch_slots[row]] = sample.history
            if sample and sample.drafts:
                drafts[place] = sample.drafts
        if prompts:
            staging["new_slots"] = np.array(list(prompts), np.int64)
            staging["prompts"] = self._flat_places(prompts)
            staging["answers"] = self._flat_places(answers)
        draft_table = np.full((len(rows), max(map(len, drafts.values()), default=1)), -1, np.int64)
        for place, tokens in drafts.items():
            draft_table[place, : len(tokens)] = tokens
        staging["drafts"] = draft_table

    def _flat_places(self, tokens_by_slot: Mapping[int, Sequence[int]]) -> _Integers:
        slots = tokens_by_slot.items()
        return np.concatenate([slot * self._vocabulary + np.array(tokens, np.int64) for slot, tokens in slots])

    def _grammar_masks(self, metadata: SamplingMetadata) -> Tensor:
        """Computes the masks, which need the last step's tokens. The device is busy with this step's forward pass."""
        words = max(ceil_div(self._vocabulary, 32), *(row.constraint.words for row in metadata.constrained))
        masks = np.zeros((len(metadata.constrained), words), np.int32)
        for mask, row in zip(masks, metadata.constrained, strict=True):
            row.constraint.fill(mask, row.token_index)
        return upload(masks, torch.int32, self._kernels.device)

    def _penalise(self, logits: Tensor, staging: StagingBuffer) -> None:
        if "new_slots" in staging:
            answers = staging["answers"]
            self._seen.index_fill_(0, staging["new_slots"], 0)
            self._seen.view(-1).index_fill_(0, staging["prompts"], 1)
            self._seen.view(-1).index_add_(0, answers, torch.full_like(answers, 2, dtype=torch.int32))
        penalties = Penalties(
            rows=staging["penalised"],
            amounts=staging["penalties"],
            drafts=staging["drafts"],
            batch_slots=staging["batch_slots"],
            seen=self._seen,
        )
        self._kernels.penalise(logits, penalties)


def _sampled_token(wait: Callable[[], list[Any]], row: int) -> int:
    return int(wait()[0][row])


def _as_tokens(metadata: SamplingMetadata, ids: list[int], *report: list[Any]) -> Sampled:
    """`report` is empty, or has for the rows that want them: the token's log-probability, the best ones, their ids."""
    reported = {}
    for (row, wanted), (logprob,), values, top in zip(metadata.alternatives.items(), *report, strict=True):
        alternatives = tuple(pair for pair in zip(top, values, strict=True) if pair[1] > -torch.inf)
        reported[row] = Token(ids[row], logprob, alternatives[:wanted])
    return Sampled(ids, reported)
