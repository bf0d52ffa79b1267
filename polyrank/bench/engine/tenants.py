"""`polyrank bench tenants`: what one tenant's flood costs another, weights, and a shared system prompt. No HTTP."""

import asyncio
import dataclasses
import itertools
import random
import statistics
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import aclosing

import numpy as np

from polyrank.bench.engine.in_process import fresh_request
from polyrank.bench.serving.client import Report
from polyrank.core.engine import Engine, tune_interpreter
from polyrank.core.request import Request, SamplingParams

_BATCH_SLOTS = 16
_PROMPT_TOKENS = 32
_OUTPUT_TOKENS = 16
_WEIGHTS = {"one": 1, "two": 2, "four": 4}


class _Traffic:
    """Sends requests for a fixed time, then cuts off those still open.

    A request that has no token by then counts as having waited until then.
    """

    def __init__(self, engine: Engine) -> None:
        self.tokens: Counter[str] = Counter()
        self.waits: dict[str, list[float]] = {}
        self._engine = engine
        self._tasks: list[asyncio.Task[None]] = []

    async def _request(self, label: str, tenant: str) -> None:
        request = dataclasses.replace(fresh_request(_PROMPT_TOKENS, _OUTPUT_TOKENS), tenant=tenant)
        sent = time.perf_counter()
        first = None
        try:
            async with aclosing((await self._engine.prepare(request)).stream()) as deltas:
                async for delta in deltas:
                    self.tokens[label] += len(delta.tokens) + (0 if first else _PROMPT_TOKENS)
                    first = first or time.perf_counter()
        finally:
            self.waits.setdefault(label, []).append((first or time.perf_counter()) - sent)

    async def _user(self, label: str, tenant: str) -> None:
        while True:
            await self._request(label, tenant)

    async def _arrivals(self, label: str, tenant: str, rate: float, seed: int) -> None:
        rng = random.Random(seed)
        due = time.perf_counter()
        while True:
            due += rng.expovariate(rate)
            await asyncio.sleep(due - time.perf_counter())
            self._tasks.append(asyncio.create_task(self._request(label, tenant)))

    async def run(
        self, seconds: float, users: Mapping[str, int], rates: Mapping[str, tuple[str, float]], seed: int = 0
    ) -> "_Traffic":
        """Runs the traffic for `seconds`.

        `users` gives each tenant's number of closed-loop users. `rates` gives Poisson arrivals by label, as a tenant
        and a rate.
        """
        sources = [self._user(tenant, tenant) for tenant, count in users.items() for _ in range(count)]
        sources += [self._arrivals(label, tenant, rate, seed) for label, (tenant, rate) in rates.items()]
        self._tasks += map(asyncio.create_task, sources)
        await asyncio.sleep(seconds)
        for task in self._tasks:
            task.cancel()
        for outcome in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome
        while self._engine.stats().running or self._engine.stats().waiting:
            await asyncio.sleep(0.01)
        return self


def _flood(engine: Engine, seconds: float, repeats: int) -> Report:
    """Measures a light tenant beside a flood.

    The first-come, first-served baseline is the same traffic under one tenant.
    """
    busy = asyncio.run(_Traffic(engine).run(seconds / 4, {"one": 2 * _BATCH_SLOTS}, {}))
    capacity = busy.tokens.total() / (_PROMPT_TOKENS + _OUTPUT_TOKENS) / (seconds / 4)
    runs: dict[str, list[_Traffic]] = {"fair": [], "first_come": []}
    for seed, kind in itertools.product(range(repeats), runs):
        rates = {"flood": ("one", 10 * capacity), "light": ("light" if kind == "fair" else "one", capacity / 10)}
        runs[kind].append(asyncio.run(_Traffic(engine).run(seconds, {}, rates, seed)))
    p95 = {
        kind: float(np.percentile([wait for run in kind_runs for wait in run.waits.get("light", [])], 95))
        for kind, kind_runs in runs.items()
    }
    rate = {
        kind: statistics.median(run.tokens.total() / seconds for run in kind_runs) for kind, kind_runs in runs.items()
    }
    return {
        "capacity_requests_per_second": capacity,
        **{f"{kind}_light_p95_first_token_seconds": wait for kind, wait in p95.items()},
        "first_token_fair_over_first_come": p95["fair"] / p95["first_come"],
        **{f"{kind}_tokens_per_second": tokens_per_second for kind, tokens_per_second in rate.items()},
        "throughput_fair_over_first_come": rate["fair"] / rate["first_come"],
    }


def _weights(engine: Engine, seconds: float) -> Report:
    tokens = asyncio.run(_Traffic(engine).run(seconds, dict.fromkeys(_WEIGHTS, 2 * _BATCH_SLOTS), {})).tokens
    unit = tokens.total() / sum(_WEIGHTS.values())
    return {f"share_over_due_at_weight_{weight}": tokens[name] / unit / weight for name, weight in _WEIGHTS.items()}


def _system_prompt(engine: Engine, tokens: int) -> Report:
    names = [engine.tenants.put(f"reader{index}", {})[0].id for index in range(16)]
    text = engine.codec.decode(engine.codec.encode("Answer briefly and politely. " * tokens, False)[:tokens])
    messages = [[{"role": "system", "content": text}, {"role": "user", "content": f"I am {name}"}] for name in names]
    params = SamplingParams(max_tokens=1)
    results = engine.batch(
        [
            Request(messages=conversation, tenant=name, params=params)
            for conversation, name in zip(messages, names, strict=True)
        ]
    )
    return {
        "prompt_tokens": sum(len(result.prompt_token_ids) for result in results),
        "computed_tokens": sum(len(result.prompt_token_ids) - result.cached_tokens for result in results),
        "prefills_of_the_system_prompt": sum(result.cached_tokens < tokens for result in results),
    }


def measure(model: str, seconds: float, repeats: int) -> Report:
    with Engine(model, max_num_seqs=_BATCH_SLOTS) as engine:
        tune_interpreter()
        for name, weight in (_WEIGHTS | {"light": 1}).items():
            engine.tenants.put(name, {"weight": weight})
        return {
            "flood": _flood(engine, seconds, repeats),
            "weights": _weights(engine, seconds),
            "system": _system_prompt(engine, min(1000, engine.max_model_len // 2)),
        }
