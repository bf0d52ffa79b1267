"""The general model equals transformers + PEFT on architectures that have no native family, or refuses them."""

import functools
import json
import logging

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.olmo2.modeling_olmo2 import Olmo2Attention

from polyrank import AdapterError, ConfigError, Engine
from polyrank.cli import main
from tests.support import exports, tiny, tiny_families
from tests.support.engines import greedy, random_prompt, together
from tests.support.kinds import ACTIVATED, KindsOracle, check_kinds
from tests.support.oracle import Oracle

WINDOWED = {"sliding_window": 20, "head_dim": 16}
EVERY_HEAD = {"num_key_value_heads": 4}
# Each stands for what its comment says.
ARCHITECTURES = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},  # Conv1D, learned positions, a scale for each layer
    "gpt_bigcode": {"multi_query": True},  # one KV head in a fused projection
    "gpt_neox": {},  # a parallel residual, partial RoPE
    "opt": {"ffn_dim": 88, "word_embed_proj_dim": 32, "pad_token_id": 1},  # an embedding narrower than the layers
    "phi": {},  # a head with a bias
    "gemma": {"head_dim": 24},  # a scaled embedding
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    "cohere": {"logit_scale": 0.7, "use_qk_norm": True},  # interleaved RoPE, scaled logits
    "cohere2": {"sliding_window": 20, "num_hidden_layers": 4, "logit_scale": 0.7},  # layers without RoPE
    "granite": {"logits_scaling": 2.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.4},
    "olmo2": {},  # norms after the blocks
    "starcoder2": {"sliding_window": 20},  # a window on every layer
    "glm4": {"head_dim": 16},  # fused gate and up
    "smollm3": {"num_hidden_layers": 4},
    "nemotron": {"head_dim": 16},  # squared ReLU
    "falcon": {},  # a subclass of the linear layer
    "bert": {"is_decoder": True, "pad_token_id": 0},  # a layer before the head, and a tied bias
    "persimmon": EVERY_HEAD,  # queries, keys and values interleaved by head
}
GROUPS = {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 1.7, "first_k_dense_replace": 1}
MIXTURES = {
    # A sigmoid router in float32 with groups, after a dense layer, beside a shared expert.
    "glm4_moe": {**GROUPS, "n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "phimoe": tiny_families.LOCAL_EXPERTS,  # a router that is a subclass of the linear layer; w1, w2 and w3 on disk
    "gpt_oss": tiny_families.FAMILIES["gpt_oss"][1],  # sinks; capped, transposed and interleaved experts with biases
}
# Checkpoints whose tensors transformers changes as it loads them.
CONVERTED = {
    "sarvam_moe": {**tiny_families.EXPERTS, "head_dim": 16},  # queries, keys and values in one tensor
    "aria_text": {"moe_num_experts": 5, "head_dim": 16},  # transposed experts, under other names
    "laguna": {**tiny_families.SHARED, "head_dim": 16},  # a renaming that matches its own result
}


def build(folder, kind, oracle=Oracle):
    return oracle(tiny.text_model(folder / "model", kind, **ARCHITECTURES[kind]), folder)


def check_mixed_batch(engine, oracle, prompt):
    """The prompts are longer than the chunks, and are then sent again."""
    adapters = [*oracle.adapters, None]
    requests = [greedy(prompt[: len(prompt) - 9 * index], name) for index, name in enumerate(adapters)]
    for cached in False, True:
        for result, name in zip(together(engine, requests), adapters, strict=True):
            oracle.check(result, name)
            assert result.cached_tokens == cached * (len(result.prompt_token_ids) - 1)
    assert engine.widest_mix == len(adapters)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_mixed_batch_equals_peft_chunked_and_cached(start, tmp_path, kind):
    oracle = build(tmp_path, kind)
    oracle.make_adapter("low", r=3)
    oracle.make_adapter("high", r=20)
    check_mixed_batch(
        start(oracle, max_num_batched_tokens=29, depth=2, model_impl="transformers"), oracle, random_prompt(70)
    )


@pytest.mark.parametrize("kind", MIXTURES)
def test_a_mixture_of_experts_equals_peft_under_adapters_on_experts_and_routers(start, tmp_path, kind):
    oracle = Oracle(tiny_families.sharpen(tiny.text_model(tmp_path / "model", kind, **MIXTURES[kind])), tmp_path)
    routers, experts = tiny_families.expert_parameters(oracle.model)
    oracle.make_adapter("routers", target_modules=[], target_parameters=routers)
    both = oracle.make_adapter("experts", r=3, target_modules=["q_proj"], target_parameters=experts)
    engine = start(oracle, max_num_batched_tokens=29, model_impl="transformers")
    check_mixed_batch(engine, oracle, random_prompt(50))
    form = exports.by_expert(interleaved=kind == "gpt_oss")
    engine.add_adapter("x", exports.export(both, tmp_path / "x", form, **exports.ALL_LINEAR))
    oracle.check(engine.batch([greedy(random_prompt(50)[:41], "x")])[0], "experts")


@pytest.mark.parametrize("kind", CONVERTED)
def test_tensors_are_converted_as_transformers_converts_them(start, tmp_path, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {kind}")
    oracle = Oracle(tiny_families.sharpen(tiny.text_model(tmp_path / "model", kind, **CONVERTED[kind])), tmp_path)
    engine = start(oracle, self_check=False)
    oracle.check(engine.batch([greedy(random_prompt(9), max_tokens=1)])[0], None)
    assert engine.add_adapter("x", oracle.make_adapter("x", r=2, target_modules=r".*shared_experts\.up_proj")).rank == 2


@pytest.mark.real
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_the_published_gpt2(start, tmp_path):
    oracle = Oracle("openai-community/gpt2", tmp_path)
    oracle.make_adapter("attention", 0.05, r=4, target_modules=["c_attn"])
    oracle.make_adapter("all", 0.02, r=16)
    engine = start(oracle, max_num_batched_tokens=16, kv_cache_memory_bytes=1 << 26, lora_memory_bytes=1 << 26)
    text = "The city of Paris lies on the river Seine, and it has been the capital of France for many centuries. Its"
    check_mixed_batch(engine, oracle, oracle.processor.encode(text))


@pytest.mark.parametrize(("kind", "projection"), [("gpt2", "c_attn"), ("phi", "q_proj"), ("gemma2", "q_proj")])
def test_other_kinds_of_adapter(start, tmp_path, kind, projection):
    oracle = build(tmp_path, kind, KindsOracle)
    embedding = "wte" if kind == "gpt2" else "embed_tokens"
    kinds = {
        "dora": {"use_dora": True},
        "pissa": {"init_lora_weights": "pissa"},
        "biases": {"bias": "lora_only"},
        "alora": ACTIVATED,
        "tables": {"target_modules": [embedding, "lm_head"]},
        "added tokens": {"modules_to_save": [embedding, "lm_head"], "added": 2},
    }
    for name, settings in kinds.items():
        oracle.make_adapter(name, **{"target_modules": [projection]} | settings)
    check_kinds(start(oracle), oracle, random_prompt(20), captured=False)


def test_an_adapter_on_a_layer_norm_is_refused_by_name(start, tmp_path):
    oracle = build(tmp_path, "gpt2", KindsOracle)
    folder = oracle.make_adapter("norm", target_modules=["c_attn"], modules_to_save=["ln_f"])
    with pytest.raises(AdapterError, match=r"changes transformer\.ln_f, but on this model adapters act only on"):
        start(oracle, []).add_adapter("norm", folder)


def test_model_impl_chooses_and_the_log_says_which(start, lm, tmp_path, caplog):
    caplog.set_level(logging.INFO, "polyrank")
    state = tmp_path / "state"
    start(lm, ["A"], state_dir=state).close()
    assert "is loaded as a native family" in caplog.text
    engine = start(lm, [], state_dir=state, model_impl="transformers")
    assert "is loaded as the general model" in caplog.text
    (result,) = engine.batch([greedy(random_prompt(20), "A", prompt_logprobs=True)])
    lm.check(result, "A")
    assert len(result.prompt_logprobs) == 19
    with pytest.raises(ConfigError, match=r"GPT2LMHeadModel .* not supported with --model-impl native"):
        Engine(tiny.text_model(tmp_path / "gpt2", "gpt2"), model_impl="native")


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantization": "int8"}])
def test_narrow_weights_pass_the_check_at_start(start, tmp_path, options):
    oracle = build(tmp_path, "gemma2")
    (result,) = start(oracle, **options).batch([greedy(random_prompt(40), max_tokens=1)])
    expected = oracle.logprobs(None, result.prompt_token_ids, [0]).max()
    assert 1e-6 < abs(result.choices[0].tokens[0].logprob - expected) < 0.1


def test_verify_and_the_adapter_check_work_with_it(tmp_path, capsys):
    oracle = build(tmp_path, "gpt_neox")
    folder = str(oracle.make_adapter("A"))
    main(["verify", oracle.source, folder])
    assert "DIFFERS" not in capsys.readouterr().out
    main(["adapters", "check", folder])
    assert "decoder" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("bloom", {}, "no layer that goes through transformers' attention interface"),
        ("rwkv", {}, "no layer that goes through transformers' attention interface"),
        ("moshi", {}, r"an embedding and an LM head of different shapes, \(321, 64\) and \(320, 64\)"),
        ("olmoe", {"hidden_act": "relu"}, r"experts whose activation is neither .* \(model\.layers\.0"),
        ("mamba2", {"num_heads": 8, "head_dim": 16}, "Mamba-2"),
        ("jamba", {"num_experts": 1}, "a recurrent or convolutional layer"),
        ("bert", {"is_decoder": False}, "bidirectional attention"),
        ("minicpm3", EVERY_HEAD, "latent attention"),
        ("llama4_text", {"moe_layers": [], "attention_chunk_size": 100}, "neither causal nor a sliding window"),
    ],
)
def test_what_it_would_get_wrong_is_refused_without_the_weights(tmp_path, kind, settings, cause):
    transformers.AutoConfig.for_model(kind, **tiny.SHAPE | settings).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=f"The architecture {kind} is not supported: .*{cause}"):
        Engine(tmp_path, runner="generate" if kind == "bert" else "auto")  # or it would be served as an embedder


def test_attention_with_an_unknown_input_is_refused(tmp_path, monkeypatch):
    forward = functools.partialmethod(Olmo2Attention.forward, block_indices=torch.ones(1))
    monkeypatch.setattr(Olmo2Attention, "forward", forward)
    transformers.AutoConfig.for_model("olmo2", **tiny.SHAPE).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="attention that takes block_indices"):
        Engine(tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_ignores_the_given_positions_fails_the_check_at_start(tmp_path, monkeypatch, dtype):
    forward = transformers.GPT2Model.forward

    def without_positions(self, *arguments, position_ids=None, **options):
        return forward(self, *arguments, **options)

    monkeypatch.setattr(transformers.GPT2Model, "forward", without_positions)
    folder = tiny.text_model(tmp_path, "gpt2")
    with pytest.raises(ConfigError, match=r"GPT2LMHeadModel .* logits differ from plain transformers'"):
        Engine(folder, dtype=dtype)


@pytest.mark.parametrize(
    ("options", "cause"), [({"tensor_parallel_size": 2}, "one device"), ({"quantization": "int8"}, "Conv1D")]
)
def test_settings_that_it_lacks_are_refused(tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        Engine(tiny.text_model(tmp_path, "gpt2"), device="cpu", **options)


def test_longrope_stops_at_its_original_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1000.0, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}
    folder = tiny.text_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    with Engine(folder, model_impl="transformers") as engine:
        assert engine.max_model_len == 32


def test_a_checkpoint_of_the_bare_decoder_with_old_masks_loads_and_a_stray_tensor_does_not(start, tmp_path):
    oracle = build(tmp_path, "gpt2")
    folder = tmp_path / "model"
    tensors = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    for shard in folder.glob("*.safetensors"):
        tensors |= {name.removeprefix("transformer."): value.clone() for name, value in load_file(shard).items()}
    save_file(tensors, folder / "bare.safetensors")
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(tensors, "bare.safetensors")}))
    oracle.check(start(oracle).batch([greedy(random_prompt(9))])[0], None)
    save_file(tensors | {"h.0.extra.weight": torch.ones(1)}, folder / "bare.safetensors")
    with pytest.raises(ConfigError, match=r"transformer\.h\.0\.extra\.weight"):
        Engine(folder)
