"""SmolVLM and Idefics3: a SigLIP tower over square tiles, a pixel shuffle, and a linear projector."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from polyrank.errors import RequestError, describe
from polyrank.lora.targets import Part
from polyrank.models.encoder import Encoder
from polyrank.models.family import Family, Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.image import ImageModality
from polyrank.multimodal.modality import Processed

_MOST_TILES_PER_SIDE = 6  # the tokenizer has no marker for a seventh row or column


class _Size(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    longest_edge: int = Field(ge=1)


class _Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    do_image_splitting: bool
    size: _Size


class Idefics3Images(ImageModality):
    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.placeholder = processor.image_token

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        images = self._processor.image_processor
        defaults = {
            "do_image_splitting": images.do_image_splitting,
            "size": {"longest_edge": images.size["longest_edge"]},
        }
        try:
            settings = _Settings.model_validate({**defaults, **overrides})
        except ValidationError as error:
            raise RequestError(f"mm_processor_kwargs.{describe(error)[0]}", "mm_processor_kwargs") from error
        longest = _MOST_TILES_PER_SIDE * images.max_image_size["longest_edge"]
        if settings.size.longest_edge > longest:
            raise RequestError(f"mm_processor_kwargs.size.longest_edge is above {longest}", "mm_processor_kwargs")
        return settings.model_dump()

    def process_image(self, image: Image.Image, settings: Mapping[str, Any]) -> Processed:
        output = self._processor(text=self.placeholder, images=[image], add_special_tokens=False, **settings)
        tokens = tuple(output["input_ids"][0])
        mask = bytes(token == self._processor.image_token_id for token in tokens)
        # Every tile is resized to the full square, so none has padding to mask.
        return Processed(tokens, mask, tuple({"pixels": torch.as_tensor(tile)} for tile in output["pixel_values"][0]))


class Idefics3Encoder(Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        super().__init__(weights)
        self._tower = self.adopt(
            lambda: Idefics3VisionTransformer._from_config(config.vision_config, attn_implementation="sdpa"),
            weights,
            "model.vision_model",
            Part.TOWER,
        )
        self._connector = self.adopt(lambda: Idefics3Connector(config), weights, "model.connector", Part.PROJECTOR)

    def tower(self, inputs: dict[str, Tensor]) -> Tensor:
        features: Tensor = self._tower(pixel_values=inputs["pixels"]).last_hidden_state
        return features

    def project(self, features: Tensor) -> Tensor:
        embeddings: Tensor = self._connector(features)
        return embeddings.flatten(0, 1)


FAMILY = Family("model.text_model", {"image": Plugin(Idefics3Images, Idefics3Encoder)})
