"""vLLM's `/tokenize` and `/detokenize` routes, which use the chosen adapter's tokenizer and chat template."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from polyrank.cancellation import checked
from polyrank.core.request import Request as EngineRequest
from polyrank.errors import RequestError
from polyrank.server.http import (
    JsonReply,
    caller_of,
    engine_of,
    has_large_body,
    once_admitted,
    quotas_of,
    read_body,
    while_connected,
)
from polyrank.server.schemas import DetokenizeBody, TokenizeBody
from polyrank.server.work import in_worker

Content = Callable[[], dict[str, Any]]  # builds a reply, on a worker thread


async def tokenize(request: Request) -> Response:
    return await _answer(request, _tokenize)


async def detokenize(request: Request) -> Response:
    return await _answer(request, _detokenize)


async def _answer(request: Request, prepare: Callable[[Request], Awaitable[Content]]) -> Response:
    """The request counts among its tenant's open ones until its reply is sent."""
    with ExitStack() as stack:
        reservation = stack.enter_context(closing(quotas_of(request).admit(caller_of(request).tenant)))
        content = await once_admitted(reservation, partial(prepare, request))
        return JsonReply(content, on_end=stack.pop_all().close)


async def _tokenize(request: Request) -> Content:
    engine = engine_of(request)
    body = await read_body(request, TokenizeBody, media=bool(engine.modalities))

    def engine_request() -> EngineRequest:
        fields = body.conversation(body.messages or [])
        if body.messages is None:
            fields["messages"] = None
        return body.request(engine.name, prompt=body.prompt, tenant=caller_of(request).tenant.id, **fields)

    prompt = await in_worker(request, engine_request, large=has_large_body(request))
    tokens, tokenizer = await while_connected(request.receive, engine.tokenize(prompt))

    def content() -> dict[str, Any]:
        spellings = list(map(tokenizer.spelling, checked(tokens))) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens, "token_strs": spellings}

    return content


async def _detokenize(request: Request) -> Content:
    engine = engine_of(request)
    body = await read_body(request, DetokenizeBody)
    no_prompt = body.request(engine.name, prompt=[], tenant=caller_of(request).tenant.id)
    _, tokenizer = await while_connected(request.receive, engine.tokenize(no_prompt))

    def content() -> dict[str, Any]:
        for token in checked(set(checked(body.tokens))):
            if not 0 <= token < 1 << 31 or tokenizer.spelling(token) is None:
                raise RequestError(f"The tokenizer has no token {token}", "tokens")
        return {"prompt": tokenizer.decode(body.tokens)}

    return content


ROUTES = [Route("/tokenize", tokenize, methods=["POST"]), Route("/detokenize", detokenize, methods=["POST"])]
