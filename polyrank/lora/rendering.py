"""Renders chat templates and builds tokenizers.

An adapter's own are run in the sandbox, so this module must not import torch.
"""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
from tokenizers import AddedToken, Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

# What a template raises, on purpose or not, for a conversation that it does not take.
TEMPLATE_ERRORS = (
    jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError, RecursionError,
)  # fmt: skip
_SPARE_CHARACTERS = 1 << 20


def render(template: str, conversation: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    texts, _ = render_jinja_template([conversation], chat_template=template, **variables)
    return str(texts[0])


def render_within_limits(template: str, conversation: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    text = render(template, conversation, variables)
    if len(text) > _SPARE_CHARACTERS + 4 * len(json.dumps([conversation, variables])):
        raise ValueError("it writes far more than it is given")
    return text


def try_rendering(
    template: str, conversation: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> tuple[str | None, float]:
    """Returns the prompt, or None if the template refuses the conversation, and the processor time that it took."""
    start = time.process_time()
    try:
        text = render_within_limits(template, conversation, variables)
    except TEMPLATE_ERRORS:
        text = None
    return text, time.process_time() - start


def check_template(template: str) -> None:
    """Checks only a template's syntax, since a valid template may well refuse any one conversation."""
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
    """Yields the parts of a tokenizer that can take time or memory out of proportion to the text."""
    if isinstance(description, dict):
        grows = description.get("type") == "Replace" and len(description["content"]) > 1
        if grows or "Regex" in description or description.get("type") == "Precompiled":
            yield json.dumps(description)
        description = list(description.values())
    if isinstance(description, list):
        for child in description:
            yield from _expressions(child)


def own_tokenizer(
    live: str, published: str | None, path: str | None, added: Mapping[str, Mapping[str, Any]], wanted: Sequence[str]
) -> tuple[str | None, list[int | None]]:
    """Builds an adapter's tokenizer. Returns its JSON, or None if it equals the base's, and the `wanted` tokens' ids.

    It is the tokenizer at `path`, or else the base's, with the `added` tokens. `live` is the JSON of the base's
    tokenizer as it runs, and `published` is the path of the base's file.
    """
    tokenizer = Tokenizer.from_file(path) if path else Tokenizer.from_str(live)
    for number, fields in sorted(added.items(), key=lambda pair: int(pair[0])):
        if tokenizer.token_to_id(fields["content"]) is None:
            tokenizer.add_tokens([AddedToken(**fields)])
        if tokenizer.token_to_id(fields["content"]) != int(number):
            raise ValueError(f"its files disagree on the id of {fields['content']!r}")
    own = _canonical(tokenizer)
    ids = [tokenizer.token_to_id(token) for token in wanted]
    bases = [_canonical(Tokenizer.from_str(live))]
    if published:
        bases.append(_canonical(Tokenizer.from_file(published)))
    if own in bases:
        return None, ids
    stages = ("normalizer", "pre_tokenizer", "decoder")
    ours, *theirs = ([*_expressions([fields[stage] for stage in stages])] for fields in map(json.loads, [own, *bases]))
    if len(ours) > 16 or not set(ours) <= {expression for base in theirs for expression in base}:
        raise ValueError("it splits or rewrites text by a pattern that the base model's tokenizer does not have")
    return own, ids
