"""Deltas that wait are merged, and a stream's chunks are the same however they are made."""

import asyncio
import json
from contextlib import aclosing
from dataclasses import replace

import pytest

from polyrank import SamplingParams
from polyrank.core.results import Choice, Delta, PendingDeltas, Result
from polyrank.errors import EngineError
from polyrank.server.routes.openai.replies import ChatReply, CompletionReply
from polyrank.server.schemas import ChatBody, CompletionBody
from polyrank.structure.reader import ToolCall
from tests.support.engines import Gate, eventually, greedy, is_idle
from tests.support.internals import open_sequences


def test_a_reader_that_falls_behind_gets_the_rest_in_one_delta_for_each_choice(start, lm):
    engine = start(lm, [])
    request = replace(greedy([5, 6]), params=SamplingParams(n=2, seed=1, max_tokens=12, ignore_eos=True, logprobs=0))

    async def read_late(gate):
        generation = await engine.prepare(request)
        async with aclosing(generation.stream()) as stream:
            first = asyncio.ensure_future(anext(stream))
            await asyncio.to_thread(gate.allow, 1)
            deltas = [await first, await anext(stream)]
            await asyncio.to_thread(gate.allow, 11)
            while generation.result.completion_tokens < 24:  # it fills up though nobody reads
                await asyncio.sleep(0.001)
            return deltas + [delta async for delta in stream]

    with Gate(engine) as gate:
        deltas = asyncio.run(read_late(gate))
    assert [len(delta.tokens) for delta in deltas] == [1, 1, 11, 11]
    for choice in engine.batch([request])[0].choices:
        early, late = (delta for delta in deltas if delta.index == choice.index)
        assert (early.text + late.text, early.token_ids + late.token_ids) == (choice.text, choice.token_ids)
        assert (early.offsets + late.offsets, late.finish_reason) == (choice.offsets, "length")
    assert is_idle(engine)


@pytest.mark.parametrize("options", [{}, {"stop": "AAA"}, {"stop_token_ids": [65], "min_tokens": 5}])
def test_steps_that_a_busy_event_loop_missed_are_read_at_once(start, lm, options):
    engine = start(lm, [], depth=1)
    params = SamplingParams(n=2, temperature=0, max_tokens=6, logit_bias={65: 100}, **options)
    request = replace(greedy([5, 6, 7]), params=params)
    expected = engine.batch([request])[0]

    async def run(gate):
        deltas = []
        generation = await engine.prepare(request)
        task = asyncio.create_task(generation.run(deltas.append))
        await asyncio.sleep(0)
        gate.allow(6)
        eventually(lambda: not open_sequences(engine))  # which blocks this loop
        await task
        return deltas, generation.result

    eventually(lambda: is_idle(engine))
    with Gate(engine) as gate:
        deltas, result = asyncio.run(run(gate))
    assert (len(deltas), result.choices, result.cached_tokens) == (2, expected.choices, 2)


def test_merged_deltas_keep_their_tool_calls_apart_and_come_before_an_error():
    async def merge():
        pending = PendingDeltas()
        for call in ToolCall(1, arguments="1"), ToolCall(1, arguments="}"), ToolCall(2, "id", "f", "{"), ToolCall(2):
            pending.put(0, Delta(0, tool_calls=[call]))
        pending.fail(EngineError("broken"))
        deltas = await pending.take()
        with pytest.raises(EngineError, match="broken"):
            await pending.take()
        return deltas

    calls = [ToolCall(1, arguments="1}"), ToolCall(2, "id", "f", "{")]
    assert asyncio.run(merge()) == {(0, 0): Delta(0, tool_calls=calls)}


@pytest.mark.parametrize(
    "fields", [{}, {"stream_options": {"include_usage": True}}, {"include_reasoning": False}, {"prompt": ["a", "b"]}]
)
def test_a_chunk_from_a_kept_frame_is_the_one_that_would_be_built(fields):
    kind, schema = (CompletionReply, CompletionBody) if "prompt" in fields else (ChatReply, ChatBody)
    messages = {} if "prompt" in fields else {"messages": [{"role": "user", "content": "Hi"}]}
    body = schema.model_validate({"stream": True, "n": 2, **messages, **fields})
    results = [Result([1], (), [Choice(0), Choice(1)]) for _ in range(2)]
    kept, built = (kind(body, 'a "name"', None, results, False, "id") for _ in range(2))
    built._head = kept._head
    parts = [{"reasoning": "r"}, {"reasoning": "\n"}, {"reasoning": "s", "text": "t"}, {}, {"text": 'é"\\\0'}]
    for part in *parts, {"text": "u"}, {"text": "v", "finish_reason": "stop"}:
        for prompt, index in (0, 0), (0, 1), (1, 0):
            delta = Delta(index, **part)
            assert json.loads(kept.events(prompt, delta).removeprefix(b"data: ")) == built._chunk(prompt, delta)
    assert len(kept._frames) == 6
