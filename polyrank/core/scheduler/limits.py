"""The sizes that a scheduler works within, and its totals."""

from dataclasses import dataclass, field

from polyrank.core.scheduler.ngram_proposer import SpeculativeConfig
from polyrank.fairness import Hits


@dataclass(frozen=True)
class SchedulerLimits:
    sequences: int
    step_tokens: int  # at least `sequences`
    step_tiles: int  # of media, through the encoders
    kv_pages: int
    page_tokens: int
    adapter_slots: int
    adapter_pages: int
    encoder_rows: int
    feature_values: int
    longest_block: int = 0  # of tokens that no chunk may part; one of them in a step may overdraw `step_tokens`
    prefix_caching: bool = True
    rope_switch: int | None = None  # see `Rope`
    adapter_rank: int = 0  # the highest
    step_load_pages: int = 0  # of adapters that a step waits for; more are copied in the background
    speculation: SpeculativeConfig | None = None
    stages: int = 1  # of a pipeline, each of which works on another step


@dataclass
class Counts:
    preemptions: int = 0
    adapter_loads: int = 0
    adapter_evictions: int = 0
    encoder_runs: int = 0
    projector_runs: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    guessed_tokens: int = 0
    accepted_guesses: int = 0
    kv: Hits = field(default_factory=Hits)  # in tokens
    embeddings: Hits = field(default_factory=Hits)
    features: Hits = field(default_factory=Hits)
    failed_steps: int = 0  # each emptied the caches, and its sequences were tried again one at a time
