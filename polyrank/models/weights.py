"""A checkpoint's tensors, handed out by name and turned into layers."""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from tqdm import tqdm

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.kernels.interface import Kernels, Norm
from polyrank.lora.linear import Linear
from polyrank.lora.targets import Part, Target

INDEX = "model.safetensors.index.json"


def fetch_weights(source: str, revision: str | None, folder: Path) -> list[Path]:
    """Only the shards in the index: some repositories hold the same weights a second time, in another layout."""
    names = ["model.safetensors"]
    if (folder / INDEX).is_file():
        names = sorted(set(hub.read_json(folder / INDEX, ConfigError)["weight_map"].values()))
    folder = hub.fetch(source, revision, names, ConfigError)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ConfigError(f"{source} has no {missing[0]}. Polyrank reads only safetensors weights")
    return [folder / name for name in names]


class Weights:
    """Each tensor must be taken exactly once. `targets` collects the linear layers made, in order."""

    def __init__(self, files: Sequence[Path], kernels: Kernels) -> None:
        self.kernels = kernels
        self.targets: list[Target] = []
        try:
            shards = [safe_open(file, "pt") for file in files]
        except (SafetensorError, OSError) as error:
            raise ConfigError(f"The model's weights cannot be read: {error}") from error
        self._left = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118 (not a dict)
        self._progress = tqdm(total=len(self._left), desc="Loading weights", unit="tensor", delay=0.2)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int) -> Tensor:
        """The result may map the file: copy what you keep."""
        if name not in self._left:
            raise ConfigError(f"The checkpoint has no tensor {name}")
        tensor: Tensor = self._left.pop(name).get_tensor(name)
        if tensor.shape != shape:
            raise ConfigError(f"{name} has shape {tuple(tensor.shape)}, but config.json implies {shape}")
        self._progress.update()
        return tensor

    def on_device(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(self.kernels.device, dtype, copy=True)

    def norm(self, module: str, width: int, eps: float) -> Norm:
        return Norm(self.on_device(self.take(f"{module}.weight", width), torch.float32), eps)

    def linear(self, modules: Sequence[str], widths: Sequence[int], inputs: int, part: Part) -> Linear:
        """Fuses the modules, which read the same input."""
        pairs = list(zip(modules, widths, strict=True))
        weight = torch.cat([self.take(f"{module}.weight", width, inputs) for module, width in pairs])
        bias = None
        if f"{modules[0]}.bias" in self:
            biases = [self.take(f"{module}.bias", width) for module, width in pairs]
            bias = self.on_device(torch.cat(biases), self.kernels.activation_dtype)
        first_target = len(self.targets)
        self.targets += [Target(module, part, inputs, width) for module, width in pairs]
        return Linear(self.kernels, self.kernels.pack(weight), bias, first_target, tuple(widths))

    def finish(self) -> None:
        self._progress.close()
        if unused := [name for name in self._left if not name.endswith("rotary_emb.inv_freq")]:
            raise ConfigError(f"The checkpoint holds tensors that its architecture does not use: {unused[:4]}")
