"""Qwen3.5, dense and with experts: Qwen3-Next's decoder with M-RoPE, and Qwen3-VL's tower without DeepStack."""

from dataclasses import replace
from typing import Any, ClassVar

import transformers
from torch import Tensor

from polyrank.models.dialect import Dialect
from polyrank.models.families.qwen3_next import Qwen3Next
from polyrank.models.families.qwen3_vl import interpolation_lookups
from polyrank.models.families.qwen_images import QwenImages
from polyrank.models.families.qwen_video import Qwen3Videos
from polyrank.models.families.qwen_vl import Qwen2, Qwen2Encoder
from polyrank.models.family import Plugin


class Qwen35Text(Qwen3Next):
    """A checkpoint without the tower. Its adapters, and its own tensors, may still have the whole model's paths."""

    unused_prefixes = (*Qwen3Next.unused_prefixes, "model.visual.")
    renames = ((r"^model\.language_model\.", "model."),)


class Qwen35Encoder(Qwen2Encoder):
    def build(self, config: Any) -> Any:
        is_moe = config.model_type.startswith("qwen3_5_moe")
        return (transformers.Qwen3_5MoeVisionModel if is_moe else transformers.Qwen3_5VisionModel)(config)

    def lookups(self, grid: Tensor) -> dict[str, Tensor]:
        return super().lookups(grid) | interpolation_lookups(self, grid)


class Qwen35(Qwen3Next):
    decoder_path = "model.language_model"
    plugins: ClassVar = {"image": Plugin(QwenImages, Qwen35Encoder), "video": Plugin(Qwen3Videos)}
    tower_paths = Qwen2.tower_paths
    renames = ((r"^model\.(?!language_model\.|visual\.)", "model.language_model."),)

    def dialect(self, text_config: Any) -> Dialect:
        return replace(super().dialect(text_config), mrope_section=(11, 11, 10), mrope_interleaved=True)
