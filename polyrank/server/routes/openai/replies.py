"""Builds the bodies of inference responses, whole and streamed, in OpenAI's format."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from pydantic_core import to_json

from polyrank.cancellation import checked
from polyrank.core.frontend.detokenizer import IncrementalDetokenizer
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.results import Choice, Result
from polyrank.core.scheduler.output import Token
from polyrank.errors import PolyrankError
from polyrank.server.answering import Json, Writer
from polyrank.server.http import describe_error
from polyrank.server.schemas import ChatBody, CompletionBody, RolloutBody
from polyrank.server.wire import DONE, event
from polyrank.structure.reader import ToolCall

_LEAST_LOGPROB = -9999.0  # JSON has no -inf; this is what OpenAI sends for it


def _spelling(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def finite(logprob: float | None) -> float:
    return max(logprob or 0.0, _LEAST_LOGPROB)


def _call(call: ToolCall, streamed: bool) -> Json:
    function = {"name": call.name, "arguments": call.arguments} if call.id else {"arguments": call.arguments}
    head = {"id": call.id, "type": "function"} if call.id else {}
    return ({"index": call.index} if streamed else {}) | head | {"function": function}


class Reply(Writer):
    """Builds one response, from a result for each prompt. Choices are numbered one prompt after another."""

    whole_object: str
    chunk_object: str
    _body: RolloutBody

    def __init__(
        self,
        body: RolloutBody,
        model: str,
        tokenizer: Tokenizer,
        results: Sequence[Result],
        logprobs: bool,
        identity: str,
    ):
        super().__init__(body, model, tokenizer, results, logprobs, identity)
        self._started: set[int] = set()
        self._chunks_repeat = not (logprobs or body.return_token_ids or body.stream_options.continuous_usage_stats)
        self._frames: dict[tuple[int, int, bool], list[bytes]] = {}  # a chunk's event, split where its string goes
        self._head["created"] = int(time.time())

    def whole(self) -> Json:
        choices = (
            self._choice(prompt, choice, streamed=False)
            for prompt, result in enumerate(self._results)
            for choice in result.choices
        )
        return self._envelope(self.whole_object, choices, first=True) | {"usage": self._usage()}

    def events(self, prompt: int, delta: Choice) -> bytes:
        """Returns the event with a delta's chunk.

        Most deltas have only text, or only reasoning. Their chunks differ in that string alone, so the rest is kept.
        """
        plain = self._chunks_repeat and not (delta.finish_reason or delta.tool_calls)
        if not plain or bool(delta.text) == bool(delta.reasoning):
            return event(self._chunk(prompt, delta))
        key = prompt, delta.index, bool(delta.text)
        frame = self._frames.get(key)
        if not frame:
            if prompt * self._body.n + delta.index not in self._started:
                return event(self._chunk(prompt, delta))
            mark = secrets.token_hex(16)
            marked = Choice(delta.index, text=mark) if delta.text else Choice(delta.index, reasoning=mark)
            frame = self._frames[key] = event(self._chunk(prompt, marked)).split(to_json(mark))
        return to_json(delta.text or delta.reasoning).join(frame)

    def _chunk(self, prompt: int, delta: Choice) -> Json:
        first = not self._started
        options = self._body.stream_options
        chunk = self._envelope(self.chunk_object, [self._choice(prompt, delta, streamed=True)], first)
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def last_events(self, error: PolyrankError | None) -> bytes:
        if error:
            return event(describe_error(error)[1]) + DONE
        if self._body.stream_options.include_usage:
            return event(self._envelope(self.chunk_object, [], first=False) | {"usage": self._usage()}) + DONE
        return DONE

    def _envelope(self, kind: str, choices: Iterable[Json], first: bool) -> Json:
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, prompt: int, choice: Choice, streamed: bool) -> Json:
        index = prompt * self._body.n + choice.index
        first = index not in self._started
        self._started.add(index)
        shown = self._shown(prompt, choice, first)
        return {
            "index": index,
            **self._content(self._results[prompt], shown, streamed, first),
            "logprobs": self._token_logprobs(shown) if self._logprobs else None,
            "finish_reason": choice.finish_reason,
            **({"token_ids": choice.token_ids} if self._body.return_token_ids else {}),
        }

    def _shown(self, prompt: int, choice: Choice, first: bool) -> Choice:
        return choice

    def _spell(self, token: int) -> str:
        if self._body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return _spelling(self._tokenizer.token_bytes(token))

    def _prompt_logprobs(self, result: Result) -> Json:
        """Returns vLLM's field, if it is asked for: for each token of the prompt, it and its alternatives by id."""
        alternatives = self._body.prompt_logprobs
        if alternatives is None:
            return {}
        spell = cache(self._spell)
        positions: list[dict[int, Json] | None] = [None]  # nothing comes before the first token
        for token in checked(result.prompt_logprobs):
            ranked = {other: (logprob, rank) for rank, (other, logprob) in enumerate(token.top[:alternatives], 1)}
            entries = {token.id: (token.logprob, token.rank), **ranked}
            positions.append(
                {
                    other: {"logprob": finite(logprob), "rank": rank, "decoded_token": spell(other)}
                    for other, (logprob, rank) in entries.items()
                }
            )
        return {"prompt_logprobs": positions}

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
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _body: CompletionBody
    _echoes: Sequence[Choice] = ()

    @property
    def shows_prompt(self) -> bool:
        return self._body.echo or super().shows_prompt

    def prepare(self) -> None:
        if self._body.echo:
            self._echoes = list(map(self._echo, range(len(self._results))))

    def _echo(self, prompt: int) -> Choice:
        """Returns a prompt as `echo` shows it.

        A text comes back as it was sent, without the start token that the tokenizer may have added. One that may have
        been truncated comes back as its tokens spell it.
        """
        given = self._body.prompt
        tokens = self._results[prompt].prompt_token_ids
        sent = given if isinstance(given, str) else given[prompt]
        skip_special = isinstance(sent, str) and self._tokenizer.decode(tokens) != sent
        stream = IncrementalDetokenizer(self._tokenizer, (), (), skip_special)
        echo = Choice(0)
        pieces = []
        for token in checked(tokens):
            echo.offsets.append(stream.length)
            pieces.append(stream.push(token, may_stop=False))
        echo.text = "".join(pieces)
        whole = self._body.truncate_prompt_tokens is None
        echo.text = sent if isinstance(sent, str) and whole else echo.text + stream.flush()
        return echo

    def _shown(self, prompt: int, choice: Choice, first: bool) -> Choice:
        if not self._echoes:
            return choice
        echo = self._echoes[prompt]
        result = self._results[prompt]
        offsets = [len(echo.text) + offset for offset in choice.offsets]
        if not first:
            return replace(choice, offsets=offsets)
        scores = [token._replace(top=token.top[: self._body.logprobs]) for token in result.prompt_logprobs]
        tokens = [Token(result.prompt_token_ids[0]), *scores, *choice.tokens]
        return replace(choice, text=echo.text + choice.text, tokens=tokens, offsets=echo.offsets + offsets)

    def _content(self, result: Result, choice: Choice, streamed: bool, first: bool) -> Json:
        ids = {"prompt_token_ids": result.prompt_token_ids} if first and self._body.return_token_ids else {}
        return {"text": choice.text, **ids, **self._prompt_logprobs(result)}

    def _token_logprobs(self, choice: Choice) -> Json:
        spell = self._spell
        return {
            "tokens": [spell(token.id) for token in choice.tokens],
            "token_logprobs": [None if token.logprob is None else finite(token.logprob) for token in choice.tokens],
            "top_logprobs": [
                {spell(other): finite(logprob) for other, logprob in (*token.top, (token.id, token.logprob))}
                if token.logprob is not None  # nothing comes before a prompt's first token
                else None
                for token in checked(choice.tokens)
            ],
            "text_offset": choice.offsets,
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatBody

    def _envelope(self, kind: str, choices: Iterable[Json], first: bool) -> Json:
        ids = {"prompt_token_ids": self._results[0].prompt_token_ids} if first and self._body.return_token_ids else {}
        return super()._envelope(kind, choices, first) | ids | self._prompt_logprobs(self._results[0])

    def _content(self, result: Result, choice: Choice, streamed: bool, first: bool) -> Json:
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = choice.text or (None if choice.tool_calls else "")
        if first:
            message["refusal"] = None  # a model's refusal is ordinary content
        if choice.reasoning and self._body.include_reasoning:
            message["reasoning"] = choice.reasoning
        if choice.tool_calls:
            message["tool_calls"] = [_call(call, streamed) for call in choice.tool_calls]
        return {"delta" if streamed else "message": message}

    def _token_logprobs(self, choice: Choice) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            raw = self._tokenizer.token_bytes(token)
            return {"token": self._spell(token), "logprob": finite(logprob), "bytes": list(raw)}

        content = [
            entry(token.id, token.logprob) | {"top_logprobs": [entry(*other) for other in token.top]}
            for token in checked(choice.tokens)
        ]
        return {"content": content}
