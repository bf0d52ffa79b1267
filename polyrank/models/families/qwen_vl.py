"""Qwen2-VL and Qwen2.5-VL: a tower over all the patches of an image at its own size, a 2 x 2 merger, and M-RoPE."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from polyrank.models.dialect import Dialect
from polyrank.models.encoder import Encoder
from polyrank.models.families.qwen_images import QwenImages
from polyrank.models.families.qwen_video import Qwen2Videos, Qwen25Videos
from polyrank.models.family import Family, Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.item import Pieces


class Qwen2Encoder(Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        super().__init__(weights)
        projector = ("merger", "deepstack_merger_list")
        self.visual = self.adopt(lambda: self.build(config.vision_config), weights, "model.visual", projector)
        self.merger = self.visual.merger
        self.visual.merger = nn.Identity()

    def build(self, config: Any) -> Any:
        from transformers.models.qwen2_vl.modeling_qwen2_vl import Qwen2VisionTransformerPretrainedModel

        return Qwen2VisionTransformerPretrainedModel(config)

    def run_visual(self, pieces: Pieces) -> Any:
        """Runs the tower on an image, or on some tiles of a video, each of which it treats as an image."""
        grid = torch.cat([tile["grid"] for tile in pieces])
        pixels = torch.cat([self.on_device(tile["pixels"]) for tile in pieces])
        return self.visual(pixels, grid_thw=grid, **self.lookups(grid))

    def lookups(self, grid: Tensor) -> dict[str, Tensor]:
        """Precomputes the index tensors that the tower's forward pass would derive from the grid, on the device.

        The grid itself stays on the host. Each layer reads lengths that come from it, and would otherwise wait for the
        device.
        """
        from transformers.vision_utils import get_vision_position_ids

        return {"position_ids": self.on_device(get_vision_position_ids(grid, self.visual.spatial_merge_size))}

    def tower(self, pieces: Pieces) -> Tensor:
        features: Tensor = self.run_visual(pieces).last_hidden_state
        return features

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        embeddings: Tensor = self.merger(features)
        return embeddings


class Qwen25Encoder(Qwen2Encoder):
    def build(self, config: Any) -> Any:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        return Qwen2_5_VisionTransformerPretrainedModel(config)

    def _windows(self, grid: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the order that groups merged patches by window, and where each window ends."""
        from transformers.vision_utils import get_vision_window_index

        sizes = self.visual.spatial_merge_size, self.visual.window_size, self.visual.patch_size
        order, ends = get_vision_window_index(grid, *sizes)
        return order, ends

    def lookups(self, grid: Tensor) -> dict[str, Tensor]:
        order, ends = self._windows(grid)
        return super().lookups(grid) | {"window_index": self.on_device(order), "cu_window_seqlens": ends}

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        """Merges features that come window by window, as in `last_hidden_state`, and restores the patches' order."""
        _, height, width = geometry
        order, _ = self._windows(torch.tensor([[len(features) // (height * width), height, width]]))
        return super().project(features, geometry, variant)[self.on_device(order.argsort())]


class Qwen2(Family):
    decoder_path = "model.language_model"
    plugins: ClassVar[Mapping[str, Plugin]] = {"image": Plugin(QwenImages, Qwen2Encoder), "video": Plugin(Qwen2Videos)}
    tower_paths: ClassVar = {"image": ("model.visual.blocks.", "model.visual.")}
    renames = (
        (r"^visual\.", "model.visual."),
        (r"^model\.(?!language_model\.|visual\.)", "model.language_model."),
    )

    def dialect(self, text_config: Any) -> Dialect:
        return Dialect(sliding=True, mrope_section=(16, 24, 24))


class Qwen25(Qwen2):
    plugins: ClassVar = {"image": Plugin(QwenImages, Qwen25Encoder), "video": Plugin(Qwen25Videos)}
