"""ModelInfer: from a request's bytes to its reply's."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from ...core.service import Service
from ...core.ticket import Steps, Ticket
from ...engine import Array
from ...errors import RequestError, too_large
from .. import estimates
from ..codecs import raw_bytes
from ..compression import EXPECTED_RATIO
from ..messages import Body
from ..open_inference_envelope import MAX_FIELD_BYTES, Envelope, Input, validated_envelope
from ..open_inference_models import TYPES, VERSION, NamedModel, Output, ReplySize, split_name
from ..options import hold_parsed
from . import messages, wire
from .messages import Message

_MAX_MESSAGE_BYTES = (1 << 31) - 1


class InferRequest:
    """One message, with its numbers set apart. Making it raises RequestError if the bytes are no such message."""

    def __init__(self, data: Body) -> None:
        self._raw: list[memoryview] = []
        self._typed: list[wire.Field] = []
        rest: list[Body] = []
        for field in wire.fields(memoryview(data)):
            if field.number == messages.RAW_INPUT_CONTENTS:
                self._raw.append(field.content)
            elif field.number == messages.INPUTS:
                rest += self._without_contents(field)
            else:
                rest.append(field.whole)
        self._envelope_bytes = sum(map(len, rest))
        if self._envelope_bytes > MAX_FIELD_BYTES:
            raise too_large("message, without its numbers,", self._envelope_bytes, "the protocol", MAX_FIELD_BYTES)
        self.tensor_bytes = len(data) - self._envelope_bytes
        self._message = messages.parse("InferRequest", b"".join(rest))
        self.id: str = self._message.id
        self.model_name, self._layer = split_name(self._message.model_name)

    def answer(self, service: Service, ticket: Ticket, in_stream: bool) -> Steps[list[Body]]:
        """The ticket must hold the message's bytes. The reply is in parts, so that its rows are not copied."""
        hold_parsed(self._envelope_bytes, ticket)
        model = service.repository.get(self.model_name)
        named = NamedModel.of(model, self.model_name, self._layer, self._message.model_version or VERSION)
        envelope = self._envelope()
        values = self._values(envelope.inputs[0], ticket)
        output = yield from named.infer(service, ticket, envelope, values, ReplySize(other_bytes=len(self.id)))
        parts = _reply_parts(named, envelope, output, in_stream)
        if (size := sum(map(len, parts))) > _MAX_MESSAGE_BYTES:
            raise too_large("reply", size, "the protocol", _MAX_MESSAGE_BYTES)
        return parts

    def _without_contents(self, tensor: wire.Field) -> list[Body]:
        kept = []
        for field in wire.fields(tensor.content):
            if field.number != messages.CONTENTS:
                kept.append(field.whole)
            elif self._typed:
                raise RequestError("wrong_key", 'the request must have one input, "embeddings"')
            else:
                self._typed = list(wire.fields(field.content))
        return [wire.opening(tensor.number, sum(map(len, kept))), *kept]

    def _envelope(self) -> Envelope:
        message = self._message
        if len(message.inputs) != 1:
            raise RequestError("wrong_key", 'the request must have one input, "embeddings"')
        tensor = message.inputs[0]
        described = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape[:4]}
        return validated_envelope(
            {
                "id": message.id,
                "parameters": _parameters(message),
                "inputs": [described | {"parameters": _parameters(tensor)}],
                "outputs": [{"name": output.name, "parameters": _parameters(output)} for output in message.outputs[:2]],
            }
        )

    def _values(self, tensor: Input, ticket: Ticket) -> Array:
        """A packed list of floats has the same bytes as raw contents do."""
        if len(self._raw) > 1 or (self._raw and self._typed):
            raise RequestError("wrong_key", "the input needs either its contents, or one entry in raw_input_contents")
        if any(field.number != messages.TYPED_CONTENTS.get(tensor.datatype) for field in self._typed):
            places = "fp32_contents for FP32, fp64_contents for FP64, or raw_input_contents for any type"
            raise RequestError("wrong_type", f"the input's contents do not have its datatype; use {places}")
        pieces = self._raw or [field.content for field in self._typed]
        count, dtype, size = math.prod(tensor.shape), TYPES[tensor.datatype], sum(map(len, pieces))
        if size != count * dtype.itemsize:
            message = f"shape {tensor.shape} in {tensor.datatype} takes {count * dtype.itemsize} bytes, and {size} came"
            raise RequestError("wrong_shape", message)
        if len(pieces) == 1:
            return np.ndarray(count, dtype, pieces[0])
        ticket.hold(size)
        return np.ndarray(count, dtype, b"".join(pieces))


def peek(start: Body) -> Message:
    """The fields that are whole in the start of a request. Encoders write the model, the id and the input first."""
    found = []
    with suppress(RequestError):
        for field in wire.fields(memoryview(start)):
            found.append(field.whole)
    try:
        return messages.parse("InferRequest", b"".join(found))
    except RequestError:
        return messages.parse("InferRequest", b"")


def expected_bytes(service: Service, size: int, start: Body, is_compressed: bool) -> int:
    """About how much memory a message will need, with its reply. Unless it names a layer, this assumes the first."""
    if is_compressed:
        return size + 3 * EXPECTED_RATIO * size  # Inflated rows may be out of alignment, and are then copied.
    message = peek(start)
    name, layer = split_name(message.model_name)
    if (model := service.repository.models.get(name)) is None:
        return 2 * size
    spec = (model.layers.get(layer or "") or next(iter(model.layers.values()))).spec
    item_size = TYPES.get(message.inputs[0].datatype if message.inputs else "", TYPES["FP32"]).itemsize
    return estimates.for_binary(size, item_size, spec.d_in, estimates.binary_row(spec.d_out, item_size))


def _parameters(message: Message) -> dict[str, Any]:
    return {entry.key: value for entry in message.parameters for _, value in entry.value.ListFields()}


def _reply_parts(named: NamedModel, envelope: Envelope, output: Output, in_stream: bool) -> list[Body]:
    parameters: list[dict[str, Any]] = [{"key": "fingerprint", "value": {"text": output.result.fingerprint}}]
    if in_stream:
        parameters.append({"key": "triton_final_response", "value": {"flag": True}})
    described = messages.serialise(
        "InferResponse",
        model_name=named.name,
        model_version=VERSION,
        id=envelope.id,
        parameters=parameters,
        outputs=[{"name": "output", "datatype": envelope.inputs[0].datatype, "shape": output.shape}],
    )
    parts = [described, wire.opening(messages.RAW_OUTPUT_CONTENTS, output.rows.nbytes), raw_bytes(output.rows)]
    return [wire.opening(messages.INFER_RESPONSE, sum(map(len, parts))), *parts] if in_stream else parts


def stream_error(error: RequestError, message_id: str) -> bytes:
    """A stream has no status for each message, so the error's code is a parameter of the reply."""
    reply = {"id": message_id, "parameters": [{"key": "code", "value": {"text": error.code}}]}
    return messages.serialise("StreamResponse", error_message=str(error), infer_response=reply)
