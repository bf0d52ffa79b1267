"""One kernel interface and its three back ends: reference (torch), Triton and CPU."""

import importlib.util
import logging

import torch

from polyrank.errors import ConfigError
from polyrank.kernels.base import Kernels
from polyrank.kernels.cpu import CpuKernels, best_instruction_set
from polyrank.kernels.interface import FP8
from polyrank.kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)


def select_kernels(name: str, device: torch.device, dtype: torch.dtype, fp8_kv: bool = False) -> Kernels:
    """Returns the back end called `name`; `auto` is the fastest one installed for the device."""
    kernels = _back_end(name, device, dtype)
    if fp8_kv:
        if isinstance(kernels, CpuKernels):
            raise ConfigError(
                "The CPU kernels have no FP8 KV cache. Omit --kv-cache-dtype, or try it slowly with --kernels reference"
            )
        kernels.kv_dtype = FP8
    return kernels


def _back_end(name: str, device: torch.device, dtype: torch.dtype) -> Kernels:
    if name == "reference":
        return ReferenceKernels(device, dtype)
    if name == "triton" or (name == "auto" and device.type == "cuda"):
        if importlib.util.find_spec("triton") is None:
            raise ConfigError("The GPU kernels need Triton, which is not installed: pip install triton")
        from polyrank.kernels.triton import TritonKernels

        return TritonKernels(device, dtype)
    if device.type != "cpu":
        raise ConfigError(f"The CPU kernels do not run on {device}")
    if instruction_set := best_instruction_set():
        return CpuKernels(dtype, instruction_set)
    problem = "The CPU kernels were not built. Install a C++ compiler and reinstall Polyrank to get them."
    if name == "cpu":
        raise ConfigError(problem)
    logger.warning("%s Running on the reference kernels, which are several times slower.", problem)
    return ReferenceKernels(device, dtype)
