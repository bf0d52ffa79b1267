"""The routes that OpenAI's clients call."""

from contextlib import suppress

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.errors import NotFoundError
from polyrank.lora.registration import MAX_NAME, Registration
from polyrank.server.answering import Json, answer
from polyrank.server.http import (
    caller_of,
    engine_of,
)
from polyrank.server.routes.openai.replies import ChatReply, CompletionReply
from polyrank.server.schemas import ChatBody, CompletionBody


async def chat_completions(request: Request) -> Response:
    return await answer(request, ChatBody, ChatReply)


async def completions(request: Request) -> Response:
    return await answer(request, CompletionBody, CompletionReply)


def _card(request: Request, adapter: Registration | None) -> Json:
    engine = engine_of(request)
    return {
        "id": adapter.name if adapter else engine.name,
        "object": "model",
        "created": adapter.created if adapter else request.app.state.started,
        "owned_by": (adapter and adapter.tenant) or "polyrank",
        "parent": engine.name if adapter else None,
        "max_model_len": engine.max_model_len,
    }


def models(request: Request) -> Response:
    """Lists the base model and the caller's adapters. A tenant's own adapter hides the operator's of the same name."""
    engine = engine_of(request)
    adapters = {
        adapter.name: adapter
        for owner in (None, caller_of(request).tenant.id)
        for adapter in engine.adapters(tenant=owner)
        if adapter.current
    }
    cards = [_card(request, None) | {"id": name} for name in engine.names]
    cards += [_card(request, adapters[name]) for name in sorted(adapters)]
    return JSONResponse({"object": "list", "data": cards})


def model(request: Request) -> Response:
    engine = engine_of(request)
    name = request.path_params["name"]
    if name in engine.names:
        return JSONResponse(_card(request, None) | {"id": name})
    for owner in caller_of(request).tenant.id, None:
        with suppress(NotFoundError):
            adapter = engine.adapter(name, owner)
            if adapter.current or "@" in name:  # a name with only staged versions serves nothing by itself
                return JSONResponse(_card(request, adapter))
    raise NotFoundError(f"No model or adapter is named {name[:MAX_NAME]!r}", "model")


ROUTES = [
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/models", models),
    Route("/v1/models/{name:path}", model),
]
