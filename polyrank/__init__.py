"""Polyrank serves many LoRA fine-tunes of one model in one batch."""

import importlib
from typing import TYPE_CHECKING, Any

from polyrank.errors import (
    AdapterError,
    ConfigError,
    ConflictError,
    ContextLengthError,
    EngineError,
    ForbiddenError,
    LimitError,
    NotFoundError,
    PolyrankError,
    RequestError,
    StorageError,
)

if TYPE_CHECKING:
    from polyrank.core.config import EngineConfig
    from polyrank.core.engine import Engine
    from polyrank.core.pooling import PoolingRequest, PoolingResult
    from polyrank.core.precompute import Precomputer
    from polyrank.core.request import Request, SamplingParams
    from polyrank.core.results import Choice, Delta, Result

__version__ = "0.1.0"

__all__ = [
    "AdapterError",
    "Choice",
    "ConfigError",
    "ConflictError",
    "ContextLengthError",
    "Delta",
    "Engine",
    "EngineConfig",
    "EngineError",
    "ForbiddenError",
    "LimitError",
    "NotFoundError",
    "PolyrankError",
    "PoolingRequest",
    "PoolingResult",
    "Precomputer",
    "Request",
    "RequestError",
    "Result",
    "SamplingParams",
    "StorageError",
]

_MODULES = {
    "Engine": "engine",
    "EngineConfig": "config",
    "PoolingRequest": "pooling",
    "PoolingResult": "pooling",
    "Precomputer": "precompute",
    "Request": "request",
    "SamplingParams": "request",
    "Choice": "results",
    "Delta": "results",
    "Result": "results",
}


def __getattr__(name: str) -> Any:
    """Importing torch takes seconds, which `--help` and the load client should not pay."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.core.{_MODULES[name]}"), name)
