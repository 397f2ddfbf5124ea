"""The routes that show a layer's weights."""

import asyncio

import orjson
from fastapi import APIRouter, Response

from ...errors import RequestError, quoted
from .dependencies import NO_OPTIONS, Current
from .schemas import Neuron, Spatial

router = APIRouter()
_LAYER = "/v1/models/{model}/layers/{layer}"


@router.get(f"{_LAYER}/neurons/{{index}}", tags=["inside"], dependencies=[NO_OPTIONS])
async def describe_neuron(model: str, layer: str, index: int, service: Current) -> Neuron:
    found = service.model(model)
    loaded = found.hidden_layer(model, layer)
    if not 0 <= index < (count := loaded.spec.d_hidden or 0):
        raise RequestError("unknown_neuron", f"there is no neuron {quoted(index)}; this layer has 0 to {count - 1}")
    return Neuron(**await asyncio.to_thread(found.exhibits.neuron, loaded, index))


@router.get(f"{_LAYER}/spatial", tags=["inside"], dependencies=[NO_OPTIONS], response_model=Spatial)
async def spatial_weights(model: str, layer: str, service: Current) -> Response:
    found = service.model(model)
    fields = found.exhibits.spatial.get(found.layer(model, layer).spec.name)
    if fields is None:
        raise RequestError("not_gmlp", f"model {quoted(model)} is not a gMLP, so it has no spatial weights")
    body = await asyncio.to_thread(orjson.dumps, fields, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, media_type="application/json")
