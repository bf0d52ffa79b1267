"""Tiny random checkpoints of the families with experts, recurrent layers or other heads than Llama's."""

import pytest
import torch
import transformers

from tests.support import tiny
from tests.support.tiny_media import tensors_of, write_shards

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 40}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 20,
}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 11,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 5.0,
    "pad_token_id": 0,
}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 16.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "granite": ("granite", MULTIPLIERS),
    "granitemoe": ("granitemoe", {**LOCAL_EXPERTS, **MULTIPLIERS, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False}),
    "gpt_oss": (
        "gpt_oss",
        {
            **LOCAL_EXPERTS,
            "intermediate_size": 96,
            "head_dim": 16,
            "sliding_window": 11,
            "rope_parameters": {**YARN, "truncate": False},
        },
    ),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.7}}),
    "lfm2": (
        "lfm2",
        {
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "block_multiple_of": 8,
            "conv_bias": True,
        },
    ),
    "qwen3_next": ("qwen3_next", DELTA_NET | SHARED),
    "qwen3_5": ("qwen3_5_text", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA_NET | SHARED),
    "gemma4_per_layer": (
        "gemma4_text",
        {
            **GEMMA_4,
            "vocab_size_per_layer_input": tiny.VOCABULARY,
            "hidden_size_per_layer_input": 12,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4_moe": (
        "gemma4_text",
        {
            **GEMMA_4,
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "global_head_dim": 16,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
    ),
    "gemma4_unified": ("gemma4_unified_text", {**GEMMA_4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}),
}
HYBRIDS = "lfm2", "qwen3_next", "qwen3_5", "qwen3_5_moe"


def sharpen(folder):
    """Gives the tensors that `tiny.save` leaves too tame the values at which a mistake shows."""
    tensors = tensors_of(folder)
    for name, tensor in tensors.items():
        if name.endswith("layer_scalar"):
            tensors[name] = tensor * 0.7
        elif name.endswith((".router.scale", ".per_expert_scale")):
            tensors[name] = 2 * tensor + 1
        elif name.endswith(".sinks"):
            tensors[name] = 5 * tensor + 1
        elif name.endswith(".A_log"):  # so that the state lasts for dozens of tokens
            tensors[name] = 4 * tensor - 3
        elif name.endswith("gate_up_proj_bias"):  # so that gpt-oss's caps are reached
            tensors[name] = 100 * tensor
        elif tensor.ndim == 3 and "conv" not in name:  # experts, which were scaled as if each were one row
            tensors[name] = tensor * min(tensor.shape[1:]) ** 0.5
        elif ".experts." in name and tensor.ndim == 2 and name.endswith(".weight"):
            tensors[name] = tensor * min(tensor.shape) ** 0.5
    write_shards(folder, tensors)
    return folder


def build(folder, name, **changes):
    kind, settings = FAMILIES[name]
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {kind}")
    return sharpen(tiny.text_model(folder, kind, **settings | changes))


def expert_parameters(model):
    """The names by which PEFT targets a model's routers that are no linear layers, and its experts."""
    routers, experts = set(), set()
    for path, module in model.named_modules():
        ending = ".".join(path.split(".")[-2:])
        for name, parameter in module.named_parameters(recurse=False):
            if path.endswith(".experts") and parameter.ndim == 3:
                experts.add(f"experts.{name}")
            elif path.endswith((".gate", ".router")) and name == "weight" and type(module) is not torch.nn.Linear:
                routers.add(f"{ending}.weight")
    return sorted(routers), sorted(experts)


def make_adapters(oracle):
    """Three adapters. "A" is on every linear layer, with the experts and the routers; "B" is on some of attention and
    on the experts' second matrix alone; "C" is on some linear layers and on no expert."""
    routers, experts = expert_parameters(oracle.model)
    modules = oracle.model.named_modules()
    paths = [path for path, module in modules if type(module) is torch.nn.Linear and path != "lm_head"]
    # With their parents' names, since PEFT would take a bare `down_proj` to mean the experts' too.
    linears = sorted({".".join(path.split(".")[-2:]) for path in paths})
    attention = [path for path in linears if path.endswith(("q_proj", "o_proj", "out_proj"))]
    others = [path for path in linears if path.endswith(("k_proj", "v_proj", "in_proj", "_qkv", "_qkvz", "in_proj_b"))]
    oracle.make_adapter("A", r=4, target_modules=linears, target_parameters=[*routers, *experts] or None)
    oracle.make_adapter("B", r=7, target_modules=attention, target_parameters=experts[:1] or None)
    oracle.make_adapter("C", r=2, target_modules=others, strength=0.6)
    return oracle
