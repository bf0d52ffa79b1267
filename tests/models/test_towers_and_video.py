"""Video, and the towers of hybrids, mixtures of experts, Gemma 4 and Mistral 3, equal transformers + PEFT.

The tests of a family share one engine, whose small steps split every prompt.
"""

import json

import pytest

from polyrank import Precomputer, RequestError
from tests.support import tiny_families, tiny_towers
from tests.support.engines import checked_engine, greedy, together
from tests.support.media import ROOMY, check, own_adapters
from tests.support.oracle import MediaOracle
from tests.support.pictures import clip, picture, says, video
from tests.support.tiny_families import HYBRIDS
from tests.support.without_towers import check_text_alone

QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
GEMMA = ["gemma4", "gemma4_moe", "gemma4_unified"]
X = picture(1, (168, 112))
Y = picture(2, (60, 200))
SHORT = video(1)
SLOW = video(2, count=7, fps=0.4, size=(60, 100))  # an odd count, and more M-RoPE positions than tokens in Qwen2.5-VL


@pytest.fixture(scope="module")
def served(families):
    engines = {}

    def served(name):
        oracle = families(name)
        if name not in engines:
            engines[name] = checked_engine(oracle, own_adapters(oracle), depth=2, max_num_batched_tokens=23, **ROOMY)
        return engines[name], oracle

    yield served
    for engine in engines.values():
        engine.close()


@pytest.mark.parametrize("name", [*QWEN, *GEMMA, "mistral3"])
def test_a_mixed_batch_equals_peft_chunked_and_cached(served, name):
    engine, oracle = served(name)
    cases = [
        (["One", SHORT, X, SLOW, "and", Y, "?"], "whole"),
        ([SHORT, "What happens?"], "tower"),
        ([SHORT, X, "?"], "projector"),
        ([SLOW, "?"], None),
        (["Only text"], "decoder"),
    ]
    if name in ("gemma4", "gemma4_unified"):
        cases += [([clip(1, 1.3), X, clip(2, 0.03), "?"], "whole"), ([clip(1, 1.3)], "projector")]
    if name == "mistral3":
        cases = [([item for item in items if not isinstance(item, dict)] + [Y], adapter) for items, adapter in cases]
    check(engine, oracle, cases)
    assert engine.widest_mix >= 2
    towers = engine.stats().encoder_runs
    recomputed = [len(result.prompt_token_ids) - result.cached_tokens for result in check(engine, oracle, cases)]
    assert max(recomputed) <= (32 if name in HYBRIDS else 1)
    assert engine.stats().encoder_runs == towers


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5_moe", "gemma4_moe"])
def test_one_adapter_on_the_tower_the_experts_and_the_routers(served, name):
    engine, oracle = served(name)
    routers, experts = tiny_families.expert_parameters(oracle.model)
    linears = json.loads((oracle.adapters["whole"] / "adapter_config.json").read_text())["target_modules"]
    folder = oracle.make_adapter("experts", r=4, target_modules=linears, target_parameters=[*routers, *experts])
    engine.add_adapter("experts", folder)
    check(engine, oracle, [([SHORT, Y, "?"], "experts"), ([SHORT, "What happens?"], "tower")])


@pytest.mark.parametrize(
    ("name", "settings", "too_much"),
    [
        ("qwen2_vl", {"num_frames": 6, "video_max_pixels": 4000}, {"video_max_pixels": 10**6}),
        ("qwen3_5", {"fps": 3, "video_max_pixels": 40000}, {"video_max_pixels": 10**6}),
        ("gemma4_unified", {"num_frames": 2, "max_soft_tokens": 70}, {"video_max_soft_tokens": 140}),
        ("mistral3", {"size": {"longest_edge": 56}}, {"size": {"longest_edge": 141}}),
    ],
)
def test_a_request_s_processor_settings(served, name, settings, too_much):
    engine, oracle = served(name)
    items = [X] if name == "mistral3" else [video(3, size=(168, 112)), X]
    (asked,) = check(engine, oracle, [(items, None)], **settings)
    assert asked.prompt_token_ids != oracle.inputs(says(*items))[0]
    with pytest.raises(RequestError, match="above this server's"):
        engine.chat(says(*items), mm_processor_kwargs=too_much)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "gemma4_unified", "mistral3"])
def test_precomputed_images(served, name):
    engine, oracle = served(name)
    maker = Precomputer(oracle.source, dtype="float32")
    tokens, inputs = oracle.inputs(says(X, "?"))
    requests = [greedy(says(make(X), "?"), "decoder", 2) for make in (maker.pixels, maker.features, maker.embeds)]
    for result in together(engine, requests):
        assert result.prompt_token_ids == tokens
        oracle.check(result, "decoder", inputs)


@pytest.mark.parametrize(("name", "kv_bytes"), [("qwen2_5_vl", 80 << 10), ("qwen3_5", 112 << 10)])
def test_videos_survive_preemption_and_caches_too_small_for_them(start, families, name, kv_bytes):
    oracle = families(name)
    caches = {"encoder_cache_tokens": 1, "tower_cache_gb": 0, "mm_processor_cache_gb": 0}
    engine = start(oracle, ["whole"], kv_cache_memory_bytes=kv_bytes, **caches)
    requests = [greedy(says(item, "?"), adapter, 40) for item, adapter in [(SLOW, "whole"), (SHORT, None)]]
    for result, request in zip(together(engine, requests), requests, strict=True):
        oracle.check(result, request.adapter, oracle.inputs(request.messages)[1])
    assert engine.stats().preemptions


def test_gemma_4_refuses_audio_that_its_processor_would_cut(served):
    engine, _ = served("gemma4")
    with pytest.raises(RequestError, match="limit of 30 seconds"):
        engine.chat(says(clip(1, 30.1)))


def test_mistral_3_on_mistral_s_decoder(start, tmp_path):
    oracle = MediaOracle(tiny_towers.mistral3(tmp_path / "model", "mistral"), tmp_path)
    check(start(oracle), oracle, [([X, "?"], None)])


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "qwen3_5", "gemma4", "gemma4_unified", "mistral3"])
def test_a_checkpoint_without_towers_and_adapters_from_a_text_class(start, families, tmp_path, name):
    check_text_alone(start, families(name), tmp_path)
