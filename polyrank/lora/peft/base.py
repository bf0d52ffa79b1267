"""The base model's own tensors, which some adapters are defined against."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from functools import cached_property

import torch
from cachetools import LRUCache
from torch import Tensor

from polyrank.errors import AdapterError

Readers = Mapping[str, Callable[[], Tensor]]  # by the tensors' names in current transformers

_SAMPLES = 32
_CACHE_BYTES = 256 << 20


def fingerprint(readers: Readers) -> str:
    """Hashes a few values of each tensor, enough to tell a model from any other, even its own full fine-tune."""
    digest = hashlib.sha256()
    for name in sorted(name for name in readers if not name.endswith((".inv_freq", ".position_ids"))):
        tensor = readers[name]()
        sample = tensor.flatten()[:: max(1, tensor.numel() // _SAMPLES)]
        digest.update(repr((name, tuple(tensor.shape))).encode() + sample.bfloat16().float().numpy().tobytes())
    return digest.hexdigest()


class Base:
    """Gives access to the base model's checkpoint while adapters are read.

    `open_files` maps the checkpoint anew. It is not kept mapped, since few adapters need it.

    Adapters are read against what `served` makes of the files, which differs if the model is quantised. The fingerprint
    is that of the files themselves, so that a state folder outlasts a change of --quantization.
    """

    def __init__(
        self, name: str, open_files: Callable[[], Readers], served: Callable[[Readers], Readers], tied: bool
    ) -> None:
        self.name = name
        self.tied = tied
        self._open_files = open_files
        self._served = served
        self.fingerprint = fingerprint(open_files())
        self._lock = threading.Lock()
        self._factors: LRUCache[object, tuple[Tensor, Tensor]]
        self._factors = LRUCache(_CACHE_BYTES, getsizeof=lambda pair: sum(factor.nbytes for factor in pair))

    def open(self) -> Readers:
        readers = self._open_files()
        if fingerprint(readers) != self.fingerprint:
            raise AdapterError("This adapter needs the base model's files, and they have changed since the start")
        return self._served(readers)

    def principal_factors(self, module: str, weight: Callable[[], Tensor], rank: int) -> tuple[Tensor, Tensor]:
        """Returns B and A of the weight's best approximation of this rank.

        They are cached, because the SVD is slow and a training loop asks again with every checkpoint.
        """
        with self._lock:
            factors = self._factors.get((module, rank))
            if factors is None:
                left, values, right = torch.linalg.svd(weight(), full_matrices=False)
                roots = values[:rank].sqrt()
                factors = self._factors[module, rank] = left[:, :rank] * roots, roots[:, None] * right[:rank]
        return factors


class BaseTensors:
    """The base model's tensors, opened on first use and kept while one adapter is read."""

    def __init__(self, base: Base) -> None:
        self.base = base

    @cached_property
    def _readers(self) -> Readers:
        return self.base.open()

    def get(self, name: str) -> Tensor | None:
        """Returns a tensor of the checkpoint, dequantised if need be, or None if there is no such tensor."""
        return self._readers[name]() if name in self._readers else None

    def __getitem__(self, name: str) -> Tensor:
        return self._readers[name]()
