"""The handling of raw and precomputed images that is common to every model family."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from polyrank.errors import RequestError
from polyrank.multimodal import arrays, image_decoding
from polyrank.multimodal.arrays import Arrays
from polyrank.multimodal.inline import Base64
from polyrank.multimodal.item import MediaData, Pieces, Positions, Stage
from polyrank.multimodal.modality import Modality, Processed

_DETAILS = ("auto", "low", "high", "original")
_LOW_DETAIL_SIDE = 512  # as OpenAI has it


@dataclass(frozen=True)
class Form:
    """The tokens and tensor shapes that follow from an image's grid and size, whatever its values and its stage."""

    tokens: tuple[int, ...]
    positions: Positions
    pixel_shape: tuple[int, ...]
    feature_shape: tuple[int, ...]
    width: int  # of an embedding
    geometry: tuple[int, ...] = ()  # see `MediaData.geometry`
    lead: str = ""  # see `Processed.lead`
    trail: str = ""


class ImageModality(Modality):
    """The base class for a family's image input.

    A raw image is turned into the processor's arrays, which then pass the same checks as a client's precomputed ones.
    """

    name = "image"
    part_types = ("image_url", "image")
    precomputed: ClassVar[Mapping[str, Stage]] = {
        "image_pixels": Stage.INPUTS,
        "image_features": Stage.FEATURES,
        "image_embeds": Stage.EMBEDS,
    }
    pixel_name: ClassVar[str] = "pixel_values"  # the processor's name for its array of pixels

    def source(self, part: Mapping[str, Any]) -> Any:
        kind = part["type"]
        source = part.get(kind)
        if kind in self.precomputed:
            if isinstance(source, (Tensor, np.ndarray)):
                return {kind: source}
            named = isinstance(source, Mapping) and not any(isinstance(value, str) for value in source.values())
            if not named and not isinstance(source, (str, bytes)):
                raise RequestError(f"`{kind}` must hold the base64 of one safetensors or .npy file")
            return Base64(source, limit=arrays.MAX_BYTES) if isinstance(source, str) else source
        if isinstance(source, Mapping):
            if source.get("detail") not in (None, *_DETAILS) or source.keys() - {"url", "detail"}:
                raise RequestError(f"only `url` and a `detail` of {', '.join(_DETAILS)} are supported")
            source = source.get("url")
        if not isinstance(source, (str, bytes, Image.Image)):
            raise RequestError(f"`{kind}` must hold a URL")
        return source

    def item_settings(self, part: Mapping[str, Any], settings: Mapping[str, Any]) -> Mapping[str, Any]:
        source = part.get(part["type"])
        is_low = part["type"] in self.part_types and isinstance(source, Mapping) and source.get("detail") == "low"
        return {**settings, "low_detail": True} if is_low else settings

    def fingerprint(self, content: Image.Image | Mapping[str, Any]) -> bytes:
        return image_decoding.fingerprint(content) if isinstance(content, Image.Image) else arrays.fingerprint(content)

    def process(self, kind: str, content: Any, settings: Mapping[str, Any]) -> Processed:
        if kind not in self.precomputed:
            return self.accept("image_pixels", self.pixels(content, settings))
        if isinstance(content, bytes):
            return self.accept(kind, arrays.read_file(content, kind))
        return self.accept(kind, {name: arrays.as_tensor(array).clone() for name, array in content.items()})

    def pixels(self, content: bytes | Image.Image, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        image = image_decoding.as_seen(content)
        settings = dict(settings)
        if settings.pop("low_detail", False) and (scale := _LOW_DETAIL_SIDE / max(image.size)) < 1:
            size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
            image = image.resize(size, Image.Resampling.BICUBIC)
        try:
            return self.preprocess(image, settings)
        except ValueError as error:
            raise RequestError(f"the processor refused this {image.width} x {image.height} image: {error}") from error

    def accept(self, kind: str, named: Mapping[str, Any]) -> Processed:
        """Checks the arrays of one image against the model's sizes, and turns them into an item."""
        stage = self.precomputed[kind]
        given = Arrays(named)
        name = self.pixel_name if stage is Stage.INPUTS and kind not in given else kind
        values = given.floats(name)
        form = self.form(given, stage, values.shape)
        given.finish()
        if stage is Stage.INPUTS:
            return self._with_pixels(form, arrays.shaped(values, name, form.pixel_shape, len(form.pixel_shape) - 1))
        shape = form.feature_shape if stage is Stage.FEATURES else (form.positions.embeddings, form.width)
        values = arrays.shaped(values, name, shape, 1)
        data = MediaData(stage, form.feature_shape, values=values, geometry=form.geometry)
        return Processed(form.tokens, form.positions, data, form.lead, form.trail)

    def dummy(self, tokens: int) -> Processed:
        form = self.largest(tokens)
        return self._with_pixels(form, torch.zeros(()).expand(form.pixel_shape))

    def _with_pixels(self, form: Form, pixels: Tensor) -> Processed:
        data = MediaData(Stage.INPUTS, form.feature_shape, self.pieces(form, pixels), geometry=form.geometry)
        return Processed(form.tokens, form.positions, data, form.lead, form.trail)

    def preprocess(self, image: Image.Image, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the arrays that the family's processor makes of one RGB image."""
        return dict(self.processor.image_processor(images=[image], return_tensors="pt", **settings))

    def pieces(self, form: Form, pixels: Tensor) -> Pieces:
        """Splits an image's pixels into the tiles that the tower can encode separately."""
        return tuple({"pixels": tile} for tile in pixels)

    @abstractmethod
    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        """Takes an image's grid and size arrays from `sizes`, and returns its form.

        `shape` is the shape of the image's values, which the caller checks afterwards.
        """

    @abstractmethod
    def largest(self, tokens: int) -> Form:
        """Returns a form that costs as much as any that is allowed within this many tokens."""
