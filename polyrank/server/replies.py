"""The bodies of inference responses, whole and streamed, in OpenAI's form."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from polyrank.core.results import Choice, Result
from polyrank.core.text import Codec
from polyrank.server.schemas import InferenceBody

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # JSON has no -inf; this is what OpenAI sends for it


def _spelling(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _finite(logprob: float | None) -> float:
    return max(logprob or 0.0, _LEAST_LOGPROB)


class Reply(ABC):
    """One response. It covers a result for each prompt; their choices are numbered one prompt after another."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(
        self, body: InferenceBody, model: str, codec: Codec, results: Sequence[Result], logprobs: bool, identity: str
    ):
        self._body, self._codec, self._results, self._logprobs = body, codec, results, logprobs
        self._started: set[int] = set()
        adapters = [{"name": each.name, "version": each.version, "digest": each.digest} for each in results[0].adapters]
        self._head = {"id": identity, "created": int(time.time()), "model": model, "adapters": adapters}

    def whole(self) -> Json:
        choices = [
            self._choice(prompt, choice, streamed=False)
            for prompt, result in enumerate(self._results)
            for choice in result.choices
        ]
        return self._envelope(self.whole_object, choices, first=True) | {"usage": self._usage()}

    def chunk(self, prompt: int, delta: Choice) -> Json:
        first, options = not self._started, self._body.stream_options
        chunk = self._envelope(self.chunk_object, [self._choice(prompt, delta, streamed=True)], first)
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def usage_chunk(self) -> Json:
        return self._envelope(self.chunk_object, [], first=False) | {"usage": self._usage()}

    def _envelope(self, kind: str, choices: list[Json], first: bool) -> Json:
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, prompt: int, choice: Choice, streamed: bool) -> Json:
        index = prompt * self._body.n + choice.index
        first = index not in self._started
        self._started.add(index)
        return {
            "index": index,
            **self._content(self._results[prompt], choice, streamed, first),
            "logprobs": self._token_logprobs(choice) if self._logprobs else None,
            "finish_reason": choice.finish_reason,
            **({"token_ids": choice.token_ids} if self._body.return_token_ids else {}),
        }

    def _usage(self) -> Json:
        prompt = sum(len(result.prompt_token_ids) for result in self._results)
        completion = sum(result.completion_tokens for result in self._results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.cached_tokens for result in self._results)},
        }

    @abstractmethod
    def _content(self, result: Result, choice: Choice, streamed: bool, first: bool) -> Json: ...

    @abstractmethod
    def _token_logprobs(self, choice: Choice) -> Json: ...


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _content(self, result: Result, choice: Choice, streamed: bool, first: bool) -> Json:
        ids = {"prompt_token_ids": result.prompt_token_ids} if first and self._body.return_token_ids else {}
        return {"text": choice.text, **ids}

    def _token_logprobs(self, choice: Choice) -> Json:
        def spell(token: int) -> str:
            return _spelling(self._codec.token_bytes(token))

        return {
            "tokens": [spell(token.id) for token in choice.tokens],
            "token_logprobs": [_finite(token.logprob) for token in choice.tokens],
            "top_logprobs": [
                {spell(other): _finite(logprob) for other, logprob in (*token.top, (token.id, token.logprob))}
                for token in choice.tokens
            ],
            "text_offset": choice.offsets,
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _envelope(self, kind: str, choices: list[Json], first: bool) -> Json:
        ids = {"prompt_token_ids": self._results[0].prompt_token_ids} if first and self._body.return_token_ids else {}
        return super()._envelope(kind, choices, first) | ids

    def _content(self, result: Result, choice: Choice, streamed: bool, first: bool) -> Json:
        role = {"role": "assistant"} if first else {}
        return {"delta" if streamed else "message": {**role, "content": choice.text}}

    def _token_logprobs(self, choice: Choice) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            raw = self._codec.token_bytes(token)
            return {"token": _spelling(raw), "logprob": _finite(logprob), "bytes": list(raw)}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top]}
            for token in choice.tokens
        ]
        return {"content": content}
