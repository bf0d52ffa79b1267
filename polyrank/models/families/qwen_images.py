"""The image input of the Qwen-VL models, and the sizes that their videos share with it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from polyrank.errors import RequestError
from polyrank.multimodal.arrays import Arrays
from polyrank.multimodal.image import Form, ImageModality
from polyrank.multimodal.item import Pieces, Positions, Stage
from polyrank.multimodal.modality import Settings, check_ceiling

_LONGEST_ASPECT = 200  # the processor's limit


def area_limits(given: tuple[int | None, int | None], defaults: tuple[int, int], prefix: str = "") -> tuple[int, int]:
    """Returns the least and the most pixels. The default least gives way to a lower most."""
    most = given[1] or defaults[1]
    least = given[0] or min(most, defaults[0])
    if least > most:
        problem = f"mm_processor_kwargs.{prefix}min_pixels is above {prefix}max_pixels, {most:,}"
        raise RequestError(problem, "mm_processor_kwargs")
    return least, most


def most_tokens(area: float) -> int:
    """The most tokens of an image of this area in tokens, allowing for the processor rounding each side up by one."""
    return math.ceil(area + math.sqrt(area * _LONGEST_ASPECT) + math.sqrt(area / _LONGEST_ASPECT) + 1)


def grid_form(config: Any, rows: int, columns: int) -> Form:
    """The form of an image that has this many rows and columns of tokens."""
    vision = config.vision_config
    merge = vision.spatial_merge_size
    patches = rows * columns * merge**2
    levels = 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
    return Form(
        (config.image_token_id,) * (rows * columns),
        Positions(0, b"\1" * (rows * columns), grid=(rows, columns)),
        pixel_shape=(patches, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2),
        feature_shape=(patches, levels * getattr(vision, "embed_dim", vision.hidden_size)),
        width=levels * config.text_config.hidden_size,
        geometry=(1, rows * merge, columns * merge),
    )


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
    delimiters = ("<|vision_start|>", "<|vision_end|>")

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.image_token)
        size = processor.image_processor.size
        self.defaults = {"size": {edge: size[edge] for edge in _Size.model_fields}}
        self._vision = config.vision_config

    def configure(self, overrides: Mapping[str, Any]) -> None:
        self.defaults = self._resolve(overrides)

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = self._resolve(overrides)
        check_ceiling("max_pixels", settings["size"]["longest_edge"], self.defaults["size"]["longest_edge"])
        return settings

    def _resolve(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        given = super().settings({"size": {}, **overrides})
        defaults = self.defaults["size"]
        size = given["size"]
        least, most = area_limits(
            given=(given["min_pixels"] or size["shortest_edge"], given["max_pixels"] or size["longest_edge"]),
            defaults=(defaults["shortest_edge"], defaults["longest_edge"]),
        )
        return {"size": {"shortest_edge": least, "longest_edge": most}}

    @property
    def _most_tokens(self) -> int:
        side = self._vision.patch_size * self._vision.spatial_merge_size
        return most_tokens(self.defaults["size"]["longest_edge"] / side**2)

    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        merge = self._vision.spatial_merge_size
        frames, height, width = sizes.integers("image_grid_thw", 3, range(1, 1 << 16))
        if frames != 1 or height % merge or width % merge:
            raise RequestError(f"image_grid_thw must be one frame whose sides are multiples of {merge}")
        if height * width > self._most_tokens * merge**2:
            raise RequestError("its grid is larger than this server's max_pixels allows (--mm-processor-kwargs)")
        return grid_form(self.config, height // merge, width // merge)

    def largest(self, tokens: int) -> Form:
        side = math.ceil(math.sqrt(min(tokens, self._most_tokens)))
        return grid_form(self.config, side, side)

    def pieces(self, form: Form, pixels: Tensor) -> Pieces:
        return ({"pixels": pixels, "grid": torch.tensor([form.geometry])},)
