"""Limits on the parts of a request that go whole to native code, which holds the GIL for as long as it reads them."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from polyrank.cancellation import checked
from polyrank.core.request import Request
from polyrank.errors import RequestError

MOST_MESSAGE_CHARACTERS = 1 << 24  # apart from their media
MOST_SETTING_CHARACTERS = 1 << 22  # of each of the tools, a format, and the template's variables
_VALUE_CHARACTERS = 16  # what each key and value counts beside its own text


def check_size(value: Any, field: str, most: int = MOST_SETTING_CHARACTERS) -> None:
    """Refuses nested data that is too large, in time that follows the limit and not the data."""
    size = 0
    unseen = [value]
    for item in checked(unseen):  # which grows meanwhile
        if isinstance(item, BaseModel):
            item = vars(item)
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, dict | list | tuple):
            is_object = isinstance(item, dict)
            size += _VALUE_CHARACTERS * len(item) * (2 if is_object else 1)
            if size <= most:
                unseen += [*item, *item.values()] if isinstance(item, dict) else item
        if size > most:
            raise RequestError(
                f"{field} has more than the limit of {most:,} characters, with {_VALUE_CHARACTERS} for each value",
                field,
            )


def _without_media(message: Any) -> Any:
    content = message.get("content") if isinstance(message, Mapping) else None
    if not isinstance(content, list):
        return message
    return {**message, "content": [part.get("text") for part in content if isinstance(part, Mapping)]}


def check_sizes(request: Request) -> None:
    check_size(request.tools, "tools")
    check_size(request.params.structured_outputs, "structured_outputs")
    check_size(request.chat_template_kwargs, "chat_template_kwargs")
    check_size(list(map(_without_media, request.messages or ())), "messages", MOST_MESSAGE_CHARACTERS)
