"""`polyrank bench structured`: what requests with a schema cost the free ones in their batch."""

import asyncio
import statistics
import time
from typing import Any

from polyrank.bench.serving.client import BenchError, Report
from polyrank.core.engine import Engine, tune_interpreter
from polyrank.core.request import Request, SamplingParams

FREE = NEIGHBOURS = 8
_PERSON: dict[str, Any] = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["cook", "pilot", "judge"]},
        "about": {"type": "string", "maxLength": 80},
    },
    "required": ["name", "age", "role", "about"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _PERSON, "minItems": 20}  # so that no answer ends early


async def _seconds(engine: Engine, schema: dict[str, Any] | None, tokens: int, seed: int) -> float:
    """From the first token of the free requests to their last. Their neighbours write as many."""
    free = {"max_tokens": tokens, "ignore_eos": True}
    held = {"max_tokens": tokens, "structured_outputs": {"json": schema}} if schema else free
    requests = [
        Request(
            prompt="People, as JSON:",
            params=SamplingParams.model_validate({**own, "temperature": 1, "seed": seed + at}),
        )
        for at, own in enumerate([free] * FREE + [held] * NEIGHBOURS)
    ]
    generations = await engine.prepare_all(requests)

    async def times(index: int) -> list[float]:
        return [time.perf_counter() async for _ in generations[index].stream()]

    arrivals = await asyncio.gather(*map(times, range(len(requests))))
    if any(each.result.completion_tokens != tokens for each in generations):
        raise BenchError("An answer ended early, so the batches would not compare")
    return statistics.mean(each[-1] - each[0] for each in arrivals[:FREE])


async def _rounds(engine: Engine, repeats: int, tokens: int) -> list[list[float]]:
    await _seconds(engine, SCHEMA, tokens, 0)
    rounds = []
    for seed in range(100, 100 * repeats + 1, 100):  # free, held, held, free: a drift of the machine cancels
        first, second, third, fourth = [
            await _seconds(engine, each, tokens, seed) for each in (None, SCHEMA, SCHEMA, None)
        ]
        rounds.append([(first + fourth) / 2, (second + third) / 2])
    return rounds


def measure(model: str, repeats: int, tokens: int) -> Report:
    with Engine(model) as engine:
        tune_interpreter()
        rounds = asyncio.run(_rounds(engine, repeats, tokens))
    free, held = (FREE * (tokens - 1) / statistics.median(each) for each in zip(*rounds, strict=True))
    figures = {"tokens_per_second_beside_free": free, "tokens_per_second_beside_schemas": held}
    return {"free requests": figures | {"slowdown": statistics.median(b / a for a, b in rounds)}}
