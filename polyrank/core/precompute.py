"""Makes precomputed content parts from pictures, on any machine, without loading the decoder."""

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

Picture = bytes | Image.Image


class Precomputer:
    """Each method gives a part for a message, fit for JSON. The tower and projector are the base model's.

    `options` are the fields of `EngineConfig`, and `settings` are `mm_processor_kwargs`.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._config = config = EngineConfig.checked(model, options)
        self._checkpoint = config.open_checkpoint()
        if not isinstance(images := self._checkpoint.modalities.get("image"), ImageModality):
            raise ConfigError(f"{config.model} takes no pictures")
        self._images = images
        self._lock = threading.Lock()

    def pixels(self, picture: Picture, **settings: Any) -> dict[str, str]:
        """The processor's output. This one needs no weights."""
        return self._part("image_pixels", picture, settings)

    def features(self, picture: Picture, **settings: Any) -> dict[str, str]:
        return self._part("image_features", picture, settings)

    def embeds(self, picture: Picture, **settings: Any) -> dict[str, str]:
        return self._part("image_embeds", picture, settings)

    @cached_property
    def _encoder(self) -> Encoder:
        config, checkpoint = self._config, self._checkpoint
        dtype = memory_plan.choose_dtype(config.dtype, checkpoint.dtype)
        kernels = select_kernels(config.kernels, memory_plan.choose_device(config.device), dtype)
        with checkpoint.weights(kernels) as weights:
            return checkpoint.family.plugins["image"].encoder(checkpoint.config, weights)

    def _part(self, kind: str, picture: Picture, settings: Mapping[str, Any]) -> dict[str, str]:
        images = self._images
        arrays = {name: as_tensor(each) for name, each in images.pixels(picture, images.settings(settings)).items()}
        if images.precomputed[kind] is not Stage.INPUTS:
            arrays[kind] = self._encode(arrays, images.precomputed[kind])
            del arrays[images.pixel_name]
        return {"type": kind, kind: base64.b64encode(safetensors.torch.save(arrays)).decode()}

    def _encode(self, arrays: Mapping[str, Tensor], stage: Stage) -> Tensor:
        data = self._images.accept("image_pixels", arrays).data
        with self._lock:
            values = torch.cat([self._encoder.run_tower((piece,), ActiveAdapters()) for piece in data.pieces])
            if stage is Stage.EMBEDS:
                values = self._encoder.run_projector(values, data.geometry, "", ActiveAdapters())
        return as_tensor(values)
