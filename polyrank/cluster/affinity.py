"""Computes a request's routing keys: digests of what a replica may already have cached for it.

Nothing is tokenised or fetched to compute them. They follow the caches' own sharing rules: requests that could share no
work have no key in common, apart from an operator's adapter. So the replica that a request lands on reveals nothing
about another tenant's prompts.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from polyrank.server import json_pieces
from polyrank.server.routes.anthropic.bodies import is_billing_header
from polyrank.tenants.scope import Scope

_PREFIX_TOKENS = 32, 128, 512, 2048, 8192
_BYTES_PER_TOKEN = 4
_MOST_MEDIA = 4
_CACHING_HINTS = "uuid", "cache_control"
_TEXT_TYPES = "text", "input_text", "output_text"
_OTHER_TYPES_WITHOUT_MEDIA = "refusal", "thinking", "reasoning_text", "tool_use", "tool_result"


def _digest(*parts: bytes) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(b"%d:" % len(part))
        digest.update(part)
    return digest.digest()


def _json(value: Any) -> bytes:
    return b"".join(json_pieces.write(value))


def adapter_names(body: Mapping[str, Any]) -> list[str]:
    """Returns the model or adapter names in a request body.

    The body is unvalidated, so anything malformed is skipped here and left for the replica to refuse.
    """
    stack = body.get("adapters")
    selectors = stack if isinstance(stack, list) and stack else [body.get("model")]
    names = [selector.get("name") if isinstance(selector, dict) else selector for selector in selectors]
    return [name for name in names if isinstance(name, str)]


def _prefixes(prompt: Any) -> list[bytes]:
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):  # several prompts
        prompt = prompt[0]
    if not isinstance(prompt, (str, bytes, list)):
        return []
    items_per_token = 1 if isinstance(prompt, list) else _BYTES_PER_TOKEN
    lengths = (tokens * items_per_token for tokens in _PREFIX_TOKENS)
    prefixes = (prompt[:length] for length in lengths if length <= len(prompt))
    return [prefix if isinstance(prefix, bytes) else _json(prefix) for prefix in prefixes]


def _parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[tuple[bytes, bool]]:
    """Yields the messages' roles and content parts as bytes, each with whether it is a media item.

    A media item is represented by its digest, which leaves out the client's hints for caching.
    """
    for message in messages:
        yield _json(message.get("role")), False
        content = message.get("content")
        parts = content if isinstance(content, list) else [content]
        for part in parts:
            if not isinstance(part, dict):
                yield _json(part), False
            elif part.get("type") in _TEXT_TYPES:
                if not is_billing_header(part.get("text")):
                    yield _json(part.get("text")), False
            else:
                fields = _json({name: value for name, value in part.items() if name not in _CACHING_HINTS})
                is_media = part.get("type") not in _OTHER_TYPES_WITHOUT_MEDIA
                yield _digest(fields) if is_media else fields, is_media


def _messages(body: Mapping[str, Any]) -> list[Mapping[str, Any]] | None:
    """Returns the conversation of a chat, Responses or Messages body, with its system prompt as the first message."""
    messages = body.get("messages", body.get("input"))
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        return None
    system = body.get("system") or body.get("instructions")
    return [{"role": "system", "content": system}, *messages] if system else messages


def keys_of(body: Mapping[str, Any], scope: Scope, adapters: Sequence[str]) -> tuple[bytes, ...]:
    """Returns a request's routing keys, from the most general to the most specific.

    `adapters` holds the digests of the adapters that the request names.
    """
    adapters_key = " ".join(adapters).encode()
    own_key = scope.key
    public_key = scope.public_key or own_key
    keys = [_digest(b"adapter", adapters_key)] if adapters else []
    messages = _messages(body)
    if messages is None:
        prompt = body.get("prompt", body.get("token_ids"))
        return (*keys, *(_digest(own_key, adapters_key, prefix) for prefix in _prefixes(prompt)))

    system_count = sum(
        1 for _ in itertools.takewhile(lambda message: message.get("role") in ("system", "developer"), messages)
    )
    system = b"".join([_json(body.get("tools")), *(part for part, _ in _parts(messages[:system_count]))])
    if system_count or body.get("tools"):
        keys.append(_digest(public_key, adapters_key, system))
    first_turn = list(_parts(messages[system_count : system_count + 1]))
    later_turns = list(_parts(messages[system_count + 1 :]))
    texts = [part for part, _ in first_turn + later_turns]
    media_indices = [index for index, (_, is_media) in enumerate(first_turn + later_turns) if is_media][:_MOST_MEDIA]
    # These keys leave out the adapters and the prompt, since a tower's cached output serves other ones too.
    keys += [_digest(own_key, texts[index]) for index in media_indices]
    keys += [_digest(public_key, adapters_key, system, *texts[: index + 1]) for index in media_indices[:1]]
    conversation = [b"".join(texts[: len(first_turn)]), *_prefixes(b"".join(texts))]
    return (*keys, *(_digest(own_key, adapters_key, system, prefix) for prefix in sorted(conversation, key=len)))
