"""An adapter in normal form: what it does to each module, whichever PEFT variant trained it. This is what is stored."""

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
    """y = (1 + gain) (y + scale (B A x + bias)) + shift, where `rows` have replaced the base's for `tokens`."""

    a: Tensor | None = None  # [rank, inputs]
    b: Tensor | None = None  # [outputs, rank]
    scale: float = 1.0
    bias: Tensor | None = None
    gain: Tensor | None = None
    shift: Tensor | None = None
    tokens: Tensor | None = None  # int64, ascending
    rows: Tensor | None = None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}


def read_outline(outline: str) -> tuple[dict[str, list[int]], dict[str, int]]:
    updates, parameters = json.loads(zlib.decompress(base64.b64decode(outline)))
    return updates, parameters


@dataclass(frozen=True)
class LoraWeights:
    updates: Mapping[str, ModuleWeights]  # by module
    parameters: Mapping[str, Tensor] = field(default_factory=dict)  # of towers and projectors, replaced whole
    trigger: tuple[int, ...] = ()
    vocabulary: int | None = None

    def outline(self) -> str:
        """Enough to size its shards without its file: each update's rank, vectors and own rows (-1 for none), and
        each parameter's values."""

        def sizes(update: ModuleWeights) -> tuple[int, int, int]:
            vectors = len(update.tensors.keys() & {"bias", "gain", "shift"})
            return 0 if update.a is None else len(update.a), vectors, -1 if update.rows is None else len(update.rows)

        updates = {module: sizes(update) for module, update in sorted(self.updates.items())}
        text = json.dumps([updates, {name: each.numel() for name, each in sorted(self.parameters.items())}])
        return base64.b64encode(zlib.compress(text.encode())).decode()

    def save(self, path: Path) -> None:
        tensors = {f"{name}:value": each for name, each in self.parameters.items()}
        for module, update in self.updates.items():
            tensors |= {f"{module}:{name}": each for name, each in update.tensors.items()}
        scales = {module: update.scale for module, update in self.updates.items()}
        header = {"format": _FORMAT, "scales": scales, "trigger": self.trigger, "vocabulary": self.vocabulary}
        save_file({name: each.contiguous() for name, each in tensors.items()}, path, {"polyrank": json.dumps(header)})

    @classmethod
    def load(cls, path: Path) -> "LoraWeights":
        """The tensors map the file."""
        fields: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        with safe_open(path, "pt") as file:
            header = json.loads(file.metadata()["polyrank"])
            for key in file.keys():  # noqa: SIM118
                module, _, name = key.rpartition(":")
                fields[module][name] = file.get_tensor(key)
        updates = {
            module: ModuleWeights(scale=scale, **fields.pop(module, {})) for module, scale in header["scales"].items()
        }
        parameters = {name: each["value"] for name, each in fields.items()}
        return cls(updates, parameters, tuple(header["trigger"]), header["vocabulary"])
