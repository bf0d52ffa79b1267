"""Video, and the towers of hybrids, mixtures of experts, Gemma 4 and Mistral 3, equal transformers + PEFT.

The tests of a family share one engine, whose small steps split every prompt.
"""

import pytest

from tests.support.engines import checked_engine
from tests.support.media import ROOMY, check, own_adapters
from tests.support.pictures import clip, picture, video
from tests.support.tiny_families import HYBRIDS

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
