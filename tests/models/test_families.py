"""Each text family equals transformers + PEFT, on tiny random checkpoints."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from polyrank import ConfigError, Engine
from tests.support import tiny
from tests.support.engines import greedy, random_prompt, together
from tests.support.oracle import TOLERANCE, Oracle, reported
from tests.support.tiny_media import GEMMA_SHAPE


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **parameters}}


LONGROPE = {
    "original_max_position_embeddings": 32,
    **rope("longrope", short_factor=[1.0] * 6, long_factor=[1.0, 2, 3, 5, 8, 13], partial_rotary_factor=0.75),
}
VARIANTS = {
    "llama-tied-with-biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-ignores-a-window": ("llama", {"sliding_window": 4, "num_key_value_heads": 4}),
    "llama3": (
        "llama",
        rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64),
    ),
    "linear": ("llama", rope("linear", factor=4.0)),
    "dynamic": ("llama", rope("dynamic", factor=4.0)),
    "mistral": ("mistral", {"sliding_window": 19, "head_dim": 32}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "qwen3": ("qwen3", {"head_dim": 24, "tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA_SHAPE),
    "phi3": ("phi3", {"sliding_window": 23}),
}


def build(tmp_path, kind, settings):
    oracle = Oracle(tiny.text_model(tmp_path / "model", kind, **settings), tmp_path)
    oracle.make_adapter("all", r=8)
    oracle.make_adapter("some", r=20, target_modules=["qkv_proj", "k_proj", "down_proj"])
    return oracle


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_mixed_batch_equals_peft_chunked_and_cached(start, tmp_path, variant, kernels):
    oracle = build(tmp_path, *VARIANTS[variant])
    engine, adapters = start(oracle, kernels=kernels, max_num_batched_tokens=29), ["all", None, "some"]
    requests = [greedy(random_prompt(70 - 25 * index), name) for index, name in enumerate(adapters)]
    for cached in False, True:
        for result, name in zip(together(engine, requests), adapters, strict=True):
            oracle.check(result, name)
            assert result.cached_tokens == cached * (len(result.prompt_token_ids) - 1)
    assert engine.widest_mix == 3


@pytest.mark.parametrize("depth", [1, 2])
def test_longrope_follows_each_request_s_own_length(start, tmp_path, depth):
    """One stays short, one is long, and one crosses the switch while it answers. All start with the same tokens."""
    oracle = build(tmp_path, "phi3", LONGROPE)
    engine = start(oracle, depth=depth, max_num_batched_tokens=16)
    for result in together(engine, [greedy(random_prompt(length), "all") for length in (20, 45, 29)]):
        choice = result.choices[0]
        values, places = reported(choice.tokens)
        steps = [oracle.logprobs("all", result.prompt_token_ids + choice.token_ids[:at], [0]) for at in range(8)]
        assert (values - torch.cat(steps)[places]).abs().max() < TOLERANCE


@pytest.fixture
def copy(lm, tmp_path):
    return shutil.copytree(lm.source, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"model_type": "mamba2", "architectures": ["Mamba2ForCausalLM"], "num_heads": 2, "head_dim": 64},
            "Mamba2ForCausalLM",
        ),
        ({"model_type": "custom", "architectures": None, "auto_map": {"AutoConfig": "code.Config"}}, "custom"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        (rope("proportional"), "proportional"),
    ],
)
def test_another_architecture_is_refused_before_its_weights_download(copy, monkeypatch, changes, cause):
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda _, revision, allow_patterns: asked.extend(allow_patterns) or copy
    )
    edit(copy / "config.json", **changes)
    with pytest.raises(ConfigError, match=cause):
        Engine("someone/model")
    assert "config.json" in asked
    assert not any(pattern.endswith("safetensors") for pattern in asked)


def test_weights_that_do_not_match_the_config_are_refused(copy):
    edit(copy / "config.json", intermediate_size=96)
    with pytest.raises(ConfigError, match=r"gate_proj.weight has shape \(88, 64\)"):
        Engine(copy)
    edit(copy / "config.json", intermediate_size=88)
    shard = next(copy.glob("*.safetensors"))
    save_file({**load_file(shard), "model.extra.weight": torch.ones(1)}, copy / "changed")
    (copy / "changed").replace(shard)
    with pytest.raises(ConfigError, match=r"model\.extra\.weight"):
        Engine(copy)
    shard.unlink()
    with pytest.raises(ConfigError, match=shard.name):
        Engine(copy)
    (copy / "model.safetensors.index.json").write_text("{")
    with pytest.raises(ConfigError, match=r"index\.json cannot be read"):
        Engine(copy)


def test_either_end_token_stops(copy):
    """lorax#442"""
    edit(copy / "generation_config.json", eos_token_id=[65, 66])
    with Engine(copy) as engine:
        for token in 65, 66:
            choice = engine.generate("x", logit_bias={token: 100}, max_tokens=9).choices[0]
            assert (choice.token_ids, choice.text, choice.finish_reason) == ([token], "", "stop")
        assert engine.generate("x", logit_bias={65: 100}, max_tokens=3, ignore_eos=True).text == "AAA"


def test_sampling_defaults_come_from_the_generation_config(copy):
    edit(copy / "generation_config.json", top_k=1)
    with Engine(copy) as engine:

        def answer(**options):
            return engine.generate("x", max_tokens=20, ignore_eos=True, seed=0, **options).choices[0].token_ids

        assert answer() == answer(temperature=0) != answer(top_k=0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 513}, "reaches only 512"),
        ({"max_model_len": 512, "kv_cache_memory_bytes": 20000}, "KV pool holds only 32 tokens"),
        ({"max_num_seqs": 8, "max_num_batched_tokens": 7}, "below --max-num-seqs"),
        ({"device": "tpu"}, "tpu"),
        ({"device": "cuda:99"}, "is not there"),
        ({"max_lora": 2}, "max_lora"),
        ({"revision": "main"}, "is a folder"),
        ({"chat_template": "missing.jinja"}, "neither a template nor a readable file"),
        ({"mm_processor_kwargs": {"size": 1}}, "only text"),
    ],
)
def test_bad_settings_name_their_cause(lm, options, cause):
    with pytest.raises(ConfigError, match=cause):
        Engine(lm.source, **options)
