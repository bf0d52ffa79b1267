"""Tokenises the inputs of one pooling request, as sentence-transformers would. It runs on a worker thread."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polyrank.core.frontend.masking import Conversation, Mask, render_conversation
from polyrank.core.frontend.text_profile import TextProfile
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.pooling import PoolingInput, PoolingRequest
from polyrank.errors import ContextLengthError, RequestError, context_limit
from polyrank.models.pooling.settings import PoolingSettings
from polyrank.structure.style import masked_message

# Of all of a request's inputs together.
MOST_TOKENS = 1 << 20
MOST_CHARACTERS = 1 << 24
CHARACTERS_PER_TOKEN = 64  # a text is tokenised only as far as this many for each token that it may have


class Tokenised(NamedTuple):
    tokens: list[int]
    token_types: Sequence[int] = ()
    prompt_tokens: int = 0  # how many of them come before the input's own text


class _Place(NamedTuple):
    """A place in a frame: for a special token, or for all the tokens of the first or the second text."""

    token: int | None
    text: int | None
    token_type: int


class Frame:
    """The special tokens that a tokenizer puts around one text or two, and the token types that it gives them.

    With it, inputs are cut as lists. The tokenizer's own truncation is a setting that all threads share, and makes
    every combination of the pieces that it cuts off.
    """

    def __init__(self, tokenizer: Tokenizer, texts: int, add_special_tokens: bool) -> None:
        sample = tokenizer.encoding(["a", "b"][:texts], add_special_tokens)
        self._places: list[_Place] = []
        for token, text, token_type in zip(sample.ids, sample.sequence_ids, sample.type_ids, strict=True):
            place = _Place(token if text is None else None, text, token_type)
            if text is None or place not in self._places:
                self._places.append(place)
        tokens = [place.token for place in self._places]
        self.special_tokens = len(tokens) - tokens.count(None)
        self.start = list(itertools.takewhile(lambda token: token is not None, tokens))
        self.end = list(itertools.takewhile(lambda token: token is not None, reversed(tokens)))[::-1]

    def around(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int]]:
        """Returns the whole input's tokens and their types."""
        tokens: list[int] = []
        types: list[int] = []
        for place in self._places:
            own = [place.token or 0] if place.text is None else texts[place.text]
            tokens += own
            types += [place.token_type] * len(own)
        return tokens, types


def _kept_lengths(lengths: Sequence[int], room: int) -> list[int]:
    """transformers' "longest_first": the shorter of two texts stays whole unless it is over half of the room."""
    if sum(lengths) <= room or len(lengths) == 1:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


@dataclass(frozen=True, kw_only=True)
class TextRules:
    """What a server's settings and its tokenizer's say about inputs."""

    length: int  # the most tokens of one
    has_token_types: bool
    keeps_the_end: bool  # of a text that is cut
    chat_variables: Mapping[str, Any]


class InputTokenizer:
    def __init__(
        self,
        request: PoolingRequest,
        settings: PoolingSettings,
        rules: TextRules,
        text_profile: TextProfile,
        as_text: bool,
    ) -> None:
        self._request = request
        self._settings = settings
        self._rules = rules
        self._template = text_profile.template
        self._codec = text_profile.codec
        self._control_tokens = text_profile.control_tokens if as_text else lambda: None
        wanted = request.truncate_prompt_tokens
        if wanted is not None and wanted > rules.length:
            raise RequestError(
                f"truncate_prompt_tokens is above the model's maximum length of {rules.length}",
                "truncate_prompt_tokens",
            )
        self._longest = rules.length if wanted in (None, -1) else wanted or 0
        framed = request.add_special_tokens is not False
        self._frames = {texts: Frame(self._codec, texts, framed) for texts in (1, 2)}
        self._known: dict[str, list[int]] = {}  # a query is in every pair
        self._tokens = 0
        self._characters = 0

    def tokenise(self, given: PoolingInput, prompt: str) -> Tokenised:
        """`prompt` is the text that the model wants before the input."""
        if isinstance(given, list) and given and isinstance(given[0], dict):
            result = self._from_messages(given, prompt)
        elif isinstance(given, list):
            result = self._from_ids(given)  # type: ignore[arg-type]
        elif self._settings.chat_variables is not None:
            roles = [("user", given)] if isinstance(given, str) else zip(("query", "document"), given, strict=True)
            result = self._from_messages([{"role": role, "content": text} for role, text in roles], prompt)
        else:
            first, *second = [given] if isinstance(given, str) else given
            result = self._framed([self._encode(text) for text in (prompt + first, *second)])
            if prompt and not self._settings.include_prompt:
                result = result._replace(prompt_tokens=len(self._frames[1].start) + len(self._encode(prompt)))
        if len(result.tokens) <= result.prompt_tokens:
            raise RequestError("it has no tokens to pool")
        self._tokens += len(result.tokens)
        if self._tokens > MOST_TOKENS:
            raise RequestError(f"it brings the request to more than {MOST_TOKENS:,} tokens. Send fewer at once")
        return result

    def _from_ids(self, ids: list[int]) -> Tokenised:
        if self._request.add_special_tokens:
            return self._framed([ids])
        frame = self._frames[1]
        if frame.end and ids[-len(frame.end) :] == frame.end and ids[: len(frame.start)] == frame.start:
            inner = ids[len(frame.start) : -len(frame.end)]
            if len(ids) > self._longest:  # its special tokens outlast the cut
                return self._framed([inner])
        self._check_length(len(ids))
        return Tokenised(self._cut(ids, self._longest))

    def _framed(self, texts: list[list[int]]) -> Tokenised:
        frame = self._frames[len(texts)]
        lengths = [len(text) for text in texts]
        self._check_length(sum(lengths) + frame.special_tokens, fixed=frame.special_tokens)
        kept = _kept_lengths(lengths, self._longest - frame.special_tokens)
        tokens, types = frame.around(list(map(self._cut, texts, kept)))
        return Tokenised(tokens, types if self._rules.has_token_types and any(types) else ())

    def _from_messages(self, messages: list[dict[str, Any]], prompt: str) -> Tokenised:
        """A cut keeps the tokens with which the template ends, since those are what the model is read at."""
        system = [{"role": "system", "content": prompt}] if prompt else []
        tokens = self._render(system, messages)
        if len(tokens) <= self._longest:
            return Tokenised(tokens)
        samples = [
            self._render(system, [message | {"content": filler} for message in messages]) for filler in ("0", "1 2 3 4")
        ]
        agreeing = itertools.takewhile(lambda both: both[0] == both[1], zip(*map(reversed, samples), strict=False))
        end = [token for token, _ in agreeing][::-1]
        self._check_length(len(tokens), fixed=len(end))
        if self._rules.keeps_the_end:
            return Tokenised(tokens[-self._longest :])
        return Tokenised(tokens[: self._longest - len(end)] + end)

    def _render(self, system: list[dict[str, str]], messages: list[dict[str, Any]]) -> list[int]:
        def conversation(mask: Callable[[Any], Any]) -> Conversation:
            variables = {
                "add_generation_prompt": False,
                **self._rules.chat_variables,
                **(self._settings.chat_variables or {}),
                **{name: mask(value) for name, value in self._request.chat_template_kwargs.items()},
            }
            return [*system, *(masked_message(message, mask) for message in messages)], variables

        _, _, (text, *_), media, mask = render_conversation(self._template, conversation, self._control_tokens())
        if media:
            raise RequestError(f"pooling takes only text, but {media[0].path} is not")
        self._count_characters(len(text) - self._longest * CHARACTERS_PER_TOKEN)  # it was rendered, if not tokenised
        tokens = self._encode(text, mask)
        return Frame(self._codec, 1, True).around([tokens])[0] if self._request.add_special_tokens else tokens

    def _encode(self, text: str, mask: Mask | None = None) -> list[int]:
        if mask or text not in self._known:  # each mask has its own substitutes
            most = self._longest * CHARACTERS_PER_TOKEN
            if len(text) > most and self._request.truncate_prompt_tokens is None:
                raise self._too_long(f"{len(text):,} characters")
            start = len(text) - most if self._rules.keeps_the_end and len(text) > most else 0
            read = text[start : start + most]
            self._count_characters(len(read))
            tokens = (mask or self._codec).encode(read.lower() if self._settings.lower_case else read, False)
            if mask:
                return tokens
            self._known[text] = tokens
        return self._known[text]

    def _count_characters(self, count: int) -> None:
        self._characters += max(0, count)
        if self._characters > MOST_CHARACTERS:
            raise RequestError(f"it brings the request to more than {MOST_CHARACTERS:,} characters. Send fewer at once")

    def _cut(self, tokens: list[int], length: int) -> list[int]:
        return tokens[max(0, len(tokens) - length) :] if self._rules.keeps_the_end else tokens[:length]

    def _check_length(self, tokens: int, fixed: int = 0) -> None:
        """Refuses an input that is too long, unless it may be cut and more than its `fixed` tokens would be left."""
        if tokens <= self._longest:
            return
        if self._request.truncate_prompt_tokens is None:
            raise self._too_long(f"{tokens:,} tokens")
        if self._longest <= fixed:
            raise RequestError(f"truncate_prompt_tokens leaves no room beside its {fixed} special tokens")

    def _too_long(self, size: str) -> ContextLengthError:
        return ContextLengthError(
            f"it has {size}. {context_limit(self._longest)} (--max-model-len). "
            "Shorten it, or set truncate_prompt_tokens to -1"
        )
