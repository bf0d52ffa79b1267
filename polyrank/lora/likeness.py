"""Finds out whether an adapter is a further-trained copy of one that already acts for a modality."""

import threading
import zlib
from collections.abc import Callable, Mapping

import torch
from cachetools import LRUCache
from torch import Tensor

from polyrank.lora.adapter import Adapter
from polyrank.lora.registration import Level
from polyrank.lora.weights import LoraWeights

Sketch = dict[str, Tensor]  # by module

_PROBES = 16
_LEAST_COSINE = 0.5  # of two updates. LoRAs that were trained apart are nearly orthogonal
_KEPT_SKETCHES = 8


def sketch_of(weights: LoraWeights) -> Sketch:
    """Multiplies each module's update, scale · B A, by random matrices on both sides, which keeps angles on average.

    The factors themselves say nothing: two LoRAs from one seed share their A, and one update has many factorings.
    """
    sketch = {}
    for module, lora in weights.updates.items():
        if lora.a is not None and lora.b is not None and lora.a.ndim == 2:
            generator = torch.Generator().manual_seed(zlib.crc32(module.encode()))
            left = torch.randn(_PROBES, len(lora.b), generator=generator)
            right = torch.randn(lora.a.shape[1], _PROBES, generator=generator)
            sketch[module] = lora.scale * (left @ lora.b.float()) @ (lora.a.float() @ right)
    return sketch


def cosine(first: Sketch, second: Sketch) -> float:
    product = sum(float((first[module] * second[module]).sum()) for module in first.keys() & second.keys())
    squares = [sum(float(values.square().sum()) for values in sketch.values()) for sketch in (first, second)]
    return product / (squares[0] * squares[1]) ** 0.5 if all(squares) else 0.0


class NearCopies:
    """Compares new adapters with the modalities'. `read` sketches a stored adapter, and is called once for each."""

    def __init__(self, read: Callable[[Adapter], Sketch]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._sketches: LRUCache[str, Sketch] = LRUCache(_KEPT_SKETCHES)

    def notices(self, digest: str, weights: LoraWeights, by_modality: Mapping[str, Level]) -> list[str]:
        """Returns a warning for each modality on whose adapter these weights would stack nearly the same again."""
        # An exact copy acts only once.
        others = {modality: level for modality, level in by_modality.items() if level.adapter.manifest.digest != digest}
        own = sketch_of(weights) if others else {}
        return [
            f"It is a near copy of {level.registration.name!r}, which acts on every request with {modality} input. The "
            f"two stack, so that update would act twice. For it to act in that one's place, the operator registers it "
            f"with modality={modality} (--modality, or --default-mm-loras)"
            for modality, level in others.items()
            if cosine(own, self._sketch(level.adapter)) >= _LEAST_COSINE
        ]

    def _sketch(self, adapter: Adapter) -> Sketch:
        with self._lock:
            if adapter.digest not in self._sketches:
                self._sketches[adapter.digest] = self._read(adapter)
            return self._sketches[adapter.digest]
