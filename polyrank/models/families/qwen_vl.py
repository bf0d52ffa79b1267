"""Qwen2-VL and Qwen2.5-VL: a tower over all the patches of an image at its own size, a 2 x 2 merger, and M-RoPE."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from polyrank.errors import RequestError
from polyrank.models.dialect import Dialect
from polyrank.models.encoder import Encoder
from polyrank.models.family import Family, Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.arrays import Arrays
from polyrank.multimodal.image import Form, ImageModality
from polyrank.multimodal.item import Pieces, Positions, Stage
from polyrank.multimodal.modality import Settings

_LONGEST_ASPECT = 200  # the processor's limit


class _Size(Settings):
    shortest_edge: PositiveInt | None = None
    longest_edge: PositiveInt | None = None


class _Settings(Settings):
    """The limits on an image's area. Despite their names, the edges of `size` mean `min_pixels` and `max_pixels`."""

    size: _Size
    min_pixels: PositiveInt | None = None
    max_pixels: PositiveInt | None = None


class QwenImages(ImageModality):
    """The image input of the Qwen-VL models.

    The tower takes an image whole, so the operator's `max_pixels` is also the most that a request may ask for.
    """

    settings_type = _Settings

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.image_token)
        size = processor.image_processor.size
        self.defaults = {"size": {edge: size[edge] for edge in _Size.model_fields}}
        self._vision = config.vision_config

    def configure(self, overrides: Mapping[str, Any]) -> None:
        self.defaults = self._resolve(overrides)

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = self._resolve(overrides)
        most = self.defaults["size"]["longest_edge"]
        if settings["size"]["longest_edge"] > most:
            problem = f"mm_processor_kwargs.max_pixels is above this server's {most:,} (--mm-processor-kwargs)"
            raise RequestError(problem, "mm_processor_kwargs")
        return settings

    def _resolve(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        given = super().settings({"size": {}, **overrides})
        defaults = self.defaults["size"]
        most = given["max_pixels"] or given["size"]["longest_edge"] or defaults["longest_edge"]
        least = given["min_pixels"] or given["size"]["shortest_edge"] or min(most, defaults["shortest_edge"])
        if least > most:
            raise RequestError(f"mm_processor_kwargs.min_pixels is above max_pixels, {most:,}", "mm_processor_kwargs")
        return {"size": {"shortest_edge": least, "longest_edge": most}}

    @property
    def _most_tokens(self) -> int:
        """The most tokens of one image, allowing for the processor rounding each side up by one token."""
        side = self._vision.patch_size * self._vision.spatial_merge_size
        area: float = self.defaults["size"]["longest_edge"] / side**2
        return math.ceil(area + math.sqrt(area * _LONGEST_ASPECT) + math.sqrt(area / _LONGEST_ASPECT) + 1)

    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        merge = self._vision.spatial_merge_size
        frames, height, width = sizes.integers("image_grid_thw", 3, range(1, 1 << 16))
        if frames != 1 or height % merge or width % merge:
            raise RequestError(f"image_grid_thw must be one frame whose sides are multiples of {merge}")
        if height * width > self._most_tokens * merge**2:
            raise RequestError("its grid is larger than this server's max_pixels allows (--mm-processor-kwargs)")
        return self._grid(height // merge, width // merge)

    def largest(self, tokens: int) -> Form:
        side = math.ceil(math.sqrt(min(tokens, self._most_tokens)))
        return self._grid(side, side)

    def _grid(self, rows: int, columns: int) -> Form:
        vision = self._vision
        merge = self._vision.spatial_merge_size
        patches = rows * columns * merge**2
        levels = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        return Form(
            (self.config.image_token_id,) * (rows * columns),
            Positions(0, b"\1" * (rows * columns), grid=(rows, columns)),
            pixel_shape=(patches, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2),
            feature_shape=(patches, levels * getattr(vision, "embed_dim", vision.hidden_size)),
            width=levels * self.config.text_config.hidden_size,
            geometry=(1, rows * merge, columns * merge),
        )

    def pieces(self, form: Form, pixels: Tensor) -> Pieces:
        return ({"pixels": pixels, "grid": torch.tensor([form.geometry])},)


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
        (tile,) = pieces
        return self.visual(self.on_device(tile["pixels"]), grid_thw=tile["grid"], **self.lookups(tile["grid"]))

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
        order, _ = self._windows(torch.tensor([geometry]))
        return super().project(features, geometry, variant)[self.on_device(order.argsort())]


class Qwen2(Family):
    decoder_path = "model.language_model"
    plugins: ClassVar[Mapping[str, Plugin]] = {"image": Plugin(QwenImages, Qwen2Encoder)}
    renames = (
        (r"^visual\.", "model.visual."),
        (r"^model\.(?!language_model\.|visual\.)", "model.language_model."),
    )

    def dialect(self, text_config: Any) -> Dialect:
        return Dialect(sliding=True, mrope_section=(16, 24, 24))


class Qwen25(Qwen2):
    plugins: ClassVar = {"image": Plugin(QwenImages, Qwen25Encoder)}
