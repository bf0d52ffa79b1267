"""Tells the control tokens that a chat template wrote from those that a client typed.

The conversation is rendered twice: as it came, and with the client's strings masked. Masking swaps each character that
could start a control token for a substitute, so the template cannot make a token of the client's text, however it trims
or joins it. If both renderings have the same control tokens, the first is the prompt. Otherwise the second is, and its
substitutes are swapped back as it is tokenised.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from polyrank.cancellation import checked, checkpoint
from polyrank.core.frontend.chat_template import ChatTemplate, MediaPart
from polyrank.core.frontend.control_tokens import ControlTokens, first_word
from polyrank.errors import RequestError
from polyrank.structure.formats.base import REASONING_KEYS

# Tangut's letters, which are rare and have no case. Neither repr() nor a template's tojson escapes them by default.
_SUBSTITUTES = range(0x17000, 0x187F8)
_SUBSTITUTE = f"{chr(_SUBSTITUTES[0])}-{chr(_SUBSTITUTES[-1])}"
_ESCAPED_SUBSTITUTE = re.compile(r"\\ud8(1[c-f]|2[01])\\ud[c-f][0-9a-f]{2}")
_SLICE_CHARACTERS = 1 << 16
# The roles, and the keys by which code reads a conversation.
_NAMES = frozenset({
    "system", "developer", "user", "assistant", "tool", "query", "document", "role", "content", "type", "text", "name",
    "id", "tool_calls", "tool_call_id", "function", "arguments", *REASONING_KEYS,
})  # fmt: skip

Conversation = tuple[Sequence[Mapping[str, Any]], Mapping[str, Any]]  # a template's messages and variables


class Rendering(NamedTuple):
    messages: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    texts: list[str]
    parts: list[MediaPart]
    mask: "Mask | None"  # which tokenises the texts


def _unchanged(value: Any) -> Any:
    return value


def _swapped(text: str, pattern: re.Pattern[str], swap: Callable[[str], str]) -> str:
    """Swaps single characters, in slices so that other threads can run."""
    slices = []
    for start in range(0, len(text), _SLICE_CHARACTERS):
        if start:
            checkpoint()
        slices.append(pattern.sub(lambda found: swap(found[0]), text[start : start + _SLICE_CHARACTERS]))
    return "".join(slices)


class Mask:
    """The substitutes of one conversation. Masking keeps a text's length."""

    def __init__(self, control_tokens: ControlTokens, media_markers: Collection[re.Pattern[str]]) -> None:
        self._control_tokens = control_tokens
        self._media_markers = media_markers
        # A client's own Tangut is swapped too, so that it is not taken for a substitute.
        self._masked = re.compile(f"[{re.escape(''.join(sorted(control_tokens.first_characters)))}{_SUBSTITUTE}]")
        self._substitutes: dict[str, str] = {}
        self._originals: dict[str, str] = {}

    def __call__(self, value: Any) -> Any:
        """Returns nested data with all its strings masked, keys included."""
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in checked(value.items())}
        if isinstance(value, list | tuple):
            return [self(item) for item in checked(value)]
        return value

    @property
    def is_used(self) -> bool:
        return bool(self._originals)

    def encode(self, masked: str, add_special_tokens: bool) -> list[int]:
        text = _swapped(masked, self._masked, lambda found: self._originals.get(found, found))
        return self._control_tokens.encode(text, masked, add_special_tokens)

    def unescaped(self, text: str) -> str:
        """Restores the substitutes that a template wrote as JSON's escapes."""

        def character(found: re.Match[str]) -> str:
            written = str(json.loads(f'"{found[0]}"'))
            return written if written in self._originals else found[0]

        return _ESCAPED_SUBSTITUTE.sub(character, text)

    def _text(self, text: str) -> str:
        if text in _NAMES or text in self._control_tokens.template_names:
            return text
        masked = _swapped(text, self._masked, self._substitute)
        # A template may supply the start of a token, as when it writes a schema's key as <key>.
        word = first_word(text)
        if word and word[1].lower() in self._control_tokens.first_words:
            at = word.start(1)
            masked = masked[:at] + self._substitute(text[at]) + masked[at + 1 :]
        for marker in self._media_markers:  # these are no tokens, and must go on placing their items
            pieces = []
            at = 0
            for found in checked(marker.finditer(text)):
                pieces += [masked[at : found.start()], found[0]]
                at = found.end()
            masked = "".join([*pieces, masked[at:]])
        return masked

    def _substitute(self, character: str) -> str:
        if character not in self._substitutes:
            if len(self._substitutes) == len(_SUBSTITUTES):
                raise RequestError("The messages have too many different Tangut letters", "messages")
            substitute = chr(_SUBSTITUTES[len(self._substitutes)])
            self._substitutes[character] = substitute
            self._originals[substitute] = character
        return self._substitutes[character]


def render_conversation(
    template: ChatTemplate,
    conversation: Callable[[Callable[[Any], Any]], Conversation],
    control_tokens: ControlTokens | None,
) -> Rendering:
    """Renders a conversation. With `control_tokens`, those in the client's strings stay text.

    `conversation` must pass all that came from the client through the function that it is given.
    """
    given = conversation(_unchanged)
    if control_tokens is None:
        return Rendering(*given, *template.render(*given), None)
    no_mask = Mask(control_tokens, ())  # it still keeps normalisation from forming tokens
    mask = Mask(control_tokens, template.media_markers)
    masked = conversation(mask)
    if not mask.is_used:
        return Rendering(*given, *template.render(*given), no_mask)
    try:
        plain = Rendering(*given, *template.render(*given), no_mask)
    except RequestError as refusal:  # some templates refuse typed tokens, which masking takes care of
        try:
            return _render_masked(template, masked, mask)
        except RequestError:
            raise refusal from None
    safe = _render_masked(template, masked, mask)
    tokens = (chain.from_iterable(map(control_tokens.in_text, rendering.texts)) for rendering in (plain, safe))
    return plain if all(one == other for one, other in zip_longest(*tokens)) else safe


def _render_masked(template: ChatTemplate, masked: Conversation, mask: Mask) -> Rendering:
    texts, parts = template.render(*masked)
    return Rendering(*masked, list(map(mask.unescaped, texts)), parts, mask)
