"""Gemma 4's per-layer inputs: a small second embedding of each token for every layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from polyrank.kernels.interface import Gate, Weight
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.block import Block
from polyrank.layers.columns import Columns
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm, norm_buffers, norms_for
from polyrank.layers.workspace import Buffer, Workspace


def per_layer_inputs_buffer(width: int) -> Buffer:
    """It is filled before the first layer, and holds all the layers' inputs side by side."""
    return Buffer("per-layer inputs", width, torch.float32)


class PerLayerEmbedding:
    """Computes every layer's input: scale · table[token] + norm(projection(the token's embedding)).

    Rows that media have replaced look up `pad_token`.
    """

    def __init__(self, table: Weight, scale: float, projection: Linear, norm: AdaptedNorm, pad_token: int) -> None:
        kernels = projection.kernels
        self._kernels = kernels
        self._table = table
        self._scale = scale
        self.projection = projection
        self._norm = norm
        self._pad_token = pad_token
        self._as_activations = Columns(kernels, "embedded", range(projection.weight.inputs))
        self._tokens = Buffer("per-layer tokens", 1, torch.int32)
        self._projected = Buffer("projected per-layer inputs", table.inputs, kernels.activation_dtype)
        self._inputs = per_layer_inputs_buffer(table.inputs)

    def buffers(self) -> Sequence[Buffer]:
        own = [self._as_activations.buffer, self._tokens, self._projected, self._inputs]
        return own + norm_buffers(len(self._norm.base.weight))

    def __call__(self, embedded: Tensor, batch: Batch, work: Workspace) -> None:
        tokens = batch.tokens
        if batch.media:
            tokens = work[self._tokens].view(-1)
            self._kernels.graph_break(lambda: self._pad_media(tokens, batch))
        inputs = work[self._inputs]
        projected = work[self._projected]
        self._kernels.embed(inputs, self._table, tokens, self._scale)
        self.projection(projected, self._as_activations(embedded, work), batch.adapters)
        (norm,) = norms_for(batch, work, [self._norm])
        self._kernels.normalise(inputs, projected, norm, True)

    def _pad_media(self, out: Tensor, batch: Batch) -> None:
        assert batch.media
        out.copy_(batch.tokens).masked_fill_(batch.media.flags != 0, self._pad_token)


class PerLayerInput(Block):
    """output(activation(gate(residual)) · this layer's input). It reads the residual as it is, not its norm."""

    def __init__(
        self, gate: Linear, output: Linear, activation: Gate, residual: Buffer, index: int, layers: int
    ) -> None:
        self._kernels = gate.kernels
        self._gate = gate
        self._output = output
        self._activation = activation
        self._residual = residual
        width = gate.weight.outputs
        self._own_columns = slice(index * width, (index + 1) * width)
        self._as_activations = Columns(self._kernels, "embedded", range(residual.width))
        self._inputs = per_layer_inputs_buffer(layers * width)
        self._gated = Buffer("gated", width, self._kernels.activation_dtype)

    def buffers(self) -> Sequence[Buffer]:
        return [self._as_activations.buffer, self._gated]

    def linears(self) -> Sequence[Linear]:
        return [self._gate, self._output]

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None:
        gated = work[self._gated]
        self._gate(gated, self._as_activations(work[self._residual], work), batch.adapters)
        self._kernels.gate(gated, gated, work[self._inputs][:, self._own_columns], self._activation)
        self._output(out, gated, batch.adapters)
