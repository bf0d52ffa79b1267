"""Towers and projectors: transformers' modules, with our linear layers inside for their speed and their adapters."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn

from polyrank.kernels.interface import LoraRows
from polyrank.layers.linear import Linear
from polyrank.lora.targets import Part, projector_of, tower_of
from polyrank.models.tower_attention import tower_attention
from polyrank.models.weights import Weights
from polyrank.multimodal.item import Pieces

AdaptersForRows = Callable[[int], LoraRows | None]


@dataclass
class ActiveAdapters:
    """The adapters of one pass through a tower or a projector, and the parameters that they replace there."""

    adapters: AdaptersForRows = lambda rows: None
    parameters: Mapping[str, Tensor] = field(default_factory=dict)


Acting = ActiveAdapters  # the released name


class _AdaptedLinear(nn.Module):
    """transformers' forward passes hand down no argument of ours, so the encoder fills `acting` before each."""

    def __init__(self, linear: Linear, name: str, acting: ActiveAdapters) -> None:
        super().__init__()
        self._linear, self._name, self._acting = linear, name, acting
        self.weight = torch.empty(0, dtype=linear.kernels.activation_dtype)  # transformers reads its type

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        if (own := self._acting.parameters.get(self._name)) is None:
            out = rows.new_empty(len(rows), self._linear.weight.outputs)
            self._linear(out, rows, self._acting.adapters(len(rows)))
        else:
            out = nn.functional.linear(rows, own.flatten(1), self._linear.bias)
            self._linear.adapt(out, rows, self._acting.adapters(len(rows)))
        return out.view(*x.shape[:-1], -1)


class _AdaptedPatches(_AdaptedLinear):
    """A convolution whose patches do not overlap is a linear layer on each of them."""

    def __init__(self, linear: Linear, name: str, acting: ActiveAdapters, patch: tuple[int, ...]) -> None:
        super().__init__(linear, name, acting)
        self._patch = patch

    def forward(self, x: Tensor) -> Tensor:
        for dimension, size in enumerate(self._patch, 2):
            x = x.unfold(dimension, size, size)
        last = 1 + len(self._patch)
        return super().forward(x.movedim(1, last).flatten(last)).movedim(-1, 1)


def _is_patchwise(module: Any) -> bool:
    if not isinstance(module, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        return False
    unpadded = module.padding == "valid" or not any(module.padding)
    return unpadded and module.stride == module.kernel_size and module.groups == 1 and set(module.dilation) == {1}


class Encoder(ABC):
    """Turns one modality's processor output into rows for the decoder. It is built from (config, weights)."""

    modality: ClassVar[str] = "image"
    levels = 1  # an embedding is this many times as wide as the decoder: see `project`

    def __init__(self, weights: Weights) -> None:
        self._kernels = weights.kernels
        self._acting = ActiveAdapters()
        self._parameters: dict[str, Tensor] = {}  # all but those of linear layers
        self.linears: list[Linear] = []

    def adopt(self, build: Callable[[], Any], weights: Weights, path: str, projector: tuple[str, ...] = ()) -> Any:
        """Build a module and fill it from the tensors under `path`.

        Its layers belong to the tower, except those whose names within it start with one of `projector`.
        """

        def part_of(name: str) -> Part:
            return projector_of(self.modality) if name.startswith(projector) else tower_of(self.modality)

        with init_empty_weights(include_buffers=False):  # buffers such as RoPE's frequencies are in no checkpoint
            module = build()
        for name, child in list(module.named_modules()):
            patch = child.kernel_size if _is_patchwise(child) else ()
            if patch or isinstance(child, nn.Linear):
                outputs, inputs = child.weight.shape[:2]
                linear = weights.linear([f"{path}.{name}"], [outputs], inputs, part_of(name), patch)
                weights.parameters[key := f"{path}.{name}.weight"] = part_of(name)
                self.linears.append(linear)
                ours = linear, key, self._acting
                module.set_submodule(name, _AdaptedPatches(*ours, patch) if patch else _AdaptedLinear(*ours))
        rest = {
            name: weights.on_device(weights.take(f"{path}.{name}", *empty.shape), self._kernels.activation_dtype)
            for name, empty in module.state_dict().items()
        }
        module.load_state_dict(rest, assign=True)
        module = module.to(self._kernels.device).eval().requires_grad_(False)
        for name, tensor in module.state_dict(keep_vars=True).items():
            weights.parameters[f"{path}.{name}"], self._parameters[f"{path}.{name}"] = part_of(name), tensor
        return module

    def on_device(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._kernels.device, non_blocking=True)
        return tensor.to(self._kernels.activation_dtype) if tensor.is_floating_point() else tensor

    def stacked(self, pieces: Pieces, name: str) -> Tensor:
        return self.on_device(torch.stack([piece[name] for piece in pieces]))

    def run_tower(self, pieces: Pieces, acting: ActiveAdapters) -> Tensor:
        with self._under(acting), tower_attention(self._kernels):
            return self.tower(pieces)

    def run_projector(
        self, features: Tensor, geometry: tuple[int, ...], variant: str, acting: ActiveAdapters
    ) -> Tensor:
        with self._under(acting), tower_attention(self._kernels):
            return self.project(features, geometry, variant).flatten(0, -2)

    @contextmanager
    def _under(self, acting: ActiveAdapters) -> Iterator[None]:
        own = {name: self.on_device(each) for name, each in acting.parameters.items()}
        originals = {name: self._parameters[name].data for name in own.keys() & self._parameters.keys()}
        self._acting.adapters, self._acting.parameters = cache(acting.adapters), own
        try:
            for name in originals:
                self._parameters[name].data = own[name]
            yield
        finally:
            self._acting.parameters = {}
            for name, original in originals.items():
                self._parameters[name].data = original

    @abstractmethod
    def tower(self, pieces: Pieces) -> Tensor:
        """The features of some consecutive pieces of one item. The pieces are on the host."""

    @abstractmethod
    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        """A whole item's features to [..., hidden]. Level n > 0 follows on the right, to be added after layer n - 1."""


def through_layers(layers: Any, states: Tensor, wanted: list[int], mask: Tensor | None = None) -> list[Tensor]:
    """The entries `wanted` of what transformers calls `hidden_states`. Layers after the last of them do not run."""
    numbers = [index % (len(layers) + 1) for index in wanted]
    outputs = itertools.accumulate(layers[: max(numbers)], lambda x, layer: layer(x, mask), initial=states)
    found = {number: each for number, each in enumerate(outputs) if number in numbers}
    return [found[number] for number in numbers]
