"""Chat templates and tokenizers. The sandbox runs these for an adapter's own, so this imports no torch."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

_SPARE_CHARACTERS = 1 << 20


def render(template: str, conversation: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    texts, _ = render_jinja_template([conversation], chat_template=template, **variables)
    return str(texts[0])


def render_within_limits(template: str, conversation: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    text = render(template, conversation, variables)
    if len(text) > _SPARE_CHARACTERS + 4 * len(json.dumps([conversation, variables])):
        raise ValueError("it writes far more than it is given")
    return text


def check_template(template: str) -> None:
    """Only its syntax: a template may well refuse any one conversation."""
    try:
        render(template, [{"role": "user", "content": "Hi"}], {})
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno}: {error.message}") from error
    except (jinja2.TemplateError, TypeError, ValueError, LookupError):
        pass


def _canonical(tokenizer: Tokenizer) -> str:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return str(tokenizer.to_str())


def _expressions(description: Any) -> Iterator[str]:
    """The parts of a tokenizer that can take time or memory out of proportion to the text."""
    if isinstance(description, dict):
        grows = description.get("type") == "Replace" and len(description["content"]) > 1
        if grows or "Regex" in description or description.get("type") == "Precompiled":
            yield json.dumps(description)
        description = list(description.values())
    for each in description if isinstance(description, list) else ():
        yield from _expressions(each)


def own_tokenizer(
    live: str, published: str | None, path: str | None, added: Mapping[str, Mapping[str, Any]], wanted: Sequence[str]
) -> tuple[str | None, list[int | None]]:
    """The tokenizer at `path`, or else the base's, with the `added` tokens; None if that is the base's after all.
    Also the ids of the `wanted` tokens. `live` is the base's as it runs, and `published` the path of its file."""
    tokenizer = Tokenizer.from_file(path) if path else Tokenizer.from_str(live)
    for number, fields in sorted(added.items(), key=lambda pair: int(pair[0])):
        if tokenizer.token_to_id(fields["content"]) is None:
            tokenizer.add_tokens([AddedToken(**fields)])
        if tokenizer.token_to_id(fields["content"]) != int(number):
            raise ValueError(f"its files disagree on the id of {fields['content']!r}")
    own, ids = _canonical(tokenizer), [tokenizer.token_to_id(token) for token in wanted]
    bases = [_canonical(Tokenizer.from_str(live)), *([_canonical(Tokenizer.from_file(published))] if published else [])]
    if own in bases:
        return None, ids
    stages = ("normalizer", "pre_tokenizer", "decoder")
    ours, *theirs = ([*_expressions([each[stage] for stage in stages])] for each in map(json.loads, [own, *bases]))
    if len(ours) > 16 or not set(ours) <= {each for base in theirs for each in base}:
        raise ValueError("it splits or rewrites text by a pattern that the base model's tokenizer does not have")
    return own, ids
