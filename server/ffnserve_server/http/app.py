"""The routes."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from ..errors import RequestError, our_fault, quoted
from ..service import Service
from . import inference
from .gateway import Gateway, LeanRoute
from .openapi import TENSOR, document, operation
from .options import Options
from .schemas import Error, Failure, ModelInfo, ModelList
from .status import error_reply

LEAN_ROUTES = [
    LeanRoute(
        "/v1/models/{model}/layers/{layer}/transform",
        inference.transform,
        operation("Run one layer", Options, TENSOR, TENSOR),
    ),
    LeanRoute(
        "/v1/models/{model}/transform",
        inference.transform,
        operation("Run a model's only layer, or a whole gMLP stack", Options, TENSOR, TENSOR),
    ),
]


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _no_options(request: Request) -> None:
    for name in request.query_params:
        raise RequestError("bad_option", f"there is no option {quoted(name)}; this route takes none")


Current = Annotated[Service, Depends(_service)]
health = APIRouter(prefix="/health", tags=["health"])
v1 = APIRouter(prefix="/v1", tags=["models"], dependencies=[Depends(_no_options)])


@health.get("/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@health.get("/ready")
async def ready(service: Current) -> dict[str, bool]:
    service.check_ready()
    if service.board and not service.board.complete():
        raise RequestError("loading", "some workers are still loading; try again shortly")
    return {"ready": True}


@v1.get("/models")
async def list_models(service: Current) -> ModelList:
    service.check_ready()
    return ModelList(
        models=[ModelInfo.of(name, model, service) for name, model in service.repository.models.items()],
        failed=[Failure(name=name, error=reason) for name, reason in service.repository.failures.items()],
    )


@v1.get("/models/{model}")
async def describe_model(model: str, service: Current) -> ModelInfo:
    return ModelInfo.of(model, service.model(model), service)


async def _refuse(request: Request, error: Exception) -> Response:
    extra: dict[str, str] = {}
    if isinstance(error, HTTPException) and error.status_code == 405:
        extra.update(error.headers or {})
        error = RequestError("wrong_method", f"this route takes {extra['Allow']}, not {request.method}")
    elif isinstance(error, HTTPException):
        error = RequestError("unknown_route", f"there is no route {quoted(request.scope['path'])}; /docs lists them")
    elif isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = RequestError("bad_option", f"{first['loc'][-1]} is {quoted(first['input'])}: {first['msg']}")
    elif not isinstance(error, RequestError):
        error = our_fault()
    status, headers, body = error_reply(error)
    return Response(body, status, {name.decode(): value.decode() for name, value in headers} | extra)


def create_app(service: Service) -> Gateway:
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": Error}, "5XX": {"model": Error}}
    app = FastAPI(
        title="ffnserve",
        summary="Feed-forward and gMLP blocks of real models, computed as PyTorch computes them",
        version=version("ffnserve"),
        redoc_url=None,
        redirect_slashes=False,
        responses=errors,
        exception_handlers=dict.fromkeys((RequestError, HTTPException, RequestValidationError, Exception), _refuse),
    )
    app.state.service = service
    for router in (v1, health):
        app.include_router(router)
    app.openapi = lambda: document(app, LEAN_ROUTES, service)  # type: ignore[method-assign]
    return Gateway(service, LEAN_ROUTES, app)
