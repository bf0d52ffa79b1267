"""OpenAI's `/v1/audio/transcriptions`. Each clip of the recording becomes a chat request, and they run together."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator
from pydantic_core import from_json
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from polyrank.core.request import Request as EngineRequest
from polyrank.core.results import Choice
from polyrank.errors import PolyrankError, RequestError, validating_request
from polyrank.multimodal.inline import MAX_BYTES
from polyrank.multimodal.speech import SpeechClip
from polyrank.server.answering import Json, Writer, answer_with
from polyrank.server.fields import Lenient
from polyrank.server.http import (
    accept_body,
    caller_of,
    describe_error,
    engine_of,
    is_upload,
    read_body,
    while_connected,
)
from polyrank.server.routes.uploads import read_form
from polyrank.server.schemas import InferenceBody
from polyrank.server.wire import DONE, TRANSCRIPTIONS_PATH, event

CLIP_TOKENS = 1024  # by default, for a clip's transcript: more than anybody says in one, but an end to a loop
_MOST_FIELD_BYTES = 64 << 10
_WITHOUT_SPACES = "zh", "yue", "ja", "th", "lo", "km", "my", "bo"  # between words, and so between clips

# In a form, these are text even if they look like JSON.
_TEXT_FIELDS = "model", "lora_path", "language", "prompt", "file_url", "user", "cache_salt", "request_id"
_CHANGE_THE_TRANSCRIPT = frozenset(
    """
    hotwords include keywords known_speaker_names known_speaker_references languages timestamp_granularities
    to_language transcript_mode
    """.split()
)


class TranscriptionBody(InferenceBody):
    """A form with the recording in `file`, or JSON with its URL in `file_url`. It has chat's sampling fields too."""

    refused: ClassVar[frozenset[str]] = Lenient.refused | _CHANGE_THE_TRANSCRIPT

    file_url: str | None = None
    language: str | None = None
    prompt: str = Field("", max_length=_MOST_FIELD_BYTES)
    response_format: Literal["json", "text", "verbose_json"] = "json"  # type: ignore[assignment]
    temperature: float = 0
    max_completion_tokens: int | None = Field(None, ge=1)
    chunking_strategy: Literal["auto"] = "auto"
    _clips: list[SpeechClip] = PrivateAttr([])
    _seconds: float = 0

    @model_validator(mode="after")
    def _one_plain_answer(self) -> Self:
        if self.n > 1 or self.logprobs is not None or self.return_token_ids:
            raise ValueError("n, logprobs and return_token_ids work only in /v1/chat/completions and /v1/completions")
        return self

    @property
    def seconds(self) -> float:
        return self._seconds

    def attach(self, clips: list[SpeechClip]) -> None:
        self._clips = clips
        self._seconds = sum(clip.seconds for clip in clips)

    def requests(self, base: str) -> list[EngineRequest]:
        """Hands the clips over, so that their samples are freed once they are processed."""
        clips = self._clips
        self._clips = []
        changes = {"max_tokens": self.max_completion_tokens or self.max_tokens or max(CLIP_TOKENS, self.min_tokens)}
        first = self._request(base, changes, fit_max_tokens=True)
        return [dataclasses.replace(first, messages=clip.messages) for clip in clips]

    def _format_structure(self) -> list[Any]:
        return []

    @contextmanager
    def naming_own_fields(self) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if error.param and error.param.startswith("messages"):
                error.args = (str(error).replace(f"at {error.param}", "file"),)
                error.param = "file"
            raise


def _fields_of(form: FormData) -> Json:
    """Reads a form's fields as JSON where they are that. `name[]` is an item of a list, as OpenAI's clients send it."""
    fields: Json = {}
    for key, text in form.multi_items():
        if key == "file" or text == "":
            continue
        name, bracket, rest = key.partition("[")
        if isinstance(text, UploadFile):
            raise RequestError(f"{key[:80]} is a file, but only `file` may be one", key[:80])
        if bracket and rest != "]" and name in TranscriptionBody.model_fields:
            raise RequestError(f"In a form, send {name} as one field of JSON, not as {key[:80]}", name)
        value: Any = text
        if not bracket and name not in _TEXT_FIELDS:
            with suppress(ValueError):
                value = from_json(text)
        if name in fields and not (bracket and isinstance(fields[name], list)):
            raise RequestError(f"The form has {name[:80]} twice", name[:80])
        fields[name] = [*fields.get(name, ()), value] if bracket else value
    return fields


async def _read_form(request: Request) -> tuple[TranscriptionBody, list[bytes]]:
    async with read_form(request, MAX_BYTES + (1 << 20), _MOST_FIELD_BYTES) as form:
        with validating_request():
            body = accept_body(request, TranscriptionBody.model_validate(_fields_of(form)))
        return body, [await part.read() for part in form.getlist("file") if isinstance(part, UploadFile)]


async def _read(request: Request) -> TranscriptionBody:
    body, files = await _read_form(request) if is_upload(request) else (await read_body(request, TranscriptionBody), [])
    sources: list[bytes | str] = [*files, body.file_url] if body.file_url else [*files]
    if len(sources) != 1:
        raise RequestError("Send one recording: as the file `file` of a multipart form, or as `file_url`", "file")
    clips = engine_of(request).speech_clips(sources[0], body.language, body.prompt, caller_of(request).tenant.id)
    body.attach(await while_connected(request.receive, clips))
    return body


class Transcript(Writer):
    """Joins the clips' answers. A stream has them in order, although they are generated together."""

    id_prefix = "transcription"
    _body: TranscriptionBody
    _clip = 0  # the first that has not been sent in full
    _sent = 0  # characters of it

    @property
    def is_plain_text(self) -> bool:
        return self._body.response_format == "text"

    def whole(self) -> Json | str:
        if self.is_plain_text:
            return self._text(len(self._results))
        reply = self._summary({"type": "duration", "seconds": math.ceil(self._body.seconds)})
        if self._body.response_format == "verbose_json":
            reply |= {"task": "transcribe", "language": self._body.language or "", "duration": self._body.seconds}
        return reply

    def events(self, prompt: int, delta: Choice) -> bytes:
        new = ""
        while self._clip < len(self._results):
            answer = self._results[self._clip].choices[0]
            has_ended = answer.finish_reason  # before the text, which may grow meanwhile
            text = answer.text.strip()
            if text and not self._sent and self._text(self._clip):
                new += self._separator
            new += text[self._sent :]
            self._sent = len(text)
            if not has_ended:
                break
            self._clip += 1
            self._sent = 0
        return event({"type": "transcript.text.delta", "delta": new}) if new else b""

    def last_events(self, error: PolyrankError | None) -> bytes:
        if error:
            return event(describe_error(error)[1]) + DONE
        return event({"type": "transcript.text.done", **self._summary({"type": "tokens"})}) + DONE

    @property
    def _separator(self) -> str:
        return "" if (self._body.language or "").partition("-")[0].lower() in _WITHOUT_SPACES else " "

    def _text(self, clips: int) -> str:
        texts = (result.text.strip() for result in self._results[:clips])
        return self._separator.join(filter(None, texts))

    def _summary(self, usage: Json) -> Json:
        prompt = sum(len(result.prompt_token_ids) for result in self._results)
        completion = sum(result.completion_tokens for result in self._results)
        cut_off = any(result.choices[0].finish_reason == "length" for result in self._results)
        return {
            **self._head,
            "text": self._text(len(self._results)),
            "finish_reason": "length" if cut_off else "stop",
            "usage": usage | {"input_tokens": prompt, "output_tokens": completion, "total_tokens": prompt + completion},
        }


async def transcriptions(request: Request) -> Response:
    return await answer_with(request, _read, Transcript)


ROUTES = [Route(TRANSCRIPTIONS_PATH, transcriptions, methods=["POST"])]
