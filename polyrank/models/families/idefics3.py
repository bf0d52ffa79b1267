"""SmolVLM and Idefics3: a SigLIP tower over square tiles, a pixel shuffle, and a linear projector."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import transformers
from PIL import Image
from pydantic import Field
from torch import Tensor

from polyrank.errors import RequestError
from polyrank.models.encoder import Encoder
from polyrank.models.family import Family, Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.arrays import Arrays
from polyrank.multimodal.image import Form, ImageModality
from polyrank.multimodal.item import Pieces, Positions, Stage
from polyrank.multimodal.modality import Settings

_MOST_TILES_PER_SIDE = 6  # the tokenizer has no marker for a seventh row or column


class _Size(Settings):
    longest_edge: int = Field(ge=1)


class _Settings(Settings):
    do_image_splitting: bool
    size: _Size


class Idefics3Images(ImageModality):
    settings_type = _Settings

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.image_token)
        images = processor.image_processor
        size = {"longest_edge": images.size["longest_edge"]}
        self.defaults = {"do_image_splitting": images.do_image_splitting, "size": size}

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().settings(overrides)
        longest = _MOST_TILES_PER_SIDE * self.processor.image_processor.max_image_size["longest_edge"]
        if settings["size"]["longest_edge"] > longest:
            raise RequestError(f"mm_processor_kwargs.size.longest_edge is above {longest}", "mm_processor_kwargs")
        return settings

    def preprocess(self, image: Image.Image, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        output = super().preprocess(image, {**settings, "return_row_col_info": True})
        return {name: output[name] for name in ("pixel_values", "rows", "cols")}

    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        if "pixel_attention_mask" in sizes and not sizes.take("pixel_attention_mask").all():
            raise RequestError("pixel_attention_mask marks padding; process one image at a time")
        allowed = range(_MOST_TILES_PER_SIDE + 1)
        (rows,) = sizes.integers("rows", 1, allowed, default=0)
        (columns,) = sizes.integers("cols", 1, allowed, default=0)
        if bool(rows) != bool(columns):
            raise RequestError("rows and cols must both be 0, for an untiled image, or both be positive")
        return self._tiled(rows, columns)

    def largest(self, tokens: int) -> Form:
        side = min(_MOST_TILES_PER_SIDE, math.ceil((tokens / self.processor.image_seq_len) ** 0.5))
        return self._tiled(side, side)

    def _tiled(self, rows: int, columns: int) -> Form:
        text = self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0)
        tokens = tuple(self.processor.tokenizer.encode(text, add_special_tokens=False))
        tiles = rows * columns + 1
        vision = self.config.vision_config
        return Form(
            tokens,
            Positions(0, bytes(token == self.processor.image_token_id for token in tokens)),
            pixel_shape=(tiles, vision.num_channels, vision.image_size, vision.image_size),
            feature_shape=(tiles, (vision.image_size // vision.patch_size) ** 2, vision.hidden_size),
            width=self.config.text_config.hidden_size,
        )


class Idefics3Encoder(Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

        super().__init__(weights)
        tower = transformers.Idefics3VisionTransformer
        self._tower = self.adopt(lambda: tower(config.vision_config), weights, "model.vision_model")
        self._connector = self.adopt(lambda: Idefics3Connector(config), weights, "model.connector", projector=("",))

    def tower(self, pieces: Pieces) -> Tensor:
        """Encodes tiles with no mask, since every tile is resized to the full square and has no padding."""
        features: Tensor = self._tower(pixel_values=self.stacked(pieces, "pixels")).last_hidden_state
        return features

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        embeddings: Tensor = self._connector(features)
        return embeddings


class Idefics3(Family):
    decoder_path = "model.text_model"
    plugins: ClassVar = {"image": Plugin(Idefics3Images, Idefics3Encoder)}
    tower_paths: ClassVar = {"image": ("model.vision_model.", "model.connector.")}
