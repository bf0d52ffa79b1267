"""`polyrank bench pictures`: the time to the first token for a new image, and for one that the server has seen."""

import random
import statistics
import time

from aiohttp import ClientSession
from rich.table import Table

from polyrank.bench.serving.client import Report, connected, post, served_models
from polyrank.bench.serving.workloads import new_image

_CASES = {
    "cold": "A new image",
    "repeated": "The same image, a new question",
    "other_adapter": "The same image under an adapter",
}


async def _first_token(http: ClientSession, model: str, url: str, question: str) -> float:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    start = time.perf_counter()
    await post(http, "v1/chat/completions", body)
    return 1000 * (time.perf_counter() - start)


async def measure(url: str, images: int, side: int, adapter: str | None, api_key: str | None) -> Report:
    """Reports median times to the first token, in milliseconds. One extra image comes first, to warm up."""
    async with connected(url, api_key) as http:
        base, _ = await served_models(http)
        asks = {"cold": (base, "What is in this picture?"), "repeated": (base, "Name its main colours.")}
        if adapter:
            asks["other_adapter"] = adapter, "Is it a photograph?"
        rounds = [
            {case: await _first_token(http, model, image.url, question) for case, (model, question) in asks.items()}
            for image in [new_image(side, random.Random()) for _ in range(1 + images)]
        ]
    medians = {case: statistics.median(times[case] for times in rounds[1:]) for case in asks}
    return {"url": url, "pictures": images, "side": side, "first_token_ms": medians}


def table(report: Report) -> Table:
    result = Table("", "First token", "Share of cold")
    medians = report["first_token_ms"]
    for case, value in medians.items():
        result.add_row(_CASES[case], f"{value:.1f} ms", f"{value / medians['cold']:.1%}")
    return result
