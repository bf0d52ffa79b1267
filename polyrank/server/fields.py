"""What becomes of a request's fields that its schema does not declare.

An admin route's schema is `Strict`, and refuses them. An inference route's schema, and each object within it, is
`Lenient`: a field that is known to change the answer is refused, and any other is ignored and named in a header.
`read_body` in `http.py` applies the rule.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, model_validator

from polyrank.errors import RequestError

IGNORED_HEADER = "x-polyrank-ignored"
MOST_NAMED = 16  # fields in that header
_LONGEST_NAME = 96  # characters of one of them, after escaping
_MOST_KEYS = 1024  # of a JSON object; validation describes every bad one, which takes seconds for a million

# Clients and gateways send these unasked. With these values they change nothing, so they count as absent.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "echo": (False,),
    "return_tokens_as_token_ids": (False,),
    "best_of": (1,),
    "store": (False,),
    "suffix": ("",),
    "modalities": (["text"],),
    "annotations": ([],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "include_stop_str_in_output": (False,),
    "spaces_between_special_tokens": (True,),
    "bad_words": ([],),
    "watermarking": (False,),
    "include_obfuscation": (False,),
    "verbosity": ("medium",),
}

# These fields of OpenAI, vLLM, SGLang and LoRAX change the answer. A schema that implements one declares it.
_CHANGE_THE_ANSWER = frozenset(
    """
    adapter_id allowed_token_ids audio bad_words best_of chat_template custom_logit_processor documents ebnf echo
    function_call functions guided_whitespace_pattern include_stop_str_in_output json_schema length_penalty
    logits_processors media_io_kwargs merged_adapters modalities no_stop_trim prompt_embeds prompt_logprobs regex
    return_tokens_as_token_ids spaces_between_special_tokens stop_regex structural_tag suffix thinking_token_budget
    truncate_prompt_tokens use_beam_search verbosity web_search_options
    logprob_token_ids repetition_detection truncation_side watermarking
    """.split()
)


class Strict(BaseModel):
    """An object in a request that may have only the declared fields. A null counts as absent."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral_fields(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name, value in ("The request", body), *itertools.islice(body.items(), _MOST_KEYS):
            if isinstance(value, dict) and len(value) > _MOST_KEYS:
                raise ValueError(f"{name} has more than {_MOST_KEYS} keys")
        return {name: value for name, value in body.items() if value not in (None, *_NEUTRAL.get(name, ()))}


class Lenient(Strict):
    """An object in an inference request. Of the fields that it does not declare, only those in `refused` are errors."""

    model_config = ConfigDict(extra="allow")
    refused: ClassVar[frozenset[str]] = _CHANGE_THE_ANSWER


def remove_unknown_fields(body: Lenient, strict: bool) -> list[str]:
    """Removes the undeclared fields from a body, and returns their paths, without list indices and each once.

    It returns at most one more than `MOST_NAMED`. With `strict`, any such field is refused.
    """
    ignored: dict[str, None] = {}
    for owner, path in _objects_with_unknown_fields(body, ()):
        assert owner.model_extra
        for name in owner.model_extra:
            if strict or name in owner.refused:
                field = ".".join(map(str, (*path, name)))
                raise RequestError(f"{field}: this field is not supported", field)
            if len(ignored) <= MOST_NAMED:
                ignored[".".join(step for step in (*path, name) if isinstance(step, str))] = None
        owner.model_extra.clear()
    return list(ignored)


def _objects_with_unknown_fields(
    owner: Lenient, path: tuple[str | int, ...]
) -> Iterator[tuple[Lenient, tuple[str | int, ...]]]:
    if owner.model_extra:
        yield owner, path
    for name in sorted(owner.model_fields_set & vars(owner).keys()):
        value = getattr(owner, name)
        if isinstance(value, Lenient):
            yield from _objects_with_unknown_fields(value, (*path, name))
        elif isinstance(value, list) and value and isinstance(value[0], Lenient):
            for index, item in enumerate(value):
                yield from _objects_with_unknown_fields(item, (*path, name, index))


def ignored_header(fields: Sequence[str]) -> str:
    """Returns the value of `IGNORED_HEADER`. The names are the client's text, so they are percent-encoded and cut."""
    names = [quote(field[:_LONGEST_NAME], safe="")[:_LONGEST_NAME] or '""' for field in fields[:MOST_NAMED]]
    if len(fields) > MOST_NAMED:
        names.append("...")
    return ", ".join(names)
