"""The interface of a back end. Kernels write into buffers that the caller owns and never wait for the device.

Everything that varies between two steps of one size reaches a kernel through a tensor, never through a Python value.
That is what lets a step be captured once and replayed with other requests and other adapters.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels import sampling, torch_experts, torch_ops, torch_recurrent, w8a8
from polyrank.kernels.interface import (
    PAGE_TOKENS,
    Convolution,
    DeltaRule,
    ExpertsLayer,
    Gate,
    Heads,
    LoraRows,
    LoraTable,
    Norm,
    PagedRows,
    Quantised,
    RecurrentRows,
    Weight,
)


class Kernels:
    """A kernel back end. Each kernel has a default body in torch, so a model works before its kernels are tuned.

    A back end that changes the layout in `pack` or `kv_page_shape` must replace the kernels that read it.

    Weights and adapters are held in `dtype`, KV in `kv_dtype`, activations and biases in `activation_dtype`. Sums
    are float32. The residual stream, norm weights and rotation rows are always float32. Tensors are contiguous, but
    for KV pages, recurrent states and the inputs of `gate`, whose first dimension may have a wider stride.
    """

    name: str
    needs_warm_up = False  # compiling and capturing take too long to be left to the first requests
    times_itself = False  # each call leaves a span in a trace
    token_buckets: Sequence[int] = ()  # the sizes at which steps with prompt tokens are captured, if at all
    sampling_bytes_per_logit = 32  # the working memory of `penalise` and `sample`
    attends_for_towers = False  # its attention is faster than torch's own

    def __init__(self, device: torch.device, dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.kv_dtype = dtype
        self.activation_dtype = activation_dtype

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate uninitialised memory for something large and long-lived."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def pack(self, weight: Tensor) -> Weight:
        return Weight(weight.to(self.device, self.dtype, copy=True), *weight.shape)

    def pack_stacked(self, matrices: Sequence[Tensor]) -> Weight:
        """Packs matrices with the same inputs as one, whose outputs are theirs in order."""
        return self.pack(torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0].contiguous())

    def pack_quantised(self, weight: Quantised) -> Weight:
        """Lays out a quantised matrix, which only `linear` and `experts` can read."""
        zeros = None if weight.zeros is None else weight.zeros.to(self.device, copy=True)
        codes = weight.codes.to(self.device, copy=True)
        scales = weight.scales.to(self.device, copy=True)
        outputs, inputs = codes.shape
        return Weight(data=codes, outputs=outputs, inputs=inputs, scales=scales, zeros=zeros, group=weight.group)

    def pack_w8a8(self, weight: Tensor) -> Weight:
        """Quantises a matrix for products with quantised activations. `embed`, `linear` and `experts` can read it."""
        return w8a8.quantised_weight(weight.to(self.device))

    def kv_page_shape(self, heads: Heads) -> tuple[int, ...]:
        """The shape of one layer's KV page. Only `rotate_and_store` and `attention` look inside it."""
        return heads.keys, 2, PAGE_TOKENS, heads.size

    def with_fp8_activations(self, weight: Weight) -> Weight:
        """Lays out a packed matrix as the `Fp8Weight` of kernels/fp8.py, which only `linear` can read."""
        raise ConfigError(f"The {self.name} kernels have no --fp8-activations, which is for GPUs")

    def lora_tile_rows(self, longest_run: int) -> int:
        """The tile height to use when at most `longest_run` consecutive rows share their adapters."""
        return longest_run

    def lora_scratch_bytes(self, rows: int, max_summed_rank: int) -> int:
        """The working memory of `lora` on this many rows."""
        return 0

    def experts_scratch_bytes(self, layer: ExpertsLayer, pairs: int, max_summed_rank: int) -> int:
        """The working memory of `experts` on this many pairs of a row and an expert."""
        return pairs * (2 * layer.gate_up.outputs + layer.down.outputs) * torch.float32.itemsize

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

    def warm_up_experts(self, layer: ExpertsLayer, choices: int, table: LoraTable) -> None:
        """Compile whatever `experts` needs for this layer, on any number of rows, with adapters and without."""
        return

    def run(self, calls: Callable[[], None]) -> None:
        """Run a function that does nothing but call these kernels."""
        calls()

    def capture(self, calls: Callable[[], None]) -> Callable[[], None]:
        """Record a function like `run`'s, to be replayed on the same buffers. Recording may run it."""
        return calls

    def forget_captures(self) -> None:
        """Is told that everything captured so far has been dropped."""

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

    def gated_linear(
        self,
        out: Tensor,
        projected: Tensor,
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        rows: LoraRows | None,
        first_target: int,
        widths: Sequence[int],
        gate: Gate,
    ) -> None:
        """`linear` or `adapted_linear` into `projected`, and then `gate` on its two halves.

        A back end that fuses them need not write `projected`.
        """
        if rows is None:
            self.linear(projected, x, weight, bias)
        else:
            self.adapted_linear(projected, x, weight, bias, rows, first_target, widths)
        gates, values = projected.chunk(2, dim=1)
        self.gate(out, gates, values, gate)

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
        self,
        out: Tensor,
        residual: Tensor,
        delta: Tensor | None,
        norm: Norm,
        delta_norm: Norm | None = None,
        delta_scale: float = 1.0,
        sum_scale: float = 1.0,
    ) -> None:
        """With a `delta`, residual = sum_scale · (residual + delta_scale · delta_norm(delta)). out = norm(residual)."""
        self.graph_break(partial(torch_ops.add_norm, out, residual, delta, norm, delta_norm, delta_scale, sum_scale))

    def normalise(self, out: Tensor, x: Tensor, norm: Norm, add: bool = False) -> None:
        """out = norm(x), or with `add`, out += norm(x). Each run of columns as wide as the norm is normalised apart.

        Either tensor may be float32, and they may be the same one.
        """
        self.graph_break(partial(torch_ops.normalise, out, x, norm, add))

    def select_columns(self, out: Tensor, x: Tensor, columns: Tensor) -> None:
        """out[:, j] = x[:, columns[j]]. The columns are int32, and x may be float32."""
        self.graph_break(partial(torch_ops.select_columns, out, x, columns))

    def gate(self, out: Tensor, gates: Tensor, values: Tensor, gate: Gate) -> None:
        """out = the values, each scaled by its gate. `out` may be one of the inputs, and the values may be float32."""
        self.graph_break(partial(torch_ops.gate, out, gates, values, gate))

    def rotate_and_store(
        self,
        qkv: Tensor,
        cache: Tensor,
        rows: PagedRows,
        heads: Heads,
        rotation: Tensor,
        norms: Sequence[Norm],
        normalise_values: bool = False,
        query_scales: Tensor | None = None,
        kv_scales: Tensor | None = None,
    ) -> None:
        """Rotate the queries in place; write the rotated keys and the values to their slots.

        `rotation` is [rows, 2h]: h cosines, then h sines. Dimension i of a head pairs with i + h; those from 2h on do
        not rotate. `norms` is empty, or holds the per-head norms for queries and for keys, which come first. Values
        may be normalised too, without weights. `query_scales`, float32 [rows, 1], multiply each row's queries.

        `kv_scales`, float32 [key heads, 2], are powers of two that divide each head's keys and values as they are
        stored. An FP8 cache always has them. It stores the nearest value, so one that is too large saturates.
        """
        arguments = qkv, cache, rows, heads, rotation, norms, normalise_values, query_scales, kv_scales
        self.graph_break(partial(torch_ops.rotate_and_store, *arguments))

    def attention(
        self,
        out: Tensor,
        qkv: Tensor,
        cache: Tensor,
        rows: PagedRows,
        heads: Heads,
        window: int,
        soft_cap: float = 0.0,
        sinks: Tensor | None = None,
        causal: bool = False,
        kv_scales: Tensor | None = None,
    ) -> None:
        """softmax(q Kᵀ / sqrt(size)) V over the cache. A row sees back `window` positions, itself included.

        With a `soft_cap`, each score s becomes soft_cap · tanh(s / soft_cap) first. `sinks`, float32 [query heads], are
        one more score for each head, whose value is zero. `causal` ignores the tiles' horizons. Slots past the end of a
        sequence, and pages that lie wholly behind a tile's window, may hold anything, NaN included.
        `kv_scales` are those that the cache was written with.
        """
        arguments = out, qkv, cache, rows, heads, window, soft_cap, sinks, causal, kv_scales
        self.graph_break(partial(torch_ops.attention, *arguments))

    def route(
        self, chosen: Tensor, weights: Tensor, logits: Tensor, renormalise: bool, expert_scales: Tensor | None = None
    ) -> None:
        """Choose each row's best experts, as int32 [rows, k], and give each its softmax weight, in float32.

        With `renormalise` the softmax is over the chosen ones alone. `expert_scales` then multiply the weights. If
        `weights` has a column more, that is for a shared expert: the sigmoid of the last logit, which is no expert's.
        A row's choices are k different experts whatever its logits are, NaN included.
        """
        self.graph_break(partial(torch_experts.route, chosen, weights, logits, renormalise, expert_scales))

    def experts(
        self, out: Tensor, x: Tensor, chosen: Tensor, weights: Tensor, layer: ExpertsLayer, rows: LoraRows | None
    ) -> None:
        """out[i] = Σ weights[i, j] · (the MLP of expert chosen[i, j], with row i's adapters)(x[i]).

        If `weights` has a column more than `chosen`, `out` comes holding a shared expert's output, which joins the sum.
        """
        self.graph_break(partial(torch_experts.experts, out, x, chosen, weights, layer, rows))

    def convolve(self, out: Tensor, x: Tensor, state: Tensor, rows: RecurrentRows, convolution: Convolution) -> None:
        """out = SiLU(convolution(the first columns of x)). Or if it is gated, x is [B, C, v] and out = C · conv(B · v).

        `state`, float32 [batch slots, state size], keeps each sequence's last inputs. Rows in no span are left alone.
        """
        self.graph_break(partial(torch_recurrent.convolve, out, x, state, rows, convolution))

    def delta_rule(
        self, out: Tensor, qkv: Tensor, gates: Tensor, state: Tensor, rows: RecurrentRows, rule: DeltaRule
    ) -> None:
        """The gated delta rule. A row of `gates` has b for each value head, and then a for each.

        q and k are scaled to length 1, and q is divided by sqrt(key size). Then, for each token and value head:
        S *= exp(decay_rate · softplus(a + decay_bias)); S += sigmoid(b) · k (v - Sᵀk)ᵀ; out = Sᵀq.
        `state`, float32 [batch slots, state size], keeps each sequence's S. Rows in no span are left alone.
        """
        self.graph_break(partial(torch_recurrent.delta_rule, out, qkv, gates, state, rows, rule))

    def penalise(self, logits: Tensor, penalties: sampling.Penalties) -> None:
        """Apply the repetition, frequency and presence penalties to float32 logits."""
        sampling.penalise(logits, penalties)

    def sample(self, tokens: Tensor, logits: Tensor, inputs: sampling.SamplingInputs) -> None:
        """Sample an int32 token for each row of float32 logits, or -1 if the row has a NaN or no finite peak.

        A row with a temperature is left holding the weights that it was sampled by.
        """
        sampling.sample(tokens, logits, inputs)
