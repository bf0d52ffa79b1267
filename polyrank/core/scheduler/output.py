"""The plain data that passes between the scheduler and a model runner. All but a grammar's state can be pickled."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from polyrank.core.request import SamplingParams
from polyrank.lora.memory.slots import Load, Stack
from polyrank.multimodal.item import Pieces, Positions

if TYPE_CHECKING:
    from torch import Tensor

    from polyrank.structure.token_filter import AnyConstraint

# Stands for a token that a step in flight is sampling. The runner has it on the device, by the sequence's batch slot.
LAST_SAMPLED = -1

Finish = Literal["stop", "length", "abort", "error", "grammar_error"]

_new_tuple = tuple.__new__  # makes a named tuple in half the time of its constructor


class Token(NamedTuple):
    """A token with its log-probability and its best alternatives, if those were asked for.

    By default, log-probabilities are the model's own, before temperature, bias and penalties.
    """

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()
    rank: int | None = None  # of a prompt's token: one more than the number of likelier tokens


@cache
def only_token(token: int) -> tuple[Token]:
    """A sequence's result that is one token without log-probabilities."""
    return (Token(token),)


@dataclass(slots=True)
class Sample:
    """Asks for a token to be sampled after a chunk's last one."""

    params: SamplingParams
    seed: int
    index: int  # of the token in the answer; with `seed`, all that the random number depends on
    banned: Sequence[int]
    history: tuple[Sequence[int], Sequence[int]] | None  # prompt and answer, for penalties, when the batch slot is new
    drafts: Sequence[int] = ()  # the draft tokens that it follows, which penalties count too
    constraint: "AnyConstraint | None" = None


@dataclass(slots=True)
class Score:
    """Asks for the log-probabilities of the prompt tokens that follow a chunk's first rows."""

    tokens: Sequence[int]
    alternatives: int  # to report with each
    then: Sample | None  # if the chunk ends the prompt


@dataclass(frozen=True, slots=True)
class Pool:
    """Asks for a prompt's hidden states to be reduced to one vector. The chunk that ends the prompt yields it."""

    head: Literal["modules", "classifier", "label_tokens"]  # what follows: see `PoolingSettings`
    modes: Sequence[str]  # such as "mean"; their results are concatenated
    first: int  # the first position whose hidden state counts. No prefix match may go beyond it
    length: int  # of the prompt
    bidirectional: bool = False  # the prompt is one chunk, whose tokens all attend to each other
    token_types: Sequence[int] = ()  # one for each token, or none if all are 0


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence to compute. A draft token is a chunk of its own, behind the one before."""

    sequence: int
    batch_slot: int  # the sequence's row in the runner's state
    start: int
    tokens: Sequence[int]
    pages: "array[int]"  # the sequence's block table
    rope_offset: int  # a token's row in the RoPE table less its position, after the grids that end before the chunk
    stack: Stack
    media: Sequence[tuple[bytes, Positions]]  # the embeddings that these tokens need
    output: Sample | Score | Pool | None  # what the chunk yields besides its KV
    embedding_head_lora: bool = False  # an adapter of the stack acts on the embedding, the head or a norm

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def sample(self) -> Sample | None:
        if isinstance(self.output, Pool):
            return None
        return self.output.then if isinstance(self.output, Score) else self.output


@dataclass(frozen=True, slots=True)
class Drop:
    """Evicts the features or embeddings `key`."""

    key: bytes


@dataclass(frozen=True, slots=True)
class Encode:
    """Runs the tower on some tiles of a media item, and appends the result to the features `key`."""

    key: bytes
    modality: str
    tiles: Pieces
    first: bool  # these are the item's first tiles
    stack: Stack


@dataclass(frozen=True, slots=True)
class Project:
    """Runs the projector, which makes the embeddings `key`, or those of some `tiles` if it can go tile by tile."""

    key: bytes
    modality: str
    features: "bytes | Tensor"  # their key, or a client's own
    geometry: tuple[int, ...]
    variant: str
    stack: Stack
    tiles: range = range(1)
    tile_count: int = 1  # of the whole item, which counts as one tile unless it goes tile by tile


@dataclass(frozen=True, slots=True)
class Supply:
    """Takes a client's rows as the embeddings `key`."""

    key: bytes
    modality: str
    rows: "Tensor"


EncoderOp = Drop | Encode | Project | Supply


class StateCopy(NamedTuple):
    """A batch slot's recurrent state, and the pages of the KV pool that hold a snapshot of it."""

    batch_slot: int
    pages: Sequence[int]


@dataclass
class SchedulerOutput:
    """One step. A runner executes steps in order, and within a step the fields up to `chunks` in their order."""

    loads: list[Load] = field(default_factory=list)
    encoder_ops: list[EncoderOp] = field(default_factory=list)
    saves: list[StateCopy] = field(default_factory=list)
    restores: list[StateCopy] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # KV pages, source and destination: all at once
    chunks: list[Chunk] = field(default_factory=list)
    # For a sequence that is only decoding, the runner gets just its batch slot, and a block table if that has grown.
    decode_slots: "array[int]" = field(default_factory=partial(array, "q"))
    block_tables: dict[int, "array[int]"] = field(default_factory=dict)  # by batch slot
    decode_tokens: list[int] = field(default_factory=list)  # only in a pipeline, whose first stage samples none
    decodes: list[int] = field(default_factory=list)  # the sequences in `decode_slots`
    other_sequences: set[int] = field(default_factory=set)  # that the step does anything for
    batch_slots: "array[int]" = field(default_factory=partial(array, "q"))  # of both kinds
    drafts: dict[int, list[int]] = field(default_factory=dict)  # by sequence
    has_prompts: bool = False  # it computes a part of a prompt, or encodes media

    @property
    def sequences(self) -> set[int]:
        return self.other_sequences.union(self.decodes)


class Scored(NamedTuple):
    """The key of a chunk's scores, or of its pooled vector, in a `RunnerOutput`."""

    sequence: int


# By sequence, a token for each `Sample`, up to the first whose logits were not finite. By `Scored`, the scored tokens,
# or the floats of a pooled vector, which has none if they were not finite.
Results = Mapping[int | Scored, Sequence[Any]]


class RunnerOutput(NamedTuple):
    """The result of a step. A decode that gave one token and nothing else may be two integers; a chunk never is."""

    sequences: Sequence[int]
    tokens: Sequence[int]
    others: Results

    @classmethod
    def repeating(cls, step: SchedulerOutput, token: int) -> "RunnerOutput":
        """What a device would give that samples nothing but this token. It is for stubs and simulations."""
        sampling = [chunk.sequence for chunk in step.chunks if chunk.sample]
        return cls(step.decodes, [token] * len(step.decodes), dict.fromkeys(sampling, only_token(token)))


class EngineOutput(NamedTuple):
    """What a commit tells the front end about one sequence. An error without a finish is the whole engine's."""

    sequence: int
    tokens: Sequence[Token]
    finish: Finish | None
    cached_tokens: int = 0  # sure to be set only in a sequence's first output
    error: str | None = None
    pooled: Sequence[float] = ()


class StepOutputs(NamedTuple):
    """A step's outputs. Most are one more token and nothing else, and are just integers, which also pickle far faster.

    A sequence's first output and its last are always among the `others`.
    """

    sequences: list[int]
    tokens: list[int]
    others: list[EngineOutput]

    def expanded(self) -> list[EngineOutput]:
        defaults = EngineOutput(0, (), None)[2:]
        plain = [
            _new_tuple(EngineOutput, (sequence, only_token(token), *defaults))
            for sequence, token in zip(self.sequences, self.tokens, strict=True)
        ]
        return plain + self.others
