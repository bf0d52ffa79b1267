"""The video input of the Qwen-VL models. A tile is two frames, since the tower attends only within such a pair."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from polyrank.errors import RequestError
from polyrank.kernels.interface import ceil_div
from polyrank.models.families.qwen_images import QwenImages, area_limits, grid_form, most_tokens
from polyrank.multimodal.item import MediaData, Pieces, Positions, Stage
from polyrank.multimodal.modality import Processed, Settings, check_ceiling
from polyrank.multimodal.video import MAX_SAMPLED_FRAMES, MAX_SAMPLED_PIXELS, VideoModality, steady_metadata
from polyrank.multimodal.video_decoding import Video

_USUAL_FPS = 2  # Qwen's own default. Qwen2-VL's processor names none, and would take every frame


class _Settings(Settings):
    fps: PositiveFloat | None = Field(None, le=1000)
    num_frames: int | None = Field(None, ge=2, le=MAX_SAMPLED_FRAMES)
    video_min_pixels: PositiveInt | None = None
    video_max_pixels: PositiveInt | None = None
    do_sample_frames: Literal[True] = Field(True, exclude=True)  # requests written for vLLM send it beside `fps`


class Qwen2Videos(VideoModality):
    """Qwen2-VL's videos: one run of embeddings, in which M-RoPE's time counts the tiles.

    As with images, the operator's `video_max_pixels` is also the most that a request may ask for.
    """

    settings_type = _Settings
    delimiters = QwenImages.delimiters

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.video_token)
        videos = processor.video_processor
        self.frames_per_tile = videos.temporal_patch_size
        self.defaults = {
            "fps": None if videos.num_frames else videos.fps or _USUAL_FPS,
            "num_frames": videos.num_frames,
            "video_min_pixels": videos.size["shortest_edge"],
            "video_max_pixels": videos.size["longest_edge"],
        }
        self._patch = config.vision_config.patch_size
        self._side = self._patch * config.vision_config.spatial_merge_size  # of a token, in pixels

    def configure(self, overrides: Mapping[str, Any]) -> None:
        self.defaults = self._resolve(overrides)

    def settings(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        settings = self._resolve(overrides)
        check_ceiling("video_max_pixels", settings["video_max_pixels"], self.defaults["video_max_pixels"])
        return settings

    def _resolve(self, overrides: Mapping[str, Any]) -> dict[str, Any]:
        given = super().settings(dict.fromkeys(self.defaults) | dict(overrides))
        if given["fps"] and given["num_frames"]:
            raise RequestError("mm_processor_kwargs may have fps or num_frames, but not both", "mm_processor_kwargs")
        sampling = given if given["fps"] or given["num_frames"] else self.defaults
        least, most = area_limits(
            given=(given["video_min_pixels"], given["video_max_pixels"]),
            defaults=(self.defaults["video_min_pixels"], self.defaults["video_max_pixels"]),
            prefix="video_",
        )
        return {**sampling, "video_min_pixels": least, "video_max_pixels": most}

    def sampling(self, video: Video, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"fps": settings["fps"], "num_frames": settings["num_frames"]}

    def sizing(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"size": {"shortest_edge": settings["video_min_pixels"], "longest_edge": settings["video_max_pixels"]}}

    def frame_size(self, video: Video, count: int, settings: Mapping[str, Any]) -> tuple[int, int]:
        """Asks the processor, with frames on the meta device, which take no memory."""
        shapes = torch.empty(count, 3, video.height, video.width, dtype=torch.uint8, device="meta")
        untouched = {"do_convert_rgb": False, "do_rescale": False, "do_normalize": False}
        output = self.run_processor(shapes, **untouched, **self.sizing(settings))
        tiles, rows, columns = output["video_grid_thw"][0].tolist()
        if tiles * rows * columns * self._patch**2 > self._most_tokens(tiles) * self._side**2:
            raise RequestError("its grid is larger than this server's video_max_pixels allows (--mm-processor-kwargs)")
        return rows * self._patch, columns * self._patch

    def tile(self, frames: Tensor, settings: Mapping[str, Any]) -> Mapping[str, Tensor]:
        output = self.run_processor(frames, do_resize=False)
        return {"pixels": output["pixel_values_videos"], "grid": output["video_grid_thw"]}

    def assemble(self, tiles: Pieces, size: tuple[int, int], metadata: Any) -> Processed:
        rows = size[0] // self._side
        columns = size[1] // self._side
        form = grid_form(self.config, rows, columns)
        patches, width = form.feature_shape
        data = MediaData(Stage.INPUTS, (len(tiles) * patches, width), tiles, geometry=form.geometry, by_tile=True)
        return self.lay_out(data, (rows, columns), metadata)

    def lay_out(self, data: MediaData, grid: tuple[int, int], metadata: Any) -> Processed:
        """Gives an item its tokens and their positions. `grid` has the rows and columns of one tile's tokens."""
        count = len(data.pieces) * math.prod(grid)
        times = (torch.arange(len(data.pieces)) * self.time_step(metadata)).long()
        positions = Positions(0, b"\1" * count, grid=grid, times=tuple(times.tolist()))
        return Processed((self.config.video_token_id,) * count, positions, data)

    def time_step(self, metadata: Any) -> Tensor:
        """How far M-RoPE's time moves from one tile to the next."""
        return torch.tensor(1)

    def dummy(self, tokens: int) -> Processed:
        most_tiles = MAX_SAMPLED_FRAMES // self.frames_per_tile
        total = min(tokens, self._most_tokens(most_tiles), MAX_SAMPLED_PIXELS // self.frames_per_tile // self._side**2)
        side = math.ceil(math.sqrt(min(total, self._most_tokens(1))))
        form = grid_form(self.config, side, side)
        tile = {"pixels": torch.zeros(()).expand(form.pixel_shape), "grid": torch.tensor([form.geometry])}
        tiles = ceil_div(total, side**2)
        metadata = steady_metadata(tiles * self.frames_per_tile, _USUAL_FPS)
        return self.assemble((tile,) * tiles, (side * self._side, side * self._side), metadata)

    def _most_tokens(self, tiles: int) -> int:
        """The most embeddings of a video with this many tiles. `video_max_pixels` limits each frame."""
        return tiles * most_tokens(self.defaults["video_max_pixels"] / self._side**2)


class Qwen25Videos(Qwen2Videos):
    """Qwen2.5-VL's videos, in which M-RoPE's time follows the clock."""

    def time_step(self, metadata: Any) -> Tensor:
        seconds = torch.tensor(self.frames_per_tile / metadata.sampled_fps)  # float32, which decides how times round
        step: Tensor = self.config.vision_config.tokens_per_second * seconds
        return step


class Qwen3Videos(Qwen2Videos):
    """The videos of Qwen3-VL and Qwen3.5: each tile stands like an image, after its time in words."""

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config)
        self.wrapper = processor.vision_start_token, processor.vision_end_token

    def lay_out(self, data: MediaData, grid: tuple[int, int], metadata: Any) -> Processed:
        grid_thw = torch.tensor([[len(data.pieces), *data.geometry[1:]]])
        text = self.processor.replace_video_token({"video_grid_thw": grid_thw, "video_metadata": [metadata]}, 0)
        return self.from_text(text, self.processor.vision_start_token, data, grid=grid)

    def _most_tokens(self, tiles: int) -> int:
        """Here `video_max_pixels` limits all frames together, though a tile has at least one embedding."""
        return most_tokens(self.defaults["video_max_pixels"] / self.frames_per_tile / self._side**2) + tiles
