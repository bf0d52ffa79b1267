"""`--quantization w8a8` stays near transformers + PEFT on the 16-bit weights, in every kind of layer."""

import pytest

from polyrank.cli import main
from tests.models.test_quantised import FORMATS, load, quantise
from tests.support.engines import greedy, random_prompt, together
from tests.support.internals import runner_of
from tests.support.media import ROOMY
from tests.support.oracle import TOLERANCE, Oracle, reported
from tests.support.pictures import picture, says
from tests.support.tiny_families import build, make_adapters


def distance(oracle, result, adapter, inputs=None):
    values, places = reported(result.choices[0].tokens)
    expected = oracle.logprobs(adapter, result.prompt_token_ids, result.choices[0].token_ids, inputs)
    return (values - expected[places]).abs().median()


def assert_near_peft(oracle, result, adapter, inputs=None):
    """The answer shows the rounding, but far less of it than of its adapter."""
    error = distance(oracle, result, adapter, inputs)
    assert TOLERANCE < error < distance(oracle, result, None, inputs) / 4


def check_adapters(engine, oracle):
    names = ["A", "C"]
    requests = [greedy(random_prompt(20 + 7 * index), name, 6) for index, name in enumerate(names)]
    for result, name in zip(together(engine, requests), names, strict=True):
        assert_near_peft(oracle, result, name)


@pytest.mark.parametrize(
    "options",
    [{}, {"kernels": "reference"}, {"model_impl": "transformers"}, {"tensor_parallel_size": 2}],
    ids=["native", "reference", "general", "in parts"],
)
def test_a_dense_model(start, lm, options):
    check_adapters(start(lm, ["A", "C"], quantization="w8a8", device="cpu", **options), lm)


@pytest.mark.parametrize("options", [{"quantization": "w8a8"}, {"dtype": "bfloat16"}], ids=["8 bits", "16 bits"])
def test_a_quantised_checkpoint_with_rounded_activations(start, lm, tmp_path, options):
    oracle = quantise(lm, FORMATS["int-channel"][1], tmp_path)
    check_adapters(start(oracle, ["A", "C"], device="cpu", **options), oracle)


def test_experts_are_quantised_and_their_routers_are_not(start, tmp_path):
    oracle = Oracle(build(tmp_path / "model", "granitemoe"), tmp_path)
    make_adapters(oracle)
    check_adapters(start(oracle, ["A", "C"], quantization="w8a8", device="cpu"), oracle)
    decoder = load(oracle.source, "w8a8")
    assert [linear.weight.w8a8 for linear in decoder.linears()] == [True, True, False] * len(decoder.experts())
    assert all(layer.gate_up.weight.w8a8 and layer.down.weight.w8a8 for layer, _ in decoder.experts())
    assert decoder.vocabulary.head.linear.weight.w8a8
    assert decoder.vocabulary.head.linear.weight is decoder.vocabulary.embedding.weight


def test_a_tower_is_quantised_but_for_its_patch_embedding(start, families):
    oracle = families("idefics3")
    engine = start(oracle, ["whole"], quantization="w8a8", device="cpu", **ROOMY)
    request = greedy(says(picture(1), "What is this?"), "whole", 6)
    (result,) = engine.batch([request])
    assert_near_peft(oracle, result, "whole", oracle.inputs(request.messages)[1])
    patches, *others = runner_of(engine).model.encoders["image"].linears
    assert not patches.weight.w8a8
    assert all(linear.weight.w8a8 for linear in others)


def test_verify_says_that_its_reference_cannot_follow(lm):
    with pytest.raises(SystemExit, match="cannot follow --quantization w8a8"):
        main(["verify", str(lm.source), "--quantization", "w8a8"])
