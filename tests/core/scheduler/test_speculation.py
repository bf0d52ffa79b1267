"""Prompt lookup changes how many steps an answer takes, and nothing else."""

import random

import pytest

from polyrank import ConfigError, Request, SamplingParams
from polyrank.cli import build_parser
from polyrank.core.scheduler.ngram_proposer import NgramProposer, SpeculativeConfig
from tests.support.engines import greedy, random_prompt, together
from tests.support.oracle import reported
from tests.support.pictures import picture, says

EAGER = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
FEW = dict.fromkeys((40, 41, 42), 12.0)  # a bias that makes a random model repeat itself


@pytest.mark.parametrize("seed", range(20))
def test_the_draft_follows_the_last_of_the_longest_matches(seed):
    rng = random.Random(seed)
    proposer, tokens = NgramProposer(SpeculativeConfig(prompt_lookup_min=2, prompt_lookup_max=5)), []
    for _ in range(60):
        tokens += rng.choices([0, 0xD800, 1_200_000], k=rng.randint(1, 3))
        ends = [
            at for size in range(2, 6) for at in range(size, len(tokens)) if tokens[at - size : at] == tokens[-size:]
        ]
        assert proposer.propose(tokens, 3) == ((tokens[ends[-1] :] * 3)[:3] if ends else [])


@pytest.mark.parametrize("options", [{}, {"enforce_eager": True}, {"kv_cache_memory_bytes": 12 * 8192}])
def test_greedy_answers_are_peft_s(start, lm, options):
    engine, adapters = start(lm, speculative_config=EAGER, max_num_seqs=12, **options), ["A", None, "C", "B"]
    requests = [greedy(random_prompt(30, seed), name, 60) for seed, name in enumerate(adapters)]
    for result, name in zip(together(engine, requests), adapters, strict=True):
        assert result.completion_tokens == 60
        lm.check(result, name)
    assert engine.stats().guessed_tokens > engine.stats().accepted_guesses > 0


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1.0},
        {"temperature": 0.7, "top_p": 0.8, "n": 2},
        {"temperature": 1.0, "frequency_penalty": 0.2, "repetition_penalty": 1.05},
        {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.05},
        {"temperature": 1.0, "stop_token_ids": [42], "min_tokens": 25},
        {"temperature": 1.0, "stop": ["(((", "))*"]},
    ],
)
def test_a_seed_gives_the_same_answer_with_and_without_guesses(start, lm, fields):
    """So the distribution is the same too."""
    plain, guessing = start(lm, ["A"]), start(lm, ["A"], speculative_config=EAGER)
    params = [SamplingParams(max_tokens=40, seed=seed, logit_bias=FEW, logprobs=0, **fields) for seed in range(6)]
    requests = [Request(prompt=[40, 41, 42, 41] * 3, adapter="A", params=each) for each in params]
    for result, other in zip(guessing.batch(requests), plain.batch(requests), strict=True):
        for choice, expected in zip(result.choices, other.choices, strict=True):
            assert (choice.token_ids, choice.text) == (expected.token_ids, expected.text)
            assert choice.finish_reason == expected.finish_reason
            assert (reported(choice.tokens)[0] - reported(expected.tokens)[0]).abs().max() < 1e-4
    assert guessing.stats().guessed_tokens > guessing.stats().accepted_guesses > 0 == plain.stats().guessed_tokens


def test_right_guesses_save_steps_and_wrong_ones_leave_nothing_in_the_cache(start, lm):
    engine = start(lm, ["A"], speculative_config=EAGER)
    engine.generate([40] * 8, "A", max_tokens=41, temperature=0, logit_bias={40: 100})
    assert engine.stats().graph_replays == 10
    first = engine.generate([40, 41, 42] * 5, "A", max_tokens=40, seed=0, temperature=1, logit_bias=FEW)
    (second,) = engine.batch([greedy(first.prompt_token_ids + first.choices[0].token_ids, "A")])
    assert second.cached_tokens == 54
    lm.check(second, "A")


def test_guesses_after_a_picture_with_m_rope(start, families):
    oracle, messages = families("qwen3_vl"), says(picture(0, (64, 96)), "()*)(*")
    engines = [start(oracle, ["decoder"], speculative_config=each) for each in (EAGER, None)]
    options = {"max_tokens": 30, "seed": 0, "temperature": 1, "logit_bias": FEW, "logprobs": 0}
    guessed, plain = (reported(each.chat(messages, "decoder", **options).choices[0].tokens) for each in engines)
    assert guessed[1] == plain[1]
    assert (guessed[0] - plain[0]).abs().max() < 1e-4
    assert engines[0].stats().accepted_guesses


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speculative_config": {"method": "eagle"}}, "ngram"),
        ({"speculative_config": {"model": "draft"}}, "model"),
        ({"speculative_config": {"prompt_lookup_min": 5}}, "above prompt_lookup_max"),
        ({"speculative_config": {}, "async_scheduling": True}, "--async-scheduling"),
    ],
)
def test_other_settings_are_refused(start, lm, options, cause):
    with pytest.raises(ConfigError, match=cause):
        start(lm, **options)


def test_the_flags_are_vllm_s():
    flags = ["serve", "model", "--speculative-config", '{"method": "ngram"}', "--no-async-scheduling"]
    arguments = build_parser().parse_args(flags)
    assert (arguments.speculative_config, arguments.async_scheduling) == ({"method": "ngram"}, False)
