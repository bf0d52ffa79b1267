"""A sequence: one prompt and its answer so far, as the scheduler sees them."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from polyrank.core.kv_cache.manager import BlockTable
from polyrank.core.request import SamplingParams
from polyrank.core.scheduler import progress
from polyrank.core.scheduler.ngram_proposer import NgramProposer
from polyrank.core.scheduler.output import Finish, Pool, Token
from polyrank.core.scheduler.prefix_keys import PrefixKeys
from polyrank.fairness.queues import Service
from polyrank.lora.adapter import Packed
from polyrank.lora.memory.slots import Stack
from polyrank.lora.plan import AdapterPlan
from polyrank.multimodal.item import MediaItem
from polyrank.tenants.scope import Scope

if TYPE_CHECKING:
    from polyrank.structure.token_filter import AnyConstraint

_ids = itertools.count()


class AdapterPhase(NamedTuple):
    """The adapters that act from a position on. An aLoRA's invocation tokens start a new phase."""

    start: int
    stack: Stack
    embedding_head_lora: bool


@dataclass(eq=False, slots=True)
class RunningState:
    """What a sequence holds while it runs, and how far it has come. Preemption discards all of it."""

    batch_slot: int
    counters: memoryview  # its column of the `Progress` table, where each `Counter` below is kept
    service: Service  # of its tenant
    weight: float
    block_table: BlockTable
    phases: list[AdapterPhase]  # the current one first
    rope_offset: int
    keys: list[int]  # of the radix tree; `Sequence.cache_keys` brings them up to date
    computed_tokens = progress.Counter(progress.COMPUTED_TOKENS)  # positions with KV, once the steps in flight have run
    snapshots_due: list[int] = field(default_factory=list)  # where its recurrent state is to be saved, in order
    preempting = progress.Counter(progress.PREEMPTING)  # if true, it is preempted once its steps have committed

    # Asynchronous scheduling: a step is scheduled before the one before it has committed.
    steps_in_flight = progress.Counter(progress.STEPS_IN_FLIGHT)
    length = progress.Counter(progress.LENGTH)  # its tokens, with those that steps in flight are sampling
    stale_steps: int = 0  # in flight, but built on a token that turned out not to be the last
    has_sampled: bool = False  # so the sampler knows its history

    # Speculation.
    drafts_in_flight: bool = False  # so it is not known where the sequence goes on
    proposer: NgramProposer | None = None

    # The decode fast path, on which a step names only the batch slot, and a commit only appends the token.
    decode_until: int = 0  # the position before which no length limit, banned token or RoPE switch comes up
    allocated_until = progress.Counter(progress.ALLOCATED_UNTIL)  # and before which it needs no new page either

    def leave_fast_path(self) -> None:
        """Has the scheduler look at the sequence in each step and each commit, also those of the steps in flight."""
        self.decode_until = 0
        self.allocated_until = 0

    def charge(self, cost: float) -> None:
        """Counts service for the sequence's tenant."""
        self.service.served += cost / self.weight


@dataclass(slots=True)
class Report:
    """What the front end reads of a sequence once its first token has come. It holds neither adapters nor media."""

    started: float | None = None  # Unix time of its first admission
    scores: list[Token] | None = None  # if wanted: the prompt's tokens from the second on, as far as they are known
    alternatives: int = 0  # to give with each score

    def unscored(self, prompt_length: int) -> int | None:
        """The first position whose logits are still wanted for the scores."""
        if self.scores is None or len(self.scores) >= prompt_length - 1:
            return None
        return len(self.scores)


@dataclass(eq=False, slots=True)
class Sequence:
    """One of a request's `n` answers, from its arrival to its end."""

    tokens: list[int]  # the prompt, then the committed answer
    params: SamplingParams
    max_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0
    plan: AdapterPlan = field(default_factory=AdapterPlan)
    media: tuple[MediaItem, ...] = ()
    scope: Scope = field(default_factory=Scope)
    boundaries: tuple[int, ...] = ()  # besides the ends of media, where a match on another tenant's KV may end
    constraint: "AnyConstraint | None" = None
    report: Report = field(default_factory=Report)
    pool: Pool | None = None  # if set, it ends with a pooled vector in place of its one token
    priority: int = 0  # among its tenant's sequences; the lowest goes first

    id: int = field(default_factory=_ids.__next__)
    weights: Mapping[str, Packed] = field(default_factory=dict)  # of its adapters, on the host
    holds_adapters: bool = False  # on the device, which it may do while it still waits
    cached_tokens: int | None = None  # at its first admission
    blocked_since: int | None = None  # the step since which it has found no room for its adapters
    held: bool = False  # its reader has fallen behind, so it is not to run
    finish: Finish | None = None
    prompt_length: int = field(init=False)
    max_length: int = field(init=False)
    prefix_keys: PrefixKeys = field(init=False, repr=False)
    state: RunningState = field(init=False, repr=False)  # set only while it is among the running

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + self.max_tokens
        self.prefix_keys = PrefixKeys(self.tokens, self.plan, self.media, self.scope, self.boundaries)

    def fork(self, seed: int) -> "Sequence":
        """Returns another answer to the prompt of a sequence that has not run. The prompt is not hashed again."""
        fork = copy.copy(self)
        fork.id = next(_ids)
        fork.seed = seed
        fork.tokens = list(self.tokens)
        fork.report = Report()
        fork.prefix_keys = self.prefix_keys.fork()
        return fork

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def samples_in_flight(self) -> int:
        return self.state.length - len(self.tokens)

    def append(self, token: int) -> None:
        """Adds a sampled token to the answer, which that may end."""
        self.tokens.append(token)
        if token in self.stop_tokens:
            self.finish = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish = "length"

    def next_length(self) -> int | None:
        """The length of a running sequence with its samples in flight, or None if it can take no step now."""
        length = self.state.length
        if self.finish or self.state.drafts_in_flight or length >= self.max_length:
            return None
        return length

    def first_wanted_row(self) -> int | None:
        """The first position that must be computed even if its KV is cached, if that is not just the last one."""
        if self.pool and self.pool.first < self.prompt_length - 1:
            return self.pool.first
        return self.report.unscored(self.prompt_length)

    def cache_keys(self) -> list[int]:
        """The radix tree's key for each token of a running sequence."""
        keys = self.state.keys
        keys += self.tokens[len(keys) :]
        return keys

    def block_around(self, position: int) -> range | None:
        """The bidirectional tokens, if any, that a chunk ending before `position` would split."""
        if self.pool and self.pool.bidirectional and 0 < position < self.prompt_length:
            return range(self.prompt_length)
        for item in self.media:
            for block in item.positions.blocks:
                if block.start < position < block.stop:
                    return block
        return None

    def rope_offset_at(self, position: int) -> int:
        """A running sequence's row in the RoPE table less its position. With M-RoPE, an image takes fewer rows."""
        shift = sum(item.positions.shift_before(position) for item in self.media)
        return self.state.rope_offset - shift
