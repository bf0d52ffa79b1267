"""Every kind of adapter that PEFT saves, and stacks of them, on tiny models."""

import pytest
import torch

from polyrank import AdapterError, Request, RequestError, SamplingParams
from tests.support import tiny
from tests.support.engines import greedy, random_prompt, together
from tests.support.kinds import ACTIVATED, KINDS, MORE_KINDS, TRIGGER, KindsOracle, check_kinds
from tests.support.media import FAMILIES, ROOMY
from tests.support.oracle import TOLERANCE, reported
from tests.support.pictures import picture, says
from tests.support.serving import serving
from tests.support.tiny_media import GEMMA_SHAPE


def build(folder, kind, kinds, **settings):
    oracle = KindsOracle(tiny.text_model(folder / "model", kind, **settings), folder)
    for name, each in kinds.items():
        oracle.make_adapter(name, **each)
    return oracle


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return build(
        tmp_path_factory.mktemp("tied"), "llama", KINDS | MORE_KINDS, tie_word_embeddings=True, attention_bias=True
    )


@pytest.mark.parametrize("options", [{}, {"kernels": "reference"}, {"max_num_batched_tokens": 40, "depth": 2}])
def test_all_kinds_share_a_batch_and_a_graph(start, tied, options):
    engine = start(tied, **ROOMY, **options)
    for _ in range(2):
        check_kinds(engine, tied, random_prompt(12), max_tokens=40 if "depth" in options else 6)


def test_on_a_model_with_a_head_of_its_own(start, tmp_path):
    oracle = build(tmp_path, "qwen2", KINDS | MORE_KINDS)
    oracle.make_adapter("tokens-copied-head", trainable_token_indices=[50], modules_to_save=["lm_head"])
    check_kinds(start(oracle, **ROOMY), oracle, random_prompt(12))


def test_gemma_s_scaled_embedding_and_six_norms(start, tmp_path):
    norms = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
    kinds = {
        name: {"modules_to_save": [name]} for name in ["q_norm", "k_norm", *(f"{each}_layernorm" for each in norms)]
    }
    kinds |= {name: (KINDS | MORE_KINDS)[name] for name in ("tables", "dora-tables", "tokens", "added-tokens")}
    oracle = build(tmp_path, "gemma3_text", kinds, **GEMMA_SHAPE)
    check_kinds(start(oracle, **ROOMY), oracle, random_prompt(12))


PROJECTORS = ["connector", "multi_modal_projector", "merger"]


@pytest.mark.parametrize("name", sorted(set(FAMILIES) - {"phi4mm"}))
def test_trained_projectors_biases_and_dora_in_towers(start, families, tmp_path, name):
    oracle, messages = KindsOracle(families(name).source, tmp_path), says(picture(1), "?")
    oracle.make_adapter("projector", modules_to_save=PROJECTORS, target_modules=["o_proj"])
    oracle.make_adapter("biases", bias="all")
    oracle.make_adapter("dora", use_dora=True, target_modules=["q_proj", "qkv", "patch_embedding"])
    engine, names = start(oracle, **ROOMY), [*oracle.adapters, None]
    for result, each in zip(together(engine, [greedy(messages, each, 4) for each in names]), names, strict=True):
        oracle.check(result, each, oracle.inputs(messages)[1])
    assert engine.stats().encoder_runs == 3  # the base's features serve the trained projector


def test_added_tokens_are_the_adapter_s_alone(start, tied):
    """vllm#9280"""
    engine, hot = start(tied, ["added-tokens", "removed-tokens"]), {"temperature": 100, "ignore_eos": True, "seed": 0}
    requests = [
        Request(prompt=[1], adapter=name, params=SamplingParams(n=8, max_tokens=200, **hot))
        for name in ("added-tokens", "removed-tokens", None)
    ]
    highest = [max(max(choice.token_ids) for choice in result.choices) for result in engine.batch(requests)]
    assert highest == [321, 279, 319]
    for name, token in (None, 320), ("removed-tokens", 280), ("added-tokens", 322):
        with pytest.raises(RequestError, match=f"token {token}, outside the model's {token} tokens"):
            engine.generate([token], name)
    with pytest.raises(AdapterError, match="adds 2 tokens, above the limit of 1"):
        start(tied, ["added-tokens"], max_added_tokens=1)


def test_only_the_rows_that_differ_are_kept(start, tied):
    engine = start(tied, ["tokens", "added-tokens"])
    assert engine.adapter("tokens").size < 320 * 64 * 4 / 4 < engine.adapter("added-tokens").size / 8


def test_an_adapter_on_the_head_alone_shares_the_base_s_kv(start, tied):
    engine, prompt = start(tied, ["head"]), random_prompt(40)
    engine.generate(prompt, max_tokens=1)
    (result,) = engine.batch([greedy(prompt, "head")])
    tied.check(result, "head")
    assert result.cached_tokens == 39


def test_aloras_share_kv_with_the_base_and_each_other(start, tied):
    engine = start(tied, ["activated", "activated-head", "activated-with-copies"], **ROOMY)

    def cached(prompt, name, acts=True):
        (result,) = engine.batch([greedy(prompt, name, 4)])
        if acts:
            tied.check(result, name)
        else:
            tied.check(result, None)
        return result.cached_tokens

    first = [*random_prompt(37), *TRIGGER, 60, 61]
    assert cached(first, "activated") == 0
    assert [cached(first, name) for name in (None, "activated-head", "activated")] == [37, 37, 41]
    assert cached(first, "activated-with-copies") == 0  # its norms act before the trigger too
    assert cached([*first, 62, *TRIGGER], "activated") == 42  # the first turn is the base's again
    assert cached([*first[:38], 60], "activated", acts=False) == 38
    assert cached([*TRIGGER, 5], "activated") == 0
    assert cached(random_prompt(9, 1), "activated-with-copies") == 0


def test_an_alora_on_a_tower_is_refused(start, vlm, tmp_path):
    with pytest.raises(AdapterError, match=r"no meaning .* on model\.vision_model"):
        start(vlm, []).add_adapter("x", KindsOracle(vlm.source, tmp_path).make_adapter("x", **ACTIVATED))


def stacked(prompt, stack):
    return greedy(prompt, adapters=[{"name": name, "scale": scale} for name, scale in stack])


STACKS = [
    (("lora_bias", 0.5),),
    (("lora_bias", -1.0), ("blocks", 2.0)),
    (("blocks", 2.0), ("lora_bias", -1.0), ("tables", 0.25), ("head", 1.0)),
    (("lora_bias", 0.5), ("dora", 1.0)),
    (("dora", 1.0), ("lora_bias", 0.5)),
]


def test_stacks_equal_peft_with_all_active(start, tied):
    engine, prompt = start(tied, ["lora_bias", "blocks", "tables", "head", "dora"], **ROOMY), random_prompt(20)
    *results, off = together(engine, [stacked(prompt, stack) for stack in (*STACKS, [("blocks", 0)])])
    for result, stack in zip(results, STACKS, strict=True):
        tied.check(result, stack)
        assert ([each.name for each in result.adapters], result.cached_tokens) == ([name for name, _ in stack], 0)
    tied.check(off, None)
    assert engine.stats().adapter_loads == 5  # nothing is merged


def test_a_stack_with_trained_modules_or_invocation_tokens(start, tied):
    """PEFT cannot activate these beside another, so the plain one is merged into its model."""
    engine, prompt = start(tied, ["blocks", "added-tokens", "activated"], **ROOMY), [*random_prompt(9), *TRIGGER, 1]
    merged = KindsOracle(tied.source, None)
    with tied._under((("blocks", 0.5),)) as adapted:
        merged.model, merged.adapters, merged.added = adapted.merge_and_unload(), tied.adapters, tied.added
    for name in "added-tokens", "activated":
        merged.check(engine.batch([stacked(prompt, [("blocks", 0.5), (name, 1)])])[0], name)


def test_stacks_over_http_and_those_with_no_clear_meaning(start, tied):
    engine = start(tied, ["lora_bias", "blocks", "dora", "dora-pissa", "head", "copied-head", "added-tokens"], **ROOMY)
    with serving(engine) as http:

        def post(*stack, model="base"):
            adapters = [
                {"name": each} if isinstance(each, str) else {"name": each[0], "scale": each[1]} for each in stack
            ]
            body = {
                "model": model,
                "adapters": adapters,
                "prompt": [5, 6],
                "temperature": 0,
                "max_tokens": 1,
                "logprobs": 0,
            }
            return http.post("/v1/completions", json=body)

        reply = post(("lora_bias@1", -1), ("base:blocks", 2)).json()
        assert [each["name"] for each in reply["adapters"]] == ["lora_bias", "blocks"]
        expected = tied.logprobs(STACKS[1], [5, 6], [0]).max().item()
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == [pytest.approx(expected, abs=TOLERANCE)]
        assert post("blocks", "missing").status_code == 404
        for response, cause in [
            (post("blocks", model="dora"), "model must be the base"),
            (post("blocks", "blocks"), "twice"),
            (post(*"abcde"), "at most 4"),
            (post(("blocks", 1e9)), "less than or equal to 100"),
            (post(("dora", 0.5)), "no scale applies"),
            (post("dora", "dora-pissa"), "both have DoRA"),
            (post("copied-head", "added-tokens"), "trained whole in the head"),
            (post("head", "copied-head"), "replaces the head"),
        ]:
            assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), cause


def test_processed_logprobs_are_those_of_the_sampled_distribution(start, lm):
    engine = start(lm, ["A"], logprobs_mode="processed_logprobs")
    options = {"max_tokens": 6, "logprobs": 5, "ignore_eos": True, "logit_bias": {9: 3.0}, "seed": 1}
    requests = [
        Request(prompt=[5], adapter="A", params=SamplingParams(temperature=t, top_k=3, **options)) for t in (0.7, 0)
    ]
    for result, temperature in zip(together(engine, requests), (0.7, 0), strict=True):
        choice = result.choices[0]
        logits = lm.logprobs("A", [5], choice.token_ids) + 3.0 * (torch.arange(320) == 9)
        if temperature:
            logits = logits.masked_fill(logits < logits.topk(3).values[:, -1:], -torch.inf) / temperature
        values, places = reported(choice.tokens)
        assert (values - logits.log_softmax(1)[places]).abs().max() < TOLERANCE
        assert len(choice.tokens[0].top) == (3 if temperature else 5)
