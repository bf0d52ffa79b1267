"""The families with experts, recurrent layers or heads of their own equal transformers + PEFT, on tiny checkpoints."""

import functools

import pytest

from polyrank.models import rope
from tests.support.engines import greedy, random_prompt, together
from tests.support.internals import runner_of, scheduler_of
from tests.support.oracle import Oracle
from tests.support.tiny_families import FAMILIES, build, make_adapters

ADAPTERS = ["A", None, "B", "C", "A"]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def family(name):
        folder = tmp_path_factory.mktemp(name)
        oracle = Oracle(build(folder / "model", name), folder)
        make_adapters(oracle)
        return oracle

    return family


def check_batch(engine, oracle):
    requests = [greedy(random_prompt(75 - 16 * index, index), name, 12) for index, name in enumerate(ADAPTERS)]
    results = together(engine, requests)
    for result, name in zip(results, ADAPTERS, strict=True):
        oracle.check(result, name)
    return results


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_mixed_batch_equals_peft_chunked_cached_and_replayed(start, family, name, kernels):
    oracle = family(name)
    engine = start(oracle, kernels=kernels, max_num_batched_tokens=29, depth=2, kv_cache_memory_bytes=8 << 20)
    assert [result.cached_tokens for result in check_batch(engine, oracle)] == [0] * len(ADAPTERS)
    for result in check_batch(engine, oracle):
        assert len(result.prompt_token_ids) - result.cached_tokens < 48
    assert engine.widest_mix == 4
    assert engine.stats().graph_replays > 0


@pytest.mark.parametrize("name", ["gemma4_per_layer", "gpt_oss"])  # two kinds of rotation; YaRN's gain
def test_rotations_are_computed_in_each_step_if_their_tables_would_be_large(start, family, name, monkeypatch):
    monkeypatch.setattr(rope, "LARGEST_TABLES", 0)
    engine = start(family(name))
    check_batch(engine, family(name))
    assert not runner_of(engine).model.decoder.rope.tables
    assert engine.stats().graph_replays > 0


@pytest.mark.parametrize("name", FAMILIES)
def test_after_preemption(start, family, name):
    oracle = family(name)
    engine = start(oracle, [], max_num_batched_tokens=29)
    limits = scheduler_of(engine).limits
    pages = 9 * len(limits.cache_groups) + limits.snapshot_pages
    page_bytes = runner_of(engine).forward.kv[:, 0].nbytes
    engine = start(oracle, max_num_batched_tokens=29, max_model_len=96, kv_cache_memory_bytes=pages * page_bytes)
    requests = [greedy(random_prompt(9, index), name, 70) for index, name in enumerate(ADAPTERS)]
    for result, adapter in zip(together(engine, requests), ADAPTERS, strict=True):
        oracle.check(result, adapter)
    assert engine.stats().preemptions > 0


@pytest.mark.parametrize(
    ("name", "stages", "parts"),
    [
        ("qwen3_next", 3, 1),
        ("qwen3_next", 1, 2),
        ("qwen3_5_moe", 2, 2),
        ("gpt_oss", 1, 2),
        ("granitemoe", 2, 2),
        ("lfm2", 1, 2),
        ("gemma4_moe", 2, 2),
        ("gemma4_per_layer", 1, 2),
    ],
)
def test_on_several_ranks(start, family, name, stages, parts):
    oracle = family(name)
    sizes = {"pipeline_parallel_size": stages, "tensor_parallel_size": parts}
    engine = start(oracle, device="cpu", max_num_batched_tokens=29, kv_cache_memory_bytes=8 << 20, **sizes)
    check_batch(engine, oracle)
    assert check_batch(engine, oracle)[0].cached_tokens > 0
