"""A checkpoint's tensors, handed out by name and turned into layers."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self

import torch
from torch import Tensor
from tqdm import tqdm

from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import FP8, Norm, Quantised, Weight
from polyrank.kernels.reference import ReferenceKernels
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm
from polyrank.lora.peft.base import Readers
from polyrank.lora.sharding import rows_of
from polyrank.lora.targets import DECODER, UNSHARDED, Part, Shard, Target
from polyrank.models.quantization.kv_scales import read_kv_scales
from polyrank.models.quantization.unpacking import Stored, dequantised

logger = logging.getLogger(__name__)


def shard_of(matrix: Tensor | Quantised, shard: Shard) -> Tensor | Quantised:
    inputs, outputs = shard
    if not isinstance(matrix, Quantised):
        matrix = rows_of(matrix, outputs) if outputs else matrix
        return matrix[..., inputs.start : inputs.stop] if inputs else matrix
    if outputs:
        matrix = matrix.by_outputs(partial(rows_of, runs=outputs))
    return matrix.columns(inputs) if inputs else matrix


class Weights:
    """The tensors of a checkpoint that is being loaded. Each must be taken exactly once, by its name after `rename`.

    `targets` collects the layers made, and `parameters` whatever else of a tower or projector an adapter may replace.
    With w8a8, `is_w8a8` says which of the decoder's tensors are quantised so. The head and the towers always are.
    """

    def __init__(
        self,
        readers: Stored,
        kernels: Kernels,
        rename: Callable[[str], str],
        kv_scales: Readers | None = None,
        is_w8a8: Callable[[str], bool] | None = None,
    ) -> None:
        self.kernels = kernels
        self.w8a8 = is_w8a8 is not None
        self._is_w8a8 = is_w8a8
        self.targets: list[Target] = []
        self.parameters: dict[str, Part] = {}
        self._kv_scales = {rename(name): read for name, read in (kv_scales or {}).items()}
        self._mixed: list[str] = []
        self._reads_values = True
        self._left = {rename(name): read for name, read in readers.items()}
        if len(self._left) < len(readers):
            raise ConfigError(f"The checkpoint holds {Counter(map(rename, readers)).most_common()[0][0]} twice")
        self._progress = tqdm(total=len(self._left), desc="Loading weights", unit="tensor", delay=0.2)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.close()

    def __contains__(self, name: str) -> bool:
        return name in self._left

    @property
    def names(self) -> Collection[str]:
        """Those of the tensors that have not been taken."""
        return self._left.keys()

    @contextmanager
    def without_values(self) -> Iterator[None]:
        """Within the block, tensors are taken without being read, and layers are made on the meta device."""
        kernels = self.kernels
        self.kernels = ReferenceKernels(torch.device("meta"), kernels.dtype)
        self._reads_values = False
        try:
            yield
        finally:
            self.kernels = kernels
            self._reads_values = True

    def follow(self, other: "Weights") -> None:
        """Go on as if what `other` has taken of the same checkpoint had been taken here."""
        self.targets, self._left = other.targets, {name: self._left[name] for name in other._left}

    def take(self, name: str, *shape: int) -> Tensor:
        """Returns a tensor of this shape, dequantised. It may map the file, so copy what you keep."""
        return dequantised(self._take(name, shape))

    def take_as_stored(self, name: str, *shape: int) -> Tensor | Quantised:
        return self._take(name, shape)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor | Quantised:
        if name not in self._left:
            raise ConfigError(f"The checkpoint has no tensor {name}")
        read = self._left.pop(name)
        value = read() if self._reads_values else torch.empty(shape, device="meta")
        if (found := (value.codes if isinstance(value, Quantised) else value).shape) != shape:
            raise ConfigError(f"{name} has shape {tuple(found)}, but config.json implies {shape}")
        self._progress.update()
        return value

    def on_device(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(self.kernels.device, dtype, copy=True)

    def kv_scales(self, module: str, heads: int, own_heads: range) -> Tensor | None:
        """Returns the scales of some of an attention module's key heads, if the KV cache is FP8."""
        if self.kernels.kv_dtype != FP8:
            return None
        scales = read_kv_scales(self._kv_scales, module, heads)
        return self.on_device(scales[own_heads.start : own_heads.stop], torch.float32)

    def add_target(self, target: Target) -> int:
        self.targets.append(target)
        return len(self.targets) - 1

    def norm(self, module: str, width: int, eps: float, offset: float, part: Part, gain: float = 1.0) -> AdaptedNorm:
        weight = (self.on_device(self.take(f"{module}.weight", width), torch.float32) + offset) * gain
        target = self.add_target(Target(module, part, 0, width, kind="norm", factor=gain))
        return AdaptedNorm(self.kernels, Norm(weight, eps), target)

    def linear(
        self,
        modules: Sequence[str],
        widths: Sequence[int],
        inputs: int,
        part: Part,
        patch: tuple[int, ...] = (),
        cuts: Sequence[Shard] = (),
        transposed: bool = False,
    ) -> Linear:
        """Makes one fused layer of modules that read the same input.

        With a `patch` they are convolutions over `inputs` channels. With `cuts`, only that shard of each is kept. With
        `transposed`, the checkpoint has their weights as [inputs, outputs].
        """
        layers = list(zip(modules, widths, cuts or [UNSHARDED] * len(modules), strict=True))
        matrices = []
        for module, width, shard in layers:
            if transposed:
                matrix: Tensor | Quantised = self.take(f"{module}.weight", inputs, width).T
            else:
                matrix = self._take(f"{module}.weight", (width, inputs, *patch))
            matrix = shard_of(matrix, shard)
            matrices.append(matrix if part == DECODER else dequantised(matrix))
        weight = self.pack(modules[0], matrices, w8a8=not patch and self._takes_w8a8(modules, part))

        first_target = len(self.targets)
        for module, width, shard in layers:
            outputs = sum(map(len, shard.outputs)) if shard.outputs else width
            self.targets.append(Target(module, part, weight.inputs, outputs, patch, shard=shard, transposed=transposed))
        own_widths = tuple(target.outputs for target in self.targets[first_target:])
        return Linear(self.kernels, weight, self._bias(layers), first_target, own_widths)

    def _takes_w8a8(self, modules: Sequence[str], part: Part) -> bool:
        if self._is_w8a8 is None:
            return False
        return part != DECODER or any(self._is_w8a8(f"{module}.weight") for module in modules)

    def discard(self, is_unused: Callable[[str], bool]) -> None:
        """Forgets those of the remaining tensors that the architecture is known not to use."""
        self._left = {name: read for name, read in self._left.items() if not is_unused(name)}

    def _bias(self, layers: Sequence[tuple[str, int, Shard]]) -> Tensor | None:
        """The fused bias. Of the ranks that each have some of the inputs, and sum their outputs, the first has it."""
        first_module, _, first_shard = layers[0]
        if f"{first_module}.bias" not in self or (first_shard.inputs and first_shard.inputs.start):
            return None
        biases = [
            rows_of(self.take(f"{module}.bias", width), shard.outputs or [range(width)])
            for module, width, shard in layers
        ]
        return self.on_device(torch.cat(biases), self.kernels.activation_dtype)

    def pack(self, module: str, matrices: Sequence[Tensor | Quantised], w8a8: bool = False) -> Weight:
        """Stacks matrices. They stay quantised if they agree in type and group size; their scales may differ."""
        if w8a8:
            return self.kernels.pack_w8a8(torch.cat([dequantised(matrix) for matrix in matrices]))
        quantised = [matrix for matrix in matrices if isinstance(matrix, Quantised)]
        if len(quantised) == len(matrices) and len({(matrix.codes.dtype, matrix.group) for matrix in quantised}) == 1:
            zeros = [matrix.zeros for matrix in quantised if matrix.zeros is not None]
            fused = Quantised(
                codes=torch.cat([matrix.codes for matrix in quantised]),
                scales=torch.cat([matrix.scales for matrix in quantised]),
                zeros=torch.cat(zeros) if zeros else None,
                group=quantised[0].group,
            )
            return self.kernels.pack_quantised(fused)
        if quantised:
            self._mixed.append(module)
        return self.kernels.pack_stacked([dequantised(matrix).flatten(1) for matrix in matrices])

    def finish(self) -> None:
        if unused := [name for name in self._left if not name.endswith((".inv_freq", ".position_ids"))]:
            raise ConfigError(f"The checkpoint holds tensors that its architecture does not use: {unused[:4]}")
        if self._mixed:
            logger.warning(
                "%d fused layers are held unquantised because their parts are quantised differently, first that of %s",
                *(len(self._mixed), self._mixed[0]),
            )
