"""Gemma 4's audio input: a clip of up to 30 seconds, as mel frames or, in the unified models, as raw samples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyrank.errors import RequestError
from polyrank.multimodal.audio import AudioModality
from polyrank.multimodal.audio_decoding import Samples
from polyrank.multimodal.item import MediaData, Positions, Stage
from polyrank.multimodal.modality import Processed

_SHORTEST_MS = 25
_LONGEST_SECONDS = 30  # as the models were trained. The processor of those with a tower would silently drop the rest


class Gemma4Audio(AudioModality):
    instruction_first = True

    def __init__(self, processor: Any, config: Any) -> None:
        super().__init__(processor, config, processor.audio_token)
        self.rate = processor.feature_extractor.sampling_rate

    def process_clip(self, samples: Samples, settings: Mapping[str, Any]) -> Processed:
        if len(samples) < _SHORTEST_MS * self.rate / 1000:
            raise RequestError(f"it is shorter than {_SHORTEST_MS} ms")
        if len(samples) > _LONGEST_SECONDS * self.rate:
            raise RequestError(f"it is longer than this model's limit of {_LONGEST_SECONDS} seconds; send it in parts")
        output = self.processor.feature_extractor([samples], sampling_rate=self.rate, return_tensors="pt")
        text = self.processor.replace_audio_token(output, 0)
        tokens = tuple(self.processor.tokenizer.encode(text, add_special_tokens=False))
        positions = Positions(0, bytes(token == self.config.audio_token_id for token in tokens))
        frames = output["input_features"][output["input_features_mask"]]  # without the padding
        feature_shape = positions.embeddings, self.config.audio_config.output_proj_dims
        return Processed(tokens, positions, MediaData(Stage.INPUTS, feature_shape, ({"frames": frames},)))

    def transcription_instruction(self, language: str | None) -> str:
        """It starts with the words that the model card recommends."""
        languages = f"{language} into {language} text" if language else "its original language"
        return f"Transcribe the following speech segment in {languages}. Answer with the transcript alone, on one line."

    def dummy(self, tokens: int) -> Processed:
        return self.process_clip(np.zeros(_LONGEST_SECONDS * self.rate, np.float32), {})
