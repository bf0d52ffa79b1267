"""Measures, at start-up, the memory that the largest allowed media will need. Only here is dummy media built."""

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

# The largest picture could take a CPU an hour. Memory grows in step with the patches, so a small one is scaled up.
_CPU_SAMPLE_TOKENS = 256
_FRAGMENTATION = 1.25


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (each.untyped_storage() for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return {storage.data_ptr(): storage for storage in storages}


class _HostPeak(TorchDispatchMode):
    """torch keeps no statistics of host memory, so this adds up the live results of its operations."""

    def __init__(self) -> None:
        super().__init__()
        self._live: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, known = func(*args, **kwargs or {}), _storages((args, kwargs))
        self._live.update({address: each for address, each in _storages(result).items() if address not in known})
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


def _size(piece: Mapping[str, torch.Tensor]) -> int:
    return sum(each.numel() for each in piece.values())


def _working_bytes(
    model: LoadedModel, encoder: Encoder, sample: MediaData, full: MediaData, pieces: int, rank: int
) -> int:
    """The most that the tower or the projector needs at once for `full`, beside what the caches hold."""
    kernels = model.decoder.kernels

    def tower(acting: ActiveAdapters) -> object:
        return encoder.run_tower(tuple(sorted(sample.pieces, key=_size)[-pieces:]), acting)

    def projector(acting: ActiveAdapters) -> object:
        features = torch.zeros(sample.feature_shape, dtype=kernels.activation_dtype, device=kernels.device)
        return encoder.run_projector(features, sample.geometry, "", acting)

    def measure(run: Callable[[ActiveAdapters], object]) -> int:
        heights = [0]  # of the linear layers' inputs, which decide what adapters on them would need
        peak = peak_bytes(kernels.device, lambda: run(ActiveAdapters(heights.append)))
        return peak + kernels.lora_scratch_bytes(max(heights), rank)

    full_piece, sample_piece = (max(map(_size, data.pieces)) for data in (full, sample))
    most = max(measure(tower) * full_piece / sample_piece, measure(projector) * full.feature_size / sample.feature_size)
    return int(_FRAGMENTATION * most)


def media_bytes(
    config: EngineConfig, model: LoadedModel, modalities: Iterable[Modality], length: int, pieces: int, summed_rank: int
) -> int:
    """To set aside for both encoder caches, and for a step that takes `pieces` of the largest item through a tower."""
    kernels, unit = model.decoder.kernels, model.decoder.kernels.activation_dtype.itemsize
    working = embeddings = features = 0
    for modality in (each for each in modalities if config.media_limit(each.name)):
        full = modality.dummy(length)
        sample = modality.dummy(min(length, _CPU_SAMPLE_TOKENS)) if kernels.device.type == "cpu" else full
        encoder = model.encoders[modality.name]
        try:
            working = max(working, _working_bytes(model, encoder, sample.data, full.data, pieces, summed_rank))
        except torch.OutOfMemoryError as error:
            raise ConfigError(
                f"The largest {modality.name} that is allowed does not fit beside the weights. "
                "Lower --max-model-len, or the sizes in --mm-processor-kwargs"
            ) from error
        # An item that is larger than a whole cache is let in by itself.
        rows = max(config.encoder_cache_tokens, full.positions.embeddings)
        embeddings = max(embeddings, rows * encoder.levels * model.decoder.residual.width * unit)
        features = max(features, int(config.tower_cache_gb * 2**30), full.data.feature_size * unit)
    return working + embeddings + features
