"""The routes that manage adapters: the operator's, a tenant's, vLLM's and SGLang's."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from polyrank.errors import NotFoundError, RequestError, validating_request
from polyrank.lora.peft.sources import ExpertLayout
from polyrank.lora.registration import MAX_NAME, Registration, Split
from polyrank.server import audit
from polyrank.server.fields import Strict
from polyrank.server.http import (
    caller_of,
    describe_error,
    engine_of,
    is_admin_route,
    is_upload,
    quotas_of,
    read_body,
    read_query,
)
from polyrank.server.routes.downloads import Download
from polyrank.server.routes.transfers import run_transfer
from polyrank.server.routes.uploads import read_upload
from polyrank.server.schemas import Page
from polyrank.server.work import in_thread

Action = Callable[[Request], Awaitable[str]]
Endpoint = Callable[[Request], Awaitable[Response]]


class Owner(Strict):
    tenant: str | None = None


class AdapterPage(Page):
    search: str = Field("", max_length=MAX_NAME, pattern=r"^[^\x00-\x1f]*$", description="a part of the name")


class OwnerPage(Owner, AdapterPage):
    pass


class Reading(Strict):
    """Options that whoever registers an adapter may set."""

    expert_layout: ExpertLayout | None = None


class OwnOptions(Reading):
    """A tenant's options."""

    staged: bool = False


class Options(Owner, OwnOptions):
    """The operator's options."""

    modality: str | None = None
    pinned: bool | None = None


class Place(OwnOptions):
    source: str = Field(min_length=1, max_length=4096)
    revision: str | None = None
    subfolder: str | None = None


class PutBody(Place, Options):
    pass


class KeptBody(Strict):
    """What a tenant may change."""

    kept: bool | None = None
    suspended: bool | None = None


class PatchBody(KeptBody):
    pinned: bool | None = None


class RollbackBody(Strict):
    version: int | None = None


class PromoteBody(Strict):
    version: int


class TrafficOrPlace(BaseModel):
    """Any object, to tell a split from the registration of a name that ends in `/traffic`."""

    model_config = ConfigDict(extra="allow")


class UnloadBody(Strict):
    lora_name: str


class LoadBody(UnloadBody, Reading):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # vLLM must be told; here the keys and shapes say it
    pinned: bool | None = None


def _owner(request: Request) -> str | None:
    if is_admin_route(request):
        return read_query(request, Owner).tenant
    read_query(request, Strict)
    return caller_of(request).tenant.id


def _record(request: Request, registration: Registration, status: int = 200, **changes: object) -> Response:
    shown = {name: getattr(registration, name) for name in ("name", "version", "digest")}
    audit.note(request, registration.tenant, **shown, **changes)
    return JSONResponse(vars(registration), status)


def _described(request: Request, registrations: list[Registration]) -> list[dict[str, Any]]:
    tiers = engine_of(request).adapter_tiers(registrations)
    return [vars(registration) | {"tier": tier} for registration, tier in zip(registrations, tiers, strict=True)]


def list_adapters(request: Request) -> Response:
    page = read_query(request, OwnerPage if is_admin_route(request) else AdapterPage)
    owner = page.tenant if isinstance(page, OwnerPage) else caller_of(request).tenant.id
    found = engine_of(request).adapters(page.after, page.limit + 1, owner, search=page.search)
    data = _described(request, found[: page.limit])
    return JSONResponse({"data": data, "has_more": len(found) > page.limit})


async def _put(request: Request, name: str, owner: str | None, body: BaseModel | None) -> Registration:
    engine = engine_of(request)
    admin = is_admin_route(request)

    async def add(fields: dict[str, Any], *files: Any) -> Registration:
        if owner and fields.get("tenant") not in (None, owner):
            raise RequestError("The query and the body name different tenants", "tenant")
        fields["tenant"] = owner or fields.get("tenant")
        return await in_thread(request, engine.add_adapter, name, *files, **fields, public=not admin)

    if not is_upload(request):
        return await add(dict(body or await read_body(request, PutBody if admin else Place)))
    await in_thread(request, engine.check_adapter_name, name, owner)
    async with read_upload(request, engine.largest_upload) as (files, fields):
        with validating_request():
            options = (Options if admin else OwnOptions).model_validate(fields)
        return await add(dict(options), files)


async def _register(request: Request, name: str, body: BaseModel | None = None) -> Response:
    registration = await run_transfer(request, partial(_put, request, name, _owner(request), body))
    staged = {"staged": True} if registration.status == "staged" else {}
    return _record(request, registration, 201 if registration.version == 1 else 200, **staged)


async def _update(request: Request, selector: str) -> Response:
    owner = _owner(request)
    admin = is_admin_route(request)
    body = await read_body(request, PatchBody if admin else KeptBody)
    changes = body.model_dump(exclude_none=True)
    update = engine_of(request).update_adapter
    registration = await in_thread(request, update, selector, tenant=owner, by_tenant=not admin, **changes)
    if registration.suspended:
        suspended = registration.name if registration.name_suspended else registration.selector
        for reservation in quotas_of(request):
            reservation.suspend_adapters([(owner, suspended)])
    return _record(request, registration, **changes)


def _show(request: Request, selector: str) -> Response:
    engine = engine_of(request)
    owner = _owner(request)
    shown = _described(request, [engine.adapter(selector, owner)])[0]
    shown["versions"] = [vars(version) for version in engine.adapter_versions(selector, owner)]
    shown["rollback_target"] = engine.rollback_target(selector, owner)
    return JSONResponse(shown)


async def one_adapter(request: Request) -> Response:
    name = request.path_params["name"]
    if request.method == "PUT":
        return await _register(request, name)
    if request.method == "DELETE":
        return _record(request, await in_thread(request, engine_of(request).remove_adapter, name, _owner(request)))
    if request.method == "PATCH":
        return await _update(request, name)
    return await in_thread(request, _show, request, name)


async def split(request: Request) -> Response:
    """Sets a split. A name may end in `/traffic`, so an upload or a body with a `source` registers that name."""
    name = request.path_params["name"]
    if is_upload(request):
        return await _register(request, f"{name}/traffic")
    fields = dict(await read_body(request, TrafficOrPlace))
    place = PutBody if is_admin_route(request) else Place
    with validating_request():
        body = (place if "source" in fields else Split).model_validate(fields)
    if not isinstance(body, Split):
        return await _register(request, f"{name}/traffic", body)
    registration = await in_thread(request, engine_of(request).split_adapter, name, body.weights, _owner(request))
    return _record(request, registration, traffic=registration.traffic)


def download(request: Request) -> Response:
    """Sends an adapter's files. If an adapter's own name ends in `/download`, the path shows that adapter instead."""
    selector = request.path_params["name"]
    if "@" not in selector:
        with suppress(NotFoundError):
            return _show(request, f"{selector}/download")
    return Download(request, selector, _owner(request))


async def promote(request: Request) -> Response:
    body = await read_body(request, PromoteBody)
    name = request.path_params["name"]
    registration = await in_thread(request, engine_of(request).promote_adapter, name, body.version, _owner(request))
    return _record(request, registration)


async def roll_back(request: Request) -> Response:
    body = await read_body(request, RollbackBody)
    name = request.path_params["name"]
    registration = await in_thread(request, engine_of(request).roll_back_adapter, name, body.version, _owner(request))
    return _record(request, registration)


async def _load(request: Request) -> str:
    body = await read_body(request, LoadBody)
    add = engine_of(request).add_adapter
    audit.note(request, None, name=body.lora_name[:MAX_NAME])
    options = body.model_dump(include={"pinned", "expert_layout"})
    await in_thread(request, add, body.lora_name, body.lora_path, replace=body.load_inplace, **options)
    return f"Success: LoRA adapter '{body.lora_name}' added successfully."


async def _unload(request: Request) -> str:
    body = await read_body(request, UnloadBody)
    audit.note(request, None, name=body.lora_name[:MAX_NAME])
    await in_thread(request, engine_of(request).remove_adapter, body.lora_name)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."


def _as_vllm(action: Action) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return PlainTextResponse(await action(request), headers={"x-content-type-options": "nosniff"})

    return endpoint


def _as_sglang(action: Action) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        status = 200
        message = ""
        try:
            await action(request)
        except RequestError as error:
            status = describe_error(error)[0]
            message = str(error)
        loaded = {adapter.name: adapter.source for adapter in await in_thread(request, engine_of(request).adapters)}
        return JSONResponse({"success": not message, "error_message": message, "loaded_adapters": loaded}, status)

    return endpoint


ROUTES = [
    *(
        route
        for prefix in ("/admin/adapters", "/v1/adapters")
        for route in (
            Route(prefix, list_adapters),
            Route(prefix + "/{name:path}/download", download),
            Route(prefix + "/{name:path}/traffic", split, methods=["PUT"]),
            Route(prefix + "/{name:path}/promote", promote, methods=["POST"]),
            Route(prefix + "/{name:path}/rollback", roll_back, methods=["POST"]),
            Route(prefix + "/{name:path}", one_adapter, methods=["GET", "PUT", "PATCH", "DELETE"]),
        )
    ),
    Route("/v1/load_lora_adapter", _as_vllm(_load), methods=["POST"]),
    Route("/v1/unload_lora_adapter", _as_vllm(_unload), methods=["POST"]),
    Route("/load_lora_adapter", _as_sglang(_load), methods=["POST"]),
    Route("/unload_lora_adapter", _as_sglang(_unload), methods=["POST"]),
]
