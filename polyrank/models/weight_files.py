"""Finds a checkpoint's safetensors files, and reads their tensors without keeping a second copy in memory."""

import logging
import mmap
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from polyrank import hub
from polyrank.errors import ConfigError
from polyrank.kernels.host_memory import release_pages

logger = logging.getLogger(__name__)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"


def fetch_shards(source: str, fetch: Callable[[Sequence[str]], Path], named: object = None) -> list[Path]:
    """Downloads the weight files that transformers would load, and no others: some repositories hold them twice.

    `named` is config.json's `transformers_weights`, which names a file or an index in place of the usual ones.
    """
    if named is None:
        folder = fetch([SINGLE, INDEX])
        entry = _entry(folder)
        if entry == SINGLE and (folder / INDEX).is_file():
            logger.warning("%s has both %s and an index. As in transformers, the index is not used", source, SINGLE)
    elif isinstance(named, str) and named.endswith((".safetensors", ".safetensors.index.json")):
        folder = fetch([named])
        entry = named
    else:
        raise ConfigError(f"transformers_weights in config.json is {named!r}. Polyrank reads only safetensors weights")
    names = [entry]
    if entry.endswith(".json"):
        names = sorted(set(_weight_map(folder / entry).values()))
        folder = fetch(names)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ConfigError(f"{source} has no {missing[0]}. Polyrank reads only safetensors weights")
    return [folder / name for name in names]


def known_tensors(folder: Path) -> Collection[str] | None:
    """Returns the tensors' names without downloading anything, or None if the folder's files do not say."""
    if _entry(folder) == INDEX:
        return _weight_map(folder / INDEX).keys()
    return open_shards([folder / SINGLE]).keys() if (folder / SINGLE).is_file() else None


def _entry(folder: Path) -> str:
    """Saving as one file leaves an earlier index behind, so that file comes first, unless the index lists it."""
    if not (folder / INDEX).is_file():
        return SINGLE
    if not (folder / SINGLE).is_file():
        return INDEX
    try:
        files = set(_weight_map(folder / INDEX).values())
    except ConfigError:
        return SINGLE
    return INDEX if SINGLE in files else SINGLE


def _weight_map(index: Path) -> dict[str, str]:
    files = hub.read_json(index, ConfigError).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise ConfigError(f"{index.name} has no weight_map from tensors to files")
    return files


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
