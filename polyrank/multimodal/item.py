"""The one record that travels with each picture or clip of a request."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

# Processor output, cut into pieces that can be encoded apart (an image's tiles), so that no step takes long.
Pieces = tuple[Mapping[str, "Tensor"], ...]


@dataclass(frozen=True)
class Positions:
    """Where an item's embeddings go: position `start + i` takes the next one if `mask[i]`, else its token's own."""

    start: int
    mask: bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.mask)

    def within(self, start: int, stop: int) -> list[int]:
        """The positions in [start, stop) that take embeddings."""
        return [at for at in range(max(start, self.start), min(stop, self.stop)) if self.mask[at - self.start]]

    def count_before(self, position: int) -> int:
        return self.mask.count(1, 0, max(0, position - self.start))


@dataclass(frozen=True)
class MediaItem:
    modality: str
    digest: bytes  # of the content and the processor's settings
    positions: Positions
    data: Pieces
