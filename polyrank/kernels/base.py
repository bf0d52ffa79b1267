"""The interface of a back end. Kernels write into buffers that the caller owns and never wait for the device.

Everything that varies between two steps of one size reaches a kernel through a tensor, never through a Python value.
That is what lets a step be captured once and replayed with other requests and other adapters.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from polyrank.kernels import sampling, torch_ops
from polyrank.kernels.interface import PAGE_TOKENS, Gate, Heads, LoraRows, LoraTable, Norm, PagedRows, Quantised, Weight


class Kernels:
    """A kernel back end. Each kernel has a default body in torch, so a model works before its kernels are tuned.

    A back end that changes the layout in `pack` or `kv_page_shape` must replace the kernels that read it.

    Weights, adapters and KV are held in `dtype`, activations and biases in `activation_dtype`. Sums are float32.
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
        """Allocate uninitialised memory for something large and long-lived."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, weight: Tensor) -> Weight:
        return Weight(weight.to(self.device, self.dtype, copy=True), *weight.shape)

    def pack_quantised(self, weight: Quantised) -> Weight:
        """Lays out a quantised matrix, which only `linear` can read."""
        zeros = None if weight.zeros is None else weight.zeros.to(self.device, copy=True)
        codes = weight.codes.to(self.device, copy=True)
        scales = weight.scales.to(self.device, copy=True)
        outputs, inputs = codes.shape
        return Weight(data=codes, outputs=outputs, inputs=inputs, scales=scales, zeros=zeros, group=weight.group)

    def kv_page_shape(self, heads: Heads) -> tuple[int, ...]:
        """The shape of one layer's KV page. Only `rotate_and_store` and `attention` look inside it."""
        return heads.keys, 2, PAGE_TOKENS, heads.size

    def lora_tile_rows(self, longest_run: int) -> int:
        """The tile height to use when at most `longest_run` consecutive rows share their adapters."""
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
        """Record a function like `run`'s, to be replayed on the same buffers. Recording may run it."""
        return calls

    def graph_break(self, operation: Callable[[], None]) -> None:
        """Run torch operations or a collective within `run` or `capture`, after the calls so far and before the next.

        A replay runs it again. A CUDA graph holds it whole, so there it must not read a tensor's values on the host.
        """
        operation()

    def embed(self, out: Tensor, weight: Weight, ids: Tensor, scale: float = 1.0) -> None:
        """out[i] = scale · weight[ids[i]], in float32."""
        self.graph_break(partial(torch_ops.embed, out, weight, ids, scale))

    def gather(self, out: Tensor, source: Tensor, index: Tensor) -> None:
        """out[i] = source[index[i]]."""
        self.graph_break(partial(torch_ops.gather, out, source, index))

    def linear(self, out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None) -> None:
        """out = x Wᵀ + bias."""
        self.graph_break(partial(torch_ops.linear, out, x, weight, bias))

    def lora(self, out: Tensor, x: Tensor | None, rows: LoraRows, first_target: int, widths: Sequence[int]) -> None:
        """SGMV. For each adapter of a tile's stack in turn: out = (1 + gain) (out + scale (x Aᵀ Bᵀ + bias)) + shift.

        `out` is cut into up to three column slices of the given widths; slice i belongs to target `first_target + i`.
        Targets that never have a rank need no `x`; `out` is then float32.
        """
        self.graph_break(partial(torch_ops.lora, out, x, rows, first_target, widths))

    def adapted_linear(
        self,
        out: Tensor,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        rows: LoraRows,
        first_target: int,
        widths: Sequence[int],
    ) -> None:
        """`linear` and then `lora`, which a back end may fuse or overlap."""
        self.linear(out, x, weight, bias)
        self.lora(out, x, rows, first_target, widths)

    def adapt_embedding(
        self, out: Tensor, ids: Tensor, rows: LoraRows, target: int, vocabulary: int, scale: float
    ) -> None:
        """Adapt `embed`'s output: put in an adapter's own rows, then `lora` with a one-hot x and no bias or shift."""
        self.graph_break(partial(torch_ops.adapt_embedding, out, ids, rows, target, vocabulary, scale))

    def adapt_head(self, out: Tensor, x: Tensor, rows: LoraRows, target: int) -> None:
        """Adapt the head's output: a column becomes x · an adapter's own row for it, or -inf if it is removed."""
        self.graph_break(partial(torch_ops.adapt_head, out, x, rows, target))

    def scale_logits(self, logits: Tensor, scale: float, soft_cap: float) -> None:
        """logits *= scale, and then with a `soft_cap`, logits = soft_cap · tanh(logits / soft_cap). -inf stays."""
        self.graph_break(partial(torch_ops.scale_logits, logits, scale, soft_cap))

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, norm: Norm, delta_norm: Norm | None = None
    ) -> None:
        """residual += delta_norm(delta); out = norm(residual)."""
        self.graph_break(partial(torch_ops.add_norm, out, residual, delta, norm, delta_norm))

    def gate(self, out: Tensor, gate_up: Tensor, gate: Gate) -> None:
        """out = gate(the first half of a row) · its second half."""
        self.graph_break(partial(torch_ops.gate, out, gate_up, gate))

    def rotate_and_store(
        self, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, rotation: Tensor, norms: Sequence[Norm]
    ) -> None:
        """Rotate the queries in place; write the rotated keys and the values to their slots.

        `rotation` is [rows, 2h]: h cosines, then h sines. Dimension i of a head pairs with i + h; those from 2h on do
        not rotate. `norms` is empty, or holds the per-head norms for queries and for keys, which come first.
        """
        self.graph_break(partial(torch_ops.rotate_and_store, qkv, cache, rows, heads, rotation, norms))

    def attention(
        self, out: Tensor, qkv: Tensor, cache: Tensor, rows: PagedRows, heads: Heads, window: int, soft_cap: float = 0.0
    ) -> None:
        """softmax(q Kᵀ / sqrt(size)) V over the cache. A row sees back `window` positions, itself included.

        With a `soft_cap`, each score s becomes soft_cap · tanh(s / soft_cap) first. Slots past the end of a sequence,
        and pages that lie wholly behind a tile's window, may hold anything, NaN included.
        """
        self.graph_break(partial(torch_ops.attention, out, qkv, cache, rows, heads, window, soft_cap))

    def sample(self, tokens: Tensor, logits: Tensor, inputs: sampling.SamplingInputs) -> None:
        """Sample an int32 token for each row of float32 logits, or -1 if the row has a NaN or no finite peak.

        A row with a temperature is left holding the weights that it was sampled by.
        """
        sampling.sample(tokens, logits, inputs)
