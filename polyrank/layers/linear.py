"""The layers that adapters act on: a shared base product, then each row's own adapters."""

from dataclasses import dataclass

from torch import Tensor

from polyrank.kernels.interface import Kernels, LoraRows, Norm, Weight


@dataclass(frozen=True)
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
        if adapters is not None:
            self.kernels.lora(out, x, adapters, self.first_target, self.widths)


@dataclass(frozen=True)
class AdaptedNorm:
    """An adapter's own weights are a shift of the base's."""

    kernels: Kernels
    base: Norm
    target: int

    def by_row(self, out: Tensor, zeros: Tensor, adapters: LoraRows) -> Norm:
        self.kernels.gather(out, self.base.weight[None], zeros)
        self.kernels.lora(out, None, adapters, self.target, out.shape[1:])
        return Norm(out, self.base.eps)
