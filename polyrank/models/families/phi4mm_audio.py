"""Phi-4-multimodal's audio: mel frames, convolutions that keep one step in eight, and a conformer.

The conformer attends within windows of 500 steps (40 seconds), so each window is encoded separately, like an image's
tile, and memory does not grow with the clip. One clip is encoded at a time, because transformers' module does not mask
the padding of a batch.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from polyrank.errors import ConfigError, RequestError
from polyrank.kernels.interface import ceil_div
from polyrank.models.encoder import Encoder
from polyrank.models.weights import Weights
from polyrank.multimodal.audio import AudioModality
from polyrank.multimodal.audio_decoding import MAX_SECONDS, Samples
from polyrank.multimodal.item import MediaData, Pieces, Positions, Stage
from polyrank.multimodal.modality import Processed

_WINDOW = 500


class Phi4Audio(AudioModality):
    marker = re.compile(r"<\|audio_\d+\|>")

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.audio_token)
        self._extractor = processor.audio_processor
        self._audio = config.audio_config
        self.rate = self._extractor.sampling_rate
        if (self._audio.chunk_size, self._audio.downsample_rate, self._extractor.audio_feat_stride) != (-1, 1, 1):
            raise ConfigError("An audio encoder that streams in chunks or downsamples its output is not supported")

    def process_clip(self, samples: Samples, settings: Mapping[str, Any]) -> Processed:
        hop = self._extractor.hop_length
        span = self._extractor.win_length
        if len(samples) < span:
            raise RequestError(f"it is shorter than {1000 * span // self.rate} ms")
        stride = _WINDOW * self._audio.time_reduction * hop  # frames do not depend on each other, so work in slices
        slices = (samples[start : start + stride + span - hop] for start in range(0, len(samples) - span + 1, stride))
        outputs = (self._extractor(chunk, sampling_rate=self.rate, return_tensors="pt") for chunk in slices)
        return self._windows(torch.cat([output["audio_input_features"][0] for output in outputs]))

    def dummy(self, tokens: int) -> Processed:
        frames = max(tokens, 2 * _WINDOW) * self._audio.time_reduction
        frames = min(frames, MAX_SECONDS * self.rate // self._extractor.hop_length)
        return self._windows(torch.zeros(()).expand(frames, self._audio.input_size))

    def _windows(self, frames: Tensor) -> Processed:
        """Splits mel frames into the conformer's windows.

        Each window after the first starts one step early, as context for the convolutions. Its `steps` holds how many
        steps to drop at the start, and the length to pad up to.
        """
        step = self._audio.time_reduction
        tokens = ceil_div(len(frames), step)
        windows = tuple(
            {
                "frames": frames[max(0, first - 1) * step : (first + _WINDOW) * step],
                "steps": torch.tensor([min(first, 1), min(tokens, _WINDOW)]),
            }
            for first in range(0, tokens, _WINDOW)
        )
        data = MediaData(Stage.INPUTS, (tokens, self._audio.hidden_size), windows)
        return Processed((self.processor.audio_token_id,) * tokens, Positions(0, b"\1" * tokens), data)


class Phi4AudioEncoder(Encoder):
    modality = "audio"

    def __init__(self, config: Any, weights: Weights) -> None:
        from transformers.models.phi4_multimodal.modeling_phi4_multimodal import Phi4MultimodalAudioEmbedding

        super().__init__(weights)
        path = "model.embed_tokens_extend.audio_embed"
        self._module = self.adopt(lambda: Phi4MultimodalAudioEmbedding(config), weights, path, ("up_", "down_"))

    def tower(self, pieces: Pieces) -> Tensor:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or float32 convolutions keep only 10 bits
            return torch.cat(
                [self._window(self.on_device(window["frames"]), *window["steps"].tolist()) for window in pieces]
            )

    def _window(self, frames: Tensor, dropped: int, padded: int) -> Tensor:
        """Encodes one window.

        As in the published model, the last window of a long clip is padded with zeros that are attended to.
        """
        encoder = self._module.encoder
        steps: Tensor = encoder.embed(encoder.encoder_embedding(frames[None]), None)[0][:, dropped:]
        states = functional.pad(steps, (0, 0, 0, padded - steps.shape[1]))
        bias = encoder.relative_attention_bias_layer(states).contiguous()
        for layer in encoder.encoders:
            states = layer(states, bias)
        return states[0, : steps.shape[1]]

    def project(self, features: Tensor, geometry: tuple[int, ...], variant: str) -> Tensor:
        suffix = variant or "speech"
        up = getattr(self._module, f"up_proj_for_{suffix}")
        down = getattr(self._module, f"down_proj_for_{suffix}")
        embeddings: Tensor = down(functional.gelu(up(features)))
        return embeddings
