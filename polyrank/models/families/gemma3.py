"""Gemma 3: a SigLIP tower over whole images or crops, pooled to tokens with bidirectional attention."""

from typing import Any, ClassVar

import transformers
from pydantic import Field
from torch import Tensor

from polyrank.kernels.interface import ceil_div
from polyrank.models.encoder import Encoder
from polyrank.models.families.llava import Llava
from polyrank.models.family import Plugin
from polyrank.models.weights import Weights
from polyrank.multimodal.arrays import Arrays
from polyrank.multimodal.image import Form, ImageModality
from polyrank.multimodal.item import Pieces, Positions, Stage
from polyrank.multimodal.modality import Settings

_MOST_CROPS = 16


class _Settings(Settings):
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: int = Field(256, ge=1)
    pan_and_scan_max_num_crops: int = Field(4, ge=1, le=_MOST_CROPS)
    pan_and_scan_min_ratio_to_activate: float = Field(1.2, ge=1)


class Gemma3Images(ImageModality):
    settings_type = _Settings

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.boi_token)
        self.longest_block = processor.image_seq_length

    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        return self._cropped(*sizes.integers("num_crops", 1, range(_MOST_CROPS + 1), default=0))

    def largest(self, tokens: int) -> Form:
        return self._cropped(min(_MOST_CROPS, ceil_div(tokens, self.config.mm_tokens_per_image) - 1))

    def _cropped(self, crops: int) -> Form:
        tokenizer = self.processor.tokenizer
        vision = self.config.vision_config
        text = self.processor.replace_image_token({"num_crops": [crops]}, 0)
        start = text.index(self.placeholder)
        stop = len(text.rstrip("\n"))
        tokens = tuple(tokenizer.encode(text[start:stop], add_special_tokens=False))
        return Form(
            tokens,
            Positions(0, bytes(token == self.config.image_token_id for token in tokens), joint=True),
            pixel_shape=(1 + crops, vision.num_channels, vision.image_size, vision.image_size),
            feature_shape=(1 + crops, (vision.image_size // vision.patch_size) ** 2, vision.hidden_size),
            width=self.config.text_config.hidden_size,
            lead=text[:start],  # its newlines merge into one token with any newlines before it
            trail=text[stop:],
        )


class Gemma3Encoder(Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        super().__init__(weights)
        self._tower = self.adopt(
            lambda: transformers.SiglipVisionModel(config.vision_config), weights, "model.vision_tower"
        )
        self._tower.use_head = False
        self._projector = self.adopt(
            lambda: Gemma3MultiModalProjector(config), weights, "model.multi_modal_projector", projector=("",)
        )

    def tower(self, pieces: Pieces) -> Tensor:
        features: Tensor = self._tower(pixel_values=self.stacked(pieces, "pixels")).last_hidden_state
        return features

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        embeddings: Tensor = self._projector(features)
        return embeddings


class Gemma3(Llava):
    """The Gemma 3 family. It subclasses LLaVA's because its modules have had the same paths in transformers."""

    plugins: ClassVar = {"image": Plugin(Gemma3Images, Gemma3Encoder)}
    end_tokens = ("<end_of_turn>",)
