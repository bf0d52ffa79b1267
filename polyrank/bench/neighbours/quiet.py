"""The tenant that is measured: it streams without a break, and meanwhile sends small requests one after another."""

import base64
import io
import itertools
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import psutil
from PIL import Image

from polyrank.bench.neighbours.client import Client, encoded
from polyrank.bench.serving.memory import resident_bytes

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
PROBES = "schema", "image", "usage", "health", "metrics"

_STREAM = encoded(prompt="Once", max_tokens=1000, ignore_eos=True, stream=True)
_PAUSE_SECONDS = 0.01
_MEMORY_SECONDS = 0.1


def image_part(content: bytes) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{base64.b64encode(content).decode()}"}}


def image_file(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def schema_request(properties: dict[str, Any], **fields: Any) -> bytes:
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return encoded(prompt="JSON:", max_tokens=8, structured_outputs={"json": schema}, **fields)


class QuietTenant:
    def __init__(self, client: Client, admin: Client, server: psutil.Process) -> None:
        self._client = client
        self._admin = admin
        self._server = server
        self._numbers = itertools.count()
        self._samples = 0  # of each small request, during the present action
        self._probing: Future[dict[str, list[float]]] | None = None
        self._image = image_file(Image.effect_mandelbrot((512, 512), (-2, -1.5, 1, 1.5), 50), "JPEG")

    def during(self, action: Callable[[], object], probes: bool = True) -> dict[str, Any]:
        """Returns the longest gap, the probes' times and the server's growth in memory, while `action` runs."""
        started = threading.Event()
        done = threading.Event()
        with ThreadPoolExecutor() as threads:
            gap = threads.submit(self._longest_gap, started, done)
            gap.add_done_callback(lambda _: started.set())
            started.wait()
            self._samples = 0
            times = self._probing = threads.submit(self._probe, done) if probes else None
            growth = threads.submit(self._growth, resident_bytes(self._server), done)
            try:
                action()
            finally:
                done.set()
        seconds = times.result() if times else {}
        return {
            "gap_seconds": gap.result(),
            "median_seconds": {name: statistics.median(values) for name, values in seconds.items()},
            "longest_seconds": {name: max(values) for name, values in seconds.items()},
            "samples": self._samples,
            "growth_bytes": growth.result(),
        }

    def needs_samples(self, least: int) -> bool:
        """Whether the probes have fewer samples, and are still going on."""
        return self._samples < least and self._probing is not None and not self._probing.done()

    def _longest_gap(self, started: threading.Event, done: threading.Event) -> float:
        """The wait for the next stream's first token counts as a gap too."""
        longest = 0.0
        last = None
        while True:
            with self._client.answered(COMPLETIONS, _STREAM) as response:
                while response.read1():
                    now = time.perf_counter()
                    longest = max(longest, now - (last or now))
                    last = now
                    started.set()
                    if done.is_set():
                        return longest

    def _probe(self, done: threading.Event) -> dict[str, list[float]]:
        """Each schema and each image is new, so no cache answers."""
        seconds: dict[str, list[float]] = defaultdict(list)
        while not seconds or not done.wait(_PAUSE_SECONDS):
            number = next(self._numbers)
            schema = schema_request({f"name{number}": {"type": "string"}, "age": {"type": "integer"}})
            content = [image_part(self._image + b"%d" % number), {"type": "text", "text": "What is it?"}]
            image = encoded(messages=[{"role": "user", "content": content}], max_tokens=1)
            seconds["schema"].append(self._client.ask(COMPLETIONS, schema))
            seconds["image"].append(self._client.ask(CHAT, image))
            seconds["usage"].append(self._client.ask("/v1/usage"))
            seconds["health"].append(self._admin.ask("/health"))
            seconds["metrics"].append(self._admin.ask("/metrics"))
            self._samples += 1
        return seconds

    def _growth(self, before: int, done: threading.Event) -> int:
        peak = before
        while not done.wait(_MEMORY_SECONDS):
            peak = max(peak, resident_bytes(self._server))
        return peak - before
