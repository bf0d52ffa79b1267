"""The log-probabilities of a prompt, against PEFT."""

import pytest

from polyrank import Request, SamplingParams
from tests.support.engines import greedy, random_prompt, together
from tests.support.kinds import KINDS, KindsOracle
from tests.support.oracle import GREEDY, TOLERANCE, reported
from tests.support.serving import serving


def scoring(prompt, adapter, **fields):
    params = SamplingParams(**GREEDY | {"max_tokens": 3} | fields)
    return Request(prompt=prompt, adapter=adapter, params=params, prompt_logprobs=True)


def check(oracle, result, adapter):
    prompt = result.prompt_token_ids
    assert [each.id for each in result.prompt_logprobs] == prompt[1:]
    values, places = reported(result.prompt_logprobs)
    assert len(values) == 6 * len(prompt[1:])
    assert (values - oracle.logprobs(adapter, prompt[:1], prompt[1:])[places]).abs().max() < TOLERANCE
    oracle.check(result, adapter)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_seqs": 4, "max_num_batched_tokens": 7, "depth": 2},
        {"max_num_seqs": 1, "max_num_batched_tokens": 1},
        {"max_num_seqs": 4, "max_num_batched_tokens": 9, "kv_cache_memory_bytes": 7 * 8192, "kernels": "reference"},
    ],
)
def test_scores_equal_peft_cold_cached_and_beside_others(start, lm, options):
    engine, prompt = start(lm, **options), random_prompt(40)
    for _ in range(2):
        requests = [
            greedy(prompt, "A", 30),
            scoring(prompt, "A", n=2),
            scoring(prompt[:33], None),
            scoring([5, 6], "C"),
        ]
        free, *results = together(engine, requests)
        lm.check(free, "A")
        for result, name in zip(results, ["A", None, "C"], strict=True):
            check(lm, result, name)
    assert engine.batch([greedy(prompt[:33], None)])[0].cached_tokens or "kv_cache_memory_bytes" in options


def test_an_adapter_on_the_head_acts_on_the_scores(start, lm, tmp_path):
    oracle = KindsOracle(lm.source, tmp_path)
    oracle.make_adapter("head", target_modules=["q_proj", "lm_head"])
    oracle.make_adapter("dora", **KINDS["dora"])
    engine = start(oracle, max_num_seqs=8)
    for name, result in zip(
        ["head", "dora"], together(engine, [scoring(random_prompt(30), each) for each in ("head", "dora")]), strict=True
    ):
        check(oracle, result, name)


def test_echo_over_http(start, lm):
    engine, prompts = start(lm, ["A"]), ["Héllo there", "x"]
    body = {"model": "A", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0, "logit_bias": {"65": 100}}
    with serving(engine) as http:
        for tokens in 2, 0:
            reply = http.post("/v1/completions", json=body | {"max_tokens": tokens}).json()
            assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (13, 2 * tokens)
            for prompt, choice in zip(prompts, reply["choices"], strict=True):
                ids, figures = [*prompt.encode(), *[65] * tokens], choice["logprobs"]
                assert (choice["text"], choice["finish_reason"]) == (prompt + "A" * tokens, "length")
                assert figures["token_logprobs"][0] is figures["top_logprobs"][0] is None
                expected = lm.logprobs("A", ids[:1], ids[1:])[range(len(ids) - 1), ids[1:]].tolist() if ids[1:] else []
                assert figures["token_logprobs"][1:] == pytest.approx(expected, abs=TOLERANCE)
                assert figures["text_offset"][-1] == len(choice["text"]) - 1
        plain = http.post("/v1/completions", json={"prompt": [72, 105], "echo": True, "max_tokens": 0}).json()
        assert (plain["choices"][0]["text"], plain["choices"][0]["logprobs"]) == ("Hi", None)
        usage = {each["adapter"]: each for each in http.get("/admin/usage").json()["data"]}
    assert (usage["A"]["prompt_tokens"], usage["A"]["completion_tokens"]) == (26, 4)
