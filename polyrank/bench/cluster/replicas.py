"""`polyrank bench replicas`: the same Zipf traffic under each routing policy, on real replicas."""

import asyncio
import socket
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from rich.table import Table
from transformers import AutoConfig

from polyrank.bench.adapters import RandomAdapters
from polyrank.bench.cluster.zipf import Fleet, Tally, figures
from polyrank.bench.serving import client
from polyrank.bench.serving.process import Process

_SERIES = {
    "polyrank_request_seconds_count": "requests",
    "polyrank_request_seconds_sum": "open_seconds",
    "polyrank_adapter_loads_total": "adapter_loads",
    "polyrank_prompt_tokens_total": "prompt_tokens",
    "polyrank_cached_tokens_total": "cached_tokens",
}
_ROWS = {
    "adapter_loads_per_request": ("Adapter loads per request", ".3f"),
    "prefix_hit_rate": ("Prompt tokens from the cache", ".1%"),
    "busiest_by_requests": ("Busiest replica / mean, requests", ".2f"),
    "busiest_by_open_requests": ("The same, open requests", ".2f"),
    "requests_per_second": ("Requests/s", ",.1f"),
    "first_token_median_seconds": ("First token, median, s", ".3f"),
    "first_token_p99_seconds": ("First token, p99, s", ".3f"),
}


async def _tallies(http: aiohttp.ClientSession) -> dict[str, Tally]:
    tallies = defaultdict[str, Tally](Tally)
    async with http.get("metrics", raise_for_status=True) as response:
        for family in text_string_to_metric_families(await response.text()):
            for sample in (sample for sample in family.samples if sample.name in _SERIES):
                setattr(tallies[sample.labels["replica"]], _SERIES[sample.name], sample.value)
    return tallies


async def drive(url: str, fleet: Fleet) -> dict[str, Any]:
    """Sends the fleet's traffic to a server whose adapters are named by their numbers, and returns the figures."""
    jobs = [(prompt, {"model": str(adapter)}) for adapter, prompt in fleet.traffic()]
    async with client.connected(url, None) as http:
        await client.send_all(http, jobs[: fleet.warm_up], fleet.output_tokens, fleet.users)
        before = await _tallies(http)
        run = await client.send_all(http, jobs[fleet.warm_up :], fleet.output_tokens, fleet.users)
        after = await _tallies(http)
    if len(after) != fleet.replicas or before.keys() != after.keys():
        raise client.BenchError("A replica came or went during the run")
    tallies = [after[name] - before[name] for name in after]
    return figures(fleet, tallies, run.seconds, [timing.arrivals[0] - timing.sent for timing in run.timings])


def sizes(model: str, fleet: Fleet) -> list[object]:
    """Returns the flags that give a float32 replica the fleet's pool sizes."""
    config = AutoConfig.from_pretrained(model).get_text_config()
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    padded_head = -(-head // 16) * 16  # the CPU kernels pad a head to a multiple of 16
    kv_bytes = fleet.kv_tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * padded_head * 4
    length = fleet.prefix_tokens + fleet.own_tokens + fleet.output_tokens
    return [
        *("--dtype", "float32", "--kv-cache-memory-bytes", kv_bytes, "--max-model-len", length),
        *("--max-loras", fleet.held, "--max-cpu-loras", fleet.held_on_host),
    ]


async def _ready(url: str, process: Process) -> None:
    async with aiohttp.ClientSession() as http:
        while process.child.poll() is None:
            with suppress(aiohttp.ClientError):
                async with http.get(f"{url}/health", raise_for_status=True):
                    return
            await asyncio.sleep(0.5)
    raise process.failure()


def measure(model: str, fleet: Fleet, rank: int, cores: int, routings: Sequence[str], log: Path) -> dict[str, Any]:
    """Measures each routing policy on replicas of its own, so that it starts with empty caches."""
    results = {}
    maker = RandomAdapters(model)
    with tempfile.TemporaryDirectory(prefix="polyrank-") as work:
        for number in range(fleet.adapters):
            maker.write(Path(work, str(number)), number, rank)
        modules = [f"{number}={work}/{number}" for number in range(fleet.adapters)]
        for routing in routings:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            url = f"http://127.0.0.1:{port}"
            flags = "--port", port, "--replicas", fleet.replicas, "--replica-cpus", cores, "--routing", routing
            command = sys.executable, "-m", "polyrank", "serve", model, *flags, *sizes(model, fleet), "--lora-modules"
            with closing(Process([*command, *modules], log)) as process:
                asyncio.run(_ready(url, process))
                results[routing] = asyncio.run(drive(url, fleet))
    return results


def table(report: dict[str, Any]) -> Table:
    fleet = report["fleet"]
    title = f"{fleet['replicas']} replicas, each with room for {fleet['held']} of {fleet['adapters']:,} adapters"
    columns = [
        (kind, name, values) for kind in ("measured", "simulated") for name, values in report.get(kind, {}).items()
    ]
    shown = Table("", *(f"{routing}, {kind}" for kind, routing, _ in columns), title=title)
    for name, (label, form) in _ROWS.items():
        shown.add_row(label, *(format(values[name], form) for _, _, values in columns))
    return shown
