"""Measures, at start-up, the memory that the largest allowed media will need. Only here is dummy media built."""

import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from polyrank.core.config import EngineConfig
from polyrank.errors import ConfigError
from polyrank.models.checkpoint import LoadedModel
from polyrank.models.encoder import ActiveAdapters, Encoder
from polyrank.multimodal.item import MediaData
from polyrank.multimodal.modality import Modality

# The largest image could take a CPU an hour. Memory grows in step with the patches, so a small one is scaled up.
_CPU_SAMPLE_TOKENS = 256
_FRAGMENTATION = 1.25


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor))
    return {storage.data_ptr(): storage for storage in storages}


class _HostPeak(TorchDispatchMode):
    """Tracks peak host memory by adding up the live results of torch's operations: torch keeps no such statistics."""

    def __init__(self) -> None:
        super().__init__()
        self._live: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        inputs = _storages((args, kwargs))
        self._live.update({address: storage for address, storage in _storages(result).items() if address not in inputs})
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._live.values()))
        return result


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with _HostPeak() as watch:
        work()
    return int(watch.peak)


def _size(tile: Mapping[str, torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tile.values())


def _projected_shape(data: MediaData, tiles: int) -> tuple[int, ...]:
    """The shape of the most features that the projector takes at once."""
    if not data.by_tile:
        return data.feature_shape
    rows, *rest = data.feature_shape
    count = len(data.pieces)
    return rows // count * min(tiles, count), *rest


def _working_bytes(
    model: LoadedModel, encoder: Encoder, sample: MediaData, full: MediaData, tiles: int, rank: int
) -> int:
    """Returns the most bytes that the tower or the projector needs at once for `full`, beside the caches."""
    kernels = model.decoder.kernels

    def tower(adapters: ActiveAdapters) -> object:
        return encoder.run_tower(tuple(sorted(sample.pieces, key=_size)[-tiles:]), adapters)

    def projector(adapters: ActiveAdapters) -> object:
        features = torch.zeros(_projected_shape(sample, tiles), dtype=kernels.activation_dtype, device=kernels.device)
        return encoder.run_projector(features, sample.geometry, "", adapters)

    def measure(run: Callable[[ActiveAdapters], object]) -> int:
        row_counts = [0]  # of the linear layers' inputs; they decide how much scratch adapters on those layers need
        peak = peak_bytes(kernels.device, lambda: run(ActiveAdapters(row_counts.append)))
        return peak + kernels.lora_scratch_bytes(max(row_counts), rank)

    full_tile = max(map(_size, full.pieces))
    sample_tile = max(map(_size, sample.pieces))
    tower_bytes = measure(tower) * full_tile / sample_tile
    full_values = math.prod(_projected_shape(full, tiles))
    sample_values = math.prod(_projected_shape(sample, tiles))
    projector_bytes = measure(projector) * full_values / sample_values
    return int(_FRAGMENTATION * max(tower_bytes, projector_bytes))


def media_bytes(
    config: EngineConfig, model: LoadedModel, modalities: Iterable[Modality], length: int, tiles: int, summed_rank: int
) -> int:
    """Returns the bytes to set aside for media.

    They cover both encoder caches, and a step that takes `tiles` tiles of the largest item through a tower.
    """
    kernels = model.decoder.kernels
    itemsize = kernels.activation_dtype.itemsize
    working = embeddings = features = 0
    for modality in modalities:
        if not config.media_limit(modality.name) or modality.encoder not in model.encoders:
            continue
        full = modality.dummy(length)
        sample = modality.dummy(min(length, _CPU_SAMPLE_TOKENS)) if kernels.device.type == "cpu" else full
        encoder = model.encoders[modality.encoder]
        try:
            working = max(working, _working_bytes(model, encoder, sample.data, full.data, tiles, summed_rank))
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"The largest {modality.name} that is allowed does not fit beside the weights. "
                "Lower --max-model-len, or the sizes in --mm-processor-kwargs"
            ) from error
        # An item that is larger than a whole cache is still admitted, on its own.
        rows = max(config.encoder_cache_tokens, full.positions.embeddings)
        embeddings = max(embeddings, rows * encoder.levels * model.decoder.residual.width * itemsize)
        features = max(features, int(config.tower_cache_gb * 2**30), full.data.feature_size * itemsize)
    return working + embeddings + features
