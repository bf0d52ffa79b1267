"""Towers and projectors: transformers' modules, with our linear layers inside for their speed and their adapters."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

from polyrank.kernels.interface import LoraRows
from polyrank.lora.linear import Linear
from polyrank.lora.targets import Part
from polyrank.models.weights import Weights
from polyrank.multimodal.item import Pieces

AdaptersForRows = Callable[[int], LoraRows | None]


class _AdaptedLinear(nn.Module):
    """transformers' forward passes hand down no argument of ours, so the encoder sets `adapters` before each."""

    def __init__(self, linear: Linear) -> None:
        super().__init__()
        self.linear = linear
        self.adapters: AdaptersForRows = lambda rows: None

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = rows.new_empty(len(rows), self.linear.weight.outputs)
        self.linear(out, rows, self.adapters(len(rows)))
        return out.view(*x.shape[:-1], -1)


class Encoder(ABC):
    """Turns one modality's processor output into rows for the decoder."""

    def __init__(self, weights: Weights) -> None:
        self._kernels = weights.kernels
        self._linears: list[_AdaptedLinear] = []

    def adopt(self, build: Callable[[], nn.Module], weights: Weights, path: str, part: Part) -> nn.Module:
        """Build a module and fill it from the tensors under `path`."""
        with torch.device("meta"):
            module = build()
        for name, child in list(module.named_modules()):
            if isinstance(child, nn.Linear):
                linear = weights.linear([f"{path}.{name}"], [child.out_features], child.in_features, part)
                self._linears.append(_AdaptedLinear(linear))
                module.set_submodule(name, self._linears[-1])
        rest = {
            name: weights.on_device(weights.take(f"{path}.{name}", *empty.shape), self._kernels.activation_dtype)
            for name, empty in module.state_dict().items()
        }
        module.load_state_dict(rest, assign=True)
        return module.eval().requires_grad_(False)

    def encode(self, pieces: Pieces, adapters: AdaptersForRows) -> Tensor:
        """[embeddings, hidden] for some consecutive pieces of one item."""
        adapters = cache(adapters)
        for linear in self._linears:
            linear.adapters = adapters
        inputs = {}
        for name in pieces[0]:
            tensor = torch.stack([piece[name] for piece in pieces]).to(self._kernels.device, non_blocking=True)
            inputs[name] = tensor.to(self._kernels.activation_dtype) if tensor.is_floating_point() else tensor
        return self.project(self.tower(inputs))

    @abstractmethod
    def tower(self, inputs: dict[str, Tensor]) -> Tensor:
        """Features of the pieces, whose tensors are stacked."""

    @abstractmethod
    def project(self, features: Tensor) -> Tensor:
        """Features to [embeddings, hidden]."""
