"""KV cache groups: how layers that keep different spans of tokens share one pool of pages.

The pool is [depth, pages, page], so a page holds the KV of `depth` layers for `page_tokens` tokens. A group of more
layers than that takes several pages for the same tokens, which are its columns in a block table. Gemma 3 4B has 5
full-attention layers and 29 sliding-window ones: the depth is 5, and its two groups have 1 column and 6.

Where layers differ in the size of their KV, as in Gemma 4, the depth counts the largest, and smaller ones lie side by
side in the room of one.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

NULL_PAGE = 0  # belongs to no sequence; padding rows write to it

_MOST_PADDING = 0.1  # layers that the pages have room for but the model lacks, as a share of the model's


@dataclass(frozen=True)
class CacheGroup:
    """The layers that have the same window. None is full attention."""

    window: int | None = None
    columns: int = 1

    def first_position(self, position: int) -> int:
        """The oldest position that the token at `position` attends to."""
        if self.window is None:
            return 0
        return max(0, position + 1 - self.window)

    def most_entries(self, length: int, max_chunk: int, page_tokens: int) -> int:
        """The most rows of a block table that it holds at once, for a sequence of `length` tokens."""
        whole = _ceil_div(length, page_tokens)
        if self.window is None:
            return whole
        return min(whole, _ceil_div(self.window + max_chunk, page_tokens) + 1)  # the window may start within a page


FULL_ATTENTION_ONLY = (CacheGroup(),)


class LayerPlace(NamedTuple):
    """Where a layer's KV is: its index along the pool's depth, and its column in the block tables."""

    depth: int
    column: int
    offset: int = 0  # of a smaller layer, within the room of the largest


def _ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def plan_groups(windows: Sequence[int | None], max_length: int, sizes: Sequence[int] = ()) -> tuple[CacheGroup, ...]:
    """Groups a whole model's layers, given the window of each. A window that no sequence outgrows counts as none.

    It takes the greatest depth, and so the fewest columns, that pads little and never pads the full-attention layers.
    `sizes` are those of the layers' KV, if they differ.
    """
    sizes = sizes or [1] * len(windows)
    shares: dict[int | None, float] = {}
    for window, size in zip(windows, sizes, strict=True):
        group_window = window if window is not None and window < max_length else None
        shares[group_window] = shares.get(group_window, 0) + 1 / (max(sizes) // size)
    counts = Counter({window: math.ceil(round(share, 6)) for window, share in shares.items()})
    for depth in range(max(counts.values()), 0, -1):
        groups = tuple(CacheGroup(window, _ceil_div(count, depth)) for window, count in counts.items())
        padding = depth * sum(group.columns for group in groups) - counts.total()
        if counts[None] % depth == 0 and padding <= _MOST_PADDING * counts.total():
            break
    return groups


def place_layers(
    groups: Sequence[CacheGroup], windows: Sequence[int | None], sizes: Sequence[int] = ()
) -> list[LayerPlace]:
    """Places one rank's layers. A pipeline stage has fewer layers than the model, so its pool is less deep."""
    sizes = sizes or [1] * len(windows)
    first_columns: dict[int | None, int] = {}
    columns: dict[int | None, int] = {}
    for group in groups:
        first_columns[group.window] = sum(columns.values())
        columns[group.window] = group.columns
    filled: dict[int | None, list[int]] = {window: [] for window in columns}  # of each room that a group has opened
    places = []
    for window, size in zip(windows, sizes, strict=True):
        group_window = window if window in columns else None
        rooms = filled[group_window]
        room = next((room for room, used in enumerate(rooms) if used + size <= max(sizes)), len(rooms))
        if room == len(rooms):
            rooms.append(0)
        depth, column = divmod(room, columns[group_window])
        places.append(LayerPlace(depth, first_columns[group_window] + column, offset=rooms[room]))
        rooms[room] += size
    return places


def peak_pages(groups: Sequence[CacheGroup], length: int, max_chunk: int, page_tokens: int) -> int:
    """The most pages that a sequence of `length` tokens needs at once, if it computes up to `max_chunk` in a step."""
    return sum(group.columns * group.most_entries(length, max_chunk, page_tokens) for group in groups)
