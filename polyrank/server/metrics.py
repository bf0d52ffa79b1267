"""Prometheus metrics. They are read from the engine when scraped, so a step pays nothing for them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from polyrank.core.engine import Engine

# Field of `Stats`: name, help.
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens admitted, cached ones included"),
    "cached_tokens": ("cached_tokens", "Prompt tokens answered by the prefix cache"),
    "generated_tokens": ("generated_tokens", "Tokens generated"),
    "guessed_tokens": ("guessed_tokens", "Tokens guessed by prompt lookup"),
    "accepted_guesses": ("accepted_guesses", "Guessed tokens that were right"),
    "preemptions": ("preemptions", "Running sequences sent back to the queue"),
    "adapter_loads": ("adapter_loads", "Adapters copied to the device"),
    "adapter_evictions": ("adapter_evictions", "Adapters that gave up their room on the device"),
    "adapter_host_loads": ("adapter_host_loads", "Adapters read from the disk"),
    "adapter_host_evictions": ("adapter_host_evictions", "Adapters that gave up their room on the host"),
    "encoder_runs": ("encoder_runs", "Media items sent through a tower"),
    "projector_runs": ("projector_runs", "Media items sent through a projector"),
    "processor_runs": ("processor_runs", "Media items decoded and processed"),
    "graph_captures": ("graph_captures", "Decode graphs captured"),
    "graph_replays": ("graph_replays", "Decode steps run from a graph"),
}
_GAUGES = {
    "running": ("requests_running", "Sequences in the batch"),
    "waiting": ("requests_waiting", "Sequences in the queue"),
    "kv_usage": ("kv_cache_usage_ratio", "Share of the KV pool held by running sequences"),
    "adapters_on_device": ("adapters_on_device", "Adapters in the device pool"),
    "adapter_pool_usage": ("adapter_pool_usage_ratio", "Share of the adapter pool in use"),
    "adapters_on_host": ("adapters_on_host", "Adapters in the host's cache"),
    "adapter_host_usage": ("adapter_host_usage_ratio", "Share of that cache in use"),
    "adapters_registered": ("adapters_registered", "Names of adapters"),
    "adapter_disk_bytes": ("adapter_disk_bytes", "Bytes of stored adapters"),
}
_VLLM_NAMES = {"running": "num_requests_running", "waiting": "num_requests_waiting", "kv_usage": "kv_cache_usage_perc"}


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = vars(self._engine.stats())
        for field, (name, text) in _COUNTERS.items():
            yield CounterMetricFamily(f"polyrank_{name}", text, stats[field])
        for field, (name, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"polyrank_{name}", text, stats[field])
        for field, name in _VLLM_NAMES.items():  # gateways and autoscalers read these
            gauge = GaugeMetricFamily(f"vllm:{name}", _GAUGES[field][1], labels=["model_name"])
            gauge.add_metric([self._engine.name], stats[field])
            yield gauge


def registry_for(engine: Engine) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_EngineCollector(engine))
    ProcessCollector(registry=registry)
    return registry
