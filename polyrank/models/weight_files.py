"""Finds a checkpoint's safetensors files, and reads their tensors without keeping a second copy in memory."""

import mmap
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.kernels.host_memory import release_pages

INDEX = "model.safetensors.index.json"


def fetch_shards(source: str, folder: Path, fetch: Callable[[Sequence[str]], Path]) -> list[Path]:
    """Downloads the weight files. Only those in the index count: some repositories hold the same weights twice."""
    names = ["model.safetensors"]
    if (folder / INDEX).is_file():
        names = sorted(set(hub.read_json(folder / INDEX, ConfigError)["weight_map"].values()))
    folder = fetch(names)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ConfigError(f"{source} has no {missing[0]}. Polyrank reads only safetensors weights")
    return [folder / name for name in names]


def open_shards(paths: Sequence[Path]) -> dict[str, Callable[[], Tensor]]:
    """Returns a function for each tensor that maps it from its file. The result must not be changed in place.

    Only the pages that are touched are read, so taking a slice does not read the rest. They count as the process's
    memory until the tensor and all its views are gone.
    """
    try:
        shards = [safe_open(path, "pt") for path in paths]
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"The model's weights cannot be read: {error}") from error
    return {name: partial(_map_tensor, shard, name) for shard in shards for name in shard.keys()}  # noqa: SIM118


def _map_tensor(shard: safe_open, name: str) -> Tensor:
    mapped: Tensor = shard.get_tensor(name)
    if mapped.nbytes < 2 * mmap.PAGESIZE:
        return mapped.clone()
    # A file's tensors all share one storage. This gives the tensor its own, so that the end of its use can be seen.
    owner = mapped.flatten().view(torch.uint8).numpy()
    weakref.finalize(owner, _release, mapped)
    return torch.from_numpy(owner).view(mapped.dtype).view(mapped.shape)


def _release(mapped: Tensor) -> None:
    release_pages(mapped.data_ptr(), mapped.nbytes)
