"""vLLM's `/tokenize` and `/detokenize` routes, which use the chosen adapter's tokenizer and chat template."""

from contextlib import ExitStack, closing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from polyrank.cancellation import checked
from polyrank.core.request import Request as EngineRequest
from polyrank.errors import RequestError
from polyrank.server.http import JsonReply, caller_of, engine_of, has_large_body, quotas_of, read_body, while_connected
from polyrank.server.schemas import DetokenizeBody, TokenizeBody
from polyrank.server.work import in_worker


async def tokenize(request: Request) -> Response:
    engine = engine_of(request)
    tenant = caller_of(request).tenant

    def engine_request() -> EngineRequest:
        fields = body.conversation(body.messages or [])
        if body.messages is None:
            fields["messages"] = None
        return body.request(engine.name, prompt=body.prompt, tenant=tenant.id, **fields)

    def answer() -> dict[str, Any]:
        spellings = list(map(tokenizer.spelling, checked(tokens))) if body.return_token_strs else None
        return {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens, "token_strs": spellings}

    with ExitStack() as stack:
        stack.enter_context(closing(quotas_of(request).admit(tenant)))
        body = await read_body(request, TokenizeBody, media=bool(engine.modalities))
        prompt = await in_worker(request, engine_request, large=has_large_body(request))
        tokens, tokenizer = await while_connected(request.receive, engine.tokenize(prompt))
        return JsonReply(answer, on_end=stack.pop_all().close)


async def detokenize(request: Request) -> Response:
    engine = engine_of(request)
    tenant = caller_of(request).tenant

    def answer() -> dict[str, Any]:
        for token in checked(set(checked(body.tokens))):
            if not 0 <= token < 1 << 31 or tokenizer.spelling(token) is None:
                raise RequestError(f"The tokenizer has no token {token}", "tokens")
        return {"prompt": tokenizer.decode(body.tokens)}

    with ExitStack() as stack:
        stack.enter_context(closing(quotas_of(request).admit(tenant)))
        body = await read_body(request, DetokenizeBody)
        no_prompt = body.request(engine.name, prompt=[], tenant=tenant.id)
        _, tokenizer = await while_connected(request.receive, engine.tokenize(no_prompt))
        return JsonReply(answer, on_end=stack.pop_all().close)


ROUTES = [Route("/tokenize", tokenize, methods=["POST"]), Route("/detokenize", detokenize, methods=["POST"])]
