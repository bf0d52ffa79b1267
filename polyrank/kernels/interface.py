"""The kernels' arguments: constants, weights, and the tables that say which rows have which pages and adapters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PAGE_TOKENS = 16  # tokens in a KV page
NO_WINDOW = 1 << 30  # the window of full attention
MAX_STACK = 4  # adapters that may act on one row
ROW_ALIGN = 16  # rows in the adapter pool are zero-padded to a multiple of this many values
GROUP_ALIGN = 32  # the inputs that share a quantised matrix's scale come in multiples of this
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0  # its largest value; it has no infinity
# An entry of the adapter table: a rank, then offsets, which are 0 for what the adapter does not have.
ENTRY = ("rank", "a", "b", "bias", "gain", "shift", "row_map", "rows")
# The entry of a target that is a projection of all of a layer's experts. Expert e has its rows of A at
# a + e · a_stride, and likewise those of B. A stride of 0 means that the experts share that factor.
EXPERT_ENTRY = ("rank", "a", "b", "a_stride", "b_stride")
# A layer's experts are these consecutive targets. The first has one A for gate and up; the next two have one each.
EXPERT_TARGETS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
EXPERT_ALIGN = 32  # in a stack of experts' matrices, each one's outputs are padded to a multiple of this
# The values in a row map. Any n > 0 stands for the adapter's own row n - 1.
KEPT = 0
REMOVED = -1


def ceil_div(value: int, unit: int) -> int:
    return -(-value // unit)


def power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


def _e2m1_values(codes: Tensor) -> Tensor:
    """A code is a sign bit, and below it the index of the magnitude among 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    index = (codes & 7).float()
    magnitude = torch.where(index <= 4, index / 2, torch.where(index <= 6, index - 2, 6))
    return torch.where(codes >= 8, -magnitude, magnitude)


@dataclass(frozen=True)
class Quantised:
    """A matrix whose value at [o, i] is (codes[o, i] - zeros[o, i // group]) · scales[o, i // group].

    MXFP4 is told by its uint8 `scales`, which stand for 2^(scale - 127). Its codes are 4-bit floats, with no zeros.
    A layer's experts are one `Quantised`, with a first dimension for the expert in every tensor.
    """

    codes: Tensor  # [outputs, inputs]: int8, float8_e4m3fn, or uint8 with 4-bit values
    scales: Tensor  # float32 [outputs, ceil(inputs / group)]
    zeros: Tensor | None  # uint8, shaped like `scales`: for 4-bit integers, and only for them
    group: int  # a multiple of GROUP_ALIGN, or all the inputs

    def dequantised(self) -> Tensor:
        def spread(groups: Tensor) -> Tensor:
            return groups.repeat_interleave(self.group, dim=-1)[..., : self.codes.shape[-1]]

        if not self.scales.is_floating_point():
            powers = (self.scales.int() << 23).view(torch.float32)  # on a GPU, exp2 would be compiled at first use
            return _e2m1_values(self.codes) * spread(powers)
        values = self.codes.float() - (0 if self.zeros is None else spread(self.zeros))
        return values * spread(self.scales)

    widened = dequantised  # the released name

    def by_outputs(self, change: Callable[[Tensor], Tensor]) -> "Quantised":
        """Applies a function that selects, pads or stacks outputs, and leaves the last dimension alone."""
        codes = change(self.codes.view(torch.uint8)).view(self.codes.dtype)  # torch has few operations for FP8
        return Quantised(codes, change(self.scales), None if self.zeros is None else change(self.zeros), self.group)

    def columns(self, kept: range) -> "Quantised | Tensor":
        """Returns the matrix with only the columns `kept`.

        A cut through a group makes smaller groups with the same scale. If those would be too small, the result is
        dequantised.
        """
        codes = self.codes[..., kept.start : kept.stop]
        if self.scales.shape[-1] == 1:
            return Quantised(codes, self.scales, self.zeros, len(kept))
        group = math.gcd(self.group, kept.start)
        if group % GROUP_ALIGN:
            return self.dequantised()[..., kept.start : kept.stop]
        groups = [start // self.group for start in kept[::group]]
        zeros = None if self.zeros is None else self.zeros[..., groups]
        return Quantised(codes, self.scales[..., groups], zeros, group)


@dataclass(frozen=True)
class Weight:
    """A matrix [outputs, inputs], laid out as the back end that packed it likes."""

    data: Tensor
    outputs: int
    inputs: int
    scales: Tensor | None = None  # these three only if it is quantised
    zeros: Tensor | None = None
    group: int = 0
    w8a8: bool = False  # it is multiplied with quantised activations, as kernels/w8a8.py defines

    @property
    def is_mxfp4(self) -> bool:
        return self.scales is not None and not self.scales.is_floating_point()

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
    """Which adapters act on which rows. Tiles are in order and do not overlap. Padding has no rows, and is last."""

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
    pages: Tensor  # int32: every sequence's pages, each sequence's consecutive
    tile_rows: int  # no tile has more rows
    # The same rows by sequence, as the host knows them: first row, rows, position, start of its pages. Only a step that
    # is not captured and has no horizon gives them.
    spans: Sequence[tuple[int, int, int, int]] = ()
    single_row_tiles: int = 0  # a hint, given only without `spans`: this many of the first tiles have at most one row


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
    """How a gate g scales a value v: g · sigmoid(linear · g + cubic · g³) · (v + offset).

    First, g is capped at `limit`, and v at plus and minus `limit`. A `plain_sigmoid` leaves out the first factor.
    """

    linear: float
    cubic: float
    limit: float = math.inf
    offset: float = 0.0
    plain_sigmoid: bool = False


SILU = Gate(1.0, 0.0)
GELU_TANH = Gate(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # as 1 + tanh(u) = 2 sigmoid(2u)
SIGMOID = Gate(1.0, 0.0, plain_sigmoid=True)


@dataclass(frozen=True)
class ExpertMatrices:
    """One projection of all of a layer's experts."""

    weight: Weight  # [experts · stride, inputs]
    bias: Tensor | None  # [experts, outputs]
    outputs: int  # of one expert

    @property
    def stride(self) -> int:
        """The rows of `weight` from one expert's first to the next one's."""
        return round_up(self.outputs, EXPERT_ALIGN)


@dataclass(frozen=True)
class ExpertsLayer:
    """Gated MLPs of one shape. The first half of `gate_up`'s outputs is the gate."""

    count: int
    gate_up: ExpertMatrices
    down: ExpertMatrices
    activation: Gate
    first_target: int  # of `EXPERT_TARGETS`


@dataclass(frozen=True)
class RecurrentRows:
    """Which rows continue which batch slot's state. A span is all of one sequence's rows; one with none is padding."""

    spans: Tensor  # int32 [spans, 4]: first row, rows, batch slot, position. At position 0 the state counts as zeros
    decoding: bool  # a hint that spans are short; a kernel must be right for any


@dataclass(frozen=True)
class Convolution:
    """A causal depthwise convolution. The last tap multiplies the row itself."""

    weight: Tensor  # float32 [taps, channels]
    bias: Tensor | None  # float32 [channels]
    gated: bool

    @property
    def state_size(self) -> int:
        taps, channels = self.weight.shape
        return (taps - 1) * channels


@dataclass(frozen=True)
class DeltaRule:
    """The shape and the parameters of the gated delta rule. Each key head serves neighbouring value heads."""

    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    decay_rates: Tensor  # float32 [value heads], negative
    decay_bias: Tensor  # float32 [value heads]

    @property
    def state_size(self) -> int:
        return self.value_heads * self.key_size * self.value_size
