"""The routes that OpenAI's clients call."""

import asyncio
import dataclasses
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing, closing, suppress

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank import tracing
from polyrank.core.generation import Generation
from polyrank.core.results import Delta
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


async def _interleave(
    generations: Sequence[Generation], bill: UsageRecorder
) -> AsyncGenerator[tuple[int, Delta], None]:
    """Each prompt's number with its deltas, as they come."""
    arrivals: asyncio.Queue[tuple[int, Delta] | Exception | None] = asyncio.Queue()

    async def forward(prompt: int) -> None:
        try:
            async with aclosing(generations[prompt].stream()) as deltas:
                async for delta in deltas:
                    bill.note(prompt, delta)
                    arrivals.put_nowait((prompt, delta))
            arrivals.put_nowait(None)
        except Exception as error:
            stop(error)

    def stop(error: Exception) -> None:
        """At once, even if the client has stopped reading."""
        bill.error = error
        for task in tasks:
            task.cancel()
        arrivals.put_nowait(error)

    tasks = [asyncio.create_task(forward(prompt)) for prompt in range(len(generations))]
    bill.ticket.on_cancel = stop
    if bill.ticket.error:
        stop(bill.ticket.error)
    try:
        for _ in tasks:
            while arrival := await arrivals.get():
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()


async def _events(
    generations: Sequence[Generation], bill: UsageRecorder, reply: Reply, usage: bool
) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(_interleave(generations, bill)) as deltas:
            async for prompt, delta in deltas:
                yield to_json(reply.chunk(prompt, delta))
        if usage:
            yield to_json(reply.usage_chunk())
    except PolyrankError as error:  # the status has been sent; clients raise on this event
        bill.refuse(error)
        yield to_json(describe_error(error)[1])
    await bill.settle()
    yield b"[DONE]"


async def _prepare(
    request: Request, bill: UsageRecorder, schema: type[InferenceBody]
) -> tuple[InferenceBody, list[Generation]]:
    engine = engine_of(request)
    await bill.ticket.confirm()
    body = await read_body(request, schema, media=schema is ChatBody and bool(engine.modalities))
    request.state.request_id = request.state.request_id or body.request_id
    requests = [dataclasses.replace(each, tenant=bill.ticket.tenant) for each in body.requests(engine.name)]
    generations = await while_connected(request.receive, engine.prepare_all(requests))
    await bill.reserve(generations, len(body.adapters) or int(requests[0].adapter not in (None, engine.name)))
    return body, generations


async def _drain(generations: Sequence[Generation], bill: UsageRecorder) -> None:
    async with aclosing(_interleave(generations, bill)) as deltas:
        async for _ in deltas:
            pass


async def _answer(request: Request, schema: type[InferenceBody], kind: type[Reply]) -> Response:
    """The quotas come before the body is read."""
    bill = UsageRecorder(request)
    try:
        return await _answer_under(bill, request, schema, kind)
    except (PolyrankError, HTTPException):
        await bill.settle()
        raise


async def _answer_under(
    bill: UsageRecorder, request: Request, schema: type[InferenceBody], kind: type[Reply]
) -> Response:
    with ExitStack() as stack:
        stack.enter_context(closing(bill))
        bill.ticket.id = request.state.own_id = f"{kind.id_prefix}-{bill.ticket.id}"
        stack.enter_context(tracing.span(request.scope["path"], "http", bill.ticket.id))
        with tracing.span("read and tokenise", "http", bill.ticket.id):
            body, generations = await unless_cancelled(bill.ticket, _prepare(request, bill, schema))
        results, logprobs = [each.result for each in generations], generations[0].params.logprobs is not None
        reply = kind(
            body, body.model or engine_of(request).name, generations[0].codec, results, logprobs, bill.ticket.id
        )
        await reply.prepare()
        if body.stream:
            events = _events(generations, bill, reply, body.stream_options.include_usage)
            return EventStream(events, bill.ticket.headers(), stack.pop_all().close)
        await while_connected(request.receive, _drain(generations, bill))
        await bill.settle()
    whole = await asyncio.to_thread(reply.whole) if logprobs else reply.whole()
    return Response(to_json(whole), media_type="application/json", headers=bill.ticket.headers())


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
    """A tenant's own adapter hides the operator's of the same name."""
    engine = engine_of(request)
    adapters = {
        each.name: each for owner in (None, caller_of(request).tenant.id) for each in engine.adapters(tenant=owner)
    }
    cards = [_card(request, adapter) for adapter in (None, *(adapters[name] for name in sorted(adapters)))]
    return JSONResponse({"object": "list", "data": cards})


def model(request: Request) -> Response:
    engine, name = engine_of(request), request.path_params["name"]
    with suppress(NotFoundError):
        return JSONResponse(_card(request, engine.adapter(name, caller_of(request).tenant.id)))
    return JSONResponse(_card(request, None if name == engine.name else engine.adapter(name)))


ROUTES = [
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/models", models),
    Route("/v1/models/{name:path}", model),
]
