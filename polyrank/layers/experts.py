"""A mixture of experts: a router chooses a few gated MLPs for each token, and their outputs are weighted and summed."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from polyrank.kernels.interface import ExpertsLayer
from polyrank.layers.batch import Batch, LayerCache
from polyrank.layers.block import AllReduce, Block
from polyrank.layers.linear import Linear
from polyrank.layers.mlp import GatedMlp
from polyrank.layers.norm import AdaptedNorm, norms_for
from polyrank.layers.workspace import Buffer, Workspace


@dataclass(frozen=True)
class Router:
    """Gives a logit for each expert, and after them one for the shared expert's gate, if there is one."""

    linear: Linear
    choices: int
    renormalise: bool = True  # the chosen experts' weights add up to 1
    expert_scales: Tensor | None = None


class MixtureOfExperts(Block):
    """Routing happens on the device, so a captured step holds for any tokens. Every token also takes a `shared` expert.

    With tensor parallelism each rank has the whole router, and a slice of every expert's inner width.
    """

    def __init__(self, router: Router, layer: ExpertsLayer, shared: GatedMlp | None = None) -> None:
        self._kernels = router.linear.kernels
        self._router = router
        self._layer = layer
        self._shared = shared
        self._logits = Buffer("router logits", router.linear.weight.outputs, self._kernels.activation_dtype)
        self._chosen = Buffer("chosen experts", router.choices, torch.int32)
        self._weights = Buffer("expert weights", router.choices + (shared is not None), torch.float32)

    def buffers(self) -> Sequence[Buffer]:
        return [self._logits, self._chosen, self._weights, *(self._shared.buffers() if self._shared else ())]

    def linears(self) -> Sequence[Linear]:
        return [self._router.linear, *(self._shared.linears() if self._shared else ())]

    def experts(self) -> Sequence[tuple[ExpertsLayer, int]]:
        return [(self._layer, self._router.choices)]

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None:
        self.route(x, batch, work)
        self.run_chosen(out, x, batch, work)

    def route(self, x: Tensor, batch: Batch, work: Workspace) -> None:
        router = self._router
        logits = work[self._logits]
        router.linear(logits, x, batch.adapters)
        self._kernels.route(work[self._chosen], work[self._weights], logits, router.renormalise, router.expert_scales)

    def run_chosen(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace) -> None:
        if self._shared:
            self._shared(out, x, batch, work, None)
        self._kernels.experts(out, x, work[self._chosen], work[self._weights], self._layer, batch.adapters)


class MlpBesideExperts(Block):
    """Gemma 4's block: mlp_norm(mlp(x)) + experts_norm(experts(...)). Each rank has its whole output.

    The router and the experts read the residual, each through a norm of its own.
    """

    def __init__(
        self,
        *,
        mlp: GatedMlp,
        mlp_norm: AdaptedNorm,
        experts: MixtureOfExperts,
        router_input_norm: AdaptedNorm,
        experts_input_norm: AdaptedNorm,
        experts_norm: AdaptedNorm,
        residual: Buffer,
        all_reduce: AllReduce,
    ) -> None:
        self._kernels = mlp_norm.kernels
        self._mlp = mlp
        self._mlp_norm = mlp_norm
        self._experts = experts
        self._router_input_norm = router_input_norm
        self._experts_input_norm = experts_input_norm
        self._experts_norm = experts_norm
        self._residual = residual
        self._all_reduce = all_reduce
        self._inputs = Buffer("experts' inputs", residual.width, self._kernels.activation_dtype)
        self._outputs = Buffer("experts' outputs", residual.width, self._kernels.activation_dtype)

    def buffers(self) -> Sequence[Buffer]:
        return [self._inputs, self._outputs, *self._mlp.buffers(), *self._experts.buffers()]

    def linears(self) -> Sequence[Linear]:
        return [*self._mlp.linears(), *self._experts.linears()]

    def experts(self) -> Sequence[tuple[ExpertsLayer, int]]:
        return self._experts.experts()

    def __call__(self, out: Tensor, x: Tensor, batch: Batch, work: Workspace, cache: LayerCache | None) -> None:
        def normalise(result: Tensor, values: Tensor, norm: AdaptedNorm, add: bool = False) -> None:
            self._kernels.normalise(result, values, norms_for(batch, work, [norm])[0], add)

        inputs = work[self._inputs]
        outputs = work[self._outputs]
        self._mlp(outputs, x, batch, work, None)
        self._all_reduce(outputs)
        normalise(out, outputs, self._mlp_norm)

        normalise(inputs, work[self._residual], self._router_input_norm)
        self._experts.route(inputs, batch, work)
        normalise(inputs, work[self._residual], self._experts_input_norm)
        self._experts.run_chosen(outputs, inputs, batch, work)
        self._all_reduce(outputs)
        normalise(out, outputs, self._experts_norm, add=True)
