"""Tells the token ids of OpenAI's embedding models from the served model's own, and turns the former into text.

Clients that were written for OpenAI, such as LangChain's, send those ids whatever the model is. Taken as the model's
own, they would give the embedding of another text, with no error.
"""

import logging

from polyrank.core.frontend.pooling.inputs import MOST_TOKENS, Frame
from polyrank.errors import RequestError

logger = logging.getLogger(__name__)

_ENCODING = "cl100k_base"
_ORDINARY_TOKENS = 100_256  # of that encoding
_REMEDY = (
    "Send texts: in LangChain, set check_embedding_ctx_length=False. If the ids are this model's own, say so with "
    "add_special_tokens: true adds those, and false takes the ids as they are"
)


def are_own(inputs: list[list[int]], frame: Frame) -> bool:
    """The model's own ids have its special tokens around them. Raises if those prove nothing for this model."""
    framed = all(
        ids[: len(frame.start)] == frame.start and ids[len(ids) - len(frame.end) :] == frame.end for ids in inputs
    )
    if not framed:
        return False
    if (frame.start and frame.end) or any(token and token >= _ORDINARY_TOKENS for token in frame.start + frame.end):
        return True
    raise RequestError(f"These token ids could be tiktoken's as well as this model's. {_REMEDY}", "input")


def decode(inputs: list[list[int]]) -> list[str]:
    """The first call may wait while tiktoken downloads its vocabulary."""
    import tiktoken  # here, since few servers ever need it

    if sum(map(len, inputs)) > MOST_TOKENS:
        raise RequestError(f"The request has more than {MOST_TOKENS:,} tokens. Send fewer at once", "input")
    if not all(ids and min(ids) >= 0 and max(ids) < _ORDINARY_TOKENS for ids in inputs):
        raise RequestError(
            f"These token ids are not tiktoken's, and lack the model's special tokens. {_REMEDY}", "input"
        )
    try:
        encoding = tiktoken.get_encoding(_ENCODING)
    except Exception as error:  # it passes on the exceptions of its HTTP library and of its cache
        logger.warning("tiktoken cannot load %s; see TIKTOKEN_CACHE_DIR: %r", _ENCODING, error)
        raise RequestError(
            f"These token ids seem to be tiktoken's, and the server cannot load that vocabulary. {_REMEDY}", "input"
        ) from error
    return [encoding.decode(ids) for ids in inputs]
