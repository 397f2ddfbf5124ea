"""What the Open Inference Protocol, and Triton's additions to it, say of the server and its models."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ValidationError

from ...core.model import Model
from ...errors import RequestError
from ...protocols.open_inference import check_version
from .dependencies import Current

router = APIRouter(prefix="/v2", tags=["Open Inference Protocol"])
Fields = dict[str, Any]


class _IndexRequest(BaseModel):
    ready: bool | None = None


async def _model(model: str, request: Request, service: Current) -> Model:
    check_version(request.path_params.get("version", "1"))
    return service.model(model)


Named = Annotated[Model, Depends(_model)]


def _shapes(model: Model) -> tuple[list[int], list[int]]:
    """Of the input and the output. An axis is -1 if it is free, or differs between layers."""
    manifest, specs = model.manifest, [layer.spec for layer in model.layers.values()]
    tokens = manifest.min_length if manifest.min_length == manifest.max_length else -1
    lead = [-1] if manifest.kind == "position_wise" else [-1, tokens]
    d_in, d_out = (
        widths.pop() if len(widths) == 1 else -1 for widths in ({s.d_in for s in specs}, {s.d_out for s in specs})
    )
    return [*lead, d_in], [*lead, d_out]


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata() -> Fields:
    return {
        "name": "ffnserve",
        "version": version("ffnserve"),
        "extensions": ["binary_tensor_data", "model_configuration"],
    }


@router.post("/repository/index")
async def repository_index(request: Request, service: Current) -> list[Fields]:
    """The body may be `{"ready": true}`, which leaves out the models that failed to load."""
    service.check_ready()
    try:
        # It is read here, and not by FastAPI, because stock clients send no Content-Type.
        wanted = _IndexRequest.model_validate_json((await request.body()).strip() or b"{}")
    except ValidationError:
        raise RequestError("undecodable", 'the body must be empty, or JSON such as {"ready": true}') from None
    failures = {} if wanted.ready else service.repository.failures
    states = {name: {"state": "UNAVAILABLE", "reason": reason} for name, reason in failures.items()}
    states |= {name: {"state": "READY"} for name in service.repository.models}
    return [{"name": name, "version": "1", **state} for name, state in states.items()]


async def model_metadata(model: str, found: Named) -> Fields:
    shape_in, shape_out = _shapes(found)
    return {
        "name": model,
        "versions": ["1"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "embeddings", "datatype": "FP32", "shape": shape_in}],
        "outputs": [{"name": "output", "datatype": "FP32", "shape": shape_out}],
    }


async def model_ready(model: str, _: Named) -> Fields:
    return {"name": model, "ready": True}


async def model_config(model: str, found: Named) -> Fields:
    shape_in, shape_out = _shapes(found)
    return {
        "name": model,
        "platform": "onnxruntime_onnx",
        "max_batch_size": 0,
        "input": [{"name": "embeddings", "data_type": "TYPE_FP32", "dims": shape_in}],
        "output": [{"name": "output", "data_type": "TYPE_FP32", "dims": shape_out}],
    }


for suffix, handler in (("", model_metadata), ("/ready", model_ready), ("/config", model_config)):
    router.add_api_route(f"/models/{{model}}{suffix}", handler)
    router.add_api_route(f"/models/{{model}}/versions/{{version}}{suffix}", handler, include_in_schema=False)
