"""Reads a client's arrays without unpickling, and checks them before the engine sees them."""

import hashlib
import io
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from polyrank.errors import RequestError

MAX_BYTES = 1 << 30
_MAX_ARRAYS = 16
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_LARGEST_VALUE = 1e9  # far above any model's activations, and its square is still finite in float32


def as_tensor(array: Any) -> Tensor:
    """Converts an array to a contiguous CPU tensor, sharing its memory where possible."""
    try:
        if isinstance(array, np.ndarray):
            return torch.from_numpy(np.require(array, requirements=("C", "W")))
        return torch.as_tensor(array).detach().cpu().contiguous()
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"it holds something that is not an array of numbers: {error}") from error


def fingerprint(arrays: Mapping[str, Any]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(arrays):
        tensor = as_tensor(arrays[name])
        digest.update(repr((name, tensor.dtype, tensor.shape)).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def read_file(content: bytes, lone_name: str) -> Mapping[str, Any]:
    """Reads the arrays of a safetensors file, or the one array of an .npy file, which is named `lone_name`."""
    try:
        if content.startswith(np.lib.format.MAGIC_PREFIX):
            return {lone_name: np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)}
        return safetensors.torch.load(content)
    except Exception as error:  # both readers raise many kinds on damaged files
        raise RequestError(
            f"it is not a whole safetensors or .npy file (torch.save's pickles are never opened): {error}"
        ) from error


class Arrays:
    """A client's named arrays, checked as they are taken. Each must be taken exactly once."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        if len(arrays) > _MAX_ARRAYS:
            raise RequestError(f"it holds more than {_MAX_ARRAYS} arrays")
        self._left = {name: as_tensor(array) for name, array in arrays.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str) -> Tensor:
        if name not in self._left:
            raise RequestError(f"it has no array named {name}")
        return self._left.pop(name)

    def floats(self, name: str) -> Tensor:
        tensor = self.take(name)
        if tensor.dtype not in _FLOATS:
            raise RequestError(f"{name} has type {tensor.dtype}, not a 16-bit or wider float")
        if not tensor.numel() or not tensor.ndim:
            raise RequestError(f"{name} is empty or a single number")
        if not all(abs(float(extreme)) <= _LARGEST_VALUE for extreme in torch.aminmax(tensor)):
            raise RequestError(f"{name} has values that are not finite, or beyond ±{_LARGEST_VALUE:g}")
        return tensor

    def integers(self, name: str, count: int, allowed: range, default: int | None = None) -> list[int]:
        if default is not None and name not in self:
            return [default] * count
        tensor = self.take(name)
        if tensor.dtype not in _INTEGERS or tensor.numel() != count:
            raise RequestError(f"{name} must be {count} whole numbers, not {tensor.dtype} {tuple(tensor.shape)}")
        values: list[int] = tensor.flatten().tolist()
        if not all(value in allowed for value in values):
            steps = f", in steps of {allowed.step}" if allowed.step > 1 else ""
            raise RequestError(f"{name} is {values}; each must be from {allowed[0]} to {allowed[-1]}{steps}")
        return values

    def finish(self) -> None:
        if self._left:
            raise RequestError(f"this model has no use for its array {min(self._left)[:80]!r}")


def shaped(tensor: Tensor, name: str, shape: tuple[int, ...], trailing: int) -> Tensor:
    """Reshapes a client's tensor to `shape`, or refuses it.

    The last `trailing` dimensions must match. Those before may be split or joined in any way, as by a batch of one.
    """
    if tensor.shape[-trailing:] != shape[-trailing:] or tensor.numel() != math.prod(shape):
        raise RequestError(f"{name} has shape {tuple(tensor.shape)}, but this model and its sizes need {shape}")
    return tensor.reshape(shape)
