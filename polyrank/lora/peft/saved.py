"""The tensors of a PEFT file, sorted by the module that they belong to. Each must be taken, or the file is refused."""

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
        self.tensors: dict[str, tuple[str, Tensor]] = {}  # role: key and value

    def __contains__(self, role: str) -> bool:
        return role in self.tensors

    def take(self, role: str, *shape: int | None) -> Tensor:
        """A size of None is any. Sizes of 1 at the end do not count, as those of a convolution's B."""
        if role not in self:
            raise AdapterError(f"{self.path}.{role}{'.weight' * role.endswith(('_A', '_B'))} is missing")
        key, tensor = self.tensors.pop(role)
        fitted = tensor.flatten(len(shape) - 1) if tensor.ndim > len(shape) > 0 else tensor
        if fitted.ndim != len(shape) or any(
            size not in (None, each) for size, each in zip(shape, fitted.shape, strict=True)
        ):
            wanted = ", ".join("any" if size is None else str(size) for size in shape)
            raise AdapterError(
                f"{key} has shape {tuple(tensor.shape)}, but this model and adapter_config.json need ({wanted}). "
                "Was it trained on another base model, or was its r changed?"
            )
        return fitted


class Saved:
    def __init__(self, tensors: Mapping[str, Tensor], layout: Layout) -> None:
        self.modules: dict[str, SavedModule] = {}  # by today's path
        self._strays = []
        for key, tensor in tensors.items():
            if _FOR_TRAINING.search(key):
                continue
            if len(key) > 512 or not (match := _KEY.fullmatch(key)):
                self._strays.append(key[:512])
                continue
            if tensor.dtype not in _FLOATS:
                raise AdapterError(f"{key} has type {tensor.dtype}, not a 16-bit or wider float")
            if not tensor.ndim:
                raise AdapterError(f"{key} is a single number")
            if tensor.numel() and not all(each.isfinite() for each in torch.aminmax(tensor)):
                raise AdapterError(f"{key} has values that are not finite. Take a checkpoint from before it diverged")
            path, role = match["path"], _ROLES.get(match["role"], match["role"]) + (match["bias"] or "")
            name, _, role = layout.rename(f"{path}.{role.replace('.', ' ')}").rpartition(".")
            module = self.modules.setdefault(name, SavedModule(path))
            _, first = module.tensors.setdefault(role.replace(" ", "."), (key, tensor))
            if module.path != path or not (first is tensor or torch.equal(first, tensor)):
                raise AdapterError(f"The adapter holds {name} under two names")

    def finish(self) -> None:
        left = [key for module in self.modules.values() for key, _ in module.tensors.values()]
        if strays := sorted(self._strays + left):
            more = f" and {len(strays) - 4} more" if len(strays) > 4 else ""
            raise AdapterError(
                f"The adapter holds {', '.join(strays[:4])}{more}, for which this model and adapter_config.json have "
                "no place. Was it trained on another base model, or as a classifier?"
            )
