"""A streaming load client for any server with OpenAI's completions route."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx

from polyrank.bench.workloads import Workload
from polyrank.errors import PolyrankError

Report = dict[str, Any]
Selector = Mapping[str, Any]  # the request fields that choose a model or an adapter


class BenchError(PolyrankError):
    """The server did not do what the figures would claim."""


@dataclass
class Timing:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of the events that carried a choice
    text: str = ""
    tokens: int = 0

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


@dataclass(frozen=True)
class Run:
    seconds: float
    timings: list[Timing]


@asynccontextmanager
async def connected(url: str, api_key: str | None) -> AsyncIterator[httpx.AsyncClient]:
    headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    root = url.rstrip("/").removesuffix("/v1")
    try:
        async with httpx.AsyncClient(base_url=root, headers=headers, limits=limits, timeout=600) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BenchError(f"The server at {url} could not be measured: {error!r}") from error


async def served_models(http: httpx.AsyncClient) -> tuple[str, list[str]]:
    """The base model's name, and the adapters'."""
    cards = (await http.get("/v1/models")).raise_for_status().json()["data"]
    base = next(card["id"] for card in cards if not card.get("parent"))
    return base, [card["id"] for card in cards if card.get("parent")]


async def complete(http: httpx.AsyncClient, selector: Selector, prompt: str | list[int], tokens: int) -> Timing:
    """One greedy request, which must yield exactly `tokens` tokens."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, **selector}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    timing = Timing(time.perf_counter())
    async with http.stream("POST", "/v1/completions", json=body) as response:
        if response.is_error:
            raise BenchError(f"The server answered {response.status_code}: {(await response.aread())[:500]!r}")
        async for line in response.aiter_lines():
            if not line.startswith("data:") or line.endswith("[DONE]"):
                continue
            event = json.loads(line[5:])
            if event.get("error"):
                raise BenchError(f"The stream ended with an error: {event['error']}")
            if event.get("choices"):
                timing.arrivals.append(time.perf_counter())
                timing.text += event["choices"][0].get("text") or ""
            if event.get("usage"):
                timing.tokens = event["usage"]["completion_tokens"]
    if timing.tokens != tokens or not timing.arrivals:
        raise BenchError(f"A request for {tokens} tokens reported {timing.tokens}. Does the server honour ignore_eos?")
    return timing


async def run(http: httpx.AsyncClient, workload: Workload, selectors: Sequence[Selector], seed: int) -> Run:
    """A closed loop: each of `concurrency` users sends its next request when its last one ends."""
    jobs: Iterator[tuple[list[int], Selector]] = zip(workload.prompts(seed), itertools.cycle(selectors))
    timings: list[Timing] = []

    async def user() -> None:
        for prompt, selector in jobs:
            timings.append(await complete(http, selector, prompt, workload.output_tokens))

    start = time.perf_counter()
    try:
        async with asyncio.TaskGroup() as users:
            for _ in range(workload.concurrency):
                users.create_task(user())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return Run(time.perf_counter() - start, timings)
