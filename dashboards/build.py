"""Writes the dashboards in grafana/boards with Grafana's Foundation SDK: python dashboards/build.py"""

from pathlib import Path

from grafana_foundation_sdk.builders import dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, DataSourceRef, VariableRefresh

BOARDS = Path(__file__).parent / "grafana" / "boards"
SOURCE = DataSourceRef(type_val="prometheus", uid="${source}")
TENANT = 'tenant=~"$tenant"'

Panel = timeseries.Panel | stat.Panel


def series(name: str, *matchers: str) -> str:
    selector = ", ".join(['instance=~"$instance"', *matchers])
    return f"polyrank_{name}{{{selector}}}"


def rate(name: str, *matchers: str, by: str = "") -> str:
    return f"sum{by and f' by ({by}) '}(rate({series(name, *matchers)}[$__rate_interval]))"


def quantile(share: float, name: str, *matchers: str, by: str = "") -> str:
    return f"histogram_quantile({share}, {rate(f'{name}_bucket', *matchers, by=', '.join(filter(None, ['le', by])))})"


def mean(name: str, by: str = "") -> str:
    return f"{rate(f'{name}_sum', by=by)} / ({rate(f'{name}_count', by=by)} > 0)"


def plot(title: str, unit: str, lines: dict[str, str], text: str = "") -> Panel:
    panel = timeseries.Panel().title(title).description(text).datasource(SOURCE).unit(unit).min(0)
    panel.fill_opacity(10).span(8).height(8)
    for letter, (legend, query) in zip("ABCDEF", lines.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).legend_format(legend))
    return panel


def figure(title: str, unit: str, query: str) -> Panel:
    target = prometheus.Dataquery().ref_id("A").expr(query)
    return stat.Panel().title(title).datasource(SOURCE).unit(unit).span(4).height(4).with_target(target)


def latency(title: str, name: str) -> Panel:
    return plot(title, "s", {f"p{percent}": quantile(percent / 100, f"{name}_seconds") for percent in (50, 95, 99)})


def by_tenant(title: str, name: str) -> Panel:
    return plot(f"{title}, p95", "s", {"{{tenant}}": quantile(0.95, f"{name}_seconds", TENANT, by="tenant")})


def busiest(title: str, unit: str, query: str) -> Panel:
    text = "The highest ten. @other stands for the adapters beyond the 200 that have series of their own."
    return plot(title, unit, {"{{adapter}} of {{owner}}": f"topk(10, {query})"}, text)


def hit_rate(title: str, cache: str) -> Panel:
    own = f'cache="{cache}"'
    hits, lookups = rate("cache_hits_total", own, by="source"), rate("cache_lookups_total", own)
    return plot(f"{title}: hit rate", "percentunit", {"{{source}}": f"{hits} / on () group_left () ({lookups} > 0)"})


def tier(title: str, prefix: str) -> Panel:
    return plot(title, "ops", {name: rate(f"{prefix}_{name}_total") for name in ("loads", "evictions")})


def overview() -> list[Panel]:
    return [
        figure("Healthy servers", "none", f"sum({series('healthy')})"),
        figure("Requests a second", "short", rate("tenant_requests_total")),
        figure("Generated tokens a second", "short", rate("generated_tokens_total")),
        figure("First token, p95", "s", quantile(0.95, "first_token_seconds")),
        figure("KV pool in use", "percentunit", f"max({series('kv_cache_usage_ratio')})"),
        figure("Adapters registered", "short", f"max({series('adapters_registered')})"),
        plot(
            "Tokens a second",
            "short",
            {kind: rate(f"{kind}_tokens_total") for kind in ("prompt", "cached", "generated")},
        ),
        plot("Sequences", "short", {state: f"sum({series(f'requests_{state}')})" for state in ("running", "waiting")}),
        plot("Requests by outcome", "reqps", {"{{outcome}}": rate("tenant_requests_total", by="outcome")}),
        latency("First token", "first_token"),
        latency("Between tokens", "between_tokens"),
        latency("Whole request", "request"),
        latency("In the queue", "queue"),
        plot("Refusals", "reqps", {"{{reason}}": rate("refusals_total", by="reason")}),
        plot(
            "Steps",
            "ops",
            {
                "all": rate("batch_adapters_count"),
                "graph replays": rate("graph_replays_total"),
                "preemptions": rate("preemptions_total"),
                "failed": rate("failed_steps_total"),
            },
        ),
    ]


def tenants() -> list[Panel]:
    def tokens(kind: str) -> str:
        return rate("tenant_tokens_total", TENANT, f'kind="{kind}"', by="tenant")

    unfinished = rate("tenant_requests_total", TENANT, 'outcome!="completed"', by="tenant, outcome")
    return [
        plot("Requests", "reqps", {"{{tenant}}": rate("tenant_requests_total", TENANT, by="tenant")}),
        plot("Prompt tokens a second", "short", {"{{tenant}}": tokens("prompt")}),
        plot("Completion tokens a second", "short", {"{{tenant}}": tokens("completion")}),
        by_tenant("In the queue", "queue"),
        by_tenant("First token", "first_token"),
        by_tenant("Between tokens", "between_tokens"),
        plot(
            "Cached share of prompts", "percentunit", {"{{tenant}}": f"{tokens('cached')} / ({tokens('prompt')} > 0)"}
        ),
        plot("Refusals", "reqps", {"{{tenant}}: {{reason}}": rate("refusals_total", TENANT, by="tenant, reason")}),
        plot("Requests that did not complete", "reqps", {"{{tenant}}: {{outcome}}": unfinished}),
    ]


def adapters() -> list[Panel]:
    name = "owner, adapter"
    counts = {"device": "adapters_on_device", "host": "adapters_on_host", "registered": "adapters_registered"}
    pools = {"adapters on the device": "adapter_pool", "adapters on the host": "adapter_host", "KV": "kv_cache"}
    return [
        busiest("Requests by adapter", "reqps", rate("adapter_requests_total", by=name)),
        busiest("Completion tokens a second", "short", rate("adapter_tokens_total", 'kind="completion"', by=name)),
        busiest("First token, mean", "s", mean("adapter_first_token_seconds", by=name)),
        plot("Adapters by tier", "short", {legend: f"sum({series(each)})" for legend, each in counts.items()}),
        tier("Host to device", "adapter"),
        tier("Disk to host", "adapter_host"),
        plot(
            "Pools in use", "percentunit", {key: f"max({series(f'{each}_usage_ratio')})" for key, each in pools.items()}
        ),
        plot(
            "Distinct adapters in a step",
            "short",
            {"mean": mean("batch_adapters"), "p95": quantile(0.95, "batch_adapters")},
        ),
        plot("Adapters on disk", "bytes", {"{{instance}}": series("adapter_disk_bytes")}),
        hit_rate("KV", "kv").span(6),
        hit_rate("Media embeddings", "embeddings").span(6),
        hit_rate("Tower features", "tower").span(6),
        hit_rate("Processor output", "processor").span(6),
    ]


def board(name: str, title: str, panels: list[Panel], **labels: str) -> str:
    """`labels` become variables. Each has the metric that lists its values."""
    built = dashboard.Dashboard(f"Polyrank: {title}").uid(f"polyrank-{name}").tags(["polyrank"])
    built.refresh("10s").time("now-1h", "now").tooltip(DashboardCursorSync.CROSSHAIR)
    built.with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
    for label, metric in {"instance": "polyrank_healthy", **labels}.items():
        variable = dashboard.QueryVariable(label).datasource(SOURCE).query(f"label_values({metric}, {label})")
        variable.multi(True).include_all(True).all_value(".*").refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        built.with_variable(variable)
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number))
    return JSONEncoder(sort_keys=True, indent=2).encode(built.build()) + "\n"


def boards() -> dict[str, str]:
    return {
        "overview.json": board("overview", "overview", overview()),
        "tenants.json": board("tenants", "tenants", tenants(), tenant="polyrank_tenant_requests_total"),
        "adapters.json": board("adapters", "adapters and caches", adapters()),
    }


if __name__ == "__main__":
    for file, text in boards().items():
        (BOARDS / file).write_text(text)
