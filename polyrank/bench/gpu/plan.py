"""The shapes, sizes and quantised formats of `polyrank bench gpu`."""

import dataclasses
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
from polyrank.kernels.interface import Quantised, Weight, ceil_div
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
# Each format's type, and its group size if it has groups.
FORMATS = {"int8": (torch.int8, None), "FP8": (torch.float8_e4m3fn, None), "4-bit": (torch.uint8, 128)}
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
    tower_sizes: Mapping[str, Any] = field(default_factory=dict)
    thresholds: Mapping[str, int] = field(default_factory=dict)  # in place of the kernels' own
    engine_sizes: Mapping[str, Any] = field(default_factory=lambda: _engine_sizes(512, 1408, 2, 4, 2))
    engine_options: Mapping[str, Any] = field(default_factory=dict)
    tiles_folder: Path = Path("tuned")

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU (interpreter)"

    def kernels(self, name: str = "triton") -> Kernels:
        kernels = select_kernels(name, self.device, self.dtype)
        vars(kernels).update(self.thresholds)
        return kernels

    def config(self, shape: str, **sizes: int) -> Any:
        return AutoConfig.for_model(**{**SHAPES[shape], **self.sizes, **sizes})

    def model(self, shape: str, kernels: Kernels, **sizes: int) -> LoadedModel:
        length = max(self.prompt, 8 * self.context, self.long_context)
        return random_model(self.config(shape, **sizes), RandomWeights(kernels), length)

    def slots(self, batch: int | None = None) -> list[int]:
        """Returns an adapter slot for each row. Rows that share one are neighbours, as the runner sorts them."""
        batch = batch or self.batch
        return [row * self.adapters // batch for row in range(batch)]


def gpu_plan(name: str, small: bool = False) -> Plan:
    device = choose_device(name) if torch.cuda.is_available() else None
    if device is None or device.type != "cuda":
        raise ConfigError("This benchmark needs an NVIDIA GPU. With --tiny, it checks its own code on the CPU")
    return dataclasses.replace(tiny_plan(), device=device, dtype=torch.bfloat16) if small else Plan(device)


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
        untimed=("Phi-4-multimodal", "int8", "FP8"),
        sizes=dict(zip(_SIZES, (32, 32, 1, 2, 1, 48), strict=True)) | _NO_TOKENS,
        tower_sizes={"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32},
        engine_sizes=_engine_sizes(32, 32, 1, 2, 1),
        engine_options={"max_num_seqs": 2, "max_num_batched_tokens": 48, "max_model_len": 128, "max_added_tokens": 0},
        thresholds={"least_flash_rows": 33, "most_fused_rows": 32},
    )


def random_quantised(like: Weight, form: str) -> Quantised:
    """Returns a random quantised matrix shaped as `like`. A matmul's outputs are about as large as its inputs."""
    kind, group = FORMATS[form]
    device = like.data.device
    groups = like.outputs, ceil_div(like.inputs, group or like.inputs)
    generator = torch.Generator(device).manual_seed(0)

    def uniform(shape: tuple[int, int], low: float, high: float) -> torch.Tensor:
        return torch.empty(shape, device=device).uniform_(low, high, generator=generator)

    low, high = (0, 15.99) if kind == torch.uint8 else (-127, 127)
    zeros = uniform(groups, 6, 10).to(kind) if kind == torch.uint8 else None
    scales = uniform(groups, 2, 4) / ((high - low) * like.inputs**0.5)
    codes = uniform((like.outputs, like.inputs), low, high).to(kind)
    return Quantised(codes, scales, zeros, group or like.inputs)
