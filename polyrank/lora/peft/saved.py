"""Groups the tensors of a PEFT file by module. Each must be taken by the reader, or the file is refused."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.lora.layout import Layout

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<path>.+?)"
    r"(?:\.(?:token_adapter|base_layer|modules_to_save(?:\.default)?))*"
    r"\.(?P<role>lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta|original_module|\w+$)"
    r"(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
_ROLES = {"lora_embedding_A": "lora_A", "lora_embedding_B": "lora_B"}


class SavedModule:
    def __init__(self, path: str) -> None:
        self.path = path  # as it was at training time
        self.tensors: dict[str, tuple[str, Tensor]] = {}  # (key in the file, tensor) by role, such as "lora_A"

    def __contains__(self, role: str) -> bool:
        return role in self.tensors

    def take(self, role: str, *shape: int | None) -> Tensor:
        """Removes and returns the tensor with this role, after checking its shape.

        A size of None matches any size. Trailing sizes of 1, such as those of a convolution's B, are ignored.
        """
        if role not in self:
            suffix = ".weight" if role.endswith(("_A", "_B")) else ""
            raise AdapterError(f"{self.path}.{role}{suffix} is missing")
        key, tensor = self.tensors.pop(role)
        fitted = tensor.flatten(len(shape) - 1) if tensor.ndim > len(shape) > 0 else tensor
        if fitted.ndim != len(shape) or any(
            size not in (None, actual) for size, actual in zip(shape, fitted.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise AdapterError(
                f"{key} has shape {tuple(tensor.shape)}, but this model and adapter_config.json need ({wanted}). "
                "Was it trained on another base model, or was its r changed?"
            )
        return fitted


class Saved:
    def __init__(self, tensors: Mapping[str, Tensor], layout: Layout) -> None:
        self.modules: dict[str, SavedModule] = {}  # by the module's path in current transformers
        self._strays = []
        for key, tensor in tensors.items():
            if _FOR_TRAINING.search(key):
                continue
            match = _KEY.fullmatch(key) if len(key) <= 512 else None
            if not match:
                self._strays.append(key[:512])
                continue
            if tensor.dtype not in _FLOATS:
                raise AdapterError(f"{key} has type {tensor.dtype}, not a 16-bit or wider float")
            if not tensor.ndim:
                raise AdapterError(f"{key} is a single number")
            if tensor.numel() and not all(extreme.isfinite() for extreme in torch.aminmax(tensor)):
                raise AdapterError(f"{key} has values that are not finite. Take a checkpoint from before it diverged")
            path = match["path"]
            role = _ROLES.get(match["role"], match["role"]) + (match["bias"] or "")
            name, _, role = layout.rename(f"{path}.{role.replace('.', ' ')}").rpartition(".")
            module = self.modules.setdefault(name, SavedModule(path))
            _, first = module.tensors.setdefault(role.replace(" ", "."), (key, tensor))
            if module.path != path or not (first is tensor or torch.equal(first, tensor)):
                raise AdapterError(f"The adapter holds {name} under two names")

    def finish(self) -> None:
        """Refuses the adapter if any of its tensors has not been taken."""
        left = [key for module in self.modules.values() for key, _ in module.tensors.values()]
        if strays := sorted(self._strays + left):
            more = f" and {len(strays) - 4} more" if len(strays) > 4 else ""
            raise AdapterError(
                f"The adapter holds {', '.join(strays[:4])}{more}, for which this model and adapter_config.json have "
                "no place. Was it trained on another base model, or as a classifier?"
            )
