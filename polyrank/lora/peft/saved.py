"""Groups the tensors of a PEFT file by module. Each must be taken by the reader, or the file is refused."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.lora.decoder_paths import DECODER_PATHS, in_decoder
from polyrank.lora.layout import Layout

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<path>.+?)"
    r"(?P<wrappers>(?:\.(?:token_adapter|base_layer|modules_to_save(?:\.default)?))*)"
    r"\.(?P<role>lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta|original_module|\w+$)"
    r"(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
_FOR_TRAINING = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")
# With `bias` set, PEFT saves the biases inside a module of `modules_to_save` twice more: the copy's, and the unused
# original's.
_IN_COPY = re.compile(r"\.modules_to_save\.default(?=\..+\.bias$)")
_IN_ORIGINAL = re.compile(r"\.original_module\..+\.bias$")
_ROLES = {"lora_embedding_A": "lora_A", "lora_embedding_B": "lora_B"}
WRAPPED = ".base_layer"  # PEFT nests a wrapper for each of a module's target parameters
# What trainers with models of their own call a module. Each applies only if the model has no module of that path.
_ALIASES = (
    (re.compile(r"^model\.(language_model\.)?(unembed_tokens|lm_head)$"), "lm_head"),  # Tinker
    (re.compile(r"\.attn\."), ".self_attn."),  # Tinker's gpt-oss
    (re.compile(r"\.router\.linear$"), ".router"),  # Unsloth's gpt-oss
)


def _in_this_model(name: str, layout: Layout) -> str:
    """Maps a path of the same decoder in another model class, or in another trainer, to this model's."""
    if name in layout.numbers:
        return name
    decoder_path = layout.tables["embedding"].module.rpartition(".")[0]
    if decoder_path in DECODER_PATHS:
        name = in_decoder(name, decoder_path)
    aliases = (pattern.sub(replacement, name) for pattern, replacement in _ALIASES)
    return next((alias for alias in aliases if alias in layout.numbers), name)


class SavedModule:
    def __init__(self, path: str) -> None:
        self.path = path  # as it was at training time
        self.tensors: dict[str, tuple[str, Tensor]] = {}  # (key in the file, tensor) by role, such as "lora_A"

    def __contains__(self, role: str) -> bool:
        return role in self.tensors

    def shape(self, role: str) -> tuple[int, ...]:
        self._check_present(role)
        return tuple(self.tensors[role][1].shape)

    def _check_present(self, role: str) -> None:
        if role not in self:
            suffix = ".weight" if role.endswith(("_A", "_B")) else ""
            raise AdapterError(f"{self.path}.{role}{suffix} is missing")

    def take(self, role: str, *shape: int | None) -> Tensor:
        """Removes and returns the tensor with this role, after checking its shape.

        A size of None matches any size. Trailing sizes of 1, such as those of a convolution's B, are ignored.
        """
        self._check_present(role)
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
        self.values = sum(tensor.numel() for tensor in tensors.values())
        self._strays = []
        for key, tensor in tensors.items():
            if _FOR_TRAINING.search(key):
                continue
            match = _KEY.fullmatch(_IN_COPY.sub("", key)) if len(key) <= 512 else None
            if not match:
                self._strays.append(key[:512])
                continue
            if _IN_ORIGINAL.search(key) and key.replace(".original_module.", ".") in tensors:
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
            name = _in_this_model(name, layout)
            if name in layout.expert_modules:
                name += WRAPPED * match["wrappers"].count(WRAPPED)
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
