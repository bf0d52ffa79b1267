"""The plain data that passes between the scheduler and a runner. All but a grammar's state can be pickled."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from polyrank.core.request import SamplingParams
from polyrank.lora.memory.slots import Load, Stack
from polyrank.multimodal.item import Pieces, Positions

if TYPE_CHECKING:
    from torch import Tensor

    from polyrank.structure.constraint import Constraint

LAST_SAMPLED = -1  # in place of a token that an uncommitted step samples: the runner has it, at the sequence's seat


class Token(NamedTuple):
    """By default, log-probabilities are the model's own, before temperature, bias and penalties."""

    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class Sample:
    """An order to sample after a chunk's last token."""

    params: SamplingParams
    seed: int
    index: int  # of the token in the answer; with `seed`, all that the random number depends on
    banned: Sequence[int]
    history: tuple[Sequence[int], Sequence[int]] | None  # prompt and answer, for penalties, when the seat is new
    guessed: Sequence[int] = ()  # the guesses that it follows, which penalties count too
    constraint: "Constraint | None" = None


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. A guess at its next token is a chunk of its own, behind the one before."""

    sequence: int
    batch_slot: int  # the sequence's row in the runner's state
    start: int
    tokens: Sequence[int]
    pages: "array[int]"  # of the whole sequence so far
    rope_offset: int  # a token's row in the RoPE table less its position, after the media that end before the chunk
    stack: Stack
    media: Sequence[tuple[bytes, Positions]]  # the embeddings that these tokens need
    draw: Sample | None
    extras: bool = False  # an adapter of the stack acts on the embedding, the head or a norm
    scored: Sequence[int] = ()  # the tokens that follow its first ones, where their log-probabilities are wanted
    alternatives: int = 0  # to report with each of those

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class Drop:
    """Forget these features or embeddings."""

    key: bytes


@dataclass(frozen=True, slots=True)
class Encode:
    """Take these pieces through the tower, and append the result to the features `key`."""

    key: bytes
    modality: str
    pieces: Pieces
    first: bool  # of their item
    stack: Stack


@dataclass(frozen=True, slots=True)
class Project:
    """Make the embeddings `key`."""

    key: bytes
    modality: str
    features: "bytes | Tensor"  # their key, or a client's own
    geometry: tuple[int, ...]
    variant: str
    stack: Stack


@dataclass(frozen=True, slots=True)
class Supply:
    """Take a client's rows as the embeddings `key`."""

    key: bytes
    modality: str
    rows: "Tensor"


EncoderOp = Drop | Encode | Project | Supply


@dataclass
class SchedulerOutput:
    """A runner carries out steps in order, and the fields of a step in this order; chunks and repeats together."""

    loads: list[Load] = field(default_factory=list)
    media: list[EncoderOp] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # KV pages, source and destination: all at once
    chunks: list[Chunk] = field(default_factory=list)
    # Seats that go on where their last chunk or repeat ended: they compute the token that was drawn then, and draw.
    repeats: list[int] = field(default_factory=list)
    grown: dict[int, "array[int]"] = field(default_factory=dict)  # all the pages of those that have a new one
    sequences: set[int] = field(default_factory=set)  # all that the step does anything for
    guesses: dict[int, list[int]] = field(default_factory=dict)  # by sequence
    known: list[int] = field(default_factory=list)  # in a pipeline, the token of each repeat: its first stage drew none


class Scored(NamedTuple):
    sequence: int


# Tokens for each sequence that drew, one for each draw. They stop at the first whose logits were not finite.
# Also the tokens that each chunk scored.
RunnerOutput = Mapping[int | Scored, Sequence[Token]]
