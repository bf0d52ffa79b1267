"""What a comparison measures: a server over HTTP, or transformers behind a pipe."""

import asyncio
import contextlib
import itertools
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import psutil
from aiohttp import ClientError, ClientSession

from polyrank.bench.compare.fixtures import ON_EXPERTS, Fixtures
from polyrank.bench.serving import arrivals, client
from polyrank.bench.serving.client import BenchError, Report, Run, Selector
from polyrank.bench.serving.memory import MemoryWatch, resident_bytes
from polyrank.bench.serving.process import Process
from polyrank.bench.serving.serve import PROBE, PROBE_TOKENS, by_number
from polyrank.bench.serving.workloads import Arrival, ImageSpec, Prompt, Targets, Workload, as_text

Job = tuple[Prompt | ImageSpec, str | None]  # with the adapter's name
Measured = tuple[Run, int | None]  # with the peak of resident bytes
Result = TypeVar("Result")

_START_SECONDS = 900
_MOST_PROBED = 16
_SHORT_PROBE_TOKENS = 6
_ABORT_SECONDS = 1.5  # llama.cpp looks for closed connections once a second


class Server(ABC):
    """A server under measurement. All its methods but `close` are for use while it is `awake`."""

    def __init__(self, fixtures: Fixtures, process: Process | None) -> None:
        self.fixtures = fixtures
        self.process = process
        self.run_seconds: float | None = None  # an HTTP server fails if one call takes longer
        self._loaded: set[str] = set()

    def awake(self) -> contextlib.AbstractContextManager[None]:
        return self.process.awake() if self.process else contextlib.nullcontext()

    def close(self) -> None:
        if self.process:
            self.process.close()

    @abstractmethod
    def wait_until_ready(self) -> None: ...

    @abstractmethod
    def _load(self, adapters: Sequence[str]) -> None: ...

    @abstractmethod
    def _send(self, jobs: Sequence[Job], tokens: int, concurrency: int) -> Measured: ...

    def provide(self, adapters: Sequence[str]) -> None:
        """Loads the adapters that are new, and checks that they change the answer.

        Of many adapters, only an evenly spaced sample is checked.
        """
        new = [name for name in adapters if name not in self._loaded]
        if not new:
            return
        self._load(new)
        unproven = new[:: -(-len(new) // _MOST_PROBED)]
        for tokens in _SHORT_PROBE_TOKENS, PROBE_TOKENS:
            run, _ = self._send([(PROBE, name) for name in (None, *unproven)], tokens, _MOST_PROBED + 1)
            plain, *answers = (timing.text for timing in run.timings)
            unproven = [name for name, answer in zip(unproven, answers, strict=True) if answer == plain]
            if not unproven:
                self._loaded.update(new)
                return
        raise BenchError(f"The adapter {unproven[0]} gives the base model's answer")

    def run(self, workload: Workload, adapters: Sequence[str], seed: int) -> Measured:
        choices: Sequence[str | None] = adapters or [None]
        jobs = list(zip(workload.inputs(seed), itertools.cycle(choices)))
        return self._send(jobs, workload.output_tokens, workload.concurrency)


class HttpServer(Server):
    """A server with OpenAI's routes.

    With `loads`, it may be sent adapters. Otherwise it must have them already, under the same names.
    """

    def __init__(self, fixtures: Fixtures, url: str, process: Process | None = None, loads: bool = False) -> None:
        super().__init__(fixtures, process)
        self._url = url
        self._loads = loads
        self._selectors: dict[str | None, Selector] = {}

    def wait_until_ready(self) -> None:
        asyncio.run(self._wait())

    async def _wait(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        async with client.connected(self._url, None) as http:
            while self.process:
                with contextlib.suppress(ClientError):
                    async with http.get("health") as response:
                        if response.ok:
                            break
                if self.process.child.poll() is not None:
                    raise self.process.failure()
                if time.monotonic() > deadline:
                    raise BenchError(f"It did not start within {_START_SECONDS} s")
                await asyncio.sleep(0.2)
            await self._list(http)

    async def _list(self, http: ClientSession) -> None:
        base, adapters = await client.served_models(http)
        self._selectors = {None: {"model": base}, **{name: {"model": name} for name in adapters}}
        async with http.get("lora-adapters") as response:  # llama.cpp's, which go by the names of their files
            listed = await response.json() if response.ok else ()
            for adapter in listed:
                self._selectors[None] = by_number({"model": base}, None)
                self._selectors[Path(adapter["path"]).stem] = by_number({"model": base}, adapter["id"])

    def _call(self, action: Callable[[ClientSession], Awaitable[Result]]) -> Result:
        async def call() -> Result:
            async with asyncio.timeout(self.run_seconds), client.connected(self._url, None) as http:
                return await action(http)

        try:
            return asyncio.run(call())
        except TimeoutError:
            raise BenchError(f"A run took over {self.run_seconds:g} s, which is --run-seconds") from None

    def _prompt(self, prompt: Prompt) -> Prompt:
        """Returns the prompt in the form that this server takes."""
        return prompt

    def _load(self, adapters: Sequence[str]) -> None:
        async def load(http: ClientSession) -> None:
            for name, body in bodies.items():
                await client.post(http, "v1/load_lora_adapter", body)
                self._selectors[name] = {"model": name}

        missing = [name for name in adapters if name not in self._selectors]
        if missing and not self._loads:
            raise BenchError(f"It lists no adapter named {missing[0]}")
        bodies: dict[str, dict[str, object]] = {}
        for name in missing:
            bodies[name] = {"lora_name": name, "lora_path": str(self.fixtures.adapter(name))}
            if name.startswith(ON_EXPERTS):
                bodies[name]["is_3d_lora_weight"] = True  # vLLM must be told that it has PEFT's layout
        self._call(load)

    def _send(self, jobs: Sequence[Job], tokens: int, concurrency: int) -> Measured:
        async def send(http: ClientSession) -> Measured:
            memory = MemoryWatch(http, self.process.child.pid if self.process else None)
            with memory.watching():
                return await client.send_all(http, selected, tokens, concurrency), memory.peak

        selected = [
            (prompt if isinstance(prompt, ImageSpec) else self._prompt(prompt), self._selectors[name])
            for prompt, name in jobs
        ]
        return self._call(send)

    def warm_up(self, adapters: Sequence[str], requests: Sequence[Arrival]) -> float:
        """Uses each adapter once, and then sends the requests all at once. Returns the rate at which it served them."""

        async def send(http: ClientSession) -> None:
            await asyncio.gather(*(client.complete(http, *job) for job in jobs))

        jobs = [(self._selectors[job.adapter], self._prompt(job.prompt), job.tokens) for job in requests]
        self._send([(PROBE, name) for name in adapters], tokens=1, concurrency=len(requests))
        start = time.perf_counter()
        self._call(send)
        return len(requests) / (time.perf_counter() - start)

    def offer(self, requests: Sequence[Arrival], targets: Targets) -> Report:
        """Runs one trial of open-loop traffic, and leaves the server idle."""
        requests = [replace(request, prompt=self._prompt(request.prompt)) for request in requests]
        trial = self._call(lambda http: arrivals.offer(http, requests, self._selectors, targets))
        if trial["missed"]:
            time.sleep(_ABORT_SECONDS)
            self._send([(PROBE, requests[0].adapter)], _SHORT_PROBE_TOKENS, 1)  # queues behind whatever is left
        return trial


class TextServer(HttpServer):
    """A server that takes no token ids, and so gets their text."""

    def _prompt(self, prompt: Prompt) -> Prompt:
        return as_text(prompt, self.fixtures.tokenizer)


class PipedServer(Server):
    """A `polyrank.bench.compare.static_batch` process, which is called through a pipe."""

    process: Process

    def _call(self, method: str, *arguments: object) -> Any:
        child = self.process.child
        assert child.stdin and child.stdout
        try:
            pickle.dump((method, arguments), child.stdin)
            child.stdin.flush()
            return pickle.load(child.stdout)
        except (EOFError, BrokenPipeError):
            raise self.process.failure() from None

    def wait_until_ready(self) -> None:
        self._call("load", {})

    def _load(self, adapters: Sequence[str]) -> None:
        self._call("load", {name: self.fixtures.adapter(name) for name in adapters})

    def _send(self, jobs: Sequence[Job], tokens: int, concurrency: int) -> Measured:
        return self._call("run", jobs, tokens, concurrency), resident_bytes(psutil.Process(self.process.child.pid))
