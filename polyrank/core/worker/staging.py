"""Copies between host and device that do not make the host wait."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_ALIGN = 16  # Triton compiles again for a pointer that is aligned to less
_TYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64", "float32", "float64")}


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


class StagingBuffer:
    """Packs arrays so that they reach the device in one copy.

    Put them in by name, call `send`, and take them out as tensors.
    """

    def __init__(self) -> None:
        self._parts = [bytes(_ALIGN)]  # never empty
        self._size = _ALIGN
        self._places: dict[str, tuple[int, torch.dtype, tuple[int, ...]]] = {}  # the offset is in elements

    def __setitem__(self, name: str, values: NDArray[Any]) -> None:
        """Takes a vector or a matrix."""
        self._places[name] = self._size // values.itemsize, _TYPES[values.dtype], values.shape
        padding = -values.nbytes % _ALIGN
        self._parts += values.tobytes(), bytes(padding)
        self._size += values.nbytes + padding

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def send(self, device: torch.device) -> None:
        sent = upload(torch.frombuffer(bytearray().join(self._parts), dtype=torch.int32), torch.int32, device)
        self._sent = {torch.int32: sent}  # the same bytes as each type that has been taken out

    def __getitem__(self, name: str) -> Tensor:
        offset, dtype, shape = self._places[name]
        if dtype not in self._sent:
            self._sent[dtype] = self._sent[torch.int32].view(dtype)
        return self._sent[dtype].as_strided(shape, (*shape[1:], 1), offset)


def download(tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
    """Starts copying the tensors to the host. The function returned waits for them and gives each tensor as a list."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait() -> list[Any]:
        if done is not None:
            done.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
