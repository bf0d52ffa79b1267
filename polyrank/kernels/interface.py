"""What a back end provides. Kernels write into buffers that the caller owns and never wait for the device.

Everything that varies between two steps of one size reaches a kernel through a tensor, never through a Python value.
That is what lets a step be captured once and replayed with other requests and other adapters.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from polyrank.kernels import sampling

PAGE_TOKENS = 16  # tokens in a KV page
MAX_STACK = 4  # adapters that may act on one row
ROW_ALIGN = 16  # rows in the adapter pool are zero-padded to a multiple of this many values
GROUP_ALIGN = 32  # of the inputs that share a quantised matrix's scale
# An entry of the adapter table: a rank, then offsets, which are 0 for what the adapter does not have.
ENTRY = ("rank", "a", "b", "bias", "gain", "shift", "row_map", "rows")
KEPT, REMOVED = 0, -1  # in a row map; n > 0 is the adapter's own row n - 1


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

        return (self.codes.float() - (0 if self.zeros is None else spread(self.zeros))) * spread(self.scales)

    widened = dequantised  # the released name

    def columns(self, kept: range) -> "Quantised | Tensor":
        """A cut through a group makes smaller groups with the same scale, or if they would be too small, values."""
        codes = self.codes[:, kept.start : kept.stop]
        if self.scales.shape[1] == 1:
            return Quantised(codes, self.scales, self.zeros, len(kept))
        if (group := math.gcd(self.group, kept.start)) % GROUP_ALIGN:
            return self.dequantised()[:, kept.start : kept.stop]
        groups = [start // self.group for start in kept[::group]]
        return Quantised(codes, self.scales[:, groups], None if self.zeros is None else self.zeros[:, groups], group)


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
        return sum(each.nbytes for each in (self.data, self.scales, self.zeros) if each is not None)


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

    A row sees no later position, except those below its tile's horizon, which is 0 unless the tile is in a picture
    whose tokens attend to each other both ways.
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


class Kernels(ABC):
    """Weights, adapters and KV are held in `dtype`, activations and biases in `activation_dtype`. Sums are float32.

    The residual stream, norm weights and rotation rows are always float32. All tensors are contiguous.
    """

    name: str
    needs_warm_up = False  # compiling and capturing take too long to be left to the first requests
    times_itself = False  # each call leaves a span in a trace
    attends_for_towers = False  # its attention is faster than torch's own

    def __init__(self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = activation_dtype

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Uninitialised memory for something large and long-lived."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, weight: Tensor) -> Weight:
        return Weight(weight.to(self.device, self.dtype, copy=True), *weight.shape)

    def pack_quantised(self, weight: Quantised) -> Weight:
        """For `linear`, not for `embed`."""
        zeros = None if weight.zeros is None else weight.zeros.to(self.device, copy=True)
        codes, scales = (each.to(self.device, copy=True) for each in (weight.codes, weight.scales))
        return Weight(codes, codes.shape[0], codes.shape[1], scales, zeros, weight.group)

    def kv_page_shape(self, heads: Heads) -> tuple[int, ...]:
        """The shape of one layer's KV page. Only `rotate_and_store` and `attention` look inside it."""
        return heads.keys, 2, PAGE_TOKENS, heads.size

    def lora_tile_rows(self, longest_run: int) -> int:
        """The tile height to use when at most `longest_run` rows in a row share their adapters."""
        return longest_run

    def lora_scratch_bytes(self, rows: int, max_summed_rank: int) -> int:
        """The working memory of `lora` on this many rows."""
        return 0

    def attention_tile_rows(self, heads: Heads) -> int:
        """The tile height to use for prefill."""
        return 256

    def bucket(self, rows: int) -> int:
        """The size at which a decode step of `rows` rows is captured."""
        return rows

    def warm_up_linear(
        self, weight: Weight, bias: Tensor | None, table: LoraTable, first_target: int, widths: Sequence[int]
    ) -> None:
        """Compile whatever `adapted_linear` needs for this layer, on any number of rows."""
        return

    def run(self, calls: Callable[[], None]) -> None:
        """Run a function that does nothing but call these kernels."""
        calls()

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Record such a function, to be replayed on the same buffers. Recording may run it."""
        return calls

    def graph_break(self, collective: Callable[[], None]) -> None:
        """Within such a function: communicate with other ranks, after the calls so far and before the next."""
        collective()

    @abstractmethod
    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        """out[i] = scale · weight[ids[i]], in float32."""

    @abstractmethod
    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        """out[i] = source[index[i]]."""

    @abstractmethod
    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        """out = x Wᵀ + bias."""

    @abstractmethod
    def lora(self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        """SGMV. For each adapter of a tile's stack in turn: out = (1 + gain) (out + scale (x Aᵀ Bᵀ + bias)) + shift.

        `out` is cut into up to three column slices of the given widths; slice i belongs to target `first_target + i`.
        Targets that never have a rank need no `x`; `out` is then float32.
        """

    def adapted_linear(
        self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None, rows: LoraRows, first_target: int,
        widths: Sequence[int],
    ) -> None:  # fmt: skip
        """`linear` and then `lora`, which a back end may fuse or overlap."""
        self.linear(out, x, weight, bias)
        self.lora(out, x, rows, first_target, widths)

    @abstractmethod
    def adapt_embedding(
        self, out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float
    ) -> None:
        """After `embed`: an adapter's own rows, then `lora` with a one-hot x and no bias or shift."""

    @abstractmethod
    def adapt_head(self, out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
        """After `linear`: a column becomes x · an adapter's own row for it, or -inf if the adapter removes it."""

    @abstractmethod
    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm, delta_norm: Norm | None = None
    ) -> None:
        """residual += delta_norm(delta); out = norm(residual)."""

    @abstractmethod
    def gate(self, out: Tensor, gate_up: Tensor, gate: Gate) -> None:
        """out = gate(the first half of a row) · its second half."""

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, rotation: Tensor, norms: Sequence[Norm]
    ) -> None:
        """Rotate the queries in place; write the rotated keys and the values to their slots.

        `rotation` is [rows, 2h]: h cosines, then h sines. Dimension i of a head pairs with i + h; those from 2h on do
        not rotate. `norms` is empty, or holds the per-head norms for queries and for keys, which come first.
        """

    @abstractmethod
    def attention(self, out: Tensor, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, window: int) -> None:
        """softmax(q Kᵀ / sqrt(size)) V over the cache. A row sees back `window` positions, itself included.

        Slots past the end of a sequence may hold anything, NaN included.
        """

    def sample(self, tokens: Tensor, logits: Tensor, draws: sampling.SamplingInputs) -> None:
        """An int32 token for each row of float32 logits, or -1 if the row has a NaN or no finite peak.

        A row with a temperature is left holding the weights that it was drawn by.
        """
        sampling.sample(tokens, logits, draws)
