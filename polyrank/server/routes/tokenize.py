"""vLLM's `/tokenize` and `/detokenize` routes, which use the chosen adapter's tokenizer and chat template."""

import asyncio
from contextlib import closing

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from polyrank.errors import RequestError
from polyrank.server.http import caller_of, engine_of, quotas_of, read_body, while_connected
from polyrank.server.schemas import DetokenizeBody, TokenizeBody


async def tokenize(request: Request) -> Response:
    engine = engine_of(request)
    tenant = caller_of(request).tenant
    with closing(quotas_of(request).admit(tenant)):
        body = await read_body(request, TokenizeBody, media=bool(engine.modalities))
        fields = body.conversation(body.messages or [])
        if body.messages is None:
            fields["messages"] = None
        engine_request = body.request(engine.name, prompt=body.prompt, tenant=tenant.id, **fields)
        tokens, tokenizer = await while_connected(request.receive, engine.tokenize(engine_request))
        spellings = await asyncio.to_thread(list, map(tokenizer.spelling, tokens)) if body.return_token_strs else None
    answer = {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens, "token_strs": spellings}
    return Response(to_json(answer), media_type="application/json")


async def detokenize(request: Request) -> Response:
    engine = engine_of(request)
    tenant = caller_of(request).tenant
    with closing(quotas_of(request).admit(tenant)):
        body = await read_body(request, DetokenizeBody)
        _, tokenizer = await engine.tokenize(body.request(engine.name, prompt=[], tenant=tenant.id))

        def decode() -> str:
            for token in set(body.tokens):
                if tokenizer.spelling(token) is None:
                    raise RequestError(f"The tokenizer has no token {token}", "tokens")
            return tokenizer.decode(body.tokens)

        return Response(to_json({"prompt": await asyncio.to_thread(decode)}), media_type="application/json")


ROUTES = [Route("/tokenize", tokenize, methods=["POST"]), Route("/detokenize", detokenize, methods=["POST"])]
