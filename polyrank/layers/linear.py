"""The LoRA-aware linear layer: one matmul with the base weights, then each row's own adapters."""

from dataclasses import dataclass

from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import Gate, LoraRows, Weight


@dataclass
class Linear:
    """Up to three projections of one input, fused. They are consecutive targets, from `first_target`."""

    kernels: Kernels
    weight: Weight
    bias: Tensor | None
    first_target: int
    widths: tuple[int, ...]

    def __call__(self, out: Tensor, x: Tensor, adapters: LoraRows | None) -> None:
        if adapters is None:
            self.kernels.linear(out, x, self.weight, self.bias)
        else:
            self.kernels.adapted_linear(out, x, self.weight, self.bias, adapters, self.first_target, self.widths)

    def gated(self, out: Tensor, projected: Tensor, x: Tensor, adapters: LoraRows | None, gate: Gate) -> None:
        """Gates the second half of the layer's outputs by the first. `projected` is scratch for both halves."""
        self.kernels.gated_linear(
            out, projected, x, self.weight, self.bias, adapters, self.first_target, self.widths, gate
        )

    def adapt(self, out: Tensor, x: Tensor, adapters: LoraRows | None) -> None:
        """Applies only the adapters, to an `out` that holds the base layer's result."""
        if adapters is not None:
            self.kernels.lora(out, x, adapters, self.first_target, self.widths)
