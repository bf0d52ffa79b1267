"""The linear layer of decoders, towers and projectors: a shared base product, then each row's own adapters."""

from dataclasses import dataclass

from torch import Tensor

from polyrank.kernels.interface import Kernels, LoraRows, Weight


@dataclass(frozen=True)
class Linear:
    """Up to three projections of one input, fused. They are consecutive targets, from `first_target`."""

    kernels: Kernels
    weight: Weight
    bias: Tensor | None
    first_target: int
    widths: tuple[int, ...]

    def __call__(self, out: Tensor, x: Tensor, adapters: LoraRows | None) -> None:
        self.kernels.linear(out, x, self.weight, self.bias)
        if adapters is not None:
            self.kernels.lora(out, x, adapters, self.first_target, self.widths)
