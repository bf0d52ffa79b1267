"""Sliding-window layers free the pages behind their window, and the answers stay PEFT's."""

import asyncio
from contextlib import aclosing

import pytest

from tests.support import tiny
from tests.support.engines import Gate, greedy, random_prompt, together
from tests.support.oracle import Oracle
from tests.support.tiny_media import GEMMA_SHAPE

WINDOW = 128
LAYER_TOKEN_BYTES = 2 * 2 * 32 * 4  # K and V of two heads, padded to 32, in float32
PAGE_BYTES = 16 * LAYER_TOKEN_BYTES
SHAPE = GEMMA_SHAPE | {"num_hidden_layers": 6, "sliding_window_pattern": 6, "head_dim": 32}


def build(folder, **settings):
    oracle = Oracle(tiny.text_model(folder / "model", "gemma3_text", **SHAPE | settings), folder)
    oracle.make_adapter("A")
    return oracle


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Five layers with a window of 20 tokens, and one with full attention."""
    return build(tmp_path_factory.mktemp("gemma"), sliding_window=20)


def test_at_16_windows_a_sequence_holds_within_a_tenth_of_its_need(start, tmp_path):
    oracle = build(tmp_path, sliding_window=WINDOW, max_position_embeddings=4096)
    length = 16 * WINDOW
    needed = (length + 5 * WINDOW) * LAYER_TOKEN_BYTES
    pool = 2 * needed  # less than half of what six full layers would take
    engine = start(oracle, kv_cache_memory_bytes=pool, max_num_batched_tokens=256, max_model_len=length + 40, depth=1)

    async def held_while_decoding(gate):
        generation = await engine.prepare(greedy(random_prompt(length), "A", max_tokens=4))
        async with aclosing(generation.stream()) as deltas:
            first_token = asyncio.ensure_future(anext(deltas))
            await asyncio.to_thread(gate.allow, length // 256 + 2)
            await first_token
            held = engine.stats().kv_usage * pool
            await asyncio.to_thread(gate.allow, 1)
            async for _ in deltas:
                pass
        return held, generation.result

    with Gate(engine) as gate:
        held, result = asyncio.run(held_while_decoding(gate))
    assert needed <= held <= 1.1 * needed
    oracle.check(result, "A")


@pytest.mark.parametrize("options", [{"depth": 1}, {"depth": 2}, {"speculative_config": {"prompt_lookup_min": 1}}])
def test_preempted_sequences_go_on_exactly(start, gemma, options):
    engine = start(gemma, kv_cache_memory_bytes=50 * PAGE_BYTES, max_num_batched_tokens=16, **options)
    adapters = ["A", None, "A"]
    requests = [greedy(random_prompt(14, seed), name, max_tokens=90) for seed, name in enumerate(adapters)]
    for result, name in zip(together(engine, requests), adapters, strict=True):
        gemma.check(result, name)
    assert engine.stats().preemptions > 0


def test_a_prefix_matches_to_the_token_far_behind_the_window(start, gemma):
    engine = start(gemma, max_num_batched_tokens=32)
    prompt = random_prompt(200)
    engine.batch([greedy(prompt, "A")])
    for shared in 199, 77, 64, 5:
        (result,) = engine.batch([greedy([*prompt[:shared], 1, 2], "A")])
        assert result.cached_tokens == shared
        gemma.check(result, "A")


def test_tenants_share_a_system_prompt_longer_than_the_window_and_nothing_after_it(start, gemma):
    engine = start(gemma, max_num_batched_tokens=32)
    messages = [{"role": "system", "content": "Be brief. " * 7}, {"role": "user", "content": "Why is that so? " * 6}]
    cached = []
    for name, sharing in ("a", "boundaries"), ("b", "boundaries"), ("c", "private"):
        engine.tenants.put(name, {"sharing": sharing})
        (result,) = engine.batch([greedy(messages, "A", tenant=name)])
        gemma.check(result, "A")
        cached.append(result.cached_tokens)
    assert cached == [0, result.prompt_token_ids.index(257) + 1, 0]


def test_pipeline_stages_hold_different_layers_of_the_groups(start, gemma):
    engine = start(gemma, pipeline_parallel_size=2, device="cpu", max_num_batched_tokens=32)
    for cached in 0, 99:
        (result,) = engine.batch([greedy(random_prompt(100), "A", max_tokens=20)])
        assert result.cached_tokens == cached
        gemma.check(result, "A")
