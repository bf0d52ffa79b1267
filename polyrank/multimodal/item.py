"""The record that travels through the engine with each image, video or audio clip of a request."""

import bisect
import enum
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# An item's processor output, split into tiles (crops, frames or windows of audio) that a tower can encode separately,
# so that no step takes long.
Pieces = tuple[Mapping[str, "Tensor"], ...]


class Stage(enum.IntEnum):
    """How far an item has come: processor → INPUTS → tower → FEATURES → projector → EMBEDS."""

    INPUTS = 0
    FEATURES = 1
    EMBEDS = 2


@dataclass(frozen=True)
class Positions:
    """Where an item's embeddings go in the prompt.

    Position `start + i` takes the item's next embedding if `mask[i]` is 1, and otherwise its own token's.

    With a `grid`, each run of embeddings has M-RoPE positions of its own: one grid for each of `times`, all counted
    from the run's start. The token after a run goes on from the highest of them.
    """

    start: int
    mask: bytes
    grid: tuple[int, int] | None = None  # for M-RoPE, the rows and columns of an image's or a frame's tokens
    joint: bool = False  # whether attention is bidirectional within each run of embeddings
    times: tuple[int, ...] = (0,)

    @property
    def stop(self) -> int:
        return self.start + len(self.mask)

    @property
    def last(self) -> int:
        """The last position that takes an embedding."""
        return self.start + self.mask.rindex(1)

    @cached_property
    def embeddings(self) -> int:
        return self.mask.count(1)

    @property
    def shift(self) -> int:
        """How much the item lowers the M-RoPE positions of all later tokens."""
        return self.shift_before(self.stop)

    @property
    def run_shift(self) -> int:
        """How much each run lowers the M-RoPE positions after it. Frames that are far apart in time raise them."""
        if not self.grid:
            return 0
        return len(self.times) * math.prod(self.grid) - max(*self.grid, self.times[-1] + 1)

    def shift_before(self, position: int) -> int:
        """How much the runs that have ended by `position` lower its M-RoPE position."""
        return self.run_shift * bisect.bisect_right(self.grids, position, key=lambda run: run.stop)

    @cached_property
    def grids(self) -> list[range]:
        """The runs of positions that M-RoPE places on the grid."""
        return self._runs() if self.grid else []

    @cached_property
    def blocks(self) -> list[range]:
        """The runs of positions with bidirectional attention, each of which must be computed in one step."""
        return self._runs() if self.joint else []

    def _runs(self) -> list[range]:
        return [range(self.start + run.start(), self.start + run.end()) for run in re.finditer(b"\1+", self.mask)]

    def within(self, start: int, stop: int) -> list[int]:
        """Returns the positions in [start, stop) that take embeddings."""
        return [at for at in range(max(start, self.start), min(stop, self.stop)) if self.mask[at - self.start]]

    def grids_within(self, start: int, stop: int) -> list[range]:
        """Returns those of `grids` that overlap [start, stop)."""
        return [run for run in self.grids if run.start < stop and start < run.stop]

    def count_before(self, position: int) -> int:
        return self.mask.count(1, 0, max(0, position - self.start))


@dataclass(frozen=True)
class MediaData:
    """An item's tensors: its tiles (`pieces`) if the tower is yet to run, or else the `values` its sender computed."""

    stage: Stage
    feature_shape: tuple[int, ...]  # of the tower's outputs for all the tiles, joined on the first dimension
    pieces: Pieces = ()
    values: "Tensor | None" = None
    geometry: tuple[int, ...] = ()  # whatever the family's projector needs to lay the features out
    by_tile: bool = False  # whether the tiles are all of one size, and the projector can take any of them alone

    @property
    def feature_size(self) -> int:
        return math.prod(self.feature_shape)

    @property
    def nbytes(self) -> int:
        inputs = sum(tensor.nbytes for tile in self.pieces for tensor in tile.values())
        return inputs + (0 if self.values is None else self.values.nbytes)


@dataclass(frozen=True)
class MediaItem:
    modality: str
    digest: bytes  # of the content and the processor's settings
    positions: Positions
    data: MediaData
    variant: str = ""  # which projector it takes, where the modality has several
    shares: str = ""  # the modality whose tower and projector it goes through, if not its own

    @property
    def encoder(self) -> str:
        """The modality under whose name its tower and projector are known."""
        return self.shares or self.modality
