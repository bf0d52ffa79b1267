"""`polyrank bench registry`: what thousands of adapters, their loading and activated LoRAs cost, without HTTP."""

import asyncio
import dataclasses
import gc
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from polyrank.bench.adapters import RandomAdapters
from polyrank.bench.engine.in_process import fresh_request
from polyrank.bench.serving.client import Report
from polyrank.core.engine import Engine, tune_interpreter
from polyrank.core.request import Request

_USERS = 16
_Q_AND_V = ("q_proj", "v_proj")
_INVOCATION_TOKENS = [11, 12, 13]  # below the tokens of prompts
_MOVES = ("adapter_loads", "adapter_evictions", "adapter_host_loads", "adapter_host_evictions")


def _seconds(engine: Engine, requests: Iterable[Request]) -> float:
    """Times the requests in a closed loop, where each user sends its next request when its last one ends."""
    jobs = iter(list(requests))

    async def user() -> None:
        for request in jobs:
            await (await engine.prepare(request)).complete()

    async def run() -> float:
        start = time.perf_counter()
        await asyncio.gather(*(user() for _ in range(_USERS)))
        return time.perf_counter() - start

    return asyncio.run(run())


class _Bench:
    def __init__(self, model: str, folder: Path, fraction: float, repeats: int) -> None:
        self._model = model
        self._folder = folder
        self._fraction = fraction
        self._repeats = range(repeats)
        self._adapters = RandomAdapters(model)
        self._registered = 0
        self._tight: dict[str, Any] = {"max_loras": self._scaled(32), "max_cpu_loras": self._scaled(64)}

    def _scaled(self, count: int) -> int:
        return max(2, round(count * self._fraction))

    def _open(self, state: str = "full", **options: Any) -> Engine:
        gc.collect()
        return Engine(self._model, state_dir=self._folder / state, **options)

    def _register(self, count: int) -> None:
        """Fills the registry up to `count` adapters.

        The first 2,000 have rank 8 on q and v. The others, which only fill the registry, are tiny.
        """
        with self._open(**self._tight) as engine:
            for index in tqdm(range(self._registered, count), "Registering"):
                shape = (8, _Q_AND_V) if index < self._scaled(2000) else (1, ("0.self_attn.q_proj",))
                engine.add_adapter(f"a{index}", self._adapters.files(index, *shape))
        self._registered = max(count, self._registered)

    def many(self) -> Report:
        """Compares the same Zipf traffic with little room for adapters, and with all of them already on the device."""
        count = self._scaled(2000)
        self._register(count)
        rates: dict[str, list[float]] = {"tiered": [], "resident": []}
        moves = []
        for seed, kind in itertools.product(self._repeats, rates):
            weights = [1 / place for place in range(1, count + 1)]
            names = [f"a{index}" for index in random.Random(seed).choices(range(count), weights, k=self._scaled(256))]
            with self._open(**self._tight if kind == "tiered" else {}) as engine:
                warm = set(names) if kind == "resident" else [f"a{count - 1}"] * len(set(names))
                _seconds(engine, (fresh_request(2, 2, name) for name in warm))
                before = vars(engine.stats())
                seconds = _seconds(engine, (fresh_request(self._scaled(128), self._scaled(64), name) for name in names))
                after = vars(engine.stats())
            rates[kind].append((after["generated_tokens"] - before["generated_tokens"]) / seconds)
            if kind == "tiered":
                moves.append({name: after[name] - before[name] for name in _MOVES})
        return {
            **{f"{kind}_tokens_per_second": statistics.median(values) for kind, values in rates.items()},
            "tiered_over_resident": statistics.median(
                ours / theirs for ours, theirs in zip(*rates.values(), strict=True)
            ),
            **{name: statistics.median(counts[name] for counts in moves) for name in _MOVES},
        }

    def start(self) -> Report:
        """Measures start-up with an empty and a full registry, and the memory left by a sweep over many adapters."""
        self._register(self._scaled(10_000))
        seconds: dict[str, list[float]] = {"empty": [], "full": []}
        for _, state in itertools.product(self._repeats, seconds):
            gc.collect()
            start = time.perf_counter()
            with Engine(self._model, state_dir=self._folder / state):
                seconds[state].append(time.perf_counter() - start)
        budget = 64 << 20
        with self._open(
            lora_memory_bytes=budget // 2, lora_host_memory_bytes=budget, enable_prefix_caching=False
        ) as engine:
            _seconds(engine, (fresh_request(2, 1) for _ in range(4 * _USERS)))
            before = psutil.Process().memory_info().rss
            _seconds(engine, (fresh_request(2, 1, f"a{index}") for index in range(self._registered)))
            growth = psutil.Process().memory_info().rss - before
        return {
            "registered": self._registered,
            **{f"{state}_start_seconds": statistics.median(values) for state, values in seconds.items()},
            "budgets_mib": 1.5 * budget / 2**20,
            "memory_growth_mib": growth / 2**20,
        }

    def gaps(self) -> Report:
        """Measures a stream's longest gap while an adapter is registered and first used, in median decode steps."""
        report: dict[str, float] = {}
        seeds = itertools.count()
        with self._open("gaps") as engine:
            for streams in 1, _USERS:
                rounds = [
                    asyncio.run(self._gaps(engine, streams, next(seeds))) for _ in range(1 + 3 * len(self._repeats))
                ]
                step, quiet, loading = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
                figures = {"step_ms": 1000 * step, "longest_quiet_gap": quiet, "longest_gap_while_loading": loading}
                report |= {f"{streams}_streams_{name}": value for name, value in figures.items()}
        return report

    async def _gaps(self, engine: Engine, streams: int, seed: int) -> tuple[float, float, float]:
        files = self._adapters.files(seed, 16)
        arrivals: list[float] = []
        await asyncio.to_thread(engine.add_adapter, "streaming", self._adapters.files(1 << 30, 16))
        request = fresh_request(8, min(2000, engine.max_model_len - 8), "streaming")
        generation = await engine.prepare(
            dataclasses.replace(request, params=request.params.model_copy(update={"n": streams}))
        )

        async def load() -> None:
            await asyncio.to_thread(engine.add_adapter, f"new{seed}", files)
            await (await engine.prepare(fresh_request(1, 1, f"new{seed}"))).complete()

        quiet = self._scaled(24) + 2
        loading = None
        async with aclosing(generation.stream()) as deltas:
            async for delta in deltas:
                if delta.index == 0:
                    arrivals.append(time.perf_counter())
                if loading and loading.done() and len(arrivals) > quiet + 1:
                    break
                if not loading and len(arrivals) == quiet:
                    loading = asyncio.create_task(load())
        if loading:
            await loading
        gaps = [later - earlier for earlier, later in itertools.pairwise(arrivals)]
        step = statistics.median(gaps[1 : quiet - 1])
        return step, max(gaps[1 : quiet - 1]) / step, max(gaps[quiet - 1 :]) / step

    def activated(self) -> Report:
        """Times eight activated LoRAs that are asked together about one document, against the base's prefill of it."""
        names: Sequence[str] = [f"activated{index}" for index in range(8)]
        with self._open("activated") as engine:
            for seed, name in enumerate(names):
                engine.add_adapter(name, self._adapters.files(seed, 16, alora_invocation_tokens=_INVOCATION_TOKENS))

            def seconds(adapters: Sequence[str | None]) -> float:
                request = fresh_request(self._scaled(2000), 1)
                prompt = [*map(int, request.prompt or ()), *_INVOCATION_TOKENS, *range(200, 213)]
                return _seconds(
                    engine, (dataclasses.replace(request, prompt=prompt, adapter=name) for name in adapters)
                )

            rounds = [(seconds([None]), seconds(names)) for _ in range(1 + len(self._repeats))][1:]
        one, eight = (statistics.median(column) for column in zip(*rounds, strict=True))
        return {"one_prefill_seconds": one, "eight_activated_seconds": eight, "eight_over_one": eight / one}


def measure(model: str, only: Collection[str] | None, fraction: float, repeats: int) -> Report:
    """Runs the benchmark's parts. Their state folders take about 2 GB of temporary space for SmolLM2-135M."""
    with tempfile.TemporaryDirectory(prefix="polyrank-") as folder:
        bench = _Bench(model, Path(folder), fraction, repeats)
        tune_interpreter()  # as `polyrank serve` does
        parts = bench.many, bench.start, bench.gaps, bench.activated
        return {part.__name__: part() for part in parts if not only or part.__name__ in only}
