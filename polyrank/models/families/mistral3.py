"""Mistral 3: a Pixtral tower over all the patches of an image at its own size, and a projector that merges them."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from PIL import Image
from pydantic import PositiveInt
from torch import Tensor

from polyrank.errors import ConfigError
from polyrank.kernels.interface import ceil_div
from polyrank.models.encoder import Encoder, through_layers
from polyrank.models.families.llava import Llava
from polyrank.models.families.ministral3 import Ministral3
from polyrank.models.family import Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.arrays import Arrays
from polyrank.multimodal.image import Form, ImageModality
from polyrank.multimodal.item import Pieces, Positions, Stage
from polyrank.multimodal.modality import Settings, check_ceiling


class _Size(Settings):
    longest_edge: PositiveInt


class _Settings(Settings):
    size: _Size


class Mistral3Images(ImageModality):
    """The tower takes an image whole, so the operator's `longest_edge` is also the most that a request may ask for."""

    settings_type = _Settings

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.image_token)
        self.defaults = {"size": {"longest_edge": processor.image_processor.size["longest_edge"]}}
        self._side = config.vision_config.patch_size * config.spatial_merge_size  # of a token, in pixels

    def configure(self, overrides: Mapping[str, Any]) -> None:
        self.defaults = super().settings(overrides)

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().settings(overrides)
        check_ceiling("size.longest_edge", settings["size"]["longest_edge"], self.defaults["size"]["longest_edge"])
        return settings

    def preprocess(self, image: Image.Image, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        short, long = sorted(image.size)
        if short * settings["size"]["longest_edge"] <= long:
            raise ValueError("its short side would shrink to nothing")
        return super().preprocess(image, {**settings, "patch_size": self._side})

    @property
    def _longest_side(self) -> int:
        """In tokens."""
        return ceil_div(self.defaults["size"]["longest_edge"], self._side)

    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        allowed = range(self._side, self._longest_side * self._side + 1, self._side)
        height, width = sizes.integers("image_sizes", 2, allowed)
        return self._grid(height // self._side, width // self._side)

    def largest(self, tokens: int) -> Form:
        side = min(self._longest_side, math.ceil(math.sqrt(tokens)))
        return self._grid(side, side)

    def _grid(self, rows: int, columns: int) -> Form:
        vision = self.config.vision_config
        size = rows * self._side, columns * self._side
        text = self.processor.replace_image_token({"image_sizes": [size]}, 0)
        tokens = tuple(self.processor.tokenizer.encode(text, add_special_tokens=False))
        return Form(
            tokens,
            Positions(0, bytes(token == self.config.image_token_id for token in tokens)),
            pixel_shape=(1, vision.num_channels, *size),
            feature_shape=(rows * columns * self.config.spatial_merge_size**2, vision.hidden_size),
            width=self.config.text_config.hidden_size,
            geometry=size,
        )


class Mistral3Encoder(Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector
        from transformers.models.pixtral.modeling_pixtral import PixtralVisionRotaryEmbedding

        super().__init__(weights)
        self._feature_layer = config.vision_feature_layer
        self._rope = PixtralVisionRotaryEmbedding(config.vision_config).to(weights.kernels.device)
        self._tower = self.adopt(
            lambda: transformers.PixtralVisionModel(config.vision_config), weights, "model.vision_tower"
        )
        self._projector = self.adopt(
            lambda: Mistral3MultiModalProjector(config), weights, "model.multi_modal_projector", projector=("",)
        )

    def tower(self, pieces: Pieces) -> Tensor:
        """Runs the layers with no mask. The module's own forward pass would make one of [patches, patches]."""
        patches = self._tower.patch_conv(self.stacked(pieces, "pixels"))
        states = self._tower.ln_pre(patches.flatten(2).mT)
        positions = torch.cartesian_prod(*map(torch.arange, patches.shape[2:]))
        rotations = self._rope(states, self.on_device(positions))
        layers = [partial(layer, position_embeddings=rotations) for layer in self._tower.transformer.layers]
        (features,) = through_layers(layers, states, [self._feature_layer])
        return features[0]

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        embeddings: Tensor = self._projector(features, [geometry])
        return embeddings


class Mistral3(Ministral3):
    decoder_path = Llava.decoder_path
    plugins: ClassVar = {"image": Plugin(Mistral3Images, Mistral3Encoder)}
    tower_paths = Llava.tower_paths
    renames = Llava.renames

    def check(self, config: Any) -> None:
        super().check(config)
        if config.vision_config.model_type != "pixtral" or not isinstance(config.vision_feature_layer, int):
            raise ConfigError("Mistral 3 is supported only with a Pixtral tower and one vision_feature_layer")

    def processor(self, folder: Path) -> Any:
        """Reads tokenizer.json even where mistral-common is installed, whose tokenizer takes no chat template."""
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
