"""OpenAPI entries for the routes that bypass FastAPI, with examples that run on a model now loaded."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from starlette.routing import compile_path

from ffnserve_ir.gradients import is_differentiable

from ...core.service import Service
from ...protocols.codecs import MEDIA_TYPES
from ...protocols.open_inference_envelope import Input, Output
from ...protocols.openai.bodies import EmbeddingsRequest
from ...protocols.options import CommonOptions
from ...protocols.status import OPENAI_PATH, STATUSES
from .gateway import InferenceRoute

Schema = dict[str, Any]

_VECTOR: Schema = {"type": "array", "items": {"type": "number"}}
_SEQUENCE: Schema = {"type": "array", "items": _VECTOR}
_EMBEDDINGS: Schema = {
    "type": "object",
    "required": ["embeddings"],
    "additionalProperties": False,
    "properties": {"embeddings": {"anyOf": [_VECTOR, _SEQUENCE, {"type": "array", "items": _SEQUENCE}]}},
}
TENSOR: Schema = {media.decode(): {"schema": {"type": "string", "format": "binary"}} for media in MEDIA_TYPES} | {
    "application/json": {"schema": _EMBEDDINGS}
}
_LIKE_THE_INPUT: Schema = _EMBEDDINGS["properties"]["embeddings"]
FIRING, CHOICES = (
    {"application/json": {"schema": {"type": "object", "properties": dict.fromkeys(("indices", key), _LIKE_THE_INPUT)}}}
    for key in ("values", "weights")
)
_V2_INPUT: Schema = Input.model_json_schema()
_V2_INPUT["properties"]["data"] = {"type": "array", "items": {"anyOf": [{"type": "number"}, _VECTOR, _SEQUENCE]}}
_V2_REQUEST: Schema = {
    "type": "object",
    "required": ["inputs"],
    "properties": {
        "id": {"type": "string"},
        "inputs": {"type": "array", "items": _V2_INPUT, "minItems": 1, "maxItems": 1},
        "outputs": {"type": "array", "items": Output.model_json_schema(), "maxItems": 1},
        "parameters": {
            "type": "object",
            "description": "`layer`, and the options of /v1; `timeout` is in microseconds",
        },
    },
}
_BYTES: Schema = {"application/octet-stream": TENSOR["application/octet-stream"]}
V2: Schema = {"application/json": {"schema": _V2_REQUEST}} | _BYTES
V2_REPLY: Schema = {"application/json": {"schema": {"type": "object"}}} | _BYTES
ERRORS: Schema = {
    str(status): {
        "description": ", ".join(code for code in STATUSES if STATUSES[code] == status),
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}},
    }
    for status in STATUSES.values()
}
_OPENAI_ERROR: Schema = {
    "type": "object",
    "properties": {"error": {"type": "object", "required": ["message", "type", "param", "code"]}},
}
OPENAI_OPERATION: Schema = {
    "summary": "Embed texts by OpenAI's API, and pass their vectors through a model",
    "parameters": [],
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": EmbeddingsRequest.model_json_schema()}},
    },
    "responses": {
        "200": {
            "description": "A vector for each text",
            "content": {"application/json": {"schema": {"type": "object"}}},
        },
        **{
            status: entry | {"content": {"application/json": {"schema": _OPENAI_ERROR}}}
            for status, entry in ERRORS.items()
        },
    },
}


def v1_example(_model: str, rows: list[list[int]]) -> Schema:
    return {"embeddings": rows}


def v2_example(_model: str, rows: list[list[int]]) -> Schema:
    return {"inputs": [{"name": "embeddings", "datatype": "FP32", "shape": [len(rows), len(rows[0])], "data": rows}]}


def openai_example(model: str, _rows: list[list[int]]) -> Schema:
    return {"model": model, "input": ["A text to embed"]}


def operation(summary: str, options: type[CommonOptions] | None, body: Schema, reply: Schema) -> Schema:
    parameters = []
    for name, field in options.model_json_schema()["properties"].items() if options else ():
        schema = field["anyOf"][0] if "anyOf" in field else field
        parameters.append(
            {"name": name, "in": "query", "description": field["description"], "schema": schema, "explode": False}
        )
    return {
        "summary": summary,
        "parameters": parameters,
        "requestBody": {"required": True, "content": body},
        "responses": {"200": {"description": "The result", "content": reply}, **ERRORS},
    }


def add_openapi_route(app: FastAPI, routes: Sequence[InferenceRoute], service: Service) -> None:
    """Serves /openapi.json. Anyone may read it, but its examples name a model, so they need the API key."""

    async def send_document(request: Request) -> Response:
        has_access = service.accepts(request.headers.get("authorization", "").encode("latin-1"))
        return JSONResponse(_document(app, routes, service, has_access), headers={"Cache-Control": "no-store"})

    app.add_route("/openapi.json", send_document, include_in_schema=False)


def _document(app: FastAPI, routes: Sequence[InferenceRoute], service: Service, has_access: bool) -> Schema:
    spec = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    paths: Schema = {}
    for route in routes:
        names = compile_path(route.path)[2]
        in_path = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
        entry = route.operation | {"parameters": in_path + route.operation["parameters"]}
        paths[route.path] = {"post": entry}
    spec["paths"] = paths | spec["paths"]
    examples = {route.path: route.example for route in routes}
    for path, methods in spec["paths"].items():
        values, body = _example(service, path) if has_access else ({}, [])
        for entry in methods.values():
            entry["parameters"] = [
                parameter | {"example": values[parameter["name"]]} if parameter["name"] in values else parameter
                for parameter in entry.get("parameters", [])
            ]
            if body and path in examples:
                content = entry["requestBody"]["content"]
                shown = {
                    "application/json": content["application/json"] | {"example": examples[path](values["model"], body)}
                }
                entry["requestBody"] = {"required": True, "content": shown | content | shown}  # JSON comes first.
    if service.settings.api_key:
        spec["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"key": []}]
    if not has_access:
        spec["info"]["description"] = "Press Authorize and give the API key, to get examples that run on this server."
    if service.settings.root_path:
        spec["servers"] = [{"url": service.settings.root_path}]
    return spec


def _example(service: Service, path: str) -> tuple[Schema, list[list[int]]]:
    """Path parameters and rows for the loaded model that makes the shortest example."""
    if service.state != "ready":
        return {}, []
    choices = [
        (model.manifest.min_length * layer.spec.d_in, name, layer.spec, model.manifest.min_length)
        for name, model in service.repository.models.items()
        for layer in [each for each in model.layers.values() if each.spec.mixture or "experts" not in path][:1]
        if ("{layer}" in path or model.whole)
        and ("neurons" not in path or layer.spec.d_hidden)
        and ("gradient" not in path or is_differentiable(layer.spec.graph))
        and ("spatial" not in path or model.manifest.kind == "sequence")
        and (path != OPENAI_PATH or model.manifest.kind == "position_wise")
    ]
    if not choices:
        return {}, []
    _, name, spec, length = min(choices, key=lambda choice: choice[0])
    row = [int(channel < 2) for channel in range(spec.d_in + spec.d_out if "gradient" in path else spec.d_in)]
    return {"model": name, "layer": spec.name, "version": "1", "index": 0}, [row] * length
