"""The audio handling that is common to every model family."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from polyrank.errors import RequestError
from polyrank.multimodal import arrays, audio_decoding
from polyrank.multimodal.audio_decoding import Samples
from polyrank.multimodal.inline import Base64
from polyrank.multimodal.modality import Modality, Processed

# Only a hint: the file itself says what it is.
_FORMAT_NAMES = (None, "wav", "flac", "mp3", "mpeg", "mpga", "aac", "ogg", "oga", "opus", "m4a", "mp4", "webm")


class AudioModality(Modality):
    name = "audio"
    part_types = ("input_audio", "audio_url", "audio")
    rate: int  # the sample rate that the processor wants, in Hz
    instruction_first = False  # whether the instruction to transcribe goes before the clip

    def source(self, part: Mapping[str, Any]) -> Any:
        match part["type"], part.get(part["type"]):
            case "input_audio", {"data": str(data), **rest} if not rest.keys() - {"format"}:
                if rest.get("format") not in _FORMAT_NAMES:
                    raise RequestError(f"its `format` must be one of {', '.join(filter(None, _FORMAT_NAMES))}")
                return Base64(data)
            case "input_audio", _:
                raise RequestError("`input_audio` must hold `data`, in base64, and `format`")
            case _, {"url": str(source), **rest} if not rest:
                return source
            case _, (str() | bytes() | (np.ndarray(), int())) as content:
                return content
        raise RequestError(f"`{part['type']}` must hold a URL")

    def fingerprint(self, content: tuple[Any, int]) -> bytes:
        return arrays.fingerprint(dict(zip(("samples", "rate"), content, strict=True)))

    def process(self, kind: str, content: Any, settings: Mapping[str, Any]) -> Processed:
        if isinstance(content, bytes):
            return self.process_clip(audio_decoding.decode(content, self.rate), settings)
        return self.process_clip(audio_decoding.convert(content[0], content[1], self.rate), settings)

    def transcription_instruction(self, language: str | None) -> str:
        """Returns the text that asks for a clip's transcript. `language` is a name in English."""
        return "Transcribe the audio clip into text." + (f" The language is {language}." if language else "")

    @abstractmethod
    def process_clip(self, samples: Samples, settings: Mapping[str, Any]) -> Processed:
        """Runs the family's processor on mono samples at `rate`."""
