"""`polyrank bench relay`: lets a client that names one model for a whole run, such as guidellm, send `arrivals`."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

from aiohttp import ClientSession, web
from tokenizers import Tokenizer

from polyrank.bench.serving import client
from polyrank.bench.serving.workloads import Arrival, as_text

_UPSTREAM = web.AppKey("upstream", ClientSession)


def write_requests(file: Path, arrivals: Sequence[Arrival], tokenizer: Tokenizer) -> dict[str, str]:
    """Writes each request's prompt and length as a line of JSON. Returns the adapter for each prompt."""
    adapters = {}
    with file.open("w") as lines:
        for arrival in arrivals:
            prompt = as_text(arrival.prompt, tokenizer)
            adapters[prompt] = arrival.adapter
            print(json.dumps({"prompt": prompt, "output_tokens_count": arrival.tokens}), file=lines)
    return adapters


def relay(url: str, api_key: str | None, adapters: Mapping[str, str]) -> web.Application:
    """Returns a server that passes completions on to `url`. It changes only `model`, to the prompt's adapter."""

    async def connection(app: web.Application) -> AsyncIterator[None]:
        async with client.connected(url, api_key) as app[_UPSTREAM]:
            yield

    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        if body.get("prompt") not in adapters:
            raise web.HTTPBadRequest(text="This prompt is not in the file that the relay wrote")
        body["model"] = adapters[body["prompt"]]
        async with request.app[_UPSTREAM].post("v1/completions", json=body) as answer:
            response = web.StreamResponse(status=answer.status, headers={"content-type": answer.content_type})
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        return response

    app = web.Application()
    app.cleanup_ctx.append(connection)
    app.add_routes([web.get("/health", health), web.post("/v1/completions", complete)])
    return app
