"""A checkpoint's tensors, handed out by name and turned into layers."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import Norm, Quantised, Weight
from polyrank.layers.linear import Linear
from polyrank.layers.norm import AdaptedNorm
from polyrank.lora.sharding import rows_of
from polyrank.lora.targets import DECODER, UNSHARDED, Part, Shard, Target
from polyrank.models.quantization.unpacking import Stored, dequantised

logger = logging.getLogger(__name__)

INDEX = "model.safetensors.index.json"


def fetch_shards(source: str, folder: Path, fetch: Callable[[Sequence[str]], Path]) -> list[Path]:
    """Only the shards in the index count: some repositories hold the same weights twice."""
    names = ["model.safetensors"]
    if (folder / INDEX).is_file():
        names = sorted(set(hub.read_json(folder / INDEX, ConfigError)["weight_map"].values()))
    folder = fetch(names)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ConfigError(f"{source} has no {missing[0]}. Polyrank reads only safetensors weights")
    return [folder / name for name in names]


def open_shards(paths: Sequence[Path]) -> dict[str, Callable[[], Tensor]]:
    """A reader for each tensor."""
    try:
        shards = [safe_open(path, "pt") for path in paths]
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"The model's weights cannot be read: {error}") from error
    return {name: partial(shard.get_tensor, name) for shard in shards for name in shard.keys()}  # noqa: SIM118


def _kept(matrix: Tensor | Quantised, shard: Shard) -> Tensor | Quantised:
    inputs, outputs = shard
    if not isinstance(matrix, Quantised):
        matrix = rows_of(matrix, outputs) if outputs else matrix
        return matrix[:, inputs.start : inputs.stop] if inputs else matrix
    if outputs:
        zeros = None if matrix.zeros is None else rows_of(matrix.zeros, outputs)
        matrix = Quantised(rows_of(matrix.codes, outputs), rows_of(matrix.scales, outputs), zeros, matrix.group)
    return matrix.columns(inputs) if inputs else matrix


class Weights:
    """Each tensor must be taken exactly once, by its name after `rename`.

    `targets` collects the layers made, and `parameters` whatever else of a tower or projector an adapter may replace.
    """

    def __init__(self, readers: Stored, kernels: Kernels, rename: Callable[[str], str]) -> None:
        self.kernels = kernels
        self.targets: list[Target] = []
        self.parameters: dict[str, Part] = {}
        self._mixed: list[str] = []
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

    def follow(self, other: "Weights") -> None:
        """Go on as if what `other` has taken of the same checkpoint had been taken here."""
        self.targets, self._left = other.targets, {name: self._left[name] for name in other._left}

    def take(self, name: str, *shape: int) -> Tensor:
        """The result may map the file: copy what you keep. A quantised matrix comes widened."""
        return dequantised(self._take(name, shape))

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor | Quantised:
        if name not in self._left:
            raise ConfigError(f"The checkpoint has no tensor {name}")
        value = self._left.pop(name)()
        if (found := (value.codes if isinstance(value, Quantised) else value).shape) != shape:
            raise ConfigError(f"{name} has shape {tuple(found)}, but config.json implies {shape}")
        self._progress.update()
        return value

    def on_device(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(self.kernels.device, dtype, copy=True)

    def add_target(self, target: Target) -> int:
        self.targets.append(target)
        return len(self.targets) - 1

    def norm(self, module: str, width: int, eps: float, offset: float, part: Part, gain: float = 1.0) -> AdaptedNorm:
        weight = (self.on_device(self.take(f"{module}.weight", width), torch.float32) + offset) * gain
        target = self.add_target(Target(module, part, 0, width, kind="norm", factor=gain))
        return AdaptedNorm(self.kernels, Norm(weight, eps), target)

    def linear(
        self, modules: Sequence[str], widths: Sequence[int], inputs: int, part: Part, patch: tuple[int, ...] = (),
        cuts: Sequence[Shard] = (),
    ) -> Linear:  # fmt: skip
        """Fuses the modules, which read the same input. With a `patch` they are convolutions over `inputs` channels.

        With `cuts`, only that much of each is kept. Of the ranks that share out the inputs, the first has the bias.
        """
        layers = list(zip(modules, widths, cuts or [UNSHARDED] * len(modules), strict=True))
        matrices = [
            _kept(self._take(f"{module}.weight", (width, inputs, *patch)), shard) for module, width, shard in layers
        ]
        weight = self._pack(modules[0], matrices if part == DECODER else [dequantised(each) for each in matrices])
        bias, kept_inputs = None, layers[0][2].inputs
        if f"{modules[0]}.bias" in self and not (kept_inputs and kept_inputs.start):
            biases = [
                rows_of(self.take(f"{name}.bias", width), shard.outputs or [range(width)])
                for name, width, shard in layers
            ]
            bias = self.on_device(torch.cat(biases), self.kernels.activation_dtype)
        first_target = len(self.targets)
        for module, width, shard in layers:
            outputs = sum(map(len, shard.outputs)) if shard.outputs else width
            self.targets.append(Target(module, part, weight.inputs, outputs, patch, shard=shard))
        return Linear(
            self.kernels, weight, bias, first_target, tuple(each.outputs for each in self.targets[first_target:])
        )

    def _pack(self, module: str, matrices: Sequence[Tensor | Quantised]) -> Weight:
        """Scales belong to outputs, so those of fused matrices may differ. Their codes' type and groups may not."""
        coded = [each for each in matrices if isinstance(each, Quantised)]
        if len(coded) == len(matrices) and len({(each.codes.dtype, each.group) for each in coded}) == 1:
            codes, scales = torch.cat([each.codes for each in coded]), torch.cat([each.scales for each in coded])
            zeros = [each.zeros for each in coded if each.zeros is not None]
            fused = Quantised(codes, scales, torch.cat(zeros) if zeros else None, coded[0].group)
            return self.kernels.pack_quantised(fused)
        if coded:
            self._mixed.append(module)
        return self.kernels.pack(torch.cat([dequantised(each) for each in matrices]).flatten(1))

    def finish(self) -> None:
        if unused := [name for name in self._left if not name.endswith((".inv_freq", ".position_ids"))]:
            raise ConfigError(f"The checkpoint holds tensors that its architecture does not use: {unused[:4]}")
        if self._mixed:
            logger.warning(
                "%d fused layers are held unquantised because their parts are quantised differently, first that of %s",
                *(len(self._mixed), self._mixed[0]),
            )
