"""Qwen3-VL, dense: like Qwen2-VL, but some inner layers of the tower also feed the decoder's first layers.

Features and embeddings hold these DeepStack levels side by side: the tower's last layer first, then the inner ones in
order.
"""

from typing import Any, ClassVar

import torch
import transformers
from torch import Tensor, nn

from polyrank.models.dialect import Dialect
from polyrank.models.families.qwen_images import QwenImages
from polyrank.models.families.qwen_video import Qwen3Videos
from polyrank.models.families.qwen_vl import Qwen2, Qwen2Encoder
from polyrank.models.family import Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.item import Pieces


def interpolation_lookups(encoder: Qwen2Encoder, grid: Tensor) -> dict[str, Tensor]:
    """Where each patch lies among the tower's learned position embeddings."""
    from transformers.vision_utils import get_vision_interpolation_indices_and_weights

    visual = encoder.visual
    indices, weights = get_vision_interpolation_indices_and_weights(
        grid,
        num_grid_per_side=visual.num_grid_per_side,
        mode=visual.interpolation_mode,
        align_corners=visual.interpolation_align_corners,
        spatial_merge_size=visual.spatial_merge_size,
    )
    indices = encoder.on_device(indices)
    weights = weights.to(indices.device, non_blocking=True)  # they stay float32, as in transformers
    return {"interp_indices": indices, "interp_weights": weights}


class Qwen3Encoder(Qwen2Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(config, weights)
        inner = self.visual.deepstack_merger_list
        layers = list(config.vision_config.deepstack_visual_indexes)
        self._mergers = [self.merger, *(inner[layers.index(layer)] for layer in sorted(layers))]
        self.levels = len(self._mergers)
        self.visual.deepstack_merger_list = nn.ModuleList(nn.Identity() for _ in inner)

    def build(self, config: Any) -> Any:
        return transformers.Qwen3VLVisionModel(config)

    def lookups(self, grid: Tensor) -> dict[str, Tensor]:
        return super().lookups(grid) | interpolation_lookups(self, grid)

    def tower(self, pieces: Pieces) -> Tensor:
        output = self.run_visual(pieces)
        return torch.cat([output.last_hidden_state, *output.deepstack_features], dim=1)

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        levels = features.chunk(self.levels, dim=1)
        return torch.cat([merger(level.contiguous()) for merger, level in zip(self._mergers, levels, strict=True)], 1)


class Qwen3(Qwen2):
    plugins: ClassVar = {"image": Plugin(QwenImages, Qwen3Encoder), "video": Plugin(Qwen3Videos)}

    def dialect(self, text_config: Any) -> Dialect:
        return Dialect(head_norms=True, mrope_section=(24, 20, 20), mrope_interleaved=True)
