"""Towers and projectors: transformers' modules, with our linear layers inside for their speed and their adapters."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

import torch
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
    """Replaces a linear layer in a transformers module with one that applies adapters.

    transformers' forward passes hand down no extra argument, so the encoder fills the shared `active` before each pass.
    """

    def __init__(self, linear: Linear, name: str, active: ActiveAdapters) -> None:
        super().__init__()
        self._linear = linear
        self._name = name
        self._active = active
        self.weight = torch.empty(0, dtype=linear.kernels.activation_dtype)  # transformers reads its type

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        own = self._active.parameters.get(self._name)
        if own is None:
            out = rows.new_empty(len(rows), self._linear.weight.outputs)
            self._linear(out, rows, self._active.adapters(len(rows)))
        else:
            out = nn.functional.linear(rows, own.flatten(1), self._linear.bias)
            self._linear.adapt(out, rows, self._active.adapters(len(rows)))
        return out.view(*x.shape[:-1], -1)


class _AdaptedPatches(_AdaptedLinear):
    """Replaces a convolution whose patches do not overlap, which is a linear layer on each patch."""

    def __init__(self, linear: Linear, name: str, active: ActiveAdapters, patch: tuple[int, ...]) -> None:
        super().__init__(linear, name, active)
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
    levels = 1  # an embedding is this many times as wide as the decoder's hidden size: see `project`

    def __init__(self, weights: Weights) -> None:
        self._kernels = weights.kernels
        self._active = ActiveAdapters()
        self._parameters: dict[str, Tensor] = {}  # all but those of linear layers
        self.linears: list[Linear] = []

    def adopt(self, build: Callable[[], Any], weights: Weights, path: str, projector: tuple[str, ...] = ()) -> Any:
        """Builds a transformers module, swaps in Polyrank's linear layers, and loads the tensors under `path`.

        Its layers belong to the tower, except those whose names within it start with one of `projector`.
        """

        def part_of(name: str) -> Part:
            return projector_of(self.modality) if name.startswith(projector) else tower_of(self.modality)

        from accelerate import init_empty_weights  # here, since a text model has no use for it

        with init_empty_weights(include_buffers=False):  # buffers such as RoPE's frequencies are in no checkpoint
            module = build()
        for name, child in list(module.named_modules()):
            patch = child.kernel_size if _is_patchwise(child) else ()
            if patch or isinstance(child, nn.Linear):
                outputs, inputs = child.weight.shape[:2]
                linear = weights.linear([f"{path}.{name}"], [outputs], inputs, part_of(name), patch)
                key = f"{path}.{name}.weight"
                weights.parameters[key] = part_of(name)
                self.linears.append(linear)
                if patch:
                    module.set_submodule(name, _AdaptedPatches(linear, key, self._active, patch))
                else:
                    module.set_submodule(name, _AdaptedLinear(linear, key, self._active))
        rest = {
            name: weights.on_device(weights.take(f"{path}.{name}", *empty.shape), self._kernels.activation_dtype)
            for name, empty in module.state_dict().items()
        }
        module.load_state_dict(rest, assign=True)
        module = module.to(self._kernels.device).eval().requires_grad_(False)
        for name, tensor in module.state_dict(keep_vars=True).items():
            weights.parameters[f"{path}.{name}"] = part_of(name)
            self._parameters[f"{path}.{name}"] = tensor
        return module

    def on_device(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self._kernels.device, non_blocking=True)
        return tensor.to(self._kernels.activation_dtype) if tensor.is_floating_point() else tensor

    def stacked(self, pieces: Pieces, name: str) -> Tensor:
        """Stacks the tensor with this name from each tile, on the device."""
        return self.on_device(torch.stack([tile[name] for tile in pieces]))

    def run_tower(self, pieces: Pieces, acting: ActiveAdapters) -> Tensor:
        """Runs `tower` on the tiles in `pieces`, with the active adapters in `acting`."""
        with self._with_adapters(acting), tower_attention(self._kernels):
            return self.tower(pieces)

    def run_projector(
        self, features: Tensor, geometry: tuple[int, ...], variant: str, acting: ActiveAdapters
    ) -> Tensor:
        """Runs `project` with the active adapters in `acting`, and returns one row for each embedding."""
        with self._with_adapters(acting), tower_attention(self._kernels):
            return self.project(features, geometry, variant).flatten(0, -2)

    @contextmanager
    def _with_adapters(self, active: ActiveAdapters) -> Iterator[None]:
        own = {name: self.on_device(tensor) for name, tensor in active.parameters.items()}
        originals = {name: self._parameters[name].data for name in own.keys() & self._parameters.keys()}
        self._active.adapters = cache(active.adapters)
        self._active.parameters = own
        try:
            for name in originals:
                self._parameters[name].data = own[name]
            yield
        finally:
            self._active.parameters = {}
            for name, original in originals.items():
                self._parameters[name].data = original

    @abstractmethod
    def tower(self, pieces: Pieces) -> Tensor:
        """Returns the features of some consecutive tiles of one item. The tiles are in host memory."""

    @abstractmethod
    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        """Projects a whole item's features to embeddings of [..., hidden].

        With several `levels`, the others follow along the last dimension, and level n is added after decoder layer n -
        1.
        """


def through_layers(layers: Any, states: Tensor, wanted: list[int], mask: Tensor | None = None) -> list[Tensor]:
    """Returns the entries `wanted` of transformers' `hidden_states`. Layers after the last of them do not run."""
    numbers = [index % (len(layers) + 1) for index in wanted]
    outputs = itertools.accumulate(layers[: max(numbers)], lambda x, layer: layer(x, mask), initial=states)
    found = {number: output for number, output in enumerate(outputs) if number in numbers}
    return [found[number] for number in numbers]
