"""The routes that load and unload adapters: ours, vLLM's and SGLang's."""

from collections.abc import Awaitable, Callable

from pydantic import Field
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from polyrank.errors import RequestError, validating_request
from polyrank.lora.registration import Registration
from polyrank.server.http import describe_error, engine_of, is_upload, read_body
from polyrank.server.schemas import Strict
from polyrank.server.uploads import read_upload

Action = Callable[[Request], Awaitable[str]]
Endpoint = Callable[[Request], Awaitable[Response]]


class Options(Strict):
    modality: str | None = None
    pinned: bool | None = None


class PutBody(Options):
    source: str = Field(min_length=1, max_length=4096)
    revision: str | None = None
    subfolder: str | None = None


class PatchBody(Strict):
    pinned: bool | None = None
    kept: bool | None = None


class RollbackBody(Strict):
    version: int | None = None


class Page(Strict):
    limit: int = Field(1000, ge=1, le=10000)
    after: str = ""


class UnloadBody(Strict):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
    pinned: bool | None = None


def list_adapters(request: Request) -> Response:
    with validating_request():
        page = Page.model_validate(dict(request.query_params))
    found = engine_of(request).adapters(page.after, page.limit + 1)
    return JSONResponse({"data": [vars(each) for each in found[: page.limit]], "has_more": len(found) > page.limit})


async def _put(request: Request, name: str) -> Registration:
    engine = engine_of(request)
    if not is_upload(request):
        body = await read_body(request, PutBody)
        return await run_in_threadpool(engine.add_adapter, name, **dict(body))
    async with read_upload(request, engine.largest_adapter) as (files, fields):
        with validating_request():
            options = Options.model_validate(fields)
        return await run_in_threadpool(engine.add_adapter, name, files, **dict(options))


async def one_adapter(request: Request) -> Response:
    engine, name = engine_of(request), request.path_params["name"]
    if request.method == "PUT":
        registration = await _put(request, name)
        return JSONResponse(vars(registration), 201 if registration.version == 1 else 200)
    if request.method == "DELETE":
        return JSONResponse(vars(await run_in_threadpool(engine.remove_adapter, name)))
    if request.method == "PATCH":
        body = await read_body(request, PatchBody)
        return JSONResponse(vars(await run_in_threadpool(engine.update_adapter, name, body.pinned, body.kept)))
    registration, versions = await run_in_threadpool(lambda: (engine.adapter(name), engine.adapter_versions(name)))
    return JSONResponse(vars(registration) | {"versions": [vars(each) for each in versions]})


async def roll_back(request: Request) -> Response:
    body, name = await read_body(request, RollbackBody), request.path_params["name"]
    return JSONResponse(vars(await run_in_threadpool(engine_of(request).roll_back_adapter, name, body.version)))


async def _load(request: Request) -> str:
    body, add = await read_body(request, LoadBody), engine_of(request).add_adapter
    await run_in_threadpool(add, body.lora_name, body.lora_path, replace=body.load_inplace, pinned=body.pinned)
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


async def _unload(request: Request) -> str:
    body = await read_body(request, UnloadBody)
    await run_in_threadpool(engine_of(request).remove_adapter, body.lora_name)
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
        loaded = {each.name: each.source for each in await run_in_threadpool(engine_of(request).adapters)}
        return JSONResponse({"success": not message, "error_message": message, "loaded_adapters": loaded}, status)

    return endpoint


ROUTES = [
    Route("/admin/adapters", list_adapters),
    Route("/admin/adapters/{name:path}/rollback", roll_back, methods=["POST"]),
    Route("/admin/adapters/{name:path}", one_adapter, methods=["GET", "PUT", "PATCH", "DELETE"]),
    Route("/v1/load_lora_adapter", _as_vllm(_load), methods=["POST"]),
    Route("/v1/unload_lora_adapter", _as_vllm(_unload), methods=["POST"]),
    Route("/load_lora_adapter", _as_sglang(_load), methods=["POST"]),
    Route("/unload_lora_adapter", _as_sglang(_unload), methods=["POST"]),
]
