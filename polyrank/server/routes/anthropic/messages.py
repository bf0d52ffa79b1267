"""The routes that Anthropic's clients call."""

import dataclasses
from contextlib import closing

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.server.answering import answer
from polyrank.server.http import (
    caller_of,
    engine_of,
    has_large_body,
    once_admitted,
    quotas_of,
    read_body,
    while_connected,
)
from polyrank.server.routes.anthropic.bodies import CountTokensBody, MessagesBody
from polyrank.server.routes.anthropic.replies import MessageWriter
from polyrank.server.wire import MESSAGES_PATH
from polyrank.server.work import in_worker


async def messages(request: Request) -> Response:
    return await answer(request, MessagesBody, MessageWriter)


async def count_tokens(request: Request) -> Response:
    engine = engine_of(request)
    tenant = caller_of(request).tenant

    async def count() -> int:
        body = await read_body(request, CountTokensBody, media=bool(engine.modalities))
        with body.naming_own_fields():
            (unowned,) = await in_worker(request, body.requests, engine.name, large=has_large_body(request))
            engine_request = dataclasses.replace(unowned, tenant=tenant.id)
            tokens, _ = await while_connected(request.receive, engine.tokenize(engine_request))
        return len(tokens)

    with closing(quotas_of(request).admit(tenant)) as reservation:
        return JSONResponse({"input_tokens": await once_admitted(reservation, count)})


ROUTES = [
    Route(MESSAGES_PATH, messages, methods=["POST"]),
    Route(f"{MESSAGES_PATH}/count_tokens", count_tokens, methods=["POST"]),
]
