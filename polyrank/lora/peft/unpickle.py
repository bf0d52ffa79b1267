"""Converts an adapter that was saved as a pickle. Only the user's own command does this, never a server."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from polyrank.errors import AdapterError
from polyrank.lora.peft.sources import PICKLE, WEIGHTS


def convert(folder: Path, new_folder: Path) -> None:
    """Writes the weights to `new_folder` as safetensors, and copies the other top-level files there."""
    if not (folder / PICKLE).is_file():
        raise AdapterError(f"{folder} has no {PICKLE}")
    if (new_folder / WEIGHTS).exists():
        raise AdapterError(f"{new_folder / WEIGHTS} is already there")
    try:
        tensors = torch.load(folder / PICKLE, map_location="cpu", weights_only=True)
        tensors = {str(name): tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
    except Exception as error:  # a damaged pickle raises many kinds
        raise AdapterError(f"{PICKLE} is not a plain dictionary of tensors: {str(error)[:300]}") from error
    new_folder.mkdir(parents=True, exist_ok=True)
    if not new_folder.samefile(folder):
        for file in folder.iterdir():
            if file.is_file() and file.name not in (PICKLE, WEIGHTS, "optimizer.pt"):
                shutil.copyfile(file, new_folder / file.name)
    save_file(tensors, new_folder / WEIGHTS, {"format": "pt"})
