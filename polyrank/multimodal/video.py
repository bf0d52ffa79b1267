"""The video handling that is common to every model family."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from polyrank.errors import RequestError
from polyrank.multimodal import arrays, memory, video_decoding
from polyrank.multimodal.item import MediaData, Pieces, Positions
from polyrank.multimodal.modality import Modality, Processed
from polyrank.multimodal.video_decoding import FewerFramesError, Video

MAX_SAMPLED_FRAMES = 768
MAX_SAMPLED_PIXELS = 64_000_000  # of all sampled frames once they are resized
_SAMPLED_PIXEL_BYTES = 12
_FRAME_PIXEL_BYTES = 48  # a decoder keeps up to 16 frames


def steady_metadata(frames: int, fps: float) -> Any:
    """Returns transformers' `VideoMetadata` for a video all of whose frames are sampled."""
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(total_num_frames=frames, fps=fps, frames_indices=list(range(frames)))


class VideoModality(Modality):
    """The base class for a family's video input, which goes through the tower and the projector of its images.

    transformers' video processor would hold every sampled frame at its full size. Here each is resized as soon as it
    is decoded, and the processor gets one tile at a time.
    """

    name = "video"
    part_types = ("video_url", "video")
    is_slow = True
    shares = "image"
    frames_per_tile = 1

    def source(self, part: Mapping[str, Any]) -> Any:
        match part.get(part["type"]):
            case {"url": str(source), **rest} if not rest:
                return source
            case (str() | bytes() | (np.ndarray(), int() | float())) as content:
                return content
        raise RequestError(f"`{part['type']}` must hold a URL, and nothing else")

    def fingerprint(self, content: tuple[Any, float]) -> bytes:
        return arrays.fingerprint({"frames": content[0], "fps": np.array(content[1], np.float64)})

    def process(self, kind: str, content: Any, settings: Mapping[str, Any]) -> Processed:
        video = video_decoding.open_video(content)
        try:
            return self._process(video, settings)
        except FewerFramesError as error:
            video = replace(video, frame_count=error.shown)
        return self._process(video, settings)

    def sample(self, video: Video, settings: Mapping[str, Any]) -> Any:
        """Chooses frames as the model's processor does. Returns transformers' `VideoMetadata`, with their indices."""
        from transformers.video_utils import VideoMetadata

        metadata = VideoMetadata(total_num_frames=video.frame_count, fps=video.fps)
        if video.frame_count < self.frames_per_tile:
            raise RequestError(f"it is shorter than the {self.frames_per_tile} frames that this model needs")
        try:
            indices = self.processor.video_processor.sample_frames(metadata, **self.sampling(video, settings))
        except ValueError as error:
            raise RequestError(f"the processor refused its {video.frame_count} frames: {error}") from error
        # Rounding can give Qwen2-VL's processor one more index, past the end.
        metadata.frames_indices = [index for index in indices.tolist() if index < video.frame_count]
        if len(metadata.frames_indices) > MAX_SAMPLED_FRAMES:
            raise RequestError(f"more than the limit of {MAX_SAMPLED_FRAMES} frames would be sampled")
        return metadata

    def run_processor(self, frames: Tensor, **options: Any) -> Mapping[str, Any]:
        """Runs the model's video processor on frames that are already sampled, as [frames, RGB, height, width]."""
        fixed = {"do_sample_frames": False, "input_data_format": "channels_first", "return_tensors": "pt"}
        return dict(self.processor.video_processor(videos=[frames], **fixed, **options))

    def from_text(
        self, text: str, opening: str, data: MediaData, grid: tuple[int, int] | None = None, joint: bool = False
    ) -> Processed:
        """Makes an item of the text that the processor writes for a video, with a time before each `opening` token."""
        start = text.index(opening)
        tokens = tuple(self.processor.tokenizer.encode(text[start:], add_special_tokens=False))
        mask = bytes(token == self.processor.video_token_id for token in tokens)
        return Processed(tokens, Positions(0, mask, grid=grid, joint=joint), data, lead=text[:start])

    def _process(self, video: Video, settings: Mapping[str, Any]) -> Processed:
        metadata = self.sample(video, settings)
        count = len(metadata.frames_indices)
        try:
            size = self.frame_size(video, count, settings)
        except ValueError as error:
            raise RequestError(f"the processor refused its {video.width} x {video.height} frames: {error}") from error
        if count * math.prod(size) > MAX_SAMPLED_PIXELS:
            raise RequestError(
                f"its {count} sampled frames of {size[1]} x {size[0]} have more than the limit of "
                f"{MAX_SAMPLED_PIXELS:,} pixels; lower one of {', '.join(self.settings_type.model_fields)} in "
                "mm_processor_kwargs"
            )
        memory.reserve(_SAMPLED_PIXEL_BYTES * count * math.prod(size) + _FRAME_PIXEL_BYTES * video.height * video.width)
        frames = self._resized(video, metadata.frames_indices, size)
        tiles = []
        while group := list(itertools.islice(frames, self.frames_per_tile)):
            tiles.append(self.tile(torch.stack(group), settings))
        return self.assemble(tuple(tiles), size, metadata)

    def _resized(self, video: Video, indices: Sequence[int], size: tuple[int, int]) -> Iterator[Tensor]:
        from torchvision.transforms.v2.functional import resize

        for frame in video.read(indices):
            pixels = torch.from_numpy(frame.transpose(2, 0, 1).copy())
            yield resize(pixels, list(size), self.processor.video_processor.resample, antialias=True)

    @abstractmethod
    def sampling(self, video: Video, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the keywords with which transformers' video processor chooses this video's frames."""

    @abstractmethod
    def sizing(self, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the keywords with which transformers' video processor resizes frames."""

    @abstractmethod
    def frame_size(self, video: Video, count: int, settings: Mapping[str, Any]) -> tuple[int, int]:
        """Returns the height and width to which the processor resizes `count` sampled frames of this video."""

    @abstractmethod
    def tile(self, frames: Tensor, settings: Mapping[str, Any]) -> Mapping[str, Tensor]:
        """Returns the tower's input for `frames_per_tile` resized frames, or for fewer at the video's end."""

    @abstractmethod
    def assemble(self, tiles: Pieces, size: tuple[int, int], metadata: Any) -> Processed:
        """Returns the item that has these tiles, of frames of this size. `metadata` is what `sample` returned."""
