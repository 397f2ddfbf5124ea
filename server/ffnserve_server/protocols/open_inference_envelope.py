"""What an Open Inference Protocol request says beside its numbers."""

import math
from typing import Annotated, Any, Literal

import simdjson
from pydantic import BaseModel, Field, ValidationError

from ffnserve_ir.errors import quoted

from ..core.ticket import Ticket
from ..errors import RequestError, too_large
from .options import Count, GradientOptions, Options, hold_parsed, validated

_NOT_IMPLEMENTED = ("sequence_id", "shared_memory_region", "classification")
MAX_FIELD_BYTES = 1 << 18


class Input(BaseModel):
    name: Literal["embeddings"]
    datatype: Literal["FP32", "FP16", "BF16", "FP64"]
    shape: list[Count] = Field(min_length=1, max_length=3)
    parameters: dict[str, Any] = {}


class Output(BaseModel):
    name: Literal["output"]
    parameters: dict[str, Any] = {}


class Envelope(BaseModel):
    """Keys that clients add for themselves are ignored."""

    id: str | None = None
    inputs: Annotated[list[Input], Field(min_length=1, max_length=1)]
    outputs: Annotated[list[Output], Field(max_length=1)] = []
    parameters: dict[str, Any] = {}

    def options(self) -> Options:
        given = {name: self.parameters.get(name) for name in Options.model_fields if name != "dtype"}
        given["timeout"] = _seconds(given["timeout"])
        if isinstance(given["lengths"], int):
            given["lengths"] = [given["lengths"]]
        if (gradient := self.parameters.get("gradient", False)) not in (True, False):
            raise RequestError("bad_option", f"parameter gradient is {quoted(gradient)}; it must be a boolean")
        kind = GradientOptions if gradient else Options
        return validated(kind, {name: value for name, value in given.items() if value is not None})

    def layer(self) -> str | None:
        layer = self.parameters.get("layer")
        if isinstance(layer, list | dict):
            raise RequestError("unknown_layer", f"there is no layer {quoted(layer)}; give its number or its name")
        return None if layer is None else str(layer)

    def wants_binary(self) -> bool:
        default = self.parameters.get("binary_data_output")
        wanted = self.outputs[0].parameters.get("binary_data", default) if self.outputs else default
        return bool(wanted)


def read_envelope(document: Any, ticket: Ticket) -> Envelope:
    inputs = _member(document, "inputs")
    if not isinstance(inputs, simdjson.Array) or len(inputs) != 1:
        raise RequestError("wrong_key", 'the body must be an object whose "inputs" lists one tensor, "embeddings"')
    fields = _fields(document, Envelope, ticket) | {"inputs": [_fields(inputs[0], Input, ticket)]}
    return validated_envelope(fields)


def validated_envelope(fields: dict[str, Any]) -> Envelope:
    try:
        envelope = Envelope.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        code = {"datatype": "wrong_type", "shape": "wrong_shape"}.get(str(first["loc"][:3][-1]), "wrong_key")
        found = "" if first["type"] == "missing" else f" is {quoted(first['input'])}"
        raise RequestError(code, f"{'.'.join(map(str, first['loc']))}{found}: {first['msg']}") from None
    of_outputs = [output.parameters for output in envelope.outputs]
    for parameters in (envelope.parameters, envelope.inputs[0].parameters, *of_outputs):
        for name in filter(parameters.get, _NOT_IMPLEMENTED):
            raise RequestError("bad_option", f"parameter {name} asks for an extension that is not implemented")
    return envelope


def _seconds(timeout: Any) -> float | None:
    """The protocol counts in microseconds, whether as a number or as text, and its 0 means no timeout."""
    if timeout is None:
        return None
    try:
        microseconds = math.nan if isinstance(timeout, bool) else float(timeout)
    except (TypeError, ValueError):
        microseconds = math.nan
    if not 0 <= microseconds < math.inf:
        raise RequestError("bad_option", f'option "timeout" has {quoted(timeout)}: give a number of microseconds')
    return microseconds / 1e6 or None


def _member(parent: Any, key: str) -> Any:
    return parent[key] if isinstance(parent, simdjson.Object) and key in parent else None


def _fields(parent: Any, kind: type[BaseModel], ticket: Ticket) -> dict[str, Any]:
    """The object's fields. They must be small, since Python objects cost many times their JSON."""
    fields = {}
    for key in kind.model_fields.keys() - {"inputs"}:
        value = _member(parent, key)
        if isinstance(value, simdjson.Array | simdjson.Object):
            text = value.mini
            if len(text) > MAX_FIELD_BYTES:
                raise too_large(f"field {key}", len(text), "the protocol", MAX_FIELD_BYTES)
            hold_parsed(len(text), ticket)
            value = value.as_list() if isinstance(value, simdjson.Array) else value.as_dict()
        if value is not None:
            fields[key] = value
    return fields
