"""The LoRA-aware linear layer: one matmul with the base weights, then each row's own adapters."""

from dataclasses import dataclass

from torch import Tensor

from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import LoraRows, Weight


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

    def adapt(self, out: Tensor, x: Tensor, adapters: LoraRows | None) -> None:
        """Applies only the adapters, to an `out` that holds the base layer's result."""
        if adapters is not None:
            self.kernels.lora(out, x, adapters, self.first_target, self.widths)
