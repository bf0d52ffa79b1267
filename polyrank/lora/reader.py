"""Reads a PEFT folder. Every tensor in it is served, or the adapter is refused."""

import math
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from polyrank.errors import AdapterError
from polyrank.lora.adapter import Adapter, Layout, Update
from polyrank.lora.settings import Settings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def read_adapter(folder: Path, layout: Layout, max_rank: int) -> Adapter:
    settings = Settings(folder / CONFIG)
    if not (folder / WEIGHTS).is_file():
        raise AdapterError(
            f"The folder has no {WEIGHTS}. A pickle (adapter_model.bin) is never opened: "
            "load it with PEFT and save it again with safe_serialization=True"
        )
    try:
        if (folder / WEIGHTS).stat().st_size > 8 * layout.most_pages(max_rank) * layout.page_size + (64 << 20):
            raise AdapterError(f"{WEIGHTS} is larger than any LoRA of rank {max_rank} for this model")
        # The file is mapped, so a trainer that overwrote it meanwhile would crash the process. Map a private copy.
        with tempfile.TemporaryDirectory(prefix="polyrank-") as scratch:
            tensors = load_file(shutil.copyfile(folder / WEIGHTS, Path(scratch, WEIGHTS)))
            return layout.pack(_updates(tensors, settings, layout, max_rank))
    except (SafetensorError, OSError) as error:
        raise AdapterError(f"{WEIGHTS} cannot be read; is it truncated? {error}") from error


def _updates(tensors: Mapping[str, Tensor], settings: Settings, layout: Layout, max_rank: int) -> dict[int, Update]:
    pairs: dict[str, dict[str, Tensor]] = {}
    strays = []
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if not match or layout.number(match[1]) is None:
            strays.append(key)
        elif tensor.dtype not in _FLOATS:
            raise AdapterError(f"{key} has type {tensor.dtype}, not a 16-bit or wider float")
        elif pairs.setdefault(match[1], {}).setdefault(match[2], tensor) is not tensor:
            raise AdapterError(f"The adapter holds {match[1]}.lora_{match[2]}.weight under two names")
    if strays:
        more = f" and {len(strays) - 4} more" if len(strays) > 4 else ""
        raise AdapterError(
            f"The adapter holds {', '.join(sorted(strays)[:4])}{more}. Polyrank serves only lora_A and lora_B weights "
            "on the linear layers that this model has, the output head excepted"
        )
    if not pairs:
        raise AdapterError(f"{WEIGHTS} holds no tensors")

    updates = {}
    for module, pair in pairs.items():
        number = layout.number(module)
        assert number is not None
        target = layout.targets[number]
        if number in updates:
            raise AdapterError(f"The adapter holds {target.module} under two names")
        rank, scale = settings.rank_and_scale(module)  # its patterns speak of the paths that it was trained with
        if rank > max_rank:
            raise AdapterError(f"{module} has rank {rank}, above the limit of {max_rank} (--max-lora-rank)")
        a_shape = rank, target.inputs // math.prod(target.patch), *target.patch
        for matrix, shape in ("A", a_shape), ("B", (target.outputs, rank, *(1 for _ in target.patch))):
            if matrix not in pair:
                raise AdapterError(f"{module}.lora_{matrix}.weight is missing")
            if pair[matrix].shape != shape:
                raise AdapterError(
                    f"{module}.lora_{matrix}.weight has shape {tuple(pair[matrix].shape)}, but this model and the "
                    f"adapter's rank of {rank} need {shape}. Was it trained on another base model?"
                )
        updates[number] = Update(pair["A"].flatten(1), pair["B"].flatten(1), scale)
    return updates
