"""SmolLM2 and SmolVLM, on their published weights.

Where rounding must add up over all layers, a test has the whole model. The others have its first layers.
"""

import functools

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode

from polyrank import Engine
from polyrank.demo import MODEL as VLM
from polyrank.demo import UNTILED
from tests.support.engines import greedy, together
from tests.support.kinds import KINDS, KindsOracle, check_kinds
from tests.support.oracle import Oracle, reported
from tests.support.pictures import picture, says

pytestmark = pytest.mark.real

LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = {LM: "SmolLM2", VLM: "SmolVLM"}
QUESTION = "Here is a question that is long enough to fill several pages of the cache. What could this be about?"
FIRST_LAYERS = 4
PAGE_BYTES = FIRST_LAYERS * 3 * 2 * 16 * 64 * 4  # of both models, in float32
ADAPTERS = ["rank-4", "rank-16", "rank-64", None]
OPTIONS = {"lora_memory_bytes": 1 << 28, "kv_cache_memory_bytes": 1 << 27}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class WideProducts(TorchFunctionMode):
    """torch's 16-bit products sum in float32 and round once. So does this, many times faster on most CPUs."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function not in (torch.nn.functional.linear, torch.nn.functional.conv2d):
            return function(*args, **kwargs or {})
        return function(*(each.float() if torch.is_tensor(each) else each for each in args)).to(args[0].dtype)


class Case:
    """One prompt for the base and for three adapters. On SmolVLM it has a picture, and one adapter is on the tower."""

    def __init__(self, name, source, folder):
        self.oracle = oracle = Oracle(source, folder)
        decoder = r".*text_model.*" if name == VLM else ".*"
        oracle.make_adapter("rank-4", 0.1, r=4, target_modules=["q_proj", "v_proj"])
        oracle.make_adapter("rank-16", 0.1, r=16, target_modules=f"{decoder}_proj")
        oracle.make_adapter(
            "rank-64", 0.1, r=64, lora_alpha=8, use_rslora=True, target_modules=f"{decoder}(k|down)_proj"
        )
        if name == VLM:
            self.messages, self.fields = says(picture(0), QUESTION), {"mm_processor_kwargs": UNTILED}
            self.tokens, self.pixels = oracle.inputs(self.messages, **UNTILED)
        else:
            self.messages, self.fields, self.pixels = [{"role": "user", "content": QUESTION}], {}, None
            self.tokens = oracle.processor.apply_chat_template(self.messages, add_generation_prompt=True)["input_ids"]

    def run(self, engine):
        results = together(engine, [greedy(self.messages, name, 24, **self.fields) for name in ADAPTERS])
        assert all(result.prompt_token_ids == self.tokens for result in results)
        return results

    def check(self, engine):
        results = self.run(engine)
        for result, name in zip(results, ADAPTERS, strict=True):
            self.oracle.check(result, name, self.pixels)
        assert engine.widest_mix == len(ADAPTERS)
        return [result.cached_tokens for result in results]


@pytest.fixture(scope="module")
def first_layers_of(tmp_path_factory):
    """Saves a published model with only the first layers of its decoder and of its tower."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("first-layers")
        config = transformers.AutoConfig.from_pretrained(name)
        config.get_text_config().num_hidden_layers = FIRST_LAYERS
        loader = transformers.AutoModelForCausalLM
        if name == VLM:
            config.vision_config.num_hidden_layers = 1
            loader = transformers.AutoModelForImageTextToText
        loader.from_pretrained(name, config=config).save_pretrained(folder)
        transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="module", params=[LM, VLM], ids=NAMES.get)
def whole(request, tmp_path_factory):
    return Case(request.param, request.param, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module", params=[LM, VLM], ids=NAMES.get)
def case(request, first_layers_of, tmp_path_factory):
    return Case(request.param, first_layers_of(request.param), tmp_path_factory.mktemp("adapters"))


def test_cold_and_cached(start, whole):
    engine = start(whole.oracle, **OPTIONS)
    assert whole.check(engine) == [0] * 4
    assert whole.check(engine) == [len(whole.tokens) - 1] * 4


@pytest.mark.parametrize(
    ("case", "stages", "parts"),
    [(LM, 2, 3), slow(LM, 2, 1), slow(LM, 1, 3), slow(VLM, 2, 3)],
    indirect=["case"],
    ids=NAMES.get,
    scope="module",
)
def test_on_several_ranks(start, case, stages, parts):
    engine = start(case.oracle, pipeline_parallel_size=stages, tensor_parallel_size=parts, device="cpu", **OPTIONS)
    assert case.check(engine) == [0] * 4
    assert case.check(engine) == [len(case.tokens) - 1] * 4


def test_chunked(start, case):
    case.check(start(case.oracle, max_num_batched_tokens=27, depth=2, **OPTIONS))


def test_after_preemption(start, case):
    pages = 4 * -(-len(case.tokens) // 16) + 3  # enough to admit all four, but not for their answers
    engine = start(case.oracle, **OPTIONS | {"kv_cache_memory_bytes": pages * PAGE_BYTES})
    case.check(engine)
    assert engine.stats().preemptions > 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_error_is_no_worse_than_transformers(start, whole, dtype):
    if whole.pixels is not None and dtype == "float16":
        pytest.skip("The tower is slow, so it runs only in the checkpoint's own type")
    results = whole.run(start(whole.oracle, dtype=dtype, **OPTIONS))
    narrow = Oracle(whole.oracle.source, None, getattr(torch, dtype))
    narrow.adapters = whole.oracle.adapters
    ours, theirs = [], []
    for result, name in zip(results, ADAPTERS, strict=True):
        values, places = reported(result.choices[0].tokens)
        question = name, whole.tokens, result.choices[0].token_ids, whole.pixels
        truth = whole.oracle.logprobs(*question)[places]
        ours.append((values - truth).abs())
        with WideProducts():
            theirs.append((narrow.logprobs(*question)[places] - truth).abs())
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    print(f"mean {ours.mean():.4f} against {theirs.mean():.4f}; largest {ours.max():.4f} against {theirs.max():.4f}")
    assert ours.mean() <= theirs.mean()
    assert ours.max() <= theirs.max()


@pytest.mark.parametrize("whole", [LM, slow(VLM)], indirect=True, ids=NAMES.get)
def test_w8a8_stays_within_a_mean_kl_divergence_of_a_hundredth(start, whole):
    """The divergence is taken over the likeliest tokens of each position, with all the others as one."""
    results = whole.run(start(whole.oracle, dtype="bfloat16", quantization="w8a8", device="cpu", **OPTIONS))
    divergences = []
    for result, name in zip(results, ADAPTERS, strict=True):
        choice = result.choices[0]
        truth = whole.oracle.logprobs(name, whole.tokens, choice.token_ids, whole.pixels).double().exp()
        for token, probabilities in zip(choice.tokens, truth, strict=True):
            ids, logprobs = zip(*token.top, strict=True)
            likeliest = torch.stack([probabilities[list(ids)], torch.tensor(logprobs).double().exp()])
            expected, found = torch.cat([likeliest, 1 - likeliest.sum(1, keepdim=True)], dim=1).clamp(min=1e-9)
            divergences.append((expected * (expected / found).log()).sum())
    print(f"mean {torch.stack(divergences).mean():.4f}")
    assert 0 < torch.stack(divergences).mean() < 0.01


@pytest.mark.slow
def test_every_kind_of_adapter_beside_the_base(start, first_layers_of, tmp_path):
    oracle = KindsOracle(first_layers_of(LM), tmp_path)
    for name, settings in KINDS.items():
        oracle.make_adapter(name, 0.1, **settings)
    engine = start(oracle, lora_memory_bytes=1 << 30, kv_cache_memory_bytes=1 << 27)
    check_kinds(engine, oracle, oracle.processor.encode(QUESTION))


def test_tiles_and_text_between_pictures_give_the_processor_s_answer(first_layers_of, tmp_path):
    oracle, settings = Oracle(first_layers_of(VLM), tmp_path), {"size": {"longest_edge": 600}}
    messages = says("First:\n", picture(1, (300, 100)), "\n\nand then ", picture(2, (20, 90)), " Compare them.")
    tokens, pixels = oracle.inputs(messages, **settings)
    with Engine(oracle.source, dtype="float32") as engine:
        (result,) = engine.batch([greedy(messages, mm_processor_kwargs=settings)])
        plain = engine.chat([{"role": "user", "content": "what is <image>?"}], max_tokens=1)
    assert (result.prompt_token_ids, pixels.shape[1]) == (tokens, 6)
    oracle.check(result, None, pixels)
    assert oracle.model.config.image_token_id not in plain.prompt_token_ids
    assert "User: what is <image>?" in oracle.processor.decode(plain.prompt_token_ids)
