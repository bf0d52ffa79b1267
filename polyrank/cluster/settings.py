"""The settings with which the gateway and every replica start."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from polyrank.core.config import EngineConfig
from polyrank.server.auth import Keys
from polyrank.tenants.settings import ConfiguredTenant


@dataclass(frozen=True, kw_only=True)
class Settings:
    engine: EngineConfig
    keys: Keys
    most_queued: int
    drain_seconds: int
    start_logging: Callable[[], None]
    strict_fields: bool = False
    tenants: Mapping[str, ConfiguredTenant] | None = None  # those of a --config file, if there is one
    lora_modules: Sequence[tuple[str, str]] = ()
    replicas: int = 1
    max_replicas: int | None = None
    autoscaling: Mapping[str, Any] = field(default_factory=dict)  # Ray Serve's own fields
    replica_cpus: int | None = None
    routing: str = "affinity"
