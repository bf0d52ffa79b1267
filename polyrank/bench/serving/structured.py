"""`polyrank bench structured`: what requests with a schema cost the unconstrained ("free") ones in their batch."""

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
    """Returns the mean time from a free request's first token to its last.

    The other requests in the batch generate as many tokens, under `schema` if there is one.
    """
    free = {"max_tokens": tokens, "ignore_eos": True}
    constrained = {"max_tokens": tokens, "structured_outputs": {"json": schema}} if schema else free
    requests = [
        Request(
            prompt="People, as JSON:",
            params=SamplingParams.model_validate({**options, "temperature": 1, "seed": seed + index}),
        )
        for index, options in enumerate([free] * FREE + [constrained] * NEIGHBOURS)
    ]
    generations = await engine.prepare_all(requests)

    async def times(index: int) -> list[float]:
        return [time.perf_counter() async for _ in generations[index].stream()]

    arrivals = await asyncio.gather(*map(times, range(len(requests))))
    if any(generation.result.completion_tokens != tokens for generation in generations):
        raise BenchError("An answer ended early, so the batches would not compare")
    return statistics.mean(token_times[-1] - token_times[0] for token_times in arrivals[:FREE])


async def _rounds(engine: Engine, repeats: int, tokens: int) -> list[list[float]]:
    await _seconds(engine, SCHEMA, tokens, 0)
    rounds = []
    for seed in range(100, 100 * repeats + 1, 100):
        # The order is free, constrained, constrained, free, so that a drift in the machine's speed cancels.
        first, second, third, fourth = [
            await _seconds(engine, schema, tokens, seed) for schema in (None, SCHEMA, SCHEMA, None)
        ]
        rounds.append([(first + fourth) / 2, (second + third) / 2])
    return rounds


def measure(model: str, repeats: int, tokens: int) -> Report:
    with Engine(model) as engine:
        tune_interpreter()
        rounds = asyncio.run(_rounds(engine, repeats, tokens))
    free, constrained = (FREE * (tokens - 1) / statistics.median(column) for column in zip(*rounds, strict=True))
    figures = {"tokens_per_second_beside_free": free, "tokens_per_second_beside_schemas": constrained}
    slowdown = statistics.median(beside_schemas / beside_free for beside_free, beside_schemas in rounds)
    return {"free requests": figures | {"slowdown": slowdown}}
