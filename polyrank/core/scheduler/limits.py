"""The sizes that the scheduler works within, and the totals that it counts."""

from dataclasses import dataclass, field

from polyrank.core.kv_cache.groups import FULL_ATTENTION_ONLY, CacheGroup
from polyrank.core.scheduler.ngram_proposer import SpeculativeConfig
from polyrank.fairness import Hits


@dataclass(frozen=True)
class TokenCost:
    """The multiplications that one prompt token takes."""

    matmuls: int = 1
    attention: int = 0  # for each earlier token, in the layers that attend to all of them
    head: int = 0  # if its logits are wanted

    def in_plain_tokens(self, position: int, scored: bool) -> int:
        """How many tokens at the start of a prompt take as long, rounded down."""
        return 1 + (position * self.attention + scored * self.head) // self.matmuls


@dataclass(frozen=True)
class SchedulerLimits:
    """What the memory plan has decided. Every rank has pools of these sizes."""

    sequences: int  # batch slots
    step_tokens: int  # the token budget of a step; at least `sequences`
    step_tiles: int  # tiles of media that the towers encode in a step
    kv_pages: int
    page_tokens: int
    adapter_slots: int
    adapter_pages: int
    encoder_rows: int  # media embeddings that the encoder cache holds
    feature_values: int  # values of tower features that it holds
    longest_block: int = 0  # of bidirectional tokens, which no chunk may split; one a step may exceed `step_tokens`
    prefix_caching: bool = True
    rope_switch: int | None = None  # the length beyond which LongRoPE rotates by other frequencies
    adapter_rank: int = 0  # the highest
    step_load_pages: int = 0  # adapter pages that a step waits for; more are copied in the background
    speculation: SpeculativeConfig | None = None
    stages: int = 1  # of a pipeline, each of which works on another step
    cache_groups: tuple[CacheGroup, ...] = FULL_ATTENTION_ONLY
    snapshot_pages: int = 0  # that a snapshot of one sequence's recurrent state takes; 0 without recurrent layers
    token_cost: TokenCost = TokenCost()

    @property
    def max_chunk(self) -> int:
        """The most tokens in one step."""
        return self.step_tokens + self.longest_block

    @property
    def kv_columns(self) -> int:
        """The pages that hold all layers' KV for `page_tokens` tokens."""
        return sum(group.columns for group in self.cache_groups)

    def rope_offset(self, length: int) -> int:
        """The row of the RoPE table for position 0 of a sequence of this length."""
        if self.rope_switch and length > self.rope_switch:
            return self.rope_switch
        return 0


@dataclass
class Counts:
    """Totals since the engine started."""

    preemptions: int = 0
    adapter_loads: int = 0
    adapter_evictions: int = 0
    encoder_runs: int = 0
    projector_runs: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    guessed_tokens: int = 0  # draft tokens
    accepted_guesses: int = 0  # draft tokens that were accepted
    kv: Hits = field(default_factory=Hits)  # in tokens
    embeddings: Hits = field(default_factory=Hits)
    features: Hits = field(default_factory=Hits)
    failed_steps: int = 0  # each emptied the caches, and its sequences were tried again one at a time
