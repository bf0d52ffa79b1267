"""The OpenAPI document, made from the routes and from the models that read their bodies and queries."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.routing import Route

from polyrank import __version__
from polyrank.lora.registration import Split
from polyrank.server import schemas
from polyrank.server.routes import adapters, generate, pooling, tenants, training, usage_parameters
from polyrank.server.routes.anthropic.bodies import CountTokensBody, MessagesBody
from polyrank.server.routes.responses.bodies import ResponsesBody
from polyrank.server.routes.transcriptions import TranscriptionBody
from polyrank.tenants.settings import TenantSettings

_BODIES: dict[str, type[BaseModel]] = {
    "POST /v1/chat/completions": schemas.ChatBody,
    "POST /v1/completions": schemas.CompletionBody,
    "POST /v1/responses": ResponsesBody,
    "POST /v1/messages": MessagesBody,
    "POST /v1/messages/count_tokens": CountTokensBody,
    **{f"POST {path}": body for path, body in pooling.BODIES.items()},
    "POST /v1/audio/transcriptions": TranscriptionBody,
    "POST /inference/v1/generate": generate.GenerateBody,
    "POST /tokenize": schemas.TokenizeBody,
    "POST /detokenize": schemas.DetokenizeBody,
    "PUT /admin/adapters/{name}": adapters.PutBody,
    "PUT /v1/adapters/{name}": adapters.Place,
    "PATCH /admin/adapters/{name}": adapters.PatchBody,
    "PATCH /v1/adapters/{name}": adapters.KeptBody,
    **{f"PUT {prefix}/adapters/{{name}}/traffic": Split for prefix in ("/admin", "/v1")},
    **{f"POST {prefix}/adapters/{{name}}/promote": adapters.PromoteBody for prefix in ("/admin", "/v1")},
    **{f"POST {prefix}/adapters/{{name}}/rollback": adapters.RollbackBody for prefix in ("/admin", "/v1")},
    **{f"POST {prefix}/load_lora_adapter": adapters.LoadBody for prefix in ("", "/v1")},
    **{f"POST {prefix}/unload_lora_adapter": adapters.UnloadBody for prefix in ("", "/v1")},
    "PUT /admin/tenants/{id}": TenantSettings,
    "POST /admin/tenants/{id}/keys": tenants.KeyBody,
    "PATCH /admin/tenants/{id}/keys/{key}": tenants.LabelBody,
}
_QUERIES: dict[str, type[BaseModel]] = {
    "/admin/adapters": adapters.OwnerPage,
    "/admin/adapters/{name}": adapters.Owner,
    **{
        f"/admin/adapters/{{name}}/{action}": adapters.Owner
        for action in ("download", "traffic", "promote", "rollback")
    },
    **training.QUERIES,
    "/admin/audit": usage_parameters.AuditQuery,
    "/v1/adapters": adapters.AdapterPage,
    "/admin/tenants": schemas.Page,
    **dict.fromkeys(("/admin/usage", "/v1/usage"), usage_parameters.TotalsQuery),
    **dict.fromkeys(("/admin/usage/requests", "/v1/usage/requests"), usage_parameters.RecordsQuery),
}

_ERROR: dict[str, Any] = {"message": {"type": "string"}, "type": {"type": "string"}, "code": {"type": "string"}}
_ERROR_BODY = {"properties": {"error": {"properties": _ERROR | {"param": {"type": ["string", "null"]}}}}}
_FAILURE = {"description": "An error that names its cause", "content": {"application/json": {"schema": _ERROR_BODY}}}


def document(routes: Iterable[Route]) -> dict[str, Any]:
    models = [(model, "validation") for model in dict.fromkeys(_BODIES.values())]
    references, components = models_json_schema(models, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        if not route.include_in_schema:
            continue
        path = route.path_format
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", path)
        ]
        query = _QUERIES[path].model_json_schema()["properties"] if path in _QUERIES else {}
        parameters += [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()]
        for method in sorted((route.methods or set()) - {"HEAD"}):
            operation: dict[str, Any] = {
                "parameters": parameters,
                "responses": {"2XX": {"description": "Success"}, "default": _FAILURE},
            }
            if body := _BODIES.get(f"{method} {path}"):
                operation["requestBody"] = {"content": {"application/json": {"schema": references[body, "validation"]}}}
            paths.setdefault(path, {})[method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Polyrank", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": components["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}],
    }
