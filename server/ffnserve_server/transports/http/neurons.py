"""The routes that show a layer's weights."""

import asyncio

import orjson
from fastapi import APIRouter, Response

from ffnserve_ir.errors import quoted

from ...errors import RequestError
from ...protocols.descriptions import Neuron, Spatial
from .dependencies import NO_OPTIONS, Current

router = APIRouter()
_LAYER = "/v1/models/{model}/layers/{layer}"


@router.get(f"{_LAYER}/neurons/{{index}}", tags=["inside"], dependencies=[NO_OPTIONS])
async def describe_neuron(model: str, layer: str, index: int, service: Current) -> Neuron:
    return await asyncio.to_thread(Neuron.of, model, service.model(model), layer, index)


@router.get(f"{_LAYER}/spatial", tags=["inside"], dependencies=[NO_OPTIONS], response_model=Spatial)
async def spatial_weights(model: str, layer: str, service: Current) -> Response:
    found = service.model(model)
    fields = found.inspector.spatial.get(found.layer(model, layer).spec.name)
    if fields is None:
        raise RequestError("not_gmlp", f"model {quoted(model)} is not a gMLP, so it has no spatial weights")
    body = await asyncio.to_thread(orjson.dumps, fields, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(body, media_type="application/json")
