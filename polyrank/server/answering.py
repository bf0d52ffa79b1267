"""The one path of every inference request, whatever its protocol: quotas, the engine, the reply and the usage.

A protocol supplies the schema of its body, which makes the engine's requests, and a `Writer` for its replies.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Sequence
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
from polyrank.core.request import Request as EngineRequest
from polyrank.core.results import Choice, Result
from polyrank.errors import PolyrankError
from polyrank.lora.registration import Registration
from polyrank.server.billing import UsageRecorder
from polyrank.server.http import (
    EventStream,
    JsonReply,
    engine_of,
    has_large_body,
    read_body,
    unless_cancelled,
    while_connected,
)
from polyrank.server.schemas import InferenceBody, PoolingBody, Templating
from polyrank.server.work import in_batches, in_worker

Json = dict[str, Any]
BodyReader = Callable[[Request], Awaitable[InferenceBody]]

# A reply with up to this many tokens, or a part of a stream with that many, is written on the event loop.
_SMALL_REPLY = 4096
_LOGPROBS_COST = 128  # a token with all its alternatives, in plain tokens


def _head(identity: str, model: str, adapters: Sequence[Registration]) -> Json:
    versions = [{"name": adapter.name, "version": adapter.version, "digest": adapter.digest} for adapter in adapters]
    return {"id": identity, "model": model, "adapters": versions}


class Writer(ABC):
    """Writes one response from a result for each prompt: either whole, or as server-sent events.

    Its methods are called one at a time, on a worker thread unless what they have to write is small. The results
    may grow during a call.
    """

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

    @property
    def is_plain_text(self) -> bool:
        return False

    @property
    def shows_prompt(self) -> bool:
        """Whether the reply has something for each of the prompt's tokens."""
        return self._body.return_token_ids or bool(self._results[0].prompt_logprobs)

    def is_large(self, choices: Collection[Choice], with_start: bool) -> bool:
        """Whether these choices or deltas are too much to write on the event loop. `with_start`: one is a first."""
        if with_start and self.shows_prompt:
            return True
        tokens = sum(8 + len(choice.tokens) * (_LOGPROBS_COST if self._logprobs else 1) for choice in choices)
        return tokens > _SMALL_REPLY

    def prepare(self) -> None:  # noqa: B027
        """Does the set-up that grows with the request."""

    @abstractmethod
    def whole(self) -> Json | str:
        """Returns the reply's JSON, in which a long list may be an iterator, or its plain text."""

    @abstractmethod
    def events(self, prompt: int, delta: Choice) -> bytes:
        """Returns the events for a delta, which may be none."""

    @abstractmethod
    def last_events(self, error: PolyrankError | None) -> bytes:
        """Returns the events that end the stream, with the error if one cut it short."""


async def _events(request: Request, usage: UsageRecorder, reply: Writer) -> AsyncGenerator[bytes, None]:
    """A reply may repeat a part of the request at its start and at its end."""
    failure = None
    unstarted = set(usage.choices)
    try:
        async with aclosing(usage.deltas()) as arrivals:
            async for deltas in arrivals:
                with_start = not unstarted.isdisjoint(deltas)
                unstarted.difference_update(deltas)
                events = (reply.events(prompt, delta) for (prompt, _), delta in deltas.items())
                if reply.is_large(deltas.values(), with_start) or (with_start and has_large_body(request)):
                    async for batch in in_batches(request, events):
                        yield batch
                elif batch := b"".join(events):
                    yield batch
    except PolyrankError as error:  # the status has been sent; clients raise on the error's event
        usage.refuse(error)
        failure = error
    large = has_large_body(request) or usage.completion_tokens > _SMALL_REPLY
    last_events = await in_worker(request, reply.last_events, failure, large=large)
    del failure  # its traceback refers to this frame
    await usage.settle()
    yield last_events


async def _prepare(request: Request, usage: UsageRecorder, read: BodyReader) -> tuple[InferenceBody, list[Generation]]:
    engine = engine_of(request)
    await usage.reservation.confirm()
    body = await read(request)
    request.state.request_id = request.state.request_id or body.request_id

    def engine_requests() -> list[EngineRequest]:
        return [dataclasses.replace(unowned, tenant=usage.reservation.tenant) for unowned in body.requests(engine.name)]

    with body.naming_own_fields():
        requests = await in_worker(request, engine_requests, large=has_large_body(request))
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
        if has_large_body(request) or reply.shows_prompt:
            preparing = while_connected(request.receive, in_worker(request, reply.prepare))
            await unless_cancelled(usage.reservation, preparing)
        else:
            reply.prepare()
        if body.stream:
            events = _events(request, usage, reply)
            return EventStream(events, usage.reservation.headers(), stack.pop_all().close)
        await while_connected(request.receive, usage.complete())
        await usage.settle()
        choices = [choice for result in results for choice in result.choices]
        is_large = has_large_body(request) or reply.is_large(choices, with_start=True)
        if is_large and not reply.is_plain_text:
            return _large_reply(usage, reply.whole, stack)
    whole = reply.whole()
    if isinstance(whole, str):
        return Response(whole, media_type="text/plain", headers=usage.reservation.headers())
    return Response(to_json(whole), media_type="application/json", headers=usage.reservation.headers())


def _large_reply(usage: UsageRecorder, content: Callable[[], Any], stack: ExitStack) -> Response:
    """The usage is recorded now, but the request counts among its tenant's open ones until its reply is sent."""
    usage.record()
    return JsonReply(content, usage.reservation.headers(), stack.pop_all().close)


async def _prepare_pooling(
    request: Request, usage: UsageRecorder, schema: type[PoolingBody]
) -> tuple[PoolingBody, Pooling]:
    engine = engine_of(request)
    await usage.reservation.confirm()
    body = await read_body(request, schema)
    request.state.request_id = request.state.request_id or body.request_id
    tenant = usage.reservation.tenant
    engine_request = await in_worker(request, body.pooling_request, engine.name, tenant, large=has_large_body(request))
    pooling = await while_connected(request.receive, engine.prepare_pooling(engine_request))
    named_adapters = len(body.adapters) or int(engine_request.adapter not in (None, engine.name))
    await usage.reserve(pooling.generations, named_adapters)
    return body, pooling


async def answer_pooling(request: Request, schema: type[PoolingBody]) -> Response:
    """Answers a request for embeddings, labels or scores. Its quotas are checked before its body is read."""
    usage = UsageRecorder(request)
    reservation = usage.reservation
    reservation.id = request.state.own_id = f"{schema.id_prefix}-{reservation.id}"

    def content() -> Json:
        result = pooling.result()
        tokens = {
            "prompt_tokens": result.prompt_tokens,
            "total_tokens": result.prompt_tokens,
            "prompt_tokens_details": {"cached_tokens": result.cached_tokens},
        }
        model = body.model or engine_of(request).name
        return {**_head(reservation.id, model, result.adapters), **body.reply(result), "usage": tokens}

    try:
        with ExitStack() as stack:
            stack.enter_context(closing(usage))
            stack.enter_context(tracing.span(request.scope["path"], "http", reservation.id))
            body, pooling = await unless_cancelled(reservation, _prepare_pooling(request, usage, schema))
            await while_connected(request.receive, usage.complete())
            await usage.settle()
            return _large_reply(usage, content, stack)
    except (PolyrankError, HTTPException):
        await usage.settle()
        raise
