"""Metrics of requests, by tenant and by adapter, in a bounded number of series. For use on one event loop."""

import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, Summary
from prometheus_client.metrics import MetricWrapperBase

from polyrank.lora.registration import Registration
from polyrank.server.vllm_metrics import BulkHistogram
from polyrank.store.rollout import MOST_IN_SPLIT

MOST_TENANTS = 100
MOST_ADAPTERS = 200
MOST_VERSIONS = MOST_IN_SPLIT  # of each adapter: those last used, as a training loop makes thousands
IDLE_SECONDS = 900  # a name that is idle for this long loses its series when another needs the room
# These labels cannot clash with real ones: no tenant's id starts with "@", and no adapter's name has one.
OTHER = "@other"
NOBODY = "@none"
OPERATOR = "@operator"
BASE = "@base"

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_KINDS = "prompt", "cached", "completion"

Labels = tuple[str, ...]


Series = set[tuple[MetricWrapperBase, Labels]]


@dataclass
class _Holder:
    """The series of one tenant or adapter."""

    used: float = 0.0
    own: Series = field(default_factory=set)
    by_version: OrderedDict[str, Series] = field(default_factory=OrderedDict)  # the least recently used first


def _remove(series: Series) -> None:
    for metric, labels in series:
        metric.remove(*labels)


class _BoundedLabels:
    """Limits how many tenants or adapters have series of their own. The rest share the series of OTHER."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._holders: OrderedDict[Labels, _Holder] = OrderedDict()

    def series(self, metric: MetricWrapperBase, name: Labels, *more: str) -> Any:
        holder = self._holder(name)
        if not holder:
            return metric.labels(*(OTHER for _ in name), *more)
        holder.own.add((metric, (*name, *more)))
        return metric.labels(*name, *more)

    def version_series(self, metric: MetricWrapperBase, adapter: Registration, *more: str) -> Any:
        name = _name_of(adapter)
        holder = self._holder(name)
        if not holder:
            return metric.labels(OTHER, OTHER, OTHER, *more)
        version = str(adapter.version)
        holder.by_version.setdefault(version, set()).add((metric, (*name, version, *more)))
        holder.by_version.move_to_end(version)
        if len(holder.by_version) > MOST_VERSIONS:
            _remove(holder.by_version.popitem(last=False)[1])
        return metric.labels(*name, version, *more)

    def _holder(self, name: Labels) -> _Holder | None:
        """Returns the name's entry and marks it as used, or None if there is no room for it."""
        now = time.monotonic()
        if name not in self._holders:
            if len(self._holders) >= self._capacity:
                oldest, holder = next(iter(self._holders.items()))
                if now - holder.used < IDLE_SECONDS:
                    return None
                del self._holders[oldest]
                _remove(holder.own.union(*holder.by_version.values()))
            self._holders[name] = _Holder()
        self._holders.move_to_end(name)
        self._holders[name].used = now
        return self._holders[name]


class RequestMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return BulkHistogram(f"polyrank_{name}_seconds", text, ["tenant"], buckets=buckets, registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"polyrank_{name}", text, labels, registry=registry)

        def summary(name: str, text: str, *labels: str) -> Summary:
            return Summary(f"polyrank_{name}_seconds", text, labels, registry=registry)

        self._tenants = _BoundedLabels(MOST_TENANTS)
        self._adapters = _BoundedLabels(MOST_ADAPTERS)
        self._second = 0
        self._recent: dict[str, BulkHistogram] = {}  # the series of `_between_tokens` that were used in that second
        by_adapter = ("owner", "adapter")
        self._queue = histogram("queue", "From a request's arrival until it joins the batch")
        self._first_token = histogram("first_token", "From a request's arrival to its first token")
        self._between_tokens = histogram("between_tokens", "Between the tokens of an answer", (0.0025, *_SECONDS[:12]))
        self._whole = histogram("request", "From a completed request's arrival to its end")
        self._requests = counter("tenant_requests", "Requests that were accepted and have ended", "tenant", "outcome")
        self._tokens = counter("tenant_tokens", "Billed tokens; the cached are among the prompt's", "tenant", "kind")
        self._refusals = counter("refusals", "Requests that were answered with an error", "tenant", "reason")
        self._adapter_requests = counter("adapter_requests", "Requests that an adapter acted on", *by_adapter)
        self._adapter_tokens = counter("adapter_tokens", "The billed tokens of those requests", *by_adapter, "kind")
        self._adapter_first_token = summary("adapter_first_token", "Their time to the first token", *by_adapter)
        by_version = (*by_adapter, "version")
        self._version_requests = counter("version_requests", "Requests that a version acted on", *by_version, "outcome")
        self._version_tokens = counter("version_tokens", "The billed tokens of those requests", *by_version, "kind")
        self._version_first_token = summary("version_first_token", "Their time to the first token", *by_version)
        self._version_whole = summary("version_request", "The time to the end of those that completed", *by_version)

    def refused(self, tenant: str | None, reason: str) -> None:
        self._tenants.series(self._refusals, (tenant or NOBODY,), reason).inc()

    def started(self, tenant: str, adapters: Sequence[Registration], queued: float, first_token: float) -> None:
        self._tenants.series(self._queue, (tenant,)).observe(queued)
        self._tenants.series(self._first_token, (tenant,)).observe(first_token)
        for name in _names_of(adapters):
            self._adapters.series(self._adapter_first_token, name).observe(first_token)
        for adapter in adapters:
            self._adapters.version_series(self._version_first_token, adapter).observe(first_token)

    def continued(self, tenant: str, seconds: float, tokens: int) -> None:
        """Counts tokens that came `seconds` after their answer's last.

        This runs for every token, so a tenant's series is looked up only once a second.
        """
        second = int(time.monotonic())
        if second != self._second:
            self._second = second
            self._recent.clear()
        series = self._recent.get(tenant)
        if series is None:
            series = self._recent[tenant] = self._tenants.series(self._between_tokens, (tenant,))
        series.observe_many(seconds / tokens, tokens)

    def ended(self, record: Mapping[str, Any], adapters: Sequence[Registration]) -> None:
        """Counts a request that has ended. `record` is its usage record, as given to the ledger."""
        tenant = (record["tenant"],)
        self._tenants.series(self._requests, tenant, record["outcome"]).inc()
        if record["outcome"] == "completed":
            self._tenants.series(self._whole, tenant).observe(record["seconds"])
        for kind in _KINDS:
            self._tenants.series(self._tokens, tenant, kind).inc(record[f"{kind}_tokens"])
        for name in _names_of(adapters):
            self._adapters.series(self._adapter_requests, name).inc()
            for kind in _KINDS:
                self._adapters.series(self._adapter_tokens, name, kind).inc(record[f"{kind}_tokens"])
        for adapter in adapters:
            self._adapters.version_series(self._version_requests, adapter, record["outcome"]).inc()
            if record["outcome"] == "completed":
                self._adapters.version_series(self._version_whole, adapter).observe(record["seconds"])
            for kind in _KINDS:
                self._adapters.version_series(self._version_tokens, adapter, kind).inc(record[f"{kind}_tokens"])


def _name_of(adapter: Registration) -> Labels:
    return adapter.tenant or OPERATOR, adapter.name


def _names_of(adapters: Sequence[Registration]) -> list[Labels]:
    return [_name_of(adapter) for adapter in adapters] or [(OPERATOR, BASE)]
