"""A streaming load client for any server with OpenAI's completions routes."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
from aiohttp import ClientSession

from polyrank.bench.serving.workloads import QUESTION, UNTILED, ImageSpec, Prompt, Workload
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
    prompt_tokens: int = 0

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


@dataclass(frozen=True)
class Run:
    seconds: float
    timings: list[Timing]
    cpu_seconds: float = 0.0  # that this process took from the server


@asynccontextmanager
async def connected(url: str, api_key: str | None) -> AsyncIterator[ClientSession]:
    headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {api_key}"} if api_key else {})
    root = url.rstrip("/").removesuffix("/v1") + "/"
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=600)
    if not root.startswith(("http://", "https://")):
        raise BenchError(f"{url!r} is not an http:// or https:// address")
    try:
        async with (
            aiohttp.TCPConnector(limit=0, force_close=True) as connector,
            ClientSession(root, connector=connector, headers=headers, timeout=timeout) as http,
        ):
            yield http
    except (aiohttp.ClientError, ValueError) as error:
        raise BenchError(f"The server at {url} could not be measured: {type(error).__name__}: {error}") from error


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        raise BenchError(f"The server answered {response.status}: {(await response.text(errors='replace'))[:500]}")


async def post(http: ClientSession, route: str, body: Mapping[str, Any]) -> None:
    async with http.post(route, json=body) as response:
        await _check(response)
        await response.read()


async def served_models(http: ClientSession) -> tuple[str, list[str]]:
    """Returns the base model's name, and the adapters' names."""
    async with http.get("v1/models") as response:
        await _check(response)
        cards = (await response.json()).get("data", [])
    bases = [card["id"] for card in cards if not card.get("parent")]
    if not bases:
        raise BenchError("The server lists no base model under /v1/models")
    return bases[0], [card["id"] for card in cards if card.get("parent")]


class Exchange:
    """One greedy request, which must yield exactly `tokens` tokens.

    The client may share its cores with the server, so the request is encoded before the clock starts, and the reply is
    parsed after it stops.
    """

    def __init__(self, selector: Selector, prompt: Prompt | ImageSpec, tokens: int) -> None:
        body: dict[str, Any] = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, **selector}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if isinstance(prompt, ImageSpec):
            content = [{"type": "image_url", "image_url": {"url": prompt.url}}, {"type": "text", "text": QUESTION}]
            body |= {"messages": [{"role": "user", "content": content}], "mm_processor_kwargs": UNTILED}
        else:
            body["prompt"] = prompt
        self._route = "v1/completions" if "prompt" in body else "v1/chat/completions"
        self._body = json.dumps(body).encode()
        self._tokens = tokens
        self._sent = 0.0
        self.chunks: list[tuple[float, bytes]] = []  # of the reply so far, each with its time of arrival

    async def send(self, http: ClientSession) -> None:
        self._sent = time.perf_counter()
        async with http.post(self._route, data=self._body) as response:
            await _check(response)
            while chunk := await response.content.readany():
                self.chunks.append((time.perf_counter(), chunk))

    def _events(self) -> Iterator[tuple[float, Any]]:
        rest = b""
        for arrival, chunk in self.chunks:
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    yield arrival, json.loads(line[5:].decode(errors="replace"))

    def timing(self) -> Timing:
        timing = Timing(self._sent)
        for arrival, event in self._events():
            if event.get("error"):
                raise BenchError(f"The stream ended with an error: {event['error']}")
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                text = choice.get("text") or delta.get("content") or ""
                if text or choice.get("finish_reason") or not delta.get("role"):  # the role may precede any token
                    timing.arrivals.append(arrival)
                    timing.text += text
            if usage := event.get("usage"):
                timing.tokens = usage["completion_tokens"]
                timing.prompt_tokens = usage.get("prompt_tokens", 0)
        if timing.tokens != self._tokens or not timing.arrivals:
            raise BenchError(
                f"A request for {self._tokens} tokens reported {timing.tokens}. Does the server honour ignore_eos?"
            )
        return timing


async def complete(http: ClientSession, selector: Selector, prompt: Prompt, tokens: int) -> Timing:
    return (await send_all(http, [(prompt, selector)], tokens, 1)).timings[0]


async def send_all(
    http: ClientSession, jobs: Iterable[tuple[Prompt | ImageSpec, Selector]], tokens: int, concurrency: int
) -> Run:
    """Sends the jobs in a closed loop: each of `concurrency` users sends its next request when its last one ends."""
    exchanges = [Exchange(selector, prompt, tokens) for prompt, selector in jobs]
    waiting = iter(exchanges)

    async def user() -> None:
        for exchange in waiting:
            await exchange.send(http)

    start = time.perf_counter()
    cpu_start = time.thread_time()
    try:
        async with asyncio.TaskGroup() as users:
            for _ in range(concurrency):
                users.create_task(user())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    seconds = time.perf_counter() - start
    cpu_seconds = time.thread_time() - cpu_start
    return Run(seconds, [exchange.timing() for exchange in exchanges], cpu_seconds)


async def run(http: ClientSession, workload: Workload, selectors: Sequence[Selector], seed: int) -> Run:
    jobs = zip(workload.inputs(seed), itertools.cycle(selectors))
    return await send_all(http, jobs, workload.output_tokens, workload.concurrency)
