"""The routes."""

import asyncio
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ffnserve_ir.errors import quoted

from ...core.service import Service
from ...errors import RequestError
from ...protocols import native, open_inference
from ...protocols.descriptions import Error, ModelInfo, ModelList, Neuron
from ...protocols.messages import header_pairs
from ...protocols.openai.embeddings import Embed, EmbeddingsCall
from ...protocols.options import CommonOptions, ExpertOptions, GradientOptions, NeuronOptions, Options
from ...protocols.status import OPENAI_PATH, error_reply
from . import monitoring, neurons, pages, v2_metadata
from .asgi import as_responder
from .dependencies import NO_OPTIONS, Current
from .gateway import CallMaker, Gateway, InferenceRoute
from .openapi import (
    CHOICES,
    FIRING,
    OPENAI_OPERATION,
    TENSOR,
    V2,
    V2_REPLY,
    add_openapi_route,
    openai_example,
    operation,
    v1_example,
    v2_example,
)

_V2_OPERATION = operation("Infer by the Open Inference Protocol", None, V2, V2_REPLY)
_NATIVE: dict[str, tuple[CallMaker, type[CommonOptions], dict[str, Any]]] = {
    "transform": (native.transform, Options, TENSOR),
    "gradient": (native.gradient, GradientOptions, TENSOR),
    "neurons": (native.neurons, NeuronOptions, FIRING),
    "experts": (native.experts, ExpertOptions, CHOICES),
}


def _native(path: str, summary: str) -> InferenceRoute:
    call, options, reply = _NATIVE[path.rpartition("/")[2]]
    return InferenceRoute("/v1/models/{model}" + path, call, operation(summary, options, TENSOR, reply), v1_example)


INFERENCE_ROUTES = [
    _native("/layers/{layer}/transform", "Run one layer"),
    _native("/transform", "Run a model's only layer, or a whole gMLP stack"),
    _native("/layers/{layer}/gradient", "From each input followed by its output's gradient, the input's gradient"),
    _native("/gradient", "The gradient through a model's only layer"),
    _native("/layers/{layer}/neurons", "Each token's largest or chosen hidden activations"),
    _native("/layers/{layer}/experts", "Each token's chosen experts in a mixture, heaviest first"),
    _native("/neurons", "The hidden activations of a model's only layer"),
    _native("/experts", "The chosen experts of a model's only layer"),
    InferenceRoute("/v2/models/{model}/infer", open_inference.infer, _V2_OPERATION, v2_example),
    InferenceRoute("/v2/models/{model}/versions/{version}/infer", open_inference.infer, _V2_OPERATION, v2_example),
    InferenceRoute("/v2/models/{model}/layers/{layer}/infer", open_inference.infer_layer, _V2_OPERATION, v2_example),
    InferenceRoute(
        "/v2/models/{model}/layers/{layer}/versions/{version}/infer",
        open_inference.infer_layer,
        _V2_OPERATION,
        v2_example,
    ),
]
PUBLIC = {*monitoring.PROBES, *pages.PAGES, "/openapi.json"}

v1 = APIRouter(prefix="/v1", tags=["models"], dependencies=[NO_OPTIONS])


@v1.get("/models")
async def list_models(service: Current) -> ModelList:
    return ModelList.of(service)


@v1.get("/models/{model}")
async def describe_model(model: str, service: Current) -> ModelInfo:
    return ModelInfo.of(model, service.model(model), service)


@v1.get("/models/{model}/layers/{layer}")
async def describe_layer(model: str, layer: str, service: Current) -> ModelInfo:
    """The model, with only this layer listed. A proxy that routes by layer sends this to the right shard."""
    found = service.model(model)
    return ModelInfo.of(model, found, service, [found.layer(model, layer)])


@v1.get("/models/{model}/neurons/{index}", tags=["inside"])
async def describe_neuron_of_only_layer(model: str, index: int, service: Current) -> Neuron:
    return await asyncio.to_thread(Neuron.of, model, service.model(model), None, index)


async def _refuse(request: Request, error: Exception) -> Response:
    allowed = ""
    if isinstance(error, HTTPException) and error.status_code == 405:
        allowed = (error.headers or {})["Allow"]
        error = RequestError("wrong_method", f"this route takes {allowed}, not {request.method}")
    elif isinstance(error, HTTPException):
        path = request.scope["path"]
        hint = (
            "; loading, unloading, shared memory, statistics and tracing are not implemented" if "/v2/" in path else ""
        )
        error = RequestError("unknown_route", f"there is no route {quoted(path)}; /docs lists them{hint}")
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = RequestError("bad_option", f"{first['loc'][-1]} is {quoted(first['input'])}: {first['msg']}")
    assert isinstance(error, RequestError)
    status, headers, (body,) = error_reply(error, allowed)
    return Response(body, status, {name.decode(): value.decode() for name, value in header_pairs(headers)})


def create_monitoring_gateway(service: Service) -> Gateway:
    """For --metrics-port. It has only the metrics and the probes, and asks for no key."""
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={RequestError: _refuse, HTTPException: _refuse_elsewhere},
    )
    app.state.service = service
    app.include_router(monitoring.router)
    return Gateway(service, [], as_responder(app, ""), public=None)


async def _refuse_elsewhere(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 404:
        error = RequestError(
            "unknown_route", "this is --metrics-port, which has only /metrics and the probes; use --port"
        )
    return await _refuse(request, error)


def create_gateway(service: Service, is_tcp: bool = True, embed: Embed | None = None) -> Gateway:
    """Without `embed`, OpenAI's route is left out of OpenAPI, and only says how to turn it on."""
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": Error}, "5XX": {"model": Error}}
    app = FastAPI(
        title="ffnserve",
        summary="Feed-forward and gMLP blocks of real models, computed as PyTorch computes them",
        version=version("ffnserve"),
        openapi_url=None,
        redirect_slashes=False,
        responses=errors,
        exception_handlers=dict.fromkeys((RequestError, HTTPException, RequestValidationError), _refuse),
    )
    app.state.service = service
    for router in (v1, neurons.router, pages.router, v2_metadata.router, monitoring.router):
        app.include_router(router)
    openai = InferenceRoute(OPENAI_PATH, partial(EmbeddingsCall, embed), OPENAI_OPERATION, openai_example)
    routes = [*INFERENCE_ROUTES, openai]
    add_openapi_route(app, routes if embed else INFERENCE_ROUTES, service)
    return Gateway(service, routes, as_responder(app, service.settings.root_path), PUBLIC, is_tcp)
