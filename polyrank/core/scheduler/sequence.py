"""One answer in the making, as the scheduler sees it."""

import hashlib
import itertools
from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from polyrank.core.kv_cache.radix import BlockTable
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler.ngram_proposer import NgramProposer
from polyrank.core.scheduler.output import Token
from polyrank.fairness import Share
from polyrank.lora.adapter import Packed
from polyrank.lora.memory.slots import Stack
from polyrank.lora.plan import AdapterPlan
from polyrank.lora.targets import ALORA, DECODER, projector_of, tower_of
from polyrank.multimodal.item import MediaItem
from polyrank.tenants.scope import Scope

if TYPE_CHECKING:
    from polyrank.structure.constraint import Constraint

Finish = Literal["stop", "length", "abort", "error"]

_ids = itertools.count()


def _digest(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _as_key(*parts: bytes) -> int:
    """A full digest as a cache key. It is negative, so no token equals it."""
    return -1 - int.from_bytes(_digest(*parts))


@dataclass(eq=False, slots=True)
class RunningState:
    """What a sequence holds while it runs, and how far it has come. Preemption throws all of it away."""

    batch_slot: int
    share: Share
    lease: BlockTable
    phases: list[tuple[int, Stack, bool]]  # from a position on: the stack, and whether it has extras
    rope_offset: int
    keys: list[int]  # its path in the radix cache, one for each known token
    scheduled: int  # positions whose KV is computed, or will be by a step in flight
    settled: int = 0  # of those, by steps before the one being scheduled
    yielding: bool = False  # it is preempted once its steps have committed
    steps: int = 0  # in flight
    draws: int = 0  # in flight
    stale_steps: int = 0  # in flight, but built on a token that turned out not to be the last
    has_drawn: bool = False
    guessing: bool = False  # it has guesses in flight, so where it goes on is not known
    lookup: NgramProposer | None = None
    # Below this position a step only repeats the last: no limit or ban comes up. Below the next, no new page either.
    steady_until: int = 0
    paged_until: int = 0


@dataclass(slots=True)
class Report:
    """What the front end reads of a sequence once its first token has come. It holds neither adapters nor media."""

    started: float | None = None  # Unix time of its first admission
    scores: list[Token] | None = None  # if wanted: the prompt's tokens from the second on, as far as they are known

    def unscored(self, prompt_length: int) -> int | None:
        """The first position whose logits are still wanted for the scores."""
        return None if self.scores is None or len(self.scores) >= prompt_length - 1 else len(self.scores)


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the committed answer
    params: SamplingParams
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0
    plan: AdapterPlan = field(default_factory=AdapterPlan)
    media: tuple[MediaItem, ...] = ()
    scope: Scope = field(default_factory=Scope)
    boundaries: tuple[int, ...] = ()  # beside the ends of media, where a hit on another tenant's work may end
    constraint: "Constraint | None" = None
    report: Report = field(default_factory=Report)

    id: int = field(default_factory=_ids.__next__)
    weights: Mapping[str, Packed] = field(default_factory=dict)  # of its adapters, on the host
    reserved: bool = False  # it holds its adapters on the device, which it may do while it waits
    tenancy: RunningState | None = None
    cached_tokens: int | None = None  # at its first admission
    blocked_since: int | None = None  # the step at which it first found no room for its adapters
    finish: Finish | None = None

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self._prompt_keys = list(self.tokens)
        self.own_media_keys = []  # of each item's features and embeddings
        for item in self.media:
            features = _digest(item.digest, self.plan.key(tower_of(item.modality)))
            embeddings = _digest(
                features, self.plan.key(projector_of(item.modality)), b"variant:", item.variant.encode()
            )
            self.own_media_keys.append((_digest(self.scope.key, features), _digest(self.scope.key, embeddings)))
            key = _as_key(embeddings)
            for position in item.positions.within(0, self.prompt_length):
                self._prompt_keys[position] = key
        # The keys in use, which the encoder cache may exchange for another scope's.
        self.feature_keys, self.media_keys = ([keys[kind] for keys in self.own_media_keys] for kind in (0, 1))
        ends = [item.positions.stop for item in self.media]
        before_adapters = self._prefix_digests(b"", ends)
        self.public_media_keys = [before_adapters.get(end, b"") for end in ends]
        for start, acting in self.plan.phases():
            if start in self.plan.starts.values():
                self._prompt_keys[start] = _as_key(acting.key(DECODER, ALORA), b"%d" % self._prompt_keys[start])
        self._root = self.scope.key + self.plan.key(DECODER)
        self.public_prefixes = self._prefix_digests(self.plan.key(DECODER), [*self.boundaries, *ends])

    def _prefix_digests(self, root: bytes, ends: list[int]) -> dict[int, bytes]:
        """Of the prompt up to each end, without the scope; or none, if it shares nothing beyond that."""
        if (public := self.scope.public_key) is None:
            return {}
        digest, digests = hashlib.sha256(public + b":" + root), {}
        for start, stop in itertools.pairwise([0, *sorted(set(ends))]):
            digest.update(b"".join(b"%d," % key for key in self._prompt_keys[start:stop]))
            digests[stop] = digest.digest()
        return digests

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    def cache_keys(self, rope_offset: int) -> list[int]:
        """Whatever changes KV from some position on is folded into that position's key: media, an activated
        LoRA, and at the first position the scope, the decoder's adapters and the RoPE regime."""
        keys = self._prompt_keys + self.tokens[self.prompt_length :]
        keys[0] = _as_key(self._root, b"%d %d" % (rope_offset, keys[0]))
        return keys

    def block_around(self, position: int) -> range | None:
        """The tokens that attend to each other both ways and that a cut before `position` would part."""
        blocks = (block for item in self.media for block in item.positions.blocks)
        return next((block for block in blocks if block.start < position < block.stop), None)

    def shift_before(self, position: int) -> int:
        return sum(item.positions.shift for item in self.media if item.positions.stop <= position)

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_tokens:
            self.finish = "stop"
        elif len(self.tokens) - self.prompt_length >= self.max_tokens:
            self.finish = "length"


class EngineOutput(NamedTuple):
    """What a commit tells the front end about one sequence. An error without a finish is the whole engine's."""

    sequence: int
    tokens: abc.Sequence[Token]
    finish: Finish | None
    cached_tokens: int = 0
    error: str | None = None
