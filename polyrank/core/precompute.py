"""Makes precomputed content parts from images, on any machine, without loading the decoder."""

import base64
import os
import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from PIL import Image
from torch import Tensor

from polyrank.core.config import EngineConfig
from polyrank.core.worker import memory_plan
from polyrank.errors import ConfigError
from polyrank.kernels import select_kernels
from polyrank.models.encoder import ActiveAdapters, Encoder
from polyrank.multimodal.arrays import as_tensor
from polyrank.multimodal.image import ImageModality
from polyrank.multimodal.item import Stage

Picture = bytes | Image.Image  # an image: the bytes of its file, or a PIL image


class Precomputer:
    """Runs an image through the processor, tower or projector ahead of a request.

    Each method takes the image as `picture`, and returns a content part for a message, fit for JSON. The tower and
    projector are the base model's. `options` are the fields of `EngineConfig`, and `settings` are
    `mm_processor_kwargs`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._config = config = EngineConfig.checked(model, options)
        self._checkpoint = config.open_checkpoint()
        images = self._checkpoint.modalities.get("image")
        if not isinstance(images, ImageModality):
            raise ConfigError(f"{config.model} takes no images")
        self._images = images
        self._lock = threading.Lock()

    def pixels(self, picture: Picture, **settings: Any) -> dict[str, str]:
        """Returns the processor's output. This needs no weights."""
        return self._part("image_pixels", picture, settings)

    def features(self, picture: Picture, **settings: Any) -> dict[str, str]:
        """Returns the tower's output."""
        return self._part("image_features", picture, settings)

    def embeds(self, picture: Picture, **settings: Any) -> dict[str, str]:
        """Returns the projector's output, which the decoder takes as embeddings."""
        return self._part("image_embeds", picture, settings)

    @cached_property
    def _encoder(self) -> Encoder:
        config = self._config
        checkpoint = self._checkpoint
        dtype = memory_plan.choose_dtype(config.dtype, checkpoint.dtype)
        kernels = select_kernels(config.kernels, memory_plan.choose_device(config.device), dtype)
        build = checkpoint.family.plugins["image"].encoder
        assert build
        if "image" in checkpoint.missing_towers:
            raise ConfigError(f"{config.model} was saved without its image tower")
        with checkpoint.weights(kernels) as weights:
            return build(checkpoint.config, weights)

    def _part(self, kind: str, image: Picture, settings: Mapping[str, Any]) -> dict[str, str]:
        images = self._images
        arrays = {name: as_tensor(array) for name, array in images.pixels(image, images.settings(settings)).items()}
        if images.precomputed[kind] is not Stage.INPUTS:
            arrays[kind] = self._encode(arrays, images.precomputed[kind])
            del arrays[images.pixel_name]
        return {"type": kind, kind: base64.b64encode(safetensors.torch.save(arrays)).decode()}

    def _encode(self, arrays: Mapping[str, Tensor], stage: Stage) -> Tensor:
        data = self._images.accept("image_pixels", arrays).data
        with self._lock:
            values = torch.cat([self._encoder.run_tower((tile,), ActiveAdapters()) for tile in data.pieces])
            if stage is Stage.EMBEDS:
                values = self._encoder.run_projector(values, data.geometry, "", ActiveAdapters())
        return as_tensor(values)
