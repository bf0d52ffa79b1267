"""The decoder of every family. Its forward pass is nothing but kernel calls on the caller's buffers."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from polyrank.kernels.interface import ROW_ALIGN, Heads, Kernels, LoraRows, Norm, PagedRows, Weight, round_up
from polyrank.layers.linear import AdaptedNorm, Linear
from polyrank.lora.targets import DECODER, HEAD, UNSHARDED, Shard, Target
from polyrank.models.dialect import Dialect, gate_of
from polyrank.models.placement import WHOLE, Placement
from polyrank.models.rope import build_rope
from polyrank.models.weights import Weights

_NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class EmbeddingHeadLora:
    """For a step in which some adapter acts on the embedding, the head or a norm."""

    rows: LoraRows
    outputs: LoraRows
    zeros: Tensor  # int32 [rows]


@dataclass(frozen=True)
class Batch:
    """The device's view of a step. A row is a token."""

    tokens: Tensor  # int32 [rows]
    rotations: Tensor  # int32 [rows]: rows of the RoPE tables
    paged: PagedRows
    adapters: LoraRows | None
    outputs: Tensor  # int32: the rows whose logits are wanted
    extras: EmbeddingHeadLora | None = None

    def norms(self, buffers: Tensor, *norms: AdaptedNorm | None) -> list[Norm]:
        """Those that are not None, with each row's own weights if it may have any."""
        present, extras = [each for each in norms if each], self.extras
        if not extras:
            return [each.base for each in present]
        return [each.by_row(out, extras.zeros, extras.rows) for each, out in zip(present, buffers, strict=False)]


@dataclass(frozen=True)
class Workspace:
    residual: Tensor
    rotations: Tensor  # [RoPE tables, rows, width]
    norm_weights: Tensor  # [2, rows, hidden]
    head_norm_weights: Tensor  # [2, rows, head size]
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor
    delta: Tensor  # what the last block adds to the residual; the next norm does the adding
    final: Tensor  # [outputs, hidden]
    logits: Tensor  # [outputs, vocabulary]

    def first(self, rows: int, outputs: int) -> "Workspace":
        heights = {"final": outputs, "logits": outputs}
        return Workspace(**{name: each[..., : heights.get(name, rows), :] for name, each in vars(self).items()})


def _heads_of(heads: Heads, placement: Placement) -> Heads:
    return Heads(len(placement.columns(heads.queries, 1)), len(placement.columns(heads.keys, 1)), heads.size)


class Layer:
    """`heads` are the whole model's."""

    def __init__(
        self, config: Any, dialect: Dialect, heads: Heads, weights: Weights, path: str, index: int,
        placement: Placement = WHOLE,
    ) -> None:  # fmt: skip
        def linear(block: str, names: list[str], widths: list[int], inputs: int, cuts: list[Shard]) -> Linear:
            modules = [f"{path}.{block}.{name}_proj" for name in names]
            return weights.linear(modules, widths, inputs, DECODER, cuts=cuts if placement.tp_size > 1 else ())

        def fused(block: str, names: list[str], fused_name: str, widths: list[int], kept: list[range]) -> Linear:
            if not dialect.fused:
                return linear(block, names, widths, hidden, [Shard(outputs=(each,)) for each in kept])
            starts = itertools.accumulate(widths, initial=0)
            runs = tuple(range(at + each.start, at + each.stop) for at, each in zip(starts, kept, strict=False))
            return linear(block, [fused_name], [sum(widths)], hidden, [Shard(outputs=runs)])

        def norm(name: str, width: int = config.hidden_size, gain: float = 1.0) -> AdaptedNorm:
            return weights.norm(f"{path}.{name}", width, config.rms_norm_eps, dialect.norm_offset, DECODER, gain)

        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = heads.queries * heads.size, heads.keys * heads.size
        self.kernels, self.heads, self.gate = weights.kernels, _heads_of(heads, placement), gate_of(config)
        own_queries, own_keys = (placement.columns(count, heads.size) for count in (heads.queries, heads.keys))
        own_inner = placement.inner(inner)
        self.attention_norm = norm("input_layernorm")
        self.qkv = fused("self_attn", ["q", "k", "v"], "qkv", [queries, keys, keys], [own_queries, own_keys, own_keys])
        self.head_norms = []
        if dialect.head_norms:  # attention divides by sqrt(size), so any other factor goes into the queries' norm
            gain = (heads.size / config.query_pre_attn_scalar) ** 0.5 if dialect.scaled else 1.0
            self.head_norms = [norm("self_attn.q_norm", heads.size, gain), norm("self_attn.k_norm", heads.size)]
        self.output = linear("self_attn", ["o"], [hidden], queries, [Shard(own_queries)])
        self.after_attention = norm("post_attention_layernorm") if dialect.sandwich else None
        self.mlp_norm = norm("pre_feedforward_layernorm" if dialect.sandwich else "post_attention_layernorm")
        self.gate_up = fused("mlp", ["gate", "up"], "gate_up", [inner, inner], [own_inner, own_inner])
        self.down = linear("mlp", ["down"], [hidden], inner, [Shard(own_inner)])
        self.after_mlp = norm("post_feedforward_layernorm") if dialect.sandwich else None
        kinds = getattr(config, "layer_types", None)
        slides = dialect.sliding and (not kinds or kinds[index] == "sliding_attention")
        self.window: int = (slides and config.sliding_window) or _NO_WINDOW

    def attend(self, batch: Batch, work: Workspace, cache: Tensor, rotation: Tensor) -> None:
        self.qkv(work.qkv, work.normed, batch.adapters)
        norms = batch.norms(work.head_norm_weights, *self.head_norms)
        self.kernels.rotate_and_store(work.qkv, cache, batch.paged, self.heads, rotation, norms)
        self.kernels.attention(work.attended, work.qkv, cache, batch.paged, self.heads, self.window)
        self.output(work.delta, work.attended, batch.adapters)

    def mlp(self, batch: Batch, work: Workspace) -> None:
        self.gate_up(work.gate_up, work.normed, batch.adapters)
        self.kernels.gate(work.gated, work.gate_up, self.gate)
        self.down(work.delta, work.gated, batch.adapters)


class Decoder:
    """Its tables have room for `added_tokens`, whose logits are -inf unless an adapter has rows for them.

    It may be one rank's piece. Only the first stage then has the embedding, and only the last the head. If a stage has
    several parts, each has the logits of its own `tokens`, and the caller supplies `all_reduce`.
    """

    def __init__(
        self, config: Any, dialect: Dialect, weights: Weights, path: str, tied: bool, length: int, added_tokens: int,
        placement: Placement = WHOLE,
    ) -> None:  # fmt: skip
        self.kernels: Kernels = weights.kernels
        self.hidden: int = config.hidden_size
        self.vocabulary: int = config.vocab_size + added_tokens
        self.placement, self.tokens = placement, placement.tokens(self.vocabulary)
        # A cut table ends with rows of zeros, the first of which stands for all the other parts' tokens.
        self.table_rows = round_up(len(self.tokens) + 1, ROW_ALIGN) if placement.tp_size > 1 else self.vocabulary
        self.all_reduce: Callable[[Tensor], None] | None = None
        head_size = getattr(config, "head_dim", None) or self.hidden // config.num_attention_heads
        heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_size)
        self.heads, self._numbers = _heads_of(heads, placement), placement.layers(config.num_hidden_layers)
        self.rope = build_rope(config, dialect, head_size, length, self.kernels.device)
        self.layers = [
            Layer(config, dialect, heads, weights, f"{path}.layers.{index}", index, placement)
            for index in self._numbers
        ]
        if placement.last:
            self.norm = weights.norm(f"{path}.norm", self.hidden, config.rms_norm_eps, dialect.norm_offset, HEAD)
        self._load_tables(weights, f"{path}.embed_tokens", tied, config.vocab_size)
        # Rounded to the weights' type, as transformers rounds it.
        self._embedding_scale = float(torch.tensor(self.hidden**0.5).to(self.kernels.dtype)) if dialect.scaled else 1.0

    def _load_tables(self, weights: Weights, path: str, tied: bool, tokens: int) -> None:
        def take(name: str) -> Tensor:
            return weights.take(name, tokens, self.hidden)[self.tokens.start : self.tokens.stop]

        def pack(table: Tensor) -> Weight:
            return self.kernels.pack(torch.nn.functional.pad(table, (0, 0, 0, self.table_rows - len(table))))

        embedding, shard = None, self.placement.tp_size > 1
        if self.placement.first:
            self.embedding = pack(embedding := take(f"{path}.weight"))
            target = Target(
                path,
                DECODER,
                len(embedding),
                self.hidden,
                kind="embedding",
                shard=Shard(self.tokens) if shard else UNSHARDED,
            )
            self._embedding_target = weights.add_target(target)
        if not self.placement.last:
            return
        if not tied or "lm_head.weight" in weights:
            head = take("lm_head.weight")
        else:
            head = take(f"{path}.weight") if embedding is None else embedding
        shared = head is embedding or (embedding is not None and not head.is_meta and torch.equal(head, embedding))
        bias = torch.where(torch.arange(self.table_rows) < len(head), 0, -torch.inf)
        target = Target(
            "lm_head",
            HEAD,
            self.hidden,
            len(head),
            kind="head",
            shard=Shard(None, (self.tokens,)) if shard else UNSHARDED,
        )
        self.head = Linear(
            self.kernels,
            self.embedding if shared else pack(head),
            weights.on_device(bias, self.kernels.activation_dtype) if self.table_rows > len(head) else None,
            weights.add_target(target),
            (self.table_rows,),
        )

    def activations(self, rows: int, outputs: int) -> Workspace:
        def buffer(height: int, width: int, dtype: torch.dtype = self.kernels.activation_dtype) -> Tensor:
            return self.kernels.empty((height, width), dtype)

        layer, tables = self.layers[0], self.rope.tables
        return Workspace(
            residual=buffer(rows, self.hidden, torch.float32),
            rotations=self.kernels.empty((len(tables), rows, tables[0].shape[1]), torch.float32),
            norm_weights=self.kernels.empty((2, rows, self.hidden), torch.float32),
            head_norm_weights=self.kernels.empty((2, rows, self.heads.size), torch.float32),
            normed=buffer(rows, self.hidden),
            qkv=buffer(rows, layer.qkv.weight.outputs),
            attended=buffer(rows, layer.output.weight.inputs).zero_(),  # attention leaves padding rows alone
            gate_up=buffer(rows, layer.gate_up.weight.outputs),
            gated=buffer(rows, layer.down.weight.inputs),
            delta=buffer(rows, self.hidden),
            final=buffer(outputs, self.hidden),
            logits=buffer(outputs, self.table_rows if self.placement.last else 0),
        )

    def localise(self, tokens: Tensor) -> None:
        """Turn token ids, in place, into rows of this part's embedding. This is not among the kernel calls."""
        if self.placement.tp_size > 1:
            tokens -= self.tokens.start
            tokens.masked_fill_((tokens < 0) | (tokens >= len(self.tokens)), len(self.tokens))

    def embed(self, batch: Batch, work: Workspace) -> None:
        """Fills `work.rotations` and, on the first stage, `work.residual`. The caller may then put media there."""
        if self.placement.first:
            self.kernels.embed(work.residual, self.embedding, batch.tokens, self._embedding_scale)
            if batch.extras:
                own = batch.extras.rows, self._embedding_target, self.table_rows, self._embedding_scale
                self.kernels.adapt_embedding(work.residual, batch.tokens, *own)
            self._all_reduce(work.residual)
        for rotation, table in zip(work.rotations, self.rope.tables, strict=True):
            self.kernels.gather(rotation, table, batch.rotations)

    def layer(self, index: int, batch: Batch, work: Workspace, kv: Tensor) -> None:
        """Between two layers, the caller may add to `work.residual`. `kv` is [layers, pages, *page shape]."""
        layer = self.layers[index]
        delta, after = (work.delta, self.layers[index - 1].after_mlp) if index else (None, None)
        self.kernels.add_norm(
            work.normed, work.residual, delta, *batch.norms(work.norm_weights, layer.attention_norm, after)
        )
        layer.attend(batch, work, kv[index], work.rotations[self.rope.table_of_layer[self._numbers[index]]])
        self._all_reduce(work.delta)
        norms = batch.norms(work.norm_weights, layer.mlp_norm, layer.after_attention)
        self.kernels.add_norm(work.normed, work.residual, work.delta, *norms)
        layer.mlp(batch, work)
        self._all_reduce(work.delta)

    def _all_reduce(self, partial_sums: Tensor) -> None:
        if self.all_reduce:
            self.kernels.graph_break(partial(self.all_reduce, partial_sums))

    def forward(self, batch: Batch, work: Workspace, kv: Tensor, first_layer: int = 0) -> None:
        """Fills `work.logits`, and leaves every row's last state in `work.normed`. A stage before the last leaves
        all that the next one needs in `work.residual`."""
        for index in range(first_layer, len(self.layers)):
            self.layer(index, batch, work, kv)
        last = self.placement.last
        norm = self.norm if last else self.layers[-1].mlp_norm  # any will do where only the sum is wanted
        norms = batch.norms(work.norm_weights, norm, self.layers[-1].after_mlp)
        self.kernels.add_norm(work.normed, work.residual, work.delta, *norms)
        if last and len(batch.outputs):
            self.kernels.gather(work.final, work.normed, batch.outputs)
            self.compute_logits(work.logits, work.final, batch.extras.outputs if batch.extras else None)

    def compute_logits(self, logits: Tensor, states: Tensor, adapters: LoraRows | None) -> None:
        self.head(logits, states, None)
        if adapters:
            self.kernels.adapt_head(logits, states, adapters, self.head.first_target)
            self.head.adapt(logits, states, adapters)
