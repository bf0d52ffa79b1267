"""The one path of every inference request, whatever its protocol: quotas, the engine, the reply and the usage.

A protocol supplies the schema of its body, which makes the engine's requests, and a `Writer` for its replies.
"""

import asyncio
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing, closing
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from polyrank import tracing
from polyrank.core.frontend.pooling.outputs import Pooling
from polyrank.core.frontend.tokenizer import Tokenizer
from polyrank.core.generation import Generation
from polyrank.core.results import Choice, Result
from polyrank.errors import PolyrankError
from polyrank.lora.registration import Registration
from polyrank.server.billing import UsageRecorder
from polyrank.server.http import EventStream, engine_of, read_body, unless_cancelled, while_connected
from polyrank.server.schemas import InferenceBody, PoolingBody, Templating

Json = dict[str, Any]
BodyReader = Callable[[Request], Awaitable[InferenceBody]]


def _head(identity: str, model: str, adapters: Sequence[Registration]) -> Json:
    versions = [{"name": adapter.name, "version": adapter.version, "digest": adapter.digest} for adapter in adapters]
    return {"id": identity, "model": model, "adapters": versions}


class Writer(ABC):
    """Writes one response from a result for each prompt: either whole, or as server-sent events."""

    id_prefix: str

    def __init__(
        self,
        body: InferenceBody,
        model: str,
        tokenizer: Tokenizer,
        results: Sequence[Result],
        logprobs: bool,
        identity: str,
    ) -> None:
        self._body = body
        self._tokenizer = tokenizer
        self._results = results
        self._logprobs = logprobs
        self._head = _head(identity, model, results[0].adapters)

    async def prepare(self) -> None:  # noqa: B027
        """Does any set-up that would be too slow for the event loop."""

    @abstractmethod
    def whole(self) -> Json | str:
        """Returns the reply's JSON, or its plain text."""

    @abstractmethod
    def events(self, prompt: int, delta: Choice) -> bytes:
        """Returns the events for a delta, which may be none."""

    @abstractmethod
    def last_events(self, error: PolyrankError | None) -> bytes:
        """Returns the events that end the stream, with the error if one cut it short."""


async def _events(usage: UsageRecorder, reply: Writer) -> AsyncGenerator[bytes, None]:
    failure = None
    try:
        async with aclosing(usage.deltas()) as deltas:
            async for prompt, delta in deltas:
                if events := reply.events(prompt, delta):
                    yield events
    except PolyrankError as error:  # the status has been sent; clients raise on the error's event
        usage.refuse(error)
        failure = error
    last_events = reply.last_events(failure)
    del failure  # its traceback refers to this frame
    await usage.settle()
    yield last_events


async def _prepare(request: Request, usage: UsageRecorder, read: BodyReader) -> tuple[InferenceBody, list[Generation]]:
    engine = engine_of(request)
    await usage.reservation.confirm()
    body = await read(request)
    request.state.request_id = request.state.request_id or body.request_id
    with body.naming_own_fields():
        requests = [
            dataclasses.replace(engine_request, tenant=usage.reservation.tenant)
            for engine_request in body.requests(engine.name)
        ]
        generations = await while_connected(request.receive, engine.prepare_all(requests))
    body.check_prompts([len(generation.result.prompt_token_ids) for generation in generations])
    named_adapters = len(body.adapters) or int(requests[0].adapter not in (None, engine.name))
    await usage.reserve(generations, named_adapters)
    return body, generations


async def answer(request: Request, schema: type[InferenceBody], reply_type: type[Writer]) -> Response:
    """Answers a request to generate, whose body is JSON."""
    media = issubclass(schema, Templating) and bool(engine_of(request).modalities)
    return await answer_with(request, partial(read_body, schema=schema, media=media), reply_type)


async def answer_with(request: Request, read: BodyReader, reply_type: type[Writer]) -> Response:
    """Answers a request to generate. Its quotas are checked before its body is read."""
    usage = UsageRecorder(request)
    try:
        return await _generate_response(usage, request, read, reply_type)
    except (PolyrankError, HTTPException):
        await usage.settle()
        raise


async def _generate_response(
    usage: UsageRecorder, request: Request, read: BodyReader, reply_type: type[Writer]
) -> Response:
    with ExitStack() as stack:
        stack.enter_context(closing(usage))
        usage.reservation.id = request.state.own_id = f"{reply_type.id_prefix}-{usage.reservation.id}"
        stack.enter_context(tracing.span(request.scope["path"], "http", usage.reservation.id))
        with tracing.span("read and tokenise", "http", usage.reservation.id):
            body, generations = await unless_cancelled(usage.reservation, _prepare(request, usage, read))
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
            events = _events(usage, reply)
            return EventStream(events, usage.reservation.headers(), stack.pop_all().close)
        await while_connected(request.receive, usage.complete())
        await usage.settle()
    whole = await asyncio.to_thread(reply.whole) if logprobs or results[0].prompt_logprobs else reply.whole()
    if isinstance(whole, str):
        return Response(whole, media_type="text/plain", headers=usage.reservation.headers())
    return Response(to_json(whole), media_type="application/json", headers=usage.reservation.headers())


async def _prepare_pooling(
    request: Request, usage: UsageRecorder, schema: type[PoolingBody]
) -> tuple[PoolingBody, Pooling]:
    engine = engine_of(request)
    await usage.reservation.confirm()
    body = await read_body(request, schema)
    request.state.request_id = request.state.request_id or body.request_id
    engine_request = body.pooling_request(engine.name, usage.reservation.tenant)
    pooling = await while_connected(request.receive, engine.prepare_pooling(engine_request))
    named_adapters = len(body.adapters) or int(engine_request.adapter not in (None, engine.name))
    await usage.reserve(pooling.generations, named_adapters)
    return body, pooling


async def answer_pooling(request: Request, schema: type[PoolingBody]) -> Response:
    """Answers a request for embeddings, labels or scores. Its quotas are checked before its body is read."""
    usage = UsageRecorder(request)
    reservation = usage.reservation
    reservation.id = request.state.own_id = f"{schema.id_prefix}-{reservation.id}"
    try:
        with closing(usage), tracing.span(request.scope["path"], "http", reservation.id):
            body, pooling = await unless_cancelled(reservation, _prepare_pooling(request, usage, schema))
            await while_connected(request.receive, usage.complete())
    except (PolyrankError, HTTPException):
        await usage.settle()
        raise
    await usage.settle()
    model = body.model or engine_of(request).name

    def write() -> bytes:
        result = pooling.result()
        tokens = {
            "prompt_tokens": result.prompt_tokens,
            "total_tokens": result.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
        }
        return to_json({**_head(reservation.id, model, result.adapters), **body.reply(result), "usage": tokens})

    return Response(await asyncio.to_thread(write), media_type="application/json", headers=reservation.headers())
