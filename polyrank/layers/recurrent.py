"""Blocks that mix tokens through a state of fixed size, in place of attention."""

from collections.abc import Sequence

from torch import Tensor

from polyrank.kernels.interface import SILU, Convolution, DeltaRule
from polyrank.layers.batch import Batch, LayerCache, LayerState
from polyrank.layers.block import Block
from polyrank.layers.cache_spec import RecurrentSpec
from polyrank.layers.columns import Columns
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm, norm_buffers, norms_for
from polyrank.layers.workspace import Buffer, Workspace


class ShortConvolution(Block):
    """LFM2's block: output(C · convolution(B · v)), where B, C and v are one projection of the input."""

    cache: RecurrentSpec

    def __init__(self, projection: Linear, convolution: Convolution, output: Linear) -> None:
        self._kernels = projection.kernels
        self._projection = projection
        self._convolution = convolution
        self._output = output
        self._projected = Buffer("convolution inputs", projection.weight.outputs, self._kernels.activation_dtype)
        self._convolved = Buffer("convolved", output.weight.inputs, self._kernels.activation_dtype, zeroed=True)
        self.cache = RecurrentSpec(convolution.state_size)

    def buffers(self) -> Sequence[Buffer]:
        return [self._projected, self._convolved]

    def linears(self) -> Sequence[Linear]:
        return [self._projection, self._output]

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None:
        assert isinstance(cache, LayerState)
        assert batch.recurrent
        projected = work[self._projected]
        convolved = work[self._convolved]
        self._projection(projected, x, batch.adapters)
        self._kernels.convolve(convolved, projected, cache.values, batch.recurrent, self._convolution)
        self._output(out, convolved, batch.adapters)


class GatedDeltaNet(Block):
    """Linear attention by the gated delta rule, on queries, keys and values that have passed a short convolution.

    `qkvz` projects to those three and to z, which gates the normalised result. `gates` projects to the rule's b and a.
    `orders` is for a checkpoint whose two projections have their outputs in another order than that.
    """

    cache: RecurrentSpec

    def __init__(
        self,
        *,
        qkvz: Linear,
        gates: Linear,
        convolution: Convolution,
        rule: DeltaRule,
        norm: AdaptedNorm,
        output: Linear,
        orders: tuple[Columns, Columns] | None = None,
    ) -> None:
        self._kernels = qkvz.kernels
        self._qkvz = qkvz
        self._gates = gates
        self._convolution = convolution
        self._rule = rule
        self._norm = norm
        self._output = output
        self._orders = orders
        dtype = self._kernels.activation_dtype
        self._projected = Buffer("qkvz", qkvz.weight.outputs, dtype)
        self._projected_gates = Buffer("delta rule gates", gates.weight.outputs, dtype)
        self._convolved = Buffer("convolved", convolution.weight.shape[1], dtype, zeroed=True)
        self._recalled = Buffer("recalled", output.weight.inputs, dtype, zeroed=True)
        self._gated = Buffer("gated", output.weight.inputs, dtype)
        self.cache = RecurrentSpec(rule.state_size + convolution.state_size)

    def buffers(self) -> Sequence[Buffer]:
        own = [self._projected, self._projected_gates, self._convolved, self._recalled, self._gated]
        return own + [columns.buffer for columns in self._orders or ()] + norm_buffers(self._rule.value_size)

    def linears(self) -> Sequence[Linear]:
        return [self._qkvz, self._gates, self._output]

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None:
        assert isinstance(cache, LayerState)
        assert batch.recurrent
        kernels = self._kernels
        qkvz = work[self._projected]
        gates = work[self._projected_gates]
        self._qkvz(qkvz, x, batch.adapters)
        self._gates(gates, x, batch.adapters)
        if self._orders:
            qkvz = self._orders[0](qkvz, work)
            gates = self._orders[1](gates, work)

        memory, last_inputs = cache.values.tensor_split([self._rule.state_size], dim=1)
        convolved = work[self._convolved]
        recalled = work[self._recalled]
        kernels.convolve(convolved, qkvz, last_inputs, batch.recurrent, self._convolution)
        kernels.delta_rule(recalled, convolved, gates, memory, batch.recurrent, self._rule)

        gated = work[self._gated]
        (norm,) = norms_for(batch, work, [self._norm])
        kernels.normalise(gated, recalled, norm)
        kernels.gate(gated, qkvz[:, self._convolved.width :], gated, SILU)
        self._output(out, gated, batch.adapters)
