"""An adapter's weights in one form, whichever PEFT variant trained it. This is the form that is stored."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

_FORMAT = 1


@dataclass(frozen=True)
class ModuleWeights:
    """What an adapter does to one module.

    The module's output y becomes (1 + gain) (y + scale (B A x + bias)) + shift. In an embedding or a head, `rows` first
    replace the base model's rows for `tokens`. For experts there are only `a` and `b`, each with a first dimension for
    the expert, which is 1 if they all share it.
    """

    a: Tensor | None = None  # [rank, inputs]
    b: Tensor | None = None  # [outputs, rank]
    scale: float = 1.0
    bias: Tensor | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None
    tokens: Tensor | None = None  # int64, ascending
    rows: Tensor | None = None

    @property
    def rank(self) -> int:
        return 0 if self.a is None else self.a.shape[-2]

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def read_outline(outline: str) -> tuple[dict[str, list[int]], dict[str, int]]:
    modules, parameters = json.loads(zlib.decompress(base64.b64decode(outline)))
    return modules, parameters


@dataclass(frozen=True)
class LoraWeights:
    """All the weights of one adapter."""

    updates: Mapping[str, ModuleWeights]  # the module weights, by module path
    parameters: Mapping[str, Tensor] = field(default_factory=dict)  # of towers and projectors, replaced whole
    trigger: tuple[int, ...] = ()  # the invocation tokens of an aLoRA
    vocabulary: int | None = None  # its vocabulary size, if that differs from the base model's

    def outline(self) -> str:
        """Returns a compressed summary of the sizes, enough to size the shards without reading the weights.

        For each module it holds the rank, the number of vectors and the number of own rows (-1 for none). For experts
        the numbers of their As and of their Bs follow. For each parameter it holds the number of values.
        """

        def sizes(module_weights: ModuleWeights) -> list[int]:
            vectors = len(module_weights.tensors.keys() & {"bias", "gain", "shift"})
            rows = -1 if module_weights.rows is None else len(module_weights.rows)
            copies = [len(factor) for factor in module_weights.tensors.values() if factor.ndim == 3]
            return [module_weights.rank, vectors, rows, *copies]

        modules = {module: sizes(module_weights) for module, module_weights in sorted(self.updates.items())}
        text = json.dumps([modules, {name: tensor.numel() for name, tensor in sorted(self.parameters.items())}])
        return base64.b64encode(zlib.compress(text.encode())).decode()

    def save(self, path: Path) -> None:
        tensors = {f"{name}:value": tensor for name, tensor in self.parameters.items()}
        for module, module_weights in self.updates.items():
            tensors |= {f"{module}:{name}": tensor for name, tensor in module_weights.tensors.items()}
        scales = {module: module_weights.scale for module, module_weights in self.updates.items()}
        header = {"format": _FORMAT, "scales": scales, "trigger": self.trigger, "vocabulary": self.vocabulary}
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"polyrank": json.dumps(header)}
        )

    @classmethod
    def load(cls, path: Path) -> "LoraWeights":
        """Opens saved weights. The tensors memory-map the file."""
        fields: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["polyrank"])
            for key in file.keys():  # noqa: SIM118
                module, _, name = key.rpartition(":")
                fields[module][name] = file.get_tensor(key)
        modules = {
            module: ModuleWeights(scale=scale, **fields.pop(module, {})) for module, scale in header["scales"].items()
        }
        parameters = {name: stored["value"] for name, stored in fields.items()}
        return cls(modules, parameters, tuple(header["trigger"]), header["vocabulary"])
