"""The routes that OpenAI's clients call."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from polyrank.core.engine import Engine
from polyrank.core.generation import Generation
from polyrank.core.results import Delta
from polyrank.errors import PolyrankError
from polyrank.lora.registration import Registration
from polyrank.server.http import EventStream, describe_error, engine_of, read_body, while_connected
from polyrank.server.replies import ChatReply, CompletionReply, Json, Reply
from polyrank.server.schemas import ChatBody, CompletionBody, InferenceBody


async def _interleave(generations: Sequence[Generation]) -> AsyncGenerator[tuple[int, Delta], None]:
    """Each prompt's number with its deltas, as they come."""
    arrivals: asyncio.Queue[tuple[int, Delta] | Exception | None] = asyncio.Queue()

    async def forward(prompt: int) -> None:
        try:
            async with aclosing(generations[prompt].stream()) as deltas:
                async for delta in deltas:
                    arrivals.put_nowait((prompt, delta))
            arrivals.put_nowait(None)
        except Exception as error:
            arrivals.put_nowait(error)

    tasks = [asyncio.create_task(forward(prompt)) for prompt in range(len(generations))]
    try:
        for _ in tasks:
            while arrival := await arrivals.get():
                if isinstance(arrival, Exception):
                    raise arrival
                yield arrival
    finally:
        for task in tasks:
            task.cancel()


async def _events(generations: Sequence[Generation], reply: Reply, usage: bool) -> AsyncGenerator[bytes, None]:
    try:
        async with aclosing(_interleave(generations)) as deltas:
            async for prompt, delta in deltas:
                yield to_json(reply.chunk(prompt, delta))
        if usage:
            yield to_json(reply.usage_chunk())
    except PolyrankError as error:  # the status has been sent; clients raise on this event
        yield to_json(describe_error(error)[1])
    yield b"[DONE]"


async def _answer(engine: Engine, body: InferenceBody, kind: type[Reply]) -> Response:
    generations = await engine.prepare_all(body.requests(engine.name))
    results, logprobs = [each.result for each in generations], generations[0].params.logprobs is not None
    reply = kind(body, body.model or engine.name, generations[0].codec, results, logprobs)
    if body.stream:
        return EventStream(_events(generations, reply, body.stream_options.include_usage))
    async with aclosing(_interleave(generations)) as deltas:
        async for _ in deltas:
            pass
    whole = await asyncio.to_thread(reply.whole) if logprobs else reply.whole()
    return Response(to_json(whole), media_type="application/json")


async def chat_completions(request: Request) -> Response:
    body = await read_body(request, ChatBody, media=bool(engine_of(request).modalities))
    return await while_connected(request.receive, _answer(engine_of(request), body, ChatReply))


async def completions(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    return await while_connected(request.receive, _answer(engine_of(request), body, CompletionReply))


def _card(request: Request, adapter: Registration | None) -> Json:
    engine = engine_of(request)
    return {
        "id": adapter.name if adapter else engine.name,
        "object": "model",
        "created": adapter.created if adapter else request.app.state.started,
        "owned_by": "polyrank",
        "parent": engine.name if adapter else None,
        "max_model_len": engine.max_model_len,
    }


def models(request: Request) -> Response:
    cards = [_card(request, adapter) for adapter in (None, *engine_of(request).adapters())]
    return JSONResponse({"object": "list", "data": cards})


def model(request: Request) -> Response:
    engine, name = engine_of(request), request.path_params["name"]
    return JSONResponse(_card(request, None if name == engine.name else engine.adapter(name)))


ROUTES = [
    Route("/v1/chat/completions", chat_completions, methods=["POST"]),
    Route("/v1/completions", completions, methods=["POST"]),
    Route("/v1/models", models),
    Route("/v1/models/{name:path}", model),
]
