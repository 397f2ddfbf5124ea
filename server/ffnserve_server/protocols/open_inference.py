"""Inference by the Open Inference Protocol, with its binary tensor extension."""

import asyncio
import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import orjson
import simdjson
from pydantic import BaseModel, Field, ValidationError

from ..core.model import Model
from ..engine import Array
from ..errors import RequestError, quoted, too_large
from ..transports.http.exchange import Exchange
from .codecs import JSON, JSON_NUMBER_BYTES, RAW, RAW_TYPES, raw_bytes
from .embeddings import Embeddings, Expected
from .json_numbers import Body, numbers, parse, parsing_bytes
from .native import LARGE, Call
from .options import Count, Options, validated

HEADER_LENGTH = b"inference-header-content-length"
_TYPES = {"FP32": RAW_TYPES[None], "FP16": RAW_TYPES["float16"], "BF16": RAW_TYPES["bfloat16"], "FP64": np.dtype("f8")}
_NOT_IMPLEMENTED = {"sequence_id", "shared_memory_region", "classification"}
_MAX_FIELD_BYTES = 1 << 18
_DEFAULTS = validated(Options, {})


class Input(BaseModel):
    name: Literal["embeddings"]
    datatype: Literal["FP32", "FP16", "BF16", "FP64"]
    shape: list[Count] = Field(min_length=1, max_length=3)
    parameters: dict[str, Any] = {}


class Output(BaseModel):
    name: Literal["output"]
    parameters: dict[str, Any] = {}


class Envelope(BaseModel):
    """A request, without its numbers. Keys that clients add for themselves are ignored."""

    id: str | None = None
    inputs: Annotated[list[Input], Field(min_length=1, max_length=1)]
    outputs: Annotated[list[Output], Field(max_length=1)] = []
    parameters: dict[str, Any] = {}

    def refuse_extensions(self) -> None:
        for parameters in (self.parameters, self.inputs[0].parameters, *(put.parameters for put in self.outputs)):
            for name in filter(parameters.get, _NOT_IMPLEMENTED):
                raise RequestError("bad_option", f"parameter {name} asks for an extension that is not implemented")

    def options(self) -> Options:
        given = {name: self.parameters.get(name) for name in Options.model_fields if name != "dtype"}
        if isinstance(given["timeout"], int | float):
            given["timeout"] = given["timeout"] / 1e6 or None
        if isinstance(given["lengths"], int):
            given["lengths"] = [given["lengths"]]
        return validated(Options, {name: value for name, value in given.items() if value is not None})

    def wants_binary(self) -> bool:
        default = self.parameters.get("binary_data_output")
        return bool(self.outputs[0].parameters.get("binary_data", default) if self.outputs else default)


def check_version(version: str) -> None:
    if version != "1":
        raise RequestError("unknown_model", f'there is no version {quoted(version)}; every model has only version "1"')


async def infer(exchange: Exchange, model: str, version: str = "1") -> None:
    call = Call(exchange, model, _DEFAULTS)
    check_version(version)
    declared = exchange.headers.get(HEADER_LENGTH)
    if declared is not None and not (declared.isdigit() and len(declared) < 16):
        raise RequestError("undecodable", "Inference-Header-Content-Length must be the JSON's length in bytes")
    if (split := int(declared or 0)) > (limit := exchange.service.settings.max_json_bytes):
        raise too_large("JSON", split, "--max-json-bytes", limit)
    body = memoryview(await exchange.body(is_json=declared is None))
    if split > len(body):
        raise RequestError("undecodable", f"the JSON should take {split} bytes, but the body has {len(body)}")
    head, tail = (body, body[:0]) if declared is None else (body[:split], body[split:])
    if declared is not None and not split:
        envelope, array = _bare_tensor(tail, call.model, model)
    elif len(head) <= LARGE:
        envelope, array = _decode(head, tail)
    else:
        exchange.hold(await asyncio.to_thread(parsing_bytes, head))
        envelope, array = await asyncio.to_thread(_decode, head, tail)
    call.obey(envelope.options())
    layer, datatype, binary = envelope.parameters.get("layer"), envelope.inputs[0].datatype, envelope.wants_binary()
    if datatype == "BF16" and not binary:
        raise RequestError("wrong_type", "BF16 has no JSON form; ask for the output as binary data")
    program = call.program(None if layer is None else str(layer))
    embeddings = Embeddings.of(array, Expected(model, program.d_in))
    embeddings.dtype = _TYPES[datatype]
    number_bytes = embeddings.dtype.itemsize if binary else JSON_NUMBER_BYTES
    output = await call.compute(program, embeddings, program.d_out, number_bytes)
    headers = [(b"content-type", (RAW if binary else JSON).media_type)]

    def encode(rows: Array) -> Sequence[Body]:
        rows = embeddings.pack(rows)
        data = {"parameters": {"binary_data_size": rows.nbytes}} if binary else {"data": rows.ravel()}
        tensor = {"name": "output", "datatype": datatype, "shape": [*embeddings.axes, rows.shape[1]], **data}
        fields = {"model_name": model, "model_version": "1", "id": envelope.id or "", "outputs": [tensor]}
        head = orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)
        if not binary:
            return (head,)
        headers.append((HEADER_LENGTH, b"%d" % len(head)))
        return head, raw_bytes(rows)

    await call.reply(output, encode, headers)


def _bare_tensor(body: Body, model: Model, name: str) -> tuple[Envelope, Array]:
    rows = RAW.decode(body, _DEFAULTS, Expected(name, model.program(name, None, "block").d_in)).rows
    tensor = Input(name="embeddings", datatype="FP32", shape=list(rows.shape))
    return Envelope(inputs=[tensor], parameters={"binary_data_output": True}), rows


def _decode(head: Body, tail: Body) -> tuple[Envelope, Array]:
    document = parse(head)
    inputs = _member(document, "inputs")
    if not isinstance(inputs, simdjson.Array) or len(inputs) != 1:
        raise RequestError("wrong_key", 'the body must be an object whose "inputs" lists one tensor, "embeddings"')
    try:
        envelope = Envelope.model_validate(_fields(document, Envelope) | {"inputs": [_fields(inputs[0], Input)]})
    except ValidationError as error:
        first = error.errors()[0]
        code = {"datatype": "wrong_type", "shape": "wrong_shape"}.get(str(first["loc"][:3][-1]), "wrong_key")
        found = "" if first["type"] == "missing" else f" is {quoted(first['input'])}"
        raise RequestError(code, f"{'.'.join(map(str, first['loc']))}{found}: {first['msg']}") from None
    tensor, data = envelope.inputs[0], _member(inputs[0], "data")
    envelope.refuse_extensions()
    count, dtype = math.prod(tensor.shape), _TYPES[tensor.datatype]
    if (size := tensor.parameters.get("binary_data_size")) is not None:
        if not size == len(tail) == count * dtype.itemsize:
            raise RequestError(
                "undecodable",
                f"shape {tensor.shape} in {tensor.datatype} takes {count * dtype.itemsize} bytes, "
                f"but binary_data_size is {quoted(size)} and {len(tail)} came",
            )
        values: Array = np.ndarray(count, dtype, tail)
    elif isinstance(data, simdjson.Array) and not len(tail):
        if len(values := numbers(data)) != count:
            raise RequestError("wrong_shape", f"shape {tensor.shape} takes {count} numbers, but data has {len(values)}")
    else:
        raise RequestError("wrong_key", "the input needs either a list as data, or binary_data_size and bytes")
    if math.prod(filter(None, tensor.shape)) >= 1 << 48:
        raise RequestError("wrong_shape", f"shape {tensor.shape} is impossible")
    return envelope, values.reshape(tensor.shape)


def _member(parent: Any, key: str) -> Any:
    return parent[key] if isinstance(parent, simdjson.Object) and key in parent else None


def _fields(parent: Any, kind: type[BaseModel]) -> dict[str, Any]:
    """As Python objects, which cost many times their JSON, and so must be small."""
    fields = {}
    for key in kind.model_fields.keys() - {"inputs"}:
        value = _member(parent, key)
        if isinstance(value, simdjson.Array | simdjson.Object):
            if len(text := value.mini) > _MAX_FIELD_BYTES:
                raise too_large(f"field {key}", len(text), "the protocol", _MAX_FIELD_BYTES)
            value = value.as_list() if isinstance(value, simdjson.Array) else value.as_dict()
        if value is not None:
            fields[key] = value
    return fields
