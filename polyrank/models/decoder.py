"""The decoder of every family. Its forward pass is nothing but kernel calls on the caller's buffers."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from polyrank.kernels.interface import Heads, Kernels, LoraRows, PagedRows
from polyrank.lora.linear import Linear
from polyrank.lora.targets import Part
from polyrank.models.rope import build_rope
from polyrank.models.weights import Weights

_NO_WINDOW = 1 << 30


@dataclass(frozen=True)
class Dialect:
    """How a family's decoder differs from Llama's. Biases are found in the checkpoint."""

    fused: bool = False  # it stores qkv_proj and gate_up_proj, and adapters target those
    head_norms: bool = False  # queries and keys are normalised per head before they rotate
    sliding: bool = False  # it obeys `sliding_window`, on the layers that `layer_types` names or else on all


@dataclass(frozen=True)
class Batch:
    """The device's view of a step. A row is a token."""

    tokens: Tensor  # int32 [rows]
    rotations: Tensor  # int32 [rows]: rows of the RoPE table
    paged: PagedRows
    adapters: LoraRows | None
    outputs: Tensor  # int32: the rows whose logits are wanted


@dataclass(frozen=True)
class Activations:
    residual: Tensor
    rotation: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gate_up: Tensor
    gated: Tensor
    delta: Tensor  # what the last block adds to the residual; the next norm does the adding
    final: Tensor  # [outputs, hidden]
    logits: Tensor  # [outputs, vocabulary]

    def first(self, rows: int, outputs: int) -> "Activations":
        heights = {"final": outputs, "logits": outputs}
        return Activations(**{name: buffer[: heights.get(name, rows)] for name, buffer in vars(self).items()})


class Layer:
    def __init__(self, config: Any, dialect: Dialect, heads: Heads, weights: Weights, path: str, index: int) -> None:
        def linear(block: str, names: list[str], widths: list[int], inputs: int) -> Linear:
            return weights.linear([f"{path}.{block}.{name}_proj" for name in names], widths, inputs, Part.DECODER)

        def fused(block: str, names: list[str], fused_name: str, widths: list[int]) -> Linear:
            if dialect.fused:
                names, widths = [fused_name], [sum(widths)]
            return linear(block, names, widths, hidden)

        hidden, inner, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        queries, keys = heads.queries * heads.size, heads.keys * heads.size
        self.kernels, self.heads = weights.kernels, heads
        self.attention_norm = weights.norm(f"{path}.input_layernorm", hidden, eps)
        self.qkv = fused("self_attn", ["q", "k", "v"], "qkv", [queries, keys, keys])
        self.head_norms = [
            weights.norm(f"{path}.self_attn.{name}_norm", heads.size, eps) for name in "qk" if dialect.head_norms
        ]
        self.output = linear("self_attn", ["o"], [hidden], queries)
        self.mlp_norm = weights.norm(f"{path}.post_attention_layernorm", hidden, eps)
        self.gate_up = fused("mlp", ["gate", "up"], "gate_up", [inner, inner])
        self.down = linear("mlp", ["down"], [hidden], inner)
        kinds = getattr(config, "layer_types", None)
        slides = dialect.sliding and (not kinds or kinds[index] == "sliding_attention")
        self.window: int = (slides and config.sliding_window) or _NO_WINDOW

    def attend(self, batch: Batch, work: Activations, cache: Tensor) -> None:
        self.qkv(work.qkv, work.normed, batch.adapters)
        self.kernels.rotate_and_store(work.qkv, cache, batch.paged, self.heads, work.rotation, self.head_norms)
        self.kernels.attention(work.attended, work.qkv, cache, batch.paged, self.heads, self.window)
        self.output(work.delta, work.attended, batch.adapters)

    def mlp(self, batch: Batch, work: Activations) -> None:
        self.gate_up(work.gate_up, work.normed, batch.adapters)
        self.kernels.silu_mul(work.gated, work.gate_up)
        self.down(work.delta, work.gated, batch.adapters)


class Decoder:
    def __init__(self, config: Any, dialect: Dialect, weights: Weights, path: str, tied: bool, length: int) -> None:
        self.kernels: Kernels = weights.kernels
        self.hidden: int = config.hidden_size
        self.vocabulary: int = config.vocab_size
        head_size = getattr(config, "head_dim", None) or self.hidden // config.num_attention_heads
        self.heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_size)
        self.rope = build_rope(config, head_size, length, self.kernels.device)
        self.layers = [
            Layer(config, dialect, self.heads, weights, f"{path}.layers.{index}", index)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = weights.norm(f"{path}.norm", self.hidden, config.rms_norm_eps)
        head = embedding = weights.take(f"{path}.embed_tokens.weight", self.vocabulary, self.hidden)
        if not tied or "lm_head.weight" in weights:
            head = weights.take("lm_head.weight", self.vocabulary, self.hidden)
        self.embedding = self.kernels.pack(embedding)
        self.head = self.embedding if torch.equal(head, embedding) else self.kernels.pack(head)

    def activations(self, rows: int, outputs: int) -> Activations:
        def buffer(height: int, width: int, dtype: torch.dtype = self.kernels.activation_dtype) -> Tensor:
            return self.kernels.empty((height, width), dtype)

        layer = self.layers[0]
        return Activations(
            residual=buffer(rows, self.hidden, torch.float32),
            rotation=buffer(rows, self.rope.table.shape[1], torch.float32),
            normed=buffer(rows, self.hidden),
            qkv=buffer(rows, layer.qkv.weight.outputs),
            attended=buffer(rows, layer.output.weight.inputs).zero_(),  # attention leaves padding rows alone
            gate_up=buffer(rows, layer.gate_up.weight.outputs),
            gated=buffer(rows, layer.down.weight.inputs),
            delta=buffer(rows, self.hidden),
            final=buffer(outputs, self.hidden),
            logits=buffer(outputs, self.vocabulary),
        )

    def embed(self, batch: Batch, work: Activations) -> None:
        """Fills `work.residual`, where the caller may then put media in place of tokens."""
        self.kernels.embed(work.residual, self.embedding, batch.tokens)
        self.kernels.gather(work.rotation, self.rope.table, batch.rotations)

    def forward(self, batch: Batch, work: Activations, kv: Tensor) -> None:
        """Fills `work.logits`. `kv` is [layers, pages, *page shape]."""
        delta = None
        for layer, cache in zip(self.layers, kv, strict=True):
            self.kernels.add_norm(work.normed, work.residual, delta, layer.attention_norm)
            layer.attend(batch, work, cache)
            delta = work.delta
            self.kernels.add_norm(work.normed, work.residual, delta, layer.mlp_norm)
            layer.mlp(batch, work)
        if len(batch.outputs):
            self.kernels.add_norm(work.normed, work.residual, delta, self.norm)
            self.kernels.gather(work.final, work.normed, batch.outputs)
            self.kernels.linear(work.logits, work.final, self.head, None)
