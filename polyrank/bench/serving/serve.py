"""`polyrank bench serve`: measures a running server and reports on it."""

import dataclasses
import secrets
import statistics
from collections.abc import Sequence

import numpy as np
from aiohttp import ClientSession
from rich.table import Table
from rich.text import Text

from polyrank.bench.serving import client
from polyrank.bench.serving.client import BenchError, Report, Run, Selector
from polyrank.bench.serving.memory import MemoryWatch
from polyrank.bench.serving.workloads import Workload

PROBE = "Once upon a time"  # many continuations are about as likely, so that any adapter changes the choice
PROBE_TOKENS = 24


def by_number(base: Selector, index: int | None) -> Selector:
    """Selects an adapter by index, for llama.cpp's server.

    It needs an explicit scale of zero to switch adapters off.
    """
    return {**base, "lora": [{"id": index or 0, "scale": int(index is not None)}]}


async def _selectors(
    http: ClientSession, workload: Workload, names: Sequence[str], by_index: bool
) -> tuple[Selector, list[Selector]]:
    """Returns the request fields that select the base model, and those that select each adapter of the workload."""
    base_name, listed = await client.served_models(http)
    base: Selector = {"model": base_name}
    if by_index:
        return by_number(base, None), [by_number(base, index) for index in range(workload.adapters)]
    names = names or listed
    if len(names) < workload.adapters:
        raise BenchError(f"The workload needs {workload.adapters} adapters, but there are {len(names)}")
    return base, [{"model": name} for name in names[: workload.adapters]]


async def _check_adapters_act(http: ClientSession, base: Selector, adapters: Sequence[Selector]) -> None:
    """Checks that each adapter changes the answer, since a server that ignored its adapters would look fast."""
    plain = await client.complete(http, base, PROBE, PROBE_TOKENS)
    for adapter in adapters:
        if (await client.complete(http, adapter, PROBE, PROBE_TOKENS)).text == plain.text:
            raise BenchError(f"The adapter {dict(adapter)} gives the base model's answer")


def _milliseconds(seconds: Sequence[float]) -> dict[str, float] | None:
    return {f"p{share}": 1000 * float(np.percentile(seconds, share)) for share in (50, 90, 99)} if seconds else None


def summarise(runs: Sequence[Run]) -> Report:
    rates = [sum(timing.tokens for timing in run.timings) / run.seconds for run in runs]
    timings = [timing for run in runs for timing in run.timings]
    return {
        "output_tokens_per_second": statistics.median(rates),
        "output_tokens_per_second_by_run": rates,
        "first_token_ms": _milliseconds([timing.arrivals[0] - timing.sent for timing in timings]),
        "between_tokens_ms": _milliseconds([gap for timing in timings for gap in timing.gaps]),
        "request_ms": _milliseconds([timing.arrivals[-1] - timing.sent for timing in timings]),
        "prompt_tokens_per_request": statistics.mean(timing.prompt_tokens for timing in timings),
        "client_cpu_us_per_token": 1e6
        * sum(run.cpu_seconds for run in runs)
        / sum(timing.tokens for timing in timings),
    }


async def measure(
    url: str,
    workload: Workload,
    *,
    repeats: int = 3,
    names: Sequence[str] = (),
    by_index: bool = False,
    check_adapters: bool = True,
    api_key: str | None = None,
    pid: int | None = None,
) -> Report:
    async with client.connected(url, api_key) as http:
        memory = MemoryWatch(http, pid)
        base, adapters = await _selectors(http, workload, names, by_index)
        if check_adapters and adapters:
            await _check_adapters_act(http, base, adapters)
        # Prompts are new in each run, or a prefix cache would answer them.
        warm_up = dataclasses.replace(workload, requests=max(workload.concurrency, len(adapters)))
        await client.run(http, warm_up, adapters or [base], secrets.randbits(64))
        with memory.watching():
            runs = [await client.run(http, workload, adapters or [base], secrets.randbits(64)) for _ in range(repeats)]
    return {"url": url, "workload": dataclasses.asdict(workload), **summarise(runs), "peak_memory_bytes": memory.peak}


def table(report: Report) -> Table:
    result = Table(title=Text(report["url"]), show_header=False)
    by_run = ", ".join(f"{rate:.1f}" for rate in report["output_tokens_per_second_by_run"])
    result.add_row("Output tokens a second", f"{report['output_tokens_per_second']:.1f} (median of {by_run})")
    for label, name in ("Time to first token", "first_token_ms"), ("Time between tokens", "between_tokens_ms"):
        result.add_row(label, ", ".join(f"{share} {value:.1f} ms" for share, value in (report[name] or {}).items()))
    peak = report["peak_memory_bytes"]
    result.add_row("Peak resident memory", f"{peak / 1e9:.2f} GB" if peak else "unknown: pass --pid")
    result.add_row("This client's CPU time", f"{report['client_cpu_us_per_token']:.0f} µs a token")
    return result
