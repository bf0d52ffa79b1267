"""Copies between host and device that do not make the host wait."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def staged(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A host tensor that `device` can fetch in its own time."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> Callable[[], list[Any]]:
    """Starts the copies. The function returned waits for them and gives each tensor as a list."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    done = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def wait() -> list[Any]:
        if done is not None:
            done.synchronize()
        return [copy.tolist() for copy in copies]

    return wait
