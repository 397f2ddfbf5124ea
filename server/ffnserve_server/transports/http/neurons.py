"""The routes that show a layer's weights."""

import asyncio

import orjson
from fastapi import APIRouter, Response

from ...core import weights
from ...errors import RequestError, quoted
from .dependencies import NO_OPTIONS, Current
from .schemas import Neuron, Spatial

router = APIRouter()
_LAYER = "/v1/models/{model}/layers/{layer}"


@router.get(f"{_LAYER}/neurons/{{index}}", tags=["inside"], dependencies=[NO_OPTIONS])
async def describe_neuron(model: str, layer: str, index: int, service: Current) -> Neuron:
    found = service.model(model)
    spec = found.hidden_layer(model, layer).spec
    if not 0 <= index < (count := spec.d_hidden or 0):
        raise RequestError("unknown_neuron", f"there is no neuron {quoted(index)}; this layer has 0 to {count - 1}")
    return Neuron(**await asyncio.to_thread(weights.neuron, found, spec, index))


@router.get(f"{_LAYER}/spatial", tags=["inside"], dependencies=[NO_OPTIONS], response_model=Spatial)
async def spatial_weights(model: str, layer: str, service: Current) -> Response:
    found = service.model(model)
    fields = await asyncio.to_thread(weights.spatial, found, found.layer(model, layer).spec)
    if fields is None:
        raise RequestError("not_gmlp", f"model {quoted(model)} is not a gMLP, so it has no spatial weights")
    return Response(orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY), media_type="application/json")
