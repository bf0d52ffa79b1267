"""Serves `/metrics`. The engine's figures are read at each scrape, so they cost a step nothing."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from polyrank.core.engine import Engine, Stats
from polyrank.kernels.interface import PAGE_TOKENS
from polyrank.server.http import engine_of
from polyrank.server.request_metrics import MOST_ADAPTERS

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # which every Prometheus reads
SCRAPED = "polyrank.scraped"  # in the ASGI scope: the request came to the metrics port of a gateway
ONLY_METRICS = Response("This port has only /metrics\n", 404)
_BATCH_ADAPTER_BUCKETS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256)
# The label `cache`: its field of `Stats`.
_CACHES = {"kv": "kv", "embeddings": "embeddings", "tower": "features", "processor": "processor"}
# Field of `Stats`: name, help.
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens admitted, cached ones included"),
    "cached_tokens": ("cached_tokens", "Prompt tokens answered by the prefix cache"),
    "generated_tokens": ("generated_tokens", "Tokens generated"),
    "guessed_tokens": ("guessed_tokens", "Draft tokens proposed by prompt lookup"),
    "accepted_guesses": ("accepted_guesses", "Draft tokens that were accepted"),
    "failed_steps": ("failed_steps", "Steps that raised, whose sequences were tried again one at a time"),
    "preemptions": ("preemptions", "Running sequences sent back to the queue"),
    "adapter_loads": ("adapter_loads", "Adapters copied to the device"),
    "adapter_evictions": ("adapter_evictions", "Adapters that gave up their room on the device"),
    "adapter_host_loads": ("adapter_host_loads", "Adapters read from the disk"),
    "adapter_host_evictions": ("adapter_host_evictions", "Adapters that gave up their room on the host"),
    "encoder_runs": ("encoder_runs", "Media items sent through a tower"),
    "projector_runs": ("projector_runs", "Media items sent through a projector"),
    "processor_runs": ("processor_runs", "Media items decoded and processed"),
    "graph_captures": ("graph_captures", "Graphs captured"),
    "graph_replays": ("graph_replays", "Steps run from a graph"),
}
_GAUGES = {
    "running": ("requests_running", "Sequences in the batch"),
    "waiting": ("requests_waiting", "Sequences in the queue"),
    "kv_usage": ("kv_cache_usage_ratio", "Share of the KV pool held by running sequences"),
    "adapters_on_device": ("adapters_on_device", "Adapters in the device pool"),
    "adapter_pool_usage": ("adapter_pool_usage_ratio", "Share of the adapter pool in use"),
    "adapters_on_host": ("adapters_on_host", "Adapters in the host's cache"),
    "adapter_host_usage": ("adapter_host_usage_ratio", "Share of that cache in use"),
    "graph_fallback": ("graph_fallback", "1 if the self-check found a bad graph, so that all steps run eagerly"),
    "adapters_registered": ("adapters_registered", "Names of adapters"),
    "adapter_disk_bytes": ("adapter_disk_bytes", "Bytes of stored adapters"),
}
_VLLM_NAMES = {"running": "num_requests_running", "waiting": "num_requests_waiting", "kv_usage": "kv_cache_usage_perc"}


def _vllm_counters(stats: Stats, model: str) -> Iterator[Metric]:
    for name, text, value in (
        ("prompt_tokens", _COUNTERS["prompt_tokens"][1], stats.prompt_tokens),
        ("prompt_tokens_cached", _COUNTERS["cached_tokens"][1], stats.cached_tokens),
        ("generation_tokens", _COUNTERS["generated_tokens"][1], stats.generated_tokens),
        ("prefix_cache_queries", "Tokens looked up in the prefix cache", stats.kv.lookups),
        ("prefix_cache_hits", "Tokens found in the prefix cache", stats.kv.own + stats.kv.cross_tenant),
        ("num_preemptions", _COUNTERS["preemptions"][1], stats.preemptions),
        ("spec_decode_num_draft_tokens", _COUNTERS["guessed_tokens"][1], stats.guessed_tokens),
        ("spec_decode_num_accepted_tokens", _COUNTERS["accepted_guesses"][1], stats.accepted_guesses),
    ):
        counter = CounterMetricFamily(f"vllm:{name}", text, labels=["model_name"])
        counter.add_metric([model], value)
        yield counter


def _gauge(name: str, text: str, value: float, **labels: str) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge


def _caches(stats: Stats) -> Iterator[Metric]:
    asked = CounterMetricFamily("polyrank_cache_lookups", "Tokens for KV, and media items otherwise", labels=["cache"])
    found = CounterMetricFamily("polyrank_cache_hits", "The lookups that a cache answered", labels=["cache", "source"])
    for cache, field in _CACHES.items():
        hits = getattr(stats, field)
        asked.add_metric([cache], hits.lookups)
        for source in "own", "cross_tenant":
            found.add_metric([cache, source], getattr(hits, source))
    yield from (asked, found)


def _batch_adapters(stats: Stats) -> Metric:
    counts = stats.steps_by_adapters.items()
    buckets = [
        (str(float(bound)), sum(steps for adapters, steps in counts if adapters <= bound))
        for bound in _BATCH_ADAPTER_BUCKETS
    ]
    buckets.append(("+Inf", sum(steps for _, steps in counts)))
    total = sum(adapters * steps for adapters, steps in counts)
    return HistogramMetricFamily("polyrank_batch_adapters", "Distinct adapters or stacks in a step", buckets, total)


class _Snapshot(Collector):
    def __init__(self, engine: Engine, running: Sequence[str], waiting: Sequence[str]) -> None:
        self._engine = engine
        self._running = running
        self._waiting = waiting

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        for field, (name, text) in _COUNTERS.items():
            yield CounterMetricFamily(f"polyrank_{name}", text, getattr(stats, field))
        for field, (name, text) in _GAUGES.items():
            yield GaugeMetricFamily(f"polyrank_{name}", text, getattr(stats, field))
        yield GaugeMetricFamily("polyrank_healthy", "1 unless the engine has stopped or stalled", self._engine.healthy)
        yield from (*_caches(stats), _batch_adapters(stats), *self._for_gateways(stats))
        yield from _vllm_counters(stats, self._engine.name)

    def _for_gateways(self, stats: Stats) -> Iterator[Metric]:
        """Yields the series that inference gateways route by, under vLLM's names."""
        for field, name in _VLLM_NAMES.items():
            yield _gauge(f"vllm:{name}", _GAUGES[field][1], getattr(stats, field), model_name=self._engine.name)
        yield _gauge(
            "vllm:lora_requests_info",
            "The adapters of open requests, at this time",
            time.time(),
            max_lora=str(stats.adapter_slots),
            running_lora_adapters=",".join(self._running),
            waiting_lora_adapters=",".join(self._waiting),
        )
        sizes = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(stats.kv_pages)}
        sizes["kv_cache_size_tokens"] = str(PAGE_TOKENS * stats.kv_pages)  # TRL sizes its rollouts by it
        yield _gauge("vllm:cache_config_info", "The KV pool", 1, **sizes)


def new_registry() -> CollectorRegistry:
    disable_created_metrics()  # they would add a `_created` series beside every other
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def _adapters(app: Starlette, queued: bool) -> list[str]:
    """Returns the adapters of queued or of running requests.

    A gateway compares them with a request's `model`, so they are bare names, whoever owns them.
    """
    reservations = (reservation for reservation in app.state.quotas if reservation.queued == queued)
    return sorted({name for reservation in reservations for _, name in reservation.adapters})[:MOST_ADAPTERS]


async def _on_own_thread(app: Starlette, write: Callable[[], bytes]) -> bytes:
    """A scrape shares no thread with any tenant's work."""
    text: bytes = await asyncio.wrap_future(app.state.workers.metrics.submit(write))
    return text


async def own_metrics(app: Starlette) -> bytes:
    snapshot = _Snapshot(app.state.engine, _adapters(app, queued=False), _adapters(app, queued=True))
    return await _on_own_thread(app, lambda: generate_latest(snapshot) + generate_latest(app.state.metrics))


class _Merged(Collector):
    """Merges the replicas' metrics, giving each series the label `replica`.

    They are not summed, because a sum of counters would fall whenever a replica restarts.
    """

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for replica, text in self._texts.items():
            for family in text_string_to_metric_families(text):
                samples = family.samples
                family.samples = []
                merged = families.setdefault(family.name, family)
                merged.samples += [sample._replace(labels=sample.labels | {"replica": replica}) for sample in samples]
        yield from families.values()


async def metrics(request: Request) -> Response:
    """Serves the metrics of all the servers that share this state."""
    if not engine_of(request).members.together:
        return Response(await own_metrics(request.app), media_type=_CONTENT_TYPE)
    reports = await request.app.state.peers.reports()
    texts = {replica: report["metrics"] for replica, report in reports.items()}
    merged = await _on_own_thread(request.app, lambda: generate_latest(_Merged(texts)))
    return Response(merged, media_type=_CONTENT_TYPE)


class MetricsPort:
    """Middleware for the metrics port, which serves this process's `/metrics` without a key, and nothing else."""

    def __init__(self, app: ASGIApp, port: int | None) -> None:
        self._app = app
        self._port = port

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get(SCRAPED):
            app = await metrics(Request(scope))
        elif self._port and scope["type"] != "lifespan" and scope["server"][1] == self._port:
            wanted = scope["type"] == "http" and scope["path"] == "/metrics"
            app = Response(await own_metrics(scope["app"]), media_type=_CONTENT_TYPE) if wanted else ONLY_METRICS
        await app(scope, receive, send)
