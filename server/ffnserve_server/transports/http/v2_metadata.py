"""The routes on which the Open Inference Protocol, and Triton's additions to it, describe the server and its models."""

from typing import Annotated

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ValidationError

from ...errors import RequestError
from ...protocols import open_inference_models
from ...protocols.open_inference_models import VERSION, Fields, NamedModel
from .dependencies import Current

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])


class _IndexRequest(BaseModel):
    ready: bool | None = None


async def _named(model: str, request: Request, service: Current) -> NamedModel:
    given = request.path_params
    return NamedModel.of(service.model(model), model, given.get("layer"), given.get("version", VERSION))


Named = Annotated[NamedModel, Depends(_named)]


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata() -> Fields:
    return open_inference_models.server_metadata()


@router.post("/repository/index")
async def repository_index(request: Request, service: Current) -> list[Fields]:
    """The body may be `{"ready": true}`, which leaves out the models that failed to load."""
    try:
        # It is read here, and not by FastAPI, because stock clients send no Content-Type.
        wanted = _IndexRequest.model_validate_json((await request.body()).strip() or b"{}")
    except ValidationError:
        raise RequestError("undecodable", 'the body must be empty, or JSON such as {"ready": true}') from None
    return open_inference_models.repository_index(service, bool(wanted.ready))


async def model_metadata(named: Named) -> Fields:
    return named.metadata()


async def model_ready(named: Named) -> Fields:
    return {"name": named.name, "ready": True}


async def model_config(named: Named) -> Fields:
    return named.config()


for suffix, handler in (("", model_metadata), ("/ready", model_ready), ("/config", model_config)):
    for middle in ("", "/versions/{version}", "/layers/{layer}", "/layers/{layer}/versions/{version}"):
        router.add_api_route(f"/models/{{model}}{middle}{suffix}", handler, include_in_schema=not middle)
