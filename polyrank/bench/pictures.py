"""`polyrank bench pictures`: the time to the first token for a new picture, and for one that the server has seen."""

import base64
import io
import secrets
import statistics
import time

import httpx
from PIL import Image
from rich.table import Table

from polyrank.bench.client import BenchError, Report, connected, served_models

_CASES = {
    "cold": "A new picture",
    "repeated": "The same picture, a new question",
    "other_adapter": "The same picture under an adapter",
}


def _new_picture(side: int) -> str:
    file = io.BytesIO()
    colours = Image.frombytes("RGB", (32, 32), secrets.token_bytes(3 * 32 * 32))
    colours.resize((side, side), Image.Resampling.BICUBIC).save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


async def _first_token(http: httpx.AsyncClient, model: str, url: str, question: str) -> float:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1, "temperature": 0}
    start = time.perf_counter()
    response = await http.post("/v1/chat/completions", json=body)
    if response.is_error:
        raise BenchError(f"The server answered {response.status_code}: {response.text[:500]!r}")
    return 1000 * (time.perf_counter() - start)


async def measure(url: str, pictures: int, side: int, adapter: str | None, api_key: str | None) -> Report:
    """Medians in milliseconds. One more picture comes first, to warm up."""
    async with connected(url, api_key) as http:
        base, _ = await served_models(http)
        asks = {"cold": (base, "What is in this picture?"), "repeated": (base, "Name its main colours.")}
        if adapter:
            asks["other_adapter"] = adapter, "Is it a photograph?"
        rounds = [
            {case: await _first_token(http, model, picture, question) for case, (model, question) in asks.items()}
            for picture in map(_new_picture, [side] * (1 + pictures))
        ]
    medians = {case: statistics.median(each[case] for each in rounds[1:]) for case in asks}
    return {"url": url, "pictures": pictures, "side": side, "first_token_ms": medians}


def table(report: Report) -> Table:
    result, medians = Table("", "First token", "Share of cold"), report["first_token_ms"]
    for case, value in medians.items():
        result.add_row(_CASES[case], f"{value:.1f} ms", f"{value / medians['cold']:.1%}")
    return result
