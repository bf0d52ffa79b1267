"""LLaVA-1.5: a CLIP tower over one square crop, and a two-layer projector."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import transformers
from PIL import Image
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.models.encoder import Encoder, through_layers
from polyrank.models.family import Family, Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.arrays import Arrays
from polyrank.multimodal.image import Form, ImageModality
from polyrank.multimodal.image_decoding import MAX_PIXELS
from polyrank.multimodal.item import Pieces, Positions, Stage


def _feature_layers(config: Any) -> list[int]:
    layers = config.vision_feature_layer
    return [layers] if isinstance(layers, int) else list(layers)


def _skipped_rows(config: Any) -> int:
    return int(config.vision_feature_select_strategy == "default")  # the class token's


class LlavaImages(ImageModality):
    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.image_token)
        vision = config.vision_config
        if vision.model_type != "clip_vision_model":
            raise ConfigError(f"LLaVA with a tower of type {vision.model_type!r} is not supported")
        rows = (vision.image_size // vision.patch_size) ** 2 + 1 - _skipped_rows(config)
        self._form = Form(
            (config.image_token_id,) * rows,
            Positions(0, b"\1" * rows),
            pixel_shape=(1, vision.num_channels, vision.image_size, vision.image_size),
            feature_shape=(1, rows, vision.hidden_size * len(_feature_layers(config))),
            width=config.text_config.hidden_size,
        )

    def preprocess(self, image: Image.Image, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Runs the processor, unless the image would grow too large: its short side is enlarged or padded first."""
        short, long = sorted(image.size)
        padded = getattr(self.processor.image_processor, "do_pad", False)
        grown_pixels = long**2 if padded else self.config.vision_config.image_size**2 * long / short
        if grown_pixels > MAX_PIXELS:
            raise ValueError(f"it would grow to more than {MAX_PIXELS:,} pixels before it is cropped")
        return super().preprocess(image, settings)

    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        return self._form

    def largest(self, tokens: int) -> Form:
        return self._form


class LlavaEncoder(Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

        super().__init__(weights)
        self._config = config
        self._tower = self.adopt(
            lambda: transformers.CLIPVisionModel(config.vision_config), weights, "model.vision_tower"
        )
        self._projector = self.adopt(
            lambda: LlavaMultiModalProjector(config), weights, "model.multi_modal_projector", projector=("",)
        )

    def tower(self, pieces: Pieces) -> Tensor:
        states = self._tower.pre_layrnorm(self._tower.embeddings(self.stacked(pieces, "pixels")))
        layers = through_layers(self._tower.encoder.layers, states, _feature_layers(self._config))
        return torch.cat([layer[:, _skipped_rows(self._config) :] for layer in layers], dim=-1)

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        embeddings: Tensor = self._projector(features)
        return embeddings


class Llava(Family):
    decoder_path = "model.language_model"
    plugins: ClassVar[Mapping[str, Plugin]] = {"image": Plugin(LlavaImages, LlavaEncoder)}
    tower_paths: ClassVar = {"image": ("model.vision_tower.", "model.multi_modal_projector.")}
    renames = (
        (r"^(model\.)?vision_tower\.(vision_model\.)?", "model.vision_tower."),
        (r"^multi_modal_projector\.", "model.multi_modal_projector."),
    )
