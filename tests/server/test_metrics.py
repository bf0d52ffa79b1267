"""What /metrics says, and the dashboards and alerts against a real Prometheus."""

import itertools
import json
import math
import re
import runpy
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import httpx
import pytest
import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from polyrank.server import request_metrics
from tests.support.engines import Gate, eventually
from tests.support.paths import ROOT
from tests.support.pictures import encoded, picture, says
from tests.support.serving import serving
from tests.support.tenants import ADMIN, tenant

DASHBOARDS = ROOT / "dashboards"
BOARDS = sorted((DASHBOARDS / "grafana" / "boards").iterdir())
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def scrape(http):
    """Gives a function that sums a metric's samples with certain labels."""
    families = text_string_to_metric_families(http.get("/metrics", headers=ADMIN).text)
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [
            each.value for each in samples if each.name == f"polyrank_{name}" and labels.items() <= each.labels.items()
        ]
        assert found, (name, labels)
        return sum(found)

    total.samples = samples
    return total


def look(client, seed, model="base", **fields):
    body = {"model": model, "messages": says(encoded(picture(seed)), "?"), "max_tokens": 4, "ignore_eos": True}
    return client.post("/v1/chat/completions", json=body | fields)


def check_vllm_s_names(total):
    """After five requests, with six answers of four tokens."""

    def vllm(name, **labels):
        wanted = f"vllm:{name}", {"model_name": "base", **labels}
        (value,) = [each.value for each in total.samples if (each.name, each.labels) == wanted]
        return value

    assert vllm("generation_tokens_total") == vllm("request_generation_tokens_sum") == 24
    assert vllm("prompt_tokens_total") == vllm("request_prompt_tokens_sum") == vllm("prefix_cache_queries_total") == 18
    assert vllm("prefix_cache_hits_total") == vllm("prompt_tokens_cached_total") == total("cached_tokens_total") > 0
    assert [vllm("request_success_total", finished_reason=reason) for reason in ("length", "stop", "abort")] == [
        6,
        0,
        0,
    ]
    assert vllm("time_to_first_token_seconds_count") == vllm("e2e_request_latency_seconds_bucket", le="7680.0") == 6
    assert vllm("inter_token_latency_seconds_count") == 18
    queue, prefill, decode = (vllm(f"request_{name}_time_seconds_sum") for name in ("queue", "prefill", "decode"))
    assert min(queue, prefill) > 0
    assert vllm("time_to_first_token_seconds_sum") == pytest.approx(queue + prefill)
    assert vllm("request_inference_time_seconds_sum") == pytest.approx(prefill + decode)
    assert vllm("e2e_request_latency_seconds_sum") == pytest.approx(queue + prefill + decode)
    assert 3 * vllm("request_time_per_output_token_seconds_sum") == pytest.approx(decode)


def test_tenants_adapters_latencies_and_refusals(start, lm):
    with serving(start(lm, ["A"]), admin="boss") as http:
        a, b = tenant(http, "a", limits={"requests_per_minute": 3}), tenant(http, "b")
        for client in a, b:
            client.upload("mine", lm.adapters["B"]).raise_for_status()
        statuses = [a.ask(model="mine"), a.ask(model="mine"), a.ask(), b.ask(model="mine", n=2), b.ask(model="A")]
        statuses += [b.ask(), b.ask(model="none"), b.ask(n=0), http.get("/v1/models")]
        assert [each.status_code for each in statuses] == [200, 200, 429, 200, 200, 200, 404, 400, 401]
        total = scrape(http)
    for owner, adapter, requests, tokens in (
        ("a", "mine", 2, 8),
        ("b", "mine", 1, 8),
        ("@operator", "A", 1, 4),
        ("@operator", "@base", 1, 4),
    ):
        assert total("adapter_requests_total", owner=owner, adapter=adapter) == requests
        assert total("adapter_tokens_total", owner=owner, adapter=adapter, kind="completion") == tokens
    assert [total("tenant_tokens_total", tenant="a", kind=kind) for kind in ("prompt", "cached", "completion")] == [
        6,
        2,
        8,
    ]
    assert [
        total(f"{name}_seconds_count", tenant="b") for name in ("queue", "first_token", "request", "between_tokens")
    ] == [3, 3, 3, 12]
    assert 0 < total("queue_seconds_sum") < total("first_token_seconds_sum") < total("request_seconds_sum")
    check_vllm_s_names(total)
    refusals = {(each.labels["tenant"], each.labels["reason"]) for each in total.samples if "refusals" in each.name}
    assert refusals == {
        ("a", "requests_per_minute"),
        ("b", "not_found"),
        ("b", "invalid_request"),
        ("@none", "unauthorized"),
    }
    assert (
        total("batch_adapters_bucket", le="0.0") == 4
        and total("batch_adapters_sum") == total("batch_adapters_count") - 4
    )


def test_each_cache_counts_its_own_hits_and_those_across_tenants(start, vlm):
    with serving(start(vlm), admin="boss") as http:
        a, b = tenant(http, "a"), tenant(http, "b")
        replies = [look(a, 0), look(a, 0, "A"), look(a, 0, "projector"), look(b, 0, "B"), look(b, 0), look(b, 0)]
        usages, total = [each.json()["usage"] for each in replies], scrape(http)

    def counts(cache):
        hits = (total("cache_hits_total", cache=cache, source=source) for source in ("own", "cross_tenant"))
        return [total("cache_lookups_total", cache=cache), *hits]

    cached = [each["prompt_tokens_details"]["cached_tokens"] for each in usages]
    assert counts("kv")[0] == sum(each["prompt_tokens"] for each in usages)
    assert sum(counts("kv")[1:]) == sum(cached) and counts("kv")[2] == cached[4] > 0
    assert (counts("processor"), counts("embeddings"), counts("tower")) == ([6, 2, 3], [4, 1, 1], [2, 1, 0])


def test_gateways_see_the_adapters_of_open_requests(start, lm):
    engine = start(lm, ["A"], max_loras=3, max_num_seqs=1)

    def info():
        (sample,) = [each for each in scrape(http).samples if each.name == "vllm:lora_requests_info"]
        assert sample.value == pytest.approx(time.time(), abs=60)
        return [sample.labels[name] for name in ("max_lora", "running_lora_adapters", "waiting_lora_adapters")]

    with serving(engine, admin="boss") as http, ThreadPoolExecutor() as threads:
        (client := tenant(http, "t")).upload("A", lm.adapters["B"]).raise_for_status()
        with Gate(engine) as gate:
            threads.submit(
                http.post, "/v1/completions", json={"model": "A", "prompt": "x", "min_tokens": 9}, headers=ADMIN
            )
            gate.allow(3)
            threads.submit(client.ask, model="A")
            eventually(lambda: info() == ["3", "A", "A"])  # as each request's `model` has it
        eventually(lambda: info() == ["3", "", ""])


def test_ten_thousand_adapters_make_a_bounded_number_of_series(start, lm, monkeypatch):
    adapter, counted = start(lm, ["A"]).adapter("A"), request_metrics.RequestMetrics(registry := CollectorRegistry())

    def serve(number):
        own = [replace(adapter, name=f"a{number}", tenant=f"t{number % 1000}")]
        record = {"tenant": own[0].tenant, "outcome": "completed", "seconds": 1}
        counted.started(own[0].tenant, own, 0, 0)
        counted.ended(record | dict.fromkeys(("prompt_tokens", "cached_tokens", "completion_tokens"), 1), own)

    def requests():
        samples = [each for family in registry.collect() for each in family.samples if "_created" not in each.name]
        assert len(samples) < 10_000
        return {
            each.labels["adapter"]: each.value for each in samples if each.name == "polyrank_adapter_requests_total"
        }

    for number in range(10_000):
        serve(number)
    assert len(requests()) == 201 and (requests()["a0"], requests()["@other"]) == (1, 9800)
    monkeypatch.setattr(request_metrics, "IDLE_SECONDS", 0)
    serve(5000)
    assert len(requests()) == 201 and "a5000" in requests() and "a0" not in requests()


def test_the_dashboards_are_what_their_source_builds_and_grafana_s_sdk_reads_them():
    register_default_plugins()
    assert runpy.run_path(str(DASHBOARDS / "build.py"))["boards"]() == {each.name: each.read_text() for each in BOARDS}
    for board in (json.loads(each.read_text()) for each in BOARDS):
        assert json.loads(JSONEncoder().encode(Dashboard.from_json(board))) == board


@needs_prometheus
def test_promtool_accepts_the_config_and_every_alert_fires_in_a_test():
    folder = DASHBOARDS / "prometheus"
    subprocess.run(["promtool", "check", "config", "--lint-fatal", "prometheus.yml"], cwd=folder, check=True)
    subprocess.run(["promtool", "test", "rules", "alerts_test.yml"], cwd=folder, check=True)
    (group,), cases = (
        yaml.safe_load((folder / "alerts.yml").read_text())["groups"],
        yaml.safe_load((folder / "alerts_test.yml").read_text()),
    )
    tested = {each["alertname"] for case in cases["tests"] for each in case["alert_rule_test"] if each["exp_alerts"]}
    assert tested == {rule["alert"] for rule in group["rules"]}


@pytest.fixture
def prometheus(tmp_path):
    """Starts one, with the project's config, on a target."""
    processes = []

    def start(target):
        config = yaml.safe_load((DASHBOARDS / "prometheus" / "prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        config["rule_files"] = [str(DASHBOARDS / "prometheus" / each) for each in config["rule_files"]]
        config["scrape_configs"][0] |= {
            "static_configs": [{"targets": [target]}],
            "authorization": {"credentials": "boss"},
        }
        (tmp_path / "config").write_text(yaml.safe_dump(config))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = (
            f"--config.file={tmp_path}/config",
            f"--storage.tsdb.path={tmp_path}/data",
            f"--web.listen-address={address}",
        )
        processes.append(subprocess.Popen(["prometheus", *flags]))
        return httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False)

    yield start
    for process in processes:
        process.kill()
        process.wait()


@needs_prometheus
def test_every_panel_has_data_from_a_loaded_server(start, vlm, prometheus):
    panels = [panel for board in BOARDS for panel in json.loads(board.read_text())["panels"]]
    queries = {target["expr"] for panel in panels for target in panel["targets"]}
    assert len(queries) > len(panels) > 30

    def is_empty(query):
        query = query.replace("$__rate_interval", "5m").replace("$instance", ".*").replace("$tenant", ".*")
        reply = api.get("/query", params={"query": query}).json()
        assert reply["status"] == "success", (query, reply)
        return all(math.isnan(float(each["value"][1])) for each in reply["data"]["result"])

    def load():
        seed = next(seeds)
        for client, model in itertools.product(clients, ("A", "projector", "none")):
            look(client, seed, model)
        body = {"prompt": "x", "max_tokens": 400, "ignore_eos": True, "stream": True}
        with clients[0].stream("POST", "/v1/completions", json=body) as response:
            next(response.iter_lines())
        with suppress(httpx.ConnectError, json.JSONDecodeError):
            queries.intersection_update([query for query in queries if is_empty(query)])
        return not queries

    with (
        serving(start(vlm, max_loras=1, max_cpu_loras=2), admin="boss") as http,
        prometheus(http.base_url.netloc.decode()) as api,
    ):
        clients, seeds = [tenant(http, name) for name in "ab"], itertools.count()
        with suppress(AssertionError):
            eventually(load)
        assert [query for query in queries if is_empty(query)] == []
        eventually(
            lambda: {rule["health"] for rule in api.get("/rules").json()["data"]["groups"][0]["rules"]} == {"ok"}
        )
        text = http.get("/metrics", headers=ADMIN).text
    names = set(re.findall(r"polyrank_\w+", (DASHBOARDS / "prometheus" / "alerts.yml").read_text()))
    assert names <= set(re.findall(r"^\w+", text, re.MULTILINE))
    ours = "".join(line for line in text.splitlines(keepends=True) if "vllm:" not in line)
    subprocess.run(["promtool", "check", "metrics"], input=ours, text=True, check=True)
