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
        self._bytes = bytearray(_ALIGN)  # never empty
        self._places: dict[str, tuple[slice, torch.dtype, tuple[int, ...]]] = {}

    def __setitem__(self, name: str, values: NDArray[Any]) -> None:
        start = len(self._bytes)
        self._places[name] = slice(start, start + values.nbytes), _TYPES[values.dtype], values.shape
        self._bytes += values.tobytes()
        self._bytes += bytes(-values.nbytes % _ALIGN)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def send(self, device: torch.device) -> None:
        self._sent = upload(torch.frombuffer(self._bytes, dtype=torch.uint8), torch.uint8, device)

    def __getitem__(self, name: str) -> Tensor:
        place, dtype, shape = self._places[name]
        values = self._sent[place].view(dtype)
        return values if len(shape) == 1 else values.view(shape)


def download(tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
    """Starts copying the tensors to the host. The function returned waits for them and gives each tensor as a list."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait() -> list[Any]:
        if done is not None:
            done.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
