"""What a request could find cached, as digests for the routing policy. Nothing is tokenised or fetched for them.

They follow the caches' own rules of sharing. Requests that could share no work have no key in common but an
operator's adapter, so where a request lands says nothing of another tenant's prompts.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from polyrank.tenants.scope import Scope

_PREFIX_TOKENS = 32, 128, 512, 2048, 8192
_BYTES_PER_TOKEN = 4
_MOST_MEDIA = 4


def _digest(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"".join(b"%d:%s" % (len(each), each) for each in parts), digest_size=16).digest()


def adapter_names(body: Mapping[str, Any]) -> list[str]:
    """The body is as the client sent it. A replica will refuse whatever is wrong with it."""
    stack = body.get("adapters")
    levels = stack if isinstance(stack, list) and stack else [body.get("model")]
    return [name for each in levels if isinstance(name := each.get("name") if isinstance(each, dict) else each, str)]


def _prefixes(prompt: Any) -> list[bytes]:
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):  # several prompts
        prompt = prompt[0]
    if not isinstance(prompt, (str, bytes, list)):
        return []
    lengths = (each * (1 if isinstance(prompt, list) else _BYTES_PER_TOKEN) for each in _PREFIX_TOKENS)
    starts = (prompt[:each] for each in lengths if each <= len(prompt))
    return [each if isinstance(each, bytes) else to_json(each) for each in starts]


def _parts(messages: Sequence[Mapping[str, Any]]) -> Iterator[tuple[bytes, bool]]:
    """Each with whether it is media, which stands as a digest. A client's `uuid` is no part of that."""
    for message in messages:
        yield to_json(message.get("role")), False
        for part in content if isinstance(content := message.get("content"), list) else [content]:
            if isinstance(part, dict) and part.get("type") != "text":
                yield _digest(to_json({name: value for name, value in part.items() if name != "uuid"})), True
            else:
                yield to_json(part.get("text") if isinstance(part, dict) else part), False


def keys_of(body: Mapping[str, Any], scope: Scope, adapters: Sequence[str]) -> tuple[bytes, ...]:
    """From general to particular. `adapters` are the digests of those that it names."""
    root, own = " ".join(adapters).encode(), scope.key
    public = scope.public_key or own
    keys = [_digest(b"adapter", root)] if adapters else []
    messages = body.get("messages")
    if not (isinstance(messages, list) and all(isinstance(each, dict) for each in messages)):
        return (*keys, *(_digest(own, root, each) for each in _prefixes(body.get("prompt"))))

    leading = sum(1 for _ in itertools.takewhile(lambda each: each.get("role") in ("system", "developer"), messages))
    system = to_json(body.get("tools")) + b"".join(part for part, _ in _parts(messages[:leading]))
    if leading or body.get("tools"):
        keys.append(_digest(public, root, system))
    first_turn, later = (list(_parts(each)) for each in (messages[leading : leading + 1], messages[leading + 1 :]))
    texts = [part for part, _ in first_turn + later]
    media = [at for at, (_, is_media) in enumerate(first_turn + later) if is_media][:_MOST_MEDIA]
    keys += [_digest(own, texts[at]) for at in media]  # a tower's work serves other adapters and other prompts too
    keys += [_digest(public, root, system, *texts[: at + 1]) for at in media[:1]]
    conversation = [b"".join(texts[: len(first_turn)]), *_prefixes(b"".join(texts))]
    return (*keys, *(_digest(own, root, system, each) for each in sorted(conversation, key=len)))
