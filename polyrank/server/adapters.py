"""The routes that load and unload adapters: ours, vLLM's and SGLang's."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Literal

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from polyrank.errors import RequestError, validating_request
from polyrank.server.http import describe_error, engine_of, read_body
from polyrank.server.schemas import Strict

Action = Callable[[Request], Awaitable[str]]
Endpoint = Callable[[Request], Awaitable[Response]]


class PutBody(Strict):
    source: str = Field(min_length=1)
    revision: str | None = None
    modality: str | None = None
    pinned: Literal[False] = False


class Page(Strict):
    limit: int = Field(1000, ge=1, le=10000)
    after: str = ""


class UnloadBody(Strict):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1)
    load_inplace: bool = False
    pinned: Literal[False] = False


async def list_adapters(request: Request) -> Response:
    with validating_request():
        page = Page.model_validate(dict(request.query_params))
    rest = [each for each in engine_of(request).adapters() if each.name > page.after]
    data = [dataclasses.asdict(each) for each in rest[: page.limit]]
    return JSONResponse({"data": data, "has_more": len(rest) > page.limit})


async def one_adapter(request: Request) -> Response:
    engine, name, status = engine_of(request), request.path_params["name"], 200
    if request.method == "PUT":
        body = await read_body(request, PutBody)
        registration = await run_in_threadpool(
            engine.add_adapter, name, body.source, body.revision, modality=body.modality
        )
        status = 201 if registration.version == 1 else 200
    elif request.method == "DELETE":
        registration = engine.remove_adapter(name)
    else:
        registration = engine.adapter(name)
    return JSONResponse(dataclasses.asdict(registration), status)


async def _load(request: Request) -> str:
    body = await read_body(request, LoadBody)
    await run_in_threadpool(engine_of(request).add_adapter, body.lora_name, body.lora_path, replace=body.load_inplace)
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


async def _unload(request: Request) -> str:
    body = await read_body(request, UnloadBody)
    engine_of(request).remove_adapter(body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


def _as_vllm(action: Action) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return PlainTextResponse(await action(request), headers={"x-content-type-options": "nosniff"})

    return endpoint


def _as_sglang(action: Action) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        status, message = 200, ""
        try:
            await action(request)
        except RequestError as error:
            status, message = describe_error(error)[0], str(error)
        loaded = {each.name: each.source for each in engine_of(request).adapters()}
        return JSONResponse({"success": not message, "error_message": message, "loaded_adapters": loaded}, status)

    return endpoint


ROUTES = [
    Route("/admin/adapters", list_adapters),
    Route("/admin/adapters/{name:path}", one_adapter, methods=["GET", "PUT", "DELETE"]),
    Route("/v1/load_lora_adapter", _as_vllm(_load), methods=["POST"]),
    Route("/v1/unload_lora_adapter", _as_vllm(_unload), methods=["POST"]),
    Route("/load_lora_adapter", _as_sglang(_load), methods=["POST"]),
    Route("/unload_lora_adapter", _as_sglang(_unload), methods=["POST"]),
]
