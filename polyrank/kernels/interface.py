"""The kernels' arguments: constants, weights, and the tables that say which rows have which pages and adapters."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

PAGE_TOKENS = 16  # tokens in a KV page
NO_WINDOW = 1 << 30  # the window of full attention
MAX_STACK = 4  # adapters that may act on one row
ROW_ALIGN = 16  # rows in the adapter pool are zero-padded to a multiple of this many values
GROUP_ALIGN = 32  # the inputs that share a quantised matrix's scale come in multiples of this
# An entry of the adapter table: a rank, then offsets, which are 0 for what the adapter does not have.
ENTRY = ("rank", "a", "b", "bias", "gain", "shift", "row_map", "rows")
# The values in a row map. Any n > 0 stands for the adapter's own row n - 1.
KEPT = 0
REMOVED = -1


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


@dataclass(frozen=True)
class Quantised:
    """A matrix whose value at [o, i] is (codes[o, i] - zeros[o, i // group]) · scales[o, i // group]."""

    codes: Tensor  # [outputs, inputs]: int8, float8_e4m3fn, or uint8 with 4-bit values
    scales: Tensor  # float32 [outputs, ceil(inputs / group)]
    zeros: Tensor | None  # uint8, shaped like `scales`: for 4-bit values, and only for them
    group: int  # a multiple of GROUP_ALIGN, or all the inputs

    def dequantised(self) -> Tensor:
        def spread(groups: Tensor) -> Tensor:
            return groups.repeat_interleave(self.group, dim=1)[:, : self.codes.shape[1]]

        values = self.codes.float() - (0 if self.zeros is None else spread(self.zeros))
        return values * spread(self.scales)

    widened = dequantised  # the released name

    def columns(self, kept: range) -> "Quantised | Tensor":
        """Returns the matrix with only the columns `kept`.

        A cut through a group makes smaller groups with the same scale. If those would be too small, the result is
        dequantised.
        """
        codes = self.codes[:, kept.start : kept.stop]
        if self.scales.shape[1] == 1:
            return Quantised(codes, self.scales, self.zeros, len(kept))
        group = math.gcd(self.group, kept.start)
        if group % GROUP_ALIGN:
            return self.dequantised()[:, kept.start : kept.stop]
        groups = [start // self.group for start in kept[::group]]
        zeros = None if self.zeros is None else self.zeros[:, groups]
        return Quantised(codes, self.scales[:, groups], zeros, group)


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], laid out as the back end that packed it likes."""

    data: Tensor
    outputs: int
    inputs: int
    scales: Tensor | None = None  # these three only if it is quantised
    zeros: Tensor | None = None
    group: int = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.data, self.scales, self.zeros) if tensor is not None)


@dataclass(frozen=True)
class LoraTable:
    """The adapters on the device.

    An adapter is a flat run of rows: `rank` rows of A and `rank` rows of Bᵀ for each target. It is cut into pages of
    `page_size` values, and each page is stored with the start of the next one behind it, so a row that begins in a
    page is contiguous there. The row at offset `o` of the adapter in slot `s` starts at
    `values[pages[s, o // page_size], o % page_size]`. Rows as wide as the vocabulary are the exception: they are
    looked up again for each stretch of columns.

    `bias`, `gain` and `shift` are single rows over a target's outputs. An embedding or a head may have `rows` that
    replace the base's, and a `row_map` with an int32 for each token, in place of values.
    """

    values: Tensor  # [pages, page_size + widest row]
    page_size: int  # a power of two
    pages: Tensor  # int32 [slots, most pages of one adapter]
    entries: Tensor  # int64 [slots, targets, len(ENTRY)]
    scales: Tensor  # float32 [slots, targets]
    max_summed_rank: int  # no stack's ranks add up to more on one target


@dataclass(frozen=True)
class LoraRows:
    """Which adapters act on which rows. Tiles are in order and do not overlap; one with no rows is padding."""

    table: LoraTable
    tiles: Tensor  # int32 [tiles, 2 + MAX_STACK]: first row, rows, then slots (-1 for none)
    scales: Tensor  # float32 [tiles, MAX_STACK]: the request's own factor for each slot
    tile_rows: int  # no tile has more rows


@dataclass(frozen=True)
class PagedRows:
    """Where each row's keys and values go, and what it attends to. A tile is consecutive tokens of one sequence.

    A row sees no later position, except those below its tile's horizon, which is 0 unless the tile is in an image
    whose tokens attend to each other bidirectionally.
    """

    slots: Tensor  # int32 [rows]: page * PAGE_TOKENS + place in the page
    tiles: Tensor  # int32 [tiles, 5]: first row, rows, position of the first row, start of its pages, horizon
    pages: Tensor  # int32: every sequence's pages, one sequence after another
    tile_rows: int  # no tile has more rows
    # The same rows by sequence, as the host knows them: first row, rows, position, start of its pages. Only a step that
    # is not captured and has no horizon gives them.
    spans: Sequence[tuple[int, int, int, int]] = ()


@dataclass(frozen=True)
class Heads:
    """The shape of attention. A `qkv` row holds the query heads, then the key heads, then the value heads."""

    queries: int
    keys: int
    size: int

    @property
    def group(self) -> int:
        return self.queries // self.keys


@dataclass(frozen=True)
class Norm:
    """RMS normalisation over the last dimension: x / sqrt(mean(x²) + eps) * weight."""

    weight: Tensor  # float32: [width], or [rows, width] in all the norms of a call
    eps: float


@dataclass(frozen=True)
class Gate:
    """An MLP's activation: x · sigmoid(linear · x + cubic · x³)."""

    linear: float
    cubic: float


SILU = Gate(1.0, 0.0)
GELU_TANH = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # as 1 + tanh(u) = 2 sigmoid(2u)
