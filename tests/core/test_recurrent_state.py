"""A hybrid's recurrent state is cached in snapshots, under the same keys and sharing rules as KV."""

import dataclasses

import pytest

from polyrank import ConfigError, Engine, Request, SamplingParams
from tests.support.engines import checked_engine, greedy, random_prompt
from tests.support.oracle import TOLERANCE, Oracle, reported
from tests.support.tiny_families import build

SYSTEM = {"role": "system", "content": "You answer questions about trains, and nothing else. " * 2}


@pytest.fixture(scope="module", params=["qwen3_5", "lfm2"])
def oracle(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    oracle = Oracle(build(folder / "model", request.param), folder)
    oracle.make_adapter("A", r=8)
    oracle.make_adapter("B", r=4, target_modules=["in_proj", "in_proj_qkv"])
    return oracle


@pytest.fixture(scope="module")
def engine(oracle):
    with checked_engine(oracle, max_num_batched_tokens=64, kv_cache_memory_bytes=16 << 20) as engine:
        yield engine


@pytest.fixture
def ask(engine, oracle):
    def ask(prompt, adapter="A", **fields):
        (result,) = engine.batch([greedy(prompt, adapter, 20, **fields)])
        oracle.check(result, adapter)
        return result

    return ask


def test_a_turn_that_repeats_the_answer_computes_only_its_new_tokens(ask):
    first = ask(random_prompt(203, 1))
    history = first.prompt_token_ids + first.choices[0].token_ids
    assert ask(history + random_prompt(30, 2)).cached_tokens == len(history) - 1


@pytest.mark.parametrize("length", [150, 159, 160, 161])
def test_a_turn_that_rewrites_the_answer_computes_at_most_64_more(ask, length):
    """Templates drop the reasoning from the history, and the tokens that opened it."""
    kept = ask(random_prompt(length, length)).prompt_token_ids[:-4]
    assert len(kept) - 64 <= ask(kept + random_prompt(30, 3)).cached_tokens <= len(kept)


def test_a_second_chat_turn(ask):
    messages = [{"role": "user", "content": "Tell me about the trains that cross the Alps. " * 4}]
    first = ask(messages)
    second = ask([*messages, {"role": "assistant", "content": "Gladly."}, {"role": "user", "content": "Go on."}])
    assert second.cached_tokens >= len(first.prompt_token_ids) - 64 > 100


def test_a_snapshot_serves_only_its_own_adapters_and_scales(engine, ask):
    prompt = random_prompt(120, 4)
    assert [ask(prompt, name).cached_tokens for name in ("A", "B", None)] == [0, 0, 0]
    (halved,) = engine.batch([dataclasses.replace(greedy(prompt), adapters=[{"name": "A", "scale": 0.5}])])
    assert halved.cached_tokens == 0
    assert [ask(prompt, name).cached_tokens for name in ("A", "B", None)] == [96, 96, 96]


def test_tenants_share_only_the_snapshot_within_their_system_prompt(engine, oracle, ask):
    messages = [SYSTEM, {"role": "user", "content": "Which line is the steepest? " * 4}]
    settings = {"first": {}, "second": {}, "private": {"sharing": "private"}}
    tenants = [engine.tenants.put(name, own)[0].id for name, own in settings.items()]
    boundary = len(oracle.processor.apply_chat_template([SYSTEM])["input_ids"])
    assert [ask(messages, tenant=tenant).cached_tokens for tenant in tenants] == [0, boundary // 16 * 16, 0]


def test_each_of_several_choices_has_a_state_of_its_own(engine, oracle):
    params = SamplingParams(max_tokens=12, temperature=1, seed=1, n=3, logprobs=3, ignore_eos=True)
    (result,) = engine.batch([Request(prompt=random_prompt(100, 5), adapter="A", params=params)])
    assert len({tuple(choice.token_ids) for choice in result.choices}) == 3
    for choice in result.choices:
        values, places = reported(choice.tokens)
        expected = oracle.logprobs("A", result.prompt_token_ids, choice.token_ids)
        assert (values - expected[places]).abs().max() < TOLERANCE


def test_speculation_is_refused_by_name(oracle):
    with pytest.raises(ConfigError, match="speculative-config is not supported with recurrent layers"):
        Engine(oracle.source, speculative_config={"method": "ngram", "num_speculative_tokens": 3})
