"""The shapes, sizes and quantised formats of `polyrank bench gpu`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from polyrank.bench.synthetic_model import RandomWeights, random_model
from polyrank.core.worker.memory_plan import choose_device
from polyrank.errors import ConfigError
from polyrank.kernels import select_kernels
from polyrank.kernels.base import Kernels
from polyrank.kernels.interface import ExpertsLayer, Quantised, Weight, ceil_div
from polyrank.models.checkpoint import LoadedModel

LLAMA = "Llama-3.1-8B"
_SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
SHAPES: dict[str, dict[str, Any]] = {
    LLAMA: dict(zip(_SIZES, (4096, 14336, 32, 32, 8, 128256), strict=True), model_type="llama"),
    "Phi-4-multimodal": dict(
        zip(_SIZES, (3072, 8192, 32, 24, 8, 200064), strict=True),
        model_type="phi3",
        partial_rotary_factor=0.75,
        tie_word_embeddings=True,
    ),
}
HYBRID = "Qwen3.5-35B-A3B"
# It has 16 of the model's 40 layers, to fit one GPU with its adapters. The vocabulary shrinks by as much, so that the
# head keeps its share of a step. Its first layer is Gated DeltaNet, and every fourth is attention.
_HYBRID_SHAPE = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 16,
    "vocab_size": 248320 * 16 // 40,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# Two layers of each family that has kernels, or variants of them, which Llama does not use.
FAMILY_SHAPES: dict[str, dict[str, Any]] = {
    HYBRID: _HYBRID_SHAPE | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "gpt-oss": {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
    "Gemma 4": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
        "final_logit_softcapping": 30.0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "LFM2": {"model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}
# Each format's type, and its group size if it has groups.
FORMATS = {"int8": (torch.int8, None), "FP8": (torch.float8_e4m3fn, None), "4-bit": (torch.uint8, 128)}
FP8_ACTIVATIONS = "FP8 with FP8 activations"
LINEAR_FORMATS = (*FORMATS, FP8_ACTIVATIONS)
EXPERT_FORMATS = (*FORMATS, "MXFP4")
_NO_TOKENS = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))


def _engine_sizes(*sizes: int) -> dict[str, Any]:
    """Returns the config of the model that engines are checked on. Its vocabulary is the bytes and special tokens."""
    return dict(zip(_SIZES, (*sizes, 320), strict=True), max_position_embeddings=2048) | _NO_TOKENS


@dataclass(frozen=True)
class Plan:
    device: torch.device
    dtype: torch.dtype = torch.bfloat16
    batch: int = 64
    context: int = 512
    adapters: int = 16
    expert_adapters: int = 8
    rank: int = 16
    prompt: int = 2048  # a step of prefill has two
    steps: int = 20  # of decode in one timing
    rounds: int = 3  # timings in one median
    side: int = 8192  # of the matrices that show the device's rates
    large_batch: int = 256
    long_context: int = 32768
    arriving_tokens: int = 128  # of a prompt that joins a decoding batch
    image_patches: int = 72  # along each side: about 1,000 pixels
    answer_tokens: int = 16  # in the checks of whole engines
    untimed: tuple[str, ...] = ()  # shapes and formats that are only checked
    sizes: Mapping[str, int | None] = field(default_factory=dict)  # in place of the shapes' own
    family_sizes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # likewise, by the family's shape
    tower_sizes: Mapping[str, Any] = field(default_factory=dict)
    thresholds: Mapping[str, int] = field(default_factory=dict)  # in place of the kernels' own
    engine_sizes: Mapping[str, Any] = field(default_factory=lambda: _engine_sizes(512, 1408, 2, 4, 2))
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    tiles_folder: Path = Path("tuned")

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU (interpreter)"

    @property
    def linear_formats(self) -> tuple[str, ...]:
        """Those that the device can run."""
        has_fp8 = self.device.type != "cuda" or torch.cuda.get_device_capability(self.device) >= (8, 9)
        return LINEAR_FORMATS if has_fp8 else tuple(FORMATS)

    def kernels(self, name: str = "triton", fp8_kv: bool = False) -> Kernels:
        kernels = select_kernels(name, self.device, self.dtype, fp8_kv)
        vars(kernels).update(self.thresholds)
        return kernels

    def config(self, shape: str, **sizes: int) -> Any:
        return AutoConfig.for_model(**{**SHAPES[shape], **self.sizes, **sizes})

    def model(self, shape: str, kernels: Kernels, **sizes: int) -> LoadedModel:
        return self._random_model(self.config(shape, **sizes), kernels)

    def family_model(self, shape: str, kernels: Kernels) -> LoadedModel:
        """Returns two layers in one of `FAMILY_SHAPES`."""
        config = AutoConfig.for_model(**{**FAMILY_SHAPES[shape], **self.family_sizes.get(shape, {})})
        return self._random_model(config, kernels)

    def hybrid_model(self, kernels: Kernels) -> LoadedModel:
        """Returns the mixture of experts with Gated DeltaNet that is timed."""
        config = AutoConfig.for_model(**{**_HYBRID_SHAPE, **self.family_sizes.get(HYBRID, {})})
        return self._random_model(config, kernels)

    def _random_model(self, config: Any, kernels: Kernels) -> LoadedModel:
        length = max(self.prompt, 8 * self.context, self.long_context)
        return random_model(config, RandomWeights(kernels), length)

    def slots(self, batch: int | None = None, adapters: int | None = None) -> list[int]:
        """Returns an adapter slot for each row. Rows that share one are neighbours, as the runner sorts them."""
        batch = batch or self.batch
        return [row * (adapters or self.adapters) // batch for row in range(batch)]


def gpu_plan(name: str, small: bool = False) -> Plan:
    device = choose_device(name) if torch.cuda.is_available() else None
    if device is None or device.type != "cuda":
        raise ConfigError("This benchmark needs an NVIDIA GPU. With --tiny, it checks its own code on the CPU")
    return dataclasses.replace(tiny_plan(), device=device, dtype=torch.bfloat16) if small else Plan(device)


def _tiny_families() -> dict[str, dict[str, Any]]:
    common = dict(zip(_SIZES, (32, 32, 2, 2, 1, 48), strict=True), head_dim=16) | _NO_TOKENS
    experts = {"num_experts": 3, "moe_intermediate_size": 16}
    delta_net = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
    per_layer_inputs = {"vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 16}
    return {
        HYBRID: common | experts | delta_net | {"num_experts_per_tok": 2, "shared_expert_intermediate_size": 16},
        "gpt-oss": common | {"num_local_experts": 3, "num_experts_per_tok": 2},
        "Gemma 4": common | experts | per_layer_inputs | {"top_k_experts": 2, "global_head_dim": 32},
        "LFM2": common | {"block_multiple_of": 16},
    }


def tiny_plan() -> Plan:
    """Returns a plan small enough for Triton's interpreter.

    It is in float16, since the interpreter's bfloat16 is wrong. Its lowered thresholds let tiny inputs take every path.
    """
    return Plan(
        torch.device("cpu"),
        torch.float16,
        batch=2,
        context=33,
        adapters=1,
        expert_adapters=1,
        rank=4,
        prompt=4,
        steps=1,
        rounds=1,
        side=64,
        large_batch=3,
        long_context=99,
        arriving_tokens=3,
        image_patches=2,
        answer_tokens=3,
        untimed=("Phi-4-multimodal", "int8", "FP8", FP8_ACTIVATIONS, "FP8 KV"),
        sizes=dict(zip(_SIZES, (32, 32, 1, 2, 1, 48), strict=True)) | _NO_TOKENS,
        family_sizes=_tiny_families(),
        tower_sizes={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32},
        engine_sizes=_engine_sizes(32, 32, 1, 2, 1),
        engine_options={"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 128, "max_added_tokens": 0},
        thresholds={"least_flash_rows": 33, "most_fused_rows": 32},
    )


def random_quantised(like: Weight, form: str) -> Quantised:
    """Returns a random quantised matrix shaped as `like`. A matmul's outputs are about as large as its inputs."""
    kind, group = (torch.uint8, 32) if form == "MXFP4" else FORMATS[form]
    device = like.data.device
    groups = like.outputs, ceil_div(like.inputs, group or like.inputs)
    generator = torch.Generator(device).manual_seed(0)

    def uniform(shape: tuple[int, int], low: float, high: float) -> torch.Tensor:
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    low, high = (0, 15.99) if kind == torch.uint8 else (-127, 127)
    if form == "MXFP4":  # its codes' values are about 3 in size
        exponents = uniform(groups, 125, 127) - math.log2(like.inputs) / 2
        return Quantised(uniform((like.outputs, like.inputs), low, high).to(kind), exponents.to(kind), None, 32)
    zeros = uniform(groups, 6, 10).to(kind) if kind == torch.uint8 else None
    scales = uniform(groups, 2, 4) / ((high - low) * like.inputs**0.5)
    codes = uniform((like.outputs, like.inputs), low, high).to(kind)
    return Quantised(codes, scales, zeros, group or like.inputs)


def random_weight(kernels: Kernels, like: Weight, form: str) -> Weight:
    """Returns a packed matrix in one of `LINEAR_FORMATS`, with the same values on any back end."""
    if form == FP8_ACTIVATIONS:
        return kernels.with_fp8_activations(random_weight(kernels, like, "FP8"))
    return kernels.pack_quantised(random_quantised(like, form))


def quantised_experts(kernels: Kernels, like: ExpertsLayer, form: str) -> ExpertsLayer:
    """Returns random experts in this format, shaped as `like`."""
    gate_up, down = (
        dataclasses.replace(matrices, weight=kernels.pack_quantised(random_quantised(matrices.weight, form)))
        for matrices in (like.gate_up, like.down)
    )
    return dataclasses.replace(like, gate_up=gate_up, down=down)


def random_routing(plan: Plan, rows: int, experts: int, choices: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each row's experts, which are all equally likely, and their weights."""
    weights, chosen = torch.rand(rows, experts, device=plan.device).topk(choices)
    return chosen.int(), weights / choices
