"""The routes that OpenAI's clients call."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, closing, suppress

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank import tracing
from polyrank.core.generation import Generation
from polyrank.errors import NotFoundError, PolyrankError
from polyrank.lora.registration import Registration
from polyrank.server.billing import UsageRecorder
from polyrank.server.http import (
    EventStream,
    caller_of,
    describe_error,
    engine_of,
    read_body,
    unless_cancelled,
    while_connected,
)
from polyrank.server.routes.openai.replies import ChatReply, CompletionReply, Json, Reply
from polyrank.server.schemas import ChatBody, CompletionBody, InferenceBody


async def _events(usage: UsageRecorder, reply: Reply, include_usage: bool) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(usage.deltas()) as deltas:
            async for prompt, delta in deltas:
                yield reply.event(prompt, delta)
        if include_usage:
            yield to_json(reply.usage_chunk())
    except PolyrankError as error:  # the status has been sent; clients raise on this event
        usage.refuse(error)
        yield to_json(describe_error(error)[1])
    await usage.settle()
    yield b"[DONE]"


async def _prepare(
    request: Request, usage: UsageRecorder, schema: type[InferenceBody]
) -> tuple[InferenceBody, list[Generation]]:
    engine = engine_of(request)
    await usage.reservation.confirm()
    body = await read_body(request, schema, media=schema is ChatBody and bool(engine.modalities))
    request.state.request_id = request.state.request_id or body.request_id
    requests = [
        dataclasses.replace(engine_request, tenant=usage.reservation.tenant)
        for engine_request in body.requests(engine.name)
    ]
    generations = await while_connected(request.receive, engine.prepare_all(requests))
    named_adapters = len(body.adapters) or int(requests[0].adapter not in (None, engine.name))
    await usage.reserve(generations, named_adapters)
    return body, generations


async def _answer(request: Request, schema: type[InferenceBody], reply_type: type[Reply]) -> Response:
    """Answers a completion or chat request. Its quotas are checked before its body is read."""
    usage = UsageRecorder(request)
    try:
        return await _generate_response(usage, request, schema, reply_type)
    except (PolyrankError, HTTPException):
        await usage.settle()
        raise


async def _generate_response(
    usage: UsageRecorder, request: Request, schema: type[InferenceBody], reply_type: type[Reply]
) -> Response:
    with ExitStack() as stack:
        stack.enter_context(closing(usage))
        usage.reservation.id = request.state.own_id = f"{reply_type.id_prefix}-{usage.reservation.id}"
        stack.enter_context(tracing.span(request.scope["path"], "http", usage.reservation.id))
        with tracing.span("read and tokenise", "http", usage.reservation.id):
            body, generations = await unless_cancelled(usage.reservation, _prepare(request, usage, schema))
        results = [generation.result for generation in generations]
        logprobs = generations[0].params.logprobs is not None
        reply = reply_type(
            body=body,
            model=body.model or engine_of(request).name,
            tokenizer=generations[0].codec,
            results=results,
            logprobs=logprobs,
            identity=usage.reservation.id,
        )
        await reply.prepare()
        if body.stream:
            events = _events(usage, reply, body.stream_options.include_usage)
            return EventStream(events, usage.reservation.headers(), stack.pop_all().close)
        await while_connected(request.receive, usage.complete())
        await usage.settle()
    whole = await asyncio.to_thread(reply.whole) if logprobs else reply.whole()
    return Response(to_json(whole), media_type="application/json", headers=usage.reservation.headers())


async def chat_completions(request: Request) -> Response:
    return await _answer(request, ChatBody, ChatReply)


async def completions(request: Request) -> Response:
    return await _answer(request, CompletionBody, CompletionReply)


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
    }
    cards = [_card(request, adapter) for adapter in (None, *(adapters[name] for name in sorted(adapters)))]
    return JSONResponse({"object": "list", "data": cards})


def model(request: Request) -> Response:
    engine = engine_of(request)
    name = request.path_params["name"]
    with suppress(NotFoundError):
        return JSONResponse(_card(request, engine.adapter(name, caller_of(request).tenant.id)))
    return JSONResponse(_card(request, None if name == engine.name else engine.adapter(name)))


ROUTES = [
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/models", models),
    Route("/v1/models/{name:path}", model),
]
