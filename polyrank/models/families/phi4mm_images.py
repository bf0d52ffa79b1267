"""Phi-4-multimodal's images: a whole view and a canvas of crops, each through a SigLIP tower, stitched together."""

import math
import re
from typing import Any

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from polyrank.errors import RequestError
from polyrank.kernels.interface import ceil_div
from polyrank.models.encoder import Encoder, through_layers
from polyrank.models.weights import Weights
from polyrank.multimodal.arrays import Arrays, shaped
from polyrank.multimodal.image import Form, ImageModality
from polyrank.multimodal.item import Pieces, Positions, Stage
from polyrank.multimodal.modality import Settings

_MOST_CROPS = 64


class _Settings(Settings):
    dynamic_hd: int = Field(ge=1, le=_MOST_CROPS)


def _masks(side: int, rows: int, columns: int, height: int, width: int) -> Tensor:
    """Returns masks of [1 + crops, side, side] that mark the patches which are not padding.

    On the canvas of crops, those are the first `height` x `width`.
    """
    canvas = torch.zeros(rows * side, columns * side, dtype=torch.bool)
    canvas[:height, :width] = True
    crops = canvas.view(rows, side, columns, side).transpose(1, 2).flatten(0, 1)
    return torch.cat([torch.ones_like(crops[:1]), crops])


class Phi4Images(ImageModality):
    """Phi-4-multimodal's image input.

    A form's geometry is the canvas's rows and columns of crops, then the image's height and width in patches.
    """

    settings_type = _Settings
    marker = re.compile(r"<\|image_\d+\|>")
    pixel_name = "image_pixel_values"

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.image_token)
        self.defaults = {"dynamic_hd": processor.image_processor.dynamic_hd}
        self._vision = config.vision_config
        self._side = self._vision.image_size // self._vision.patch_size  # of a crop, in patches

    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        if stage is Stage.INPUTS or "image_sizes" in sizes:
            form = self._canvas(*self._geometry(sizes))
        else:  # already stitched: a row for each token
            tokens = math.prod(shape[:-1])
            most = len(self.largest(1 << 30).tokens)
            if tokens > most:
                raise RequestError(f"it has {tokens:,} rows, but no image has more than {most:,}")
            form = self._form(tokens, (), (tokens, self._vision.hidden_size), ())
        if "num_img_tokens" in sizes:
            sizes.integers("num_img_tokens", 1, range(len(form.tokens), len(form.tokens) + 1))
        return form

    def _geometry(self, sizes: Arrays) -> tuple[int, int, int, int]:
        crop = self._vision.image_size
        side = self._side
        pixels = sizes.integers("image_sizes", 2, range(crop, _MOST_CROPS * crop + 1, crop))
        rows = pixels[0] // crop
        columns = pixels[1] // crop
        if rows * columns > _MOST_CROPS:
            raise RequestError(f"image_sizes makes more than {_MOST_CROPS} crops")
        name = "image_attention_mask"
        masks = shaped(sizes.take(name), name, (1 + rows * columns, side, side), 2).bool()
        crops = masks[1:].view(rows, columns, side, side)
        height = int(crops[:, 0, :, 0].sum())
        width = int(crops[0, :, 0, :].sum())
        if not height or not torch.equal(masks, _masks(side, rows, columns, height, width)):
            raise RequestError(f"{name} must mark padding only at the right and the bottom of the crops")
        return rows, columns, height, width

    def largest(self, tokens: int) -> Form:
        rows = min(_MOST_CROPS, ceil_div(tokens, (self._side // 2) ** 2))
        # One column of padding, so that the mask's memory counts.
        return self._canvas(rows, 1, rows * self._side, self._side - 1)

    def _canvas(self, rows: int, columns: int, height: int, width: int) -> Form:
        vision = self._vision
        pooled = self._side // 2
        crops = 1 + rows * columns
        tokens = ceil_div(height, 2) * (ceil_div(width, 2) + 1) + 1 + pooled * (pooled + 1)
        pixel_shape = crops, vision.num_channels, vision.image_size, vision.image_size
        return self._form(tokens, pixel_shape, (crops, pooled**2, vision.hidden_size), (rows, columns, height, width))

    def _form(self, tokens: int, pixels: tuple[int, ...], features: tuple[int, ...], geometry: tuple[int, ...]) -> Form:
        return Form(
            (self.processor.image_token_id,) * tokens,
            Positions(0, b"\1" * tokens),
            pixel_shape=pixels,
            feature_shape=features,
            width=self.config.hidden_size,
            geometry=geometry,
        )

    def pieces(self, form: Form, pixels: Tensor) -> Pieces:
        masks = _masks(self._side, *form.geometry)
        return tuple({"pixels": crop, "mask": mask} for crop, mask in zip(pixels, masks, strict=True))


class Phi4ImageEncoder(Encoder):
    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.phi4_multimodal.modeling_phi4_multimodal import Phi4MultimodalImageEmbedding

        super().__init__(weights)
        path = "model.embed_tokens_extend.image_embed"
        self._module = self.adopt(lambda: Phi4MultimodalImageEmbedding(config), weights, path, ("img_projection",))
        for layer in self._module.img_processor.encoder.layers:
            layer.self_attn.is_causal = False  # transformers sets it, and so encodes a crop without padding causally

    def tower(self, pieces: Pieces) -> Tensor:
        vision = self._module.img_processor
        masks = self.stacked(pieces, "mask")
        states = vision.embeddings(self.stacked(pieces, "pixels"), masks)
        keys = None if all(tile["mask"].all() for tile in pieces) else masks.flatten(1)[:, None, None]
        (states,) = through_layers(vision.encoder.layers, states, [self._module.layer_idx], keys)
        return functional.avg_pool2d(states.mT.unflatten(2, masks.shape[1:]), 2).flatten(2).mT.contiguous()

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        rows = self._stitch(features, *geometry) if geometry else features
        embeddings: Tensor = self._module.img_projection_down(functional.gelu(self._module.img_projection_up(rows)))
        return embeddings

    def _stitch(self, features: Tensor, rows: int, columns: int, height: int, width: int) -> Tensor:
        """Joins the canvas without its padding, a separator, and the whole view. Each line ends with a learned mark."""

        def lines(grid: Tensor) -> Tensor:
            mark = self._module.sub_img_feature_extensor.view(1, 1, -1).expand(len(grid), 1, -1)
            return torch.cat([grid, mark], dim=1).flatten(0, 1)

        side = math.isqrt(features.shape[1])
        crops = features[1:].view(rows, columns, side, side, -1)
        canvas = crops.transpose(1, 2).reshape(rows * side, columns * side, -1)
        image = canvas[: ceil_div(height, 2), : ceil_div(width, 2)]
        whole = features[0].view(side, side, -1)
        return torch.cat([lines(image), self._module.global_img_feature_extensor[0], lines(whole)])
