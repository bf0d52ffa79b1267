"""The gated MLP: down(activation(gate(x)) * up(x))."""

from collections.abc import Sequence

from torch import Tensor

from polyrank.kernels.interface import Gate
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.block import Block
from polyrank.layers.linear import Linear
from polyrank.layers.workspace import Buffer, Workspace


class GatedMlp(Block):
    """It keeps nothing between steps."""

    def __init__(self, gate_up: Linear, down: Linear, activation: Gate) -> None:
        self._kernels = gate_up.kernels
        self._gate_up = gate_up
        self._down = down
        self._activation = activation
        self._projected = Buffer("gate and up", gate_up.weight.outputs, self._kernels.activation_dtype)
        self._gated = Buffer("gated", down.weight.inputs, self._kernels.activation_dtype)

    def buffers(self) -> Sequence[Buffer]:
        return [self._projected, self._gated]

    def linears(self) -> Sequence[Linear]:
        return [self._gate_up, self._down]

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None:
        gated = work[self._gated]
        self._gate_up.gated(gated, work[self._projected], x, batch.adapters, self._activation)
        self._down(out, gated, batch.adapters)
