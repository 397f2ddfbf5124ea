"""The routes that look inside a layer, and the page that draws them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from importlib.resources import files

import numpy as np
import orjson
from fastapi import APIRouter, Response

from ...core import weights
from ...engine import Array
from ...errors import RequestError, quoted
from ...protocols.codecs import JSON, JSON_NUMBER_BYTES
from ...protocols.json_numbers import Body
from ...protocols.native import Call
from ...protocols.options import NeuronOptions, parse_options
from .dependencies import NO_OPTIONS, Current
from .exchange import Exchange
from .schemas import Neuron, Spatial

router = APIRouter()
PAGES = {
    "/": ("index.html", "text/html"),
    "/explorer.css": ("explorer.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("explorer", "heat", "vectors")},
}
_LAYER = "/v1/models/{model}/layers/{layer}"
_DEFAULT_TOP_K = 10


async def neurons(exchange: Exchange, model: str, layer: str) -> None:
    options = parse_options(NeuronOptions, exchange.scope["query_string"])
    assert isinstance(options, NeuronOptions)
    call = Call(exchange, model, options)
    program = call.program(layer, reads=True)
    call.check_neurons(options.neurons or (), program)
    chosen = np.array(options.neurons or [-1] * min(options.top_k or _DEFAULT_TOP_K, program.d_hidden))
    embeddings, _ = await call.read(program)
    output = await call.compute(program, embeddings, 2 * len(chosen), JSON_NUMBER_BYTES, chosen)

    def encode(pairs: Array) -> Sequence[Body]:
        pairs = embeddings.with_padding(pairs)
        indices, values = pairs[:, ::2].astype(np.int32), pairs[:, 1::2].copy()
        fields = {"indices": embeddings.shaped(indices), "values": embeddings.shaped(values)}
        return (orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY),)

    await call.reply(output, encode, [(b"content-type", JSON.media_type)])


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


def _page(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (files(__package__) / "explorer" / name).read_bytes()
    headers = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}

    async def page() -> Response:
        return Response(content, media_type=media_type, headers=headers)

    return page


for path, (name, media_type) in PAGES.items():
    router.add_api_route(path, _page(name, media_type), include_in_schema=False)
