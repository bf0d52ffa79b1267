"""Splits a recording into clips that a model can transcribe, and writes the message that asks it to."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from polyrank.errors import RequestError
from polyrank.fairness import Share
from polyrank.multimodal import audio_decoding
from polyrank.multimodal.audio import AudioModality
from polyrank.multimodal.audio_decoding import Samples
from polyrank.multimodal.inline import Base64, check_size
from polyrank.multimodal.loader import MediaLoader

CLIP_SECONDS = 30  # the models were trained on transcripts of about this length
_SEARCH_SECONDS = 5  # at a clip's end, for a pause to cut in
_PAUSES_PER_SECOND = 10


class SpeechClip(NamedTuple):
    seconds: float
    messages: list[dict[str, Any]]  # a conversation whose answer is the clip's transcript


def split(samples: Samples, rate: int) -> list[Samples]:
    """Cuts each clip in the quietest tenth of a second near its end. The last clip lasts at least a second."""
    pause = rate // _PAUSES_PER_SECOND
    cuts = [0]
    while len(samples) - cuts[-1] > CLIP_SECONDS * rate:
        latest = min(cuts[-1] + CLIP_SECONDS * rate, len(samples) - rate)
        earliest = latest - _SEARCH_SECONDS * _PAUSES_PER_SECOND * pause
        energies = np.square(samples[earliest:latest]).reshape(-1, pause).sum(1)
        cuts.append(earliest + int(energies.argmin()) * pause + pause // 2)
    return [samples[start:stop] for start, stop in itertools.pairwise([*cuts, len(samples)])]


def language_name(code: str) -> str:
    """Returns the English name for an ISO 639-1 code, which may have a region, as `pt-BR` does."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    name: str | None = LANGUAGES.get(code.partition("-")[0].lower())
    if not name:
        raise RequestError(f"language must be an ISO 639-1 code such as en, but {code[:40]!r} is not known", "language")
    return name.title()


async def speech_clips(
    loader: MediaLoader, modality: AudioModality, file: bytes | str, language: str | None, context: str, share: Share
) -> list[SpeechClip]:
    """`file` is an audio file's bytes, or its URL. `context` has words or earlier text that may help the model."""

    def clips(content: bytes | Base64) -> list[SpeechClip]:
        data = content.read() if isinstance(content, Base64) else content
        check_size(len(data))
        samples = audio_decoding.decode(data, modality.rate)
        return [clip_of(part) for part in split(samples, modality.rate)]

    def clip_of(samples: Samples) -> SpeechClip:
        parts = [{"type": "audio", "audio": (samples, modality.rate)}, {"type": "text", "text": instruction}]
        if modality.instruction_first:
            parts.reverse()
        return SpeechClip(len(samples) / modality.rate, [{"role": "user", "content": parts}])

    spoken = await loader.run_slow(share, language_name, language) if language else None
    instruction = modality.transcription_instruction(spoken)
    if context:
        instruction += f"\n\nContext, which is not part of the audio: {context}"
    try:
        content = await loader.fetch(modality, {"type": "audio", "audio": file})
        return await loader.run_slow(share, clips, content)
    except RequestError as error:
        raise RequestError(f"The audio file was refused: {error}", "file") from error
