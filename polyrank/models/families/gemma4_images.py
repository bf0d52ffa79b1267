"""Gemma 4's images and videos. An image or a frame is resized to a budget of tokens, and keeps its aspect ratio."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from polyrank.errors import RequestError
from polyrank.kernels.interface import ceil_div
from polyrank.multimodal.arrays import Arrays
from polyrank.multimodal.image import Form, ImageModality
from polyrank.multimodal.item import MediaData, Pieces, Positions, Stage
from polyrank.multimodal.modality import Processed, Settings, check_ceiling
from polyrank.multimodal.video import MAX_SAMPLED_FRAMES, MAX_SAMPLED_PIXELS, VideoModality, steady_metadata
from polyrank.multimodal.video_decoding import Video

_Budget = Literal[70, 140, 280, 560, 1120]


def patch_positions(rows: int, columns: int) -> Tensor:
    """The (x, y) of each patch of a grid, row by row."""
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)


class _Patching:
    """How the processor cuts an image into patches. The unified models have one patch a token, the others several."""

    def __init__(self, config: Any) -> None:
        vision = config.vision_config
        is_unified = config.model_type == "gemma4_unified"
        self.token_side = vision.patch_size * vision.pooling_kernel_size  # in pixels
        self.pool = 1 if is_unified else vision.pooling_kernel_size  # the patches along a token's side
        self.values = 3 * (self.token_side // self.pool) ** 2  # of one patch
        self.longest_side = vision.mm_posemb_size if is_unified else vision.position_embedding_size  # in patches
        self.feature_width = vision.mm_embed_dim if is_unified else vision.hidden_size
        self.joint = config.text_config.use_bidirectional_attention == "vision"

    def tile(self, pixels: Tensor, rows: int, columns: int) -> Mapping[str, Tensor]:
        """The tower's input for a grid of patches, without the padding that the processor puts after them."""
        return {"pixels": pixels.flatten(0, -2)[: rows * columns].clone(), "grid": torch.tensor([rows, columns])}

    def square(self, tokens: int) -> tuple[int, int]:
        """The rows and columns of patches of a squarish image that has at least this many tokens."""
        side = math.ceil(math.sqrt(tokens))
        return ceil_div(tokens, side) * self.pool, side * self.pool


class _ImageSettings(Settings):
    max_soft_tokens: _Budget


class Gemma4Images(ImageModality):
    """The tower takes an image whole, so the operator's budget is also the most that a request may ask for."""

    settings_type = _ImageSettings

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.image_token)
        self._patching = _Patching(config)
        self.configure({"max_soft_tokens": processor.image_processor.max_soft_tokens})

    def configure(self, overrides: Mapping[str, Any]) -> None:
        self.defaults = super().settings(overrides)
        self.longest_block = self.defaults["max_soft_tokens"] if self._patching.joint else 0

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().settings(overrides)
        check_ceiling("max_soft_tokens", settings["max_soft_tokens"], self.defaults["max_soft_tokens"])
        return settings

    def form(self, sizes: Arrays, stage: Stage, shape: tuple[int, ...]) -> Form:
        pool = self._patching.pool
        if stage is Stage.INPUTS or "image_position_ids" in sizes:
            rows, columns, padded = self._read_grid(sizes.take("image_position_ids"))
        else:  # after the tower, only the number of tokens matters
            rows, columns, padded = pool, math.prod(shape[:-1]) * pool, 0
        tokens = rows * columns // pool**2
        if tokens > self.defaults["max_soft_tokens"]:
            raise RequestError("it has more tokens than this server's max_soft_tokens allows (--mm-processor-kwargs)")
        sizes.integers("num_soft_tokens_per_image", 1, range(tokens, tokens + 1), default=tokens)
        return self._grid(rows, columns, padded)

    def largest(self, tokens: int) -> Form:
        rows, columns = self._patching.square(min(tokens, self.defaults["max_soft_tokens"]))
        return self._grid(rows, columns, rows * columns)

    def pieces(self, form: Form, pixels: Tensor) -> Pieces:
        return (self._patching.tile(pixels, *form.geometry),)

    def _read_grid(self, positions: Tensor) -> tuple[int, int, int]:
        """Returns the rows and columns of patches, and how many patches there are with the padding."""
        pool = self._patching.pool
        if positions.dtype in (torch.int64, torch.int32) and positions.numel() and positions.shape[-1:] == (2,):
            positions = positions.reshape(-1, 2).long()
            columns, rows = (highest + 1 for highest in positions.amax(0).tolist())
            allowed = range(pool, self._patching.longest_side + 1, pool)
            count = rows * columns
            fits = rows in allowed and columns in allowed and count <= len(positions)
            if fits and positions[:count].equal(patch_positions(rows, columns)) and (positions[count:] == -1).all():
                return rows, columns, len(positions)
        raise RequestError(
            f"image_position_ids must hold the (x, y) of a grid's patches, row by row, and then only -1. "
            f"The grid's sides must be multiples of {pool}, up to {self._patching.longest_side}"
        )

    def _grid(self, rows: int, columns: int, padded: int) -> Form:
        patching = self._patching
        count = rows * columns // patching.pool**2
        text = self.processor.replace_image_token({"num_soft_tokens_per_image": [count]}, 0)
        tokens = tuple(self.processor.tokenizer.encode(text, add_special_tokens=False))
        return Form(
            tokens,
            Positions(0, bytes(token == self.config.image_token_id for token in tokens), joint=patching.joint),
            pixel_shape=(1, padded, patching.values),
            feature_shape=(count, patching.feature_width),
            width=self.config.text_config.hidden_size,
            geometry=(rows, columns),
        )


class _VideoSettings(Settings):
    num_frames: int = Field(ge=1, le=MAX_SAMPLED_FRAMES)
    video_max_soft_tokens: _Budget


class Gemma4Videos(VideoModality):
    """Each sampled frame is a tile, and stands like an image after its time in words."""

    settings_type = _VideoSettings

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.video_token)
        self._patching = _Patching(config)
        videos = processor.video_processor
        self.configure({"num_frames": videos.num_frames, "video_max_soft_tokens": videos.max_soft_tokens})

    def configure(self, overrides: Mapping[str, Any]) -> None:
        self.defaults = super().settings(overrides)
        self.longest_block = self._most_tokens if self._patching.joint else 0

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().settings(overrides)
        check_ceiling("video_max_soft_tokens", settings["video_max_soft_tokens"], self._most_tokens)
        return settings

    @property
    def _most_tokens(self) -> int:
        """Of one frame."""
        return int(self.defaults["video_max_soft_tokens"])

    def sampling(self, video: Video, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """A video that is shorter than `num_frames` gives all its frames. The processor would refuse it."""
        return {"num_frames": min(settings["num_frames"], video.frame_count)}

    def sizing(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"max_soft_tokens": settings["video_max_soft_tokens"]}

    def frame_size(self, video: Video, count: int, settings: Mapping[str, Any]) -> tuple[int, int]:
        from transformers.models.gemma4.video_processing_gemma4 import get_aspect_ratio_preserving_size

        videos = self.processor.video_processor
        size: tuple[int, int] = get_aspect_ratio_preserving_size(
            height=video.height,
            width=video.width,
            patch_size=videos.patch_size,
            max_patches=settings["video_max_soft_tokens"] * videos.pooling_kernel_size**2,
            pooling_kernel_size=videos.pooling_kernel_size,
        )
        return size

    def tile(self, frames: Tensor, settings: Mapping[str, Any]) -> Mapping[str, Tensor]:
        pixels = self.run_processor(frames, do_resize=False, **self.sizing(settings))["pixel_values_videos"]
        rows, columns = (side * self._patching.pool // self._patching.token_side for side in frames.shape[2:])
        return self._patching.tile(pixels, rows, columns)

    def assemble(self, tiles: Pieces, size: tuple[int, int], metadata: Any) -> Processed:
        count = math.prod(size) // self._patching.token_side**2
        described = {"num_soft_tokens_per_video": [count], "video_metadata": [metadata]}
        text = self.processor.replace_video_token(described, 0)
        data = MediaData(Stage.INPUTS, (len(tiles) * count, self._patching.feature_width), tiles, by_tile=True)
        return self.from_text(text, self.processor.boi_token, data, joint=self._patching.joint)

    def dummy(self, tokens: int) -> Processed:
        patching = self._patching
        total = min(tokens, MAX_SAMPLED_PIXELS // patching.token_side**2)
        rows, columns = patching.square(min(total, self._most_tokens))
        tile = patching.tile(torch.zeros(rows * columns, patching.values), rows, columns)
        frames = ceil_div(total, len(tile["pixels"]) // patching.pool**2)
        patch_side = patching.token_side // patching.pool
        return self.assemble((tile,) * frames, (rows * patch_side, columns * patch_side), steady_metadata(frames, 1))
