"""Inference by the Open Inference Protocol over HTTP, with its binary tensor extension."""

import math
import re
from typing import Any

import numpy as np
import orjson

from ffnserve_ir.errors import quoted

from ..core.request import FLOAT32
from ..core.service import Service
from ..core.ticket import Steps, Ticket
from ..engine import Array
from ..errors import RequestError, too_large
from . import estimates
from .codecs import JSON, RAW, decode_raw, raw_bytes
from .compression import EXPECTED_RATIO, compression_of, inflate
from .embeddings import Expected
from .json_reading import Tensor, read_document
from .json_writing import FLOAT64_NUMBER_BYTES, NUMBER_BYTES, write_array
from .messages import Body, Head, Reply, result_headers
from .open_inference_envelope import Envelope, Input, read_envelope
from .open_inference_models import TYPES, VERSION, NamedModel, Output, ReplySize

HEADER_LENGTH = b"inference-header-content-length"
_TYPE_NAME = re.compile(f'"({"|".join(TYPES)})"'.encode())
_ASKS_FOR_BINARY = re.compile(rb'"binary_data(_output)?"\s*:\s*true')
_DATA = ("inputs", None, "data")
_REPLY_FIELDS_BYTES = 160  # A JSON reply takes at most this beside its numbers, its id and the model's name.


def infer(service: Service, head: Head, model: str, version: str = VERSION) -> "OpenInferenceCall":
    return OpenInferenceCall(service, head, NamedModel.of(service.model(model), model, None, version))


def infer_layer(service: Service, head: Head, model: str, layer: str, version: str = VERSION) -> "OpenInferenceCall":
    return OpenInferenceCall(service, head, NamedModel.of(service.model(model), model, layer, version))


class OpenInferenceCall:
    timeout: float | None = None  # Any timeout is in the body.

    def __init__(self, service: Service, head: Head, named: NamedModel) -> None:
        self._service, self._named, self.model_name = service, named, named.model_name
        declared = head.headers.get(HEADER_LENGTH)
        if declared is not None and not (declared.isdigit() and len(declared) < 16):
            raise RequestError("undecodable", "Inference-Header-Content-Length must be the JSON's length in bytes")
        self.is_json = declared is None
        self._json_bytes = int(declared or 0)  # If bytes follow the JSON, they start here.
        if self._json_bytes > service.settings.max_json_bytes:
            raise too_large("JSON", self._json_bytes, "--max-json-bytes", service.settings.max_json_bytes)
        self._compression = compression_of(head)

    def expected_bytes(self, size: int, sample: bytes) -> int:
        """If the body names the layer, this assumes the first. It guesses the types from as much JSON as it has."""
        compressed = 0
        if self._compression:
            compressed, size, sample = size, size * EXPECTED_RATIO, b""
        layers = self._named.model.layers
        spec = layers[self._named.layer or next(iter(layers))].spec
        text = sample if self.is_json else sample[: self._json_bytes]
        named = _TYPE_NAME.search(text)
        item_size = TYPES[named[1].decode() if named else "FP32"].itemsize
        if _ASKS_FOR_BINARY.search(text) or not (text or self.is_json):
            row_bytes = estimates.binary_row(spec.d_out, item_size)
        else:
            row_bytes = estimates.json_row(spec.d_out, FLOAT64_NUMBER_BYTES + 8 if item_size == 8 else NUMBER_BYTES)
        if self.is_json:
            return compressed + estimates.for_json(size, sample, spec.d_in, row_bytes)
        is_misaligned = item_size == 4 and self._json_bytes % 4 > 0  # Its rows are then copied too.
        return compressed + estimates.for_binary(size, item_size, spec.d_in, row_bytes) + (size if is_misaligned else 0)

    def answer(self, ticket: Ticket, body: Body) -> Steps[Reply]:
        service = self._service
        if self._compression:
            body = yield from inflate(body, self._compression, self.is_json, service.settings, ticket)
        envelope, values = yield from self._decode(memoryview(body), ticket)
        datatype = envelope.inputs[0].datatype
        size = ReplySize(other_bytes=len(orjson.dumps(envelope.id)) if envelope.id else 0)
        if not envelope.wants_binary():
            if datatype == "BF16":
                raise RequestError("wrong_type", "BF16 has no JSON form; ask for the output as binary data")
            number_bytes = FLOAT64_NUMBER_BYTES if datatype == "FP64" else NUMBER_BYTES
            size = ReplySize(number_bytes, size.other_bytes + _REPLY_FIELDS_BYTES + len(self._named.name))
        output = yield from self._named.infer(service, ticket, envelope, values, size)
        return (yield from self._encode(envelope, output))

    def _decode(self, body: memoryview, ticket: Ticket) -> Steps[tuple[Envelope, Array]]:
        if not self.is_json and not self._json_bytes:
            return self._bare_tensor(body)
        if self._json_bytes > len(body):
            message = f"the JSON should take {self._json_bytes} bytes, but the body has {len(body)}"
            raise RequestError("undecodable", message)
        split = len(body) if self.is_json else self._json_bytes
        document, data = yield from read_document(body[:split], _DATA, ticket)
        envelope = read_envelope(document, ticket)
        tensor, binary_data = envelope.inputs[0], body[split:]
        if (size := tensor.parameters.get("binary_data_size")) is not None:
            values = _binary_values(tensor, size, binary_data)
        elif data is not None and not binary_data:
            values = _listed_values(tensor, data)
        else:
            raise RequestError("wrong_key", "the input needs either a list as data, or binary_data_size and bytes")
        return envelope, values

    def _bare_tensor(self, body: Body) -> tuple[Envelope, Array]:
        """A body with no JSON is rows in float32, and asks for the same back."""
        width = self._named.model.named_or_only(self.model_name, self._named.layer).spec.d_in
        rows = decode_raw(body, FLOAT32, Expected(self.model_name, width))
        tensor = Input.model_construct(name="embeddings", datatype="FP32", shape=list(rows.shape))
        return Envelope(inputs=[tensor], parameters={"binary_data_output": True}), rows

    def _encode(self, envelope: Envelope, output: Output) -> Steps[Reply]:
        shape, rows, result = output
        tensor: dict[str, Any] = {"name": "output", "datatype": envelope.inputs[0].datatype, "shape": shape}
        fields = {
            "model_name": self._named.name,
            "model_version": VERSION,
            "id": envelope.id or "",
            "outputs": [tensor],
        }
        if envelope.wants_binary():
            tensor["parameters"] = {"binary_data_size": rows.nbytes}
            text = orjson.dumps(fields)
            headers = result_headers(RAW, result) + b"%b: %d\r\n" % (HEADER_LENGTH, len(text))
            return Reply(200, headers, [text, raw_bytes(rows)])
        ending = b"}]}"  # It closes the tensor, the list of outputs and the reply.
        chunks: list[Body] = [orjson.dumps(fields).removesuffix(ending), b',"data":']
        yield from write_array(rows.ravel(), chunks)
        return Reply(200, result_headers(JSON, result), [*chunks, ending])


def _binary_values(tensor: Input, declared: object, data: Body) -> Array:
    count, dtype = math.prod(tensor.shape), TYPES[tensor.datatype]
    if not declared == len(data) == count * dtype.itemsize:
        raise RequestError(
            "undecodable",
            f"shape {tensor.shape} in {tensor.datatype} takes {count * dtype.itemsize} bytes, "
            f"but binary_data_size is {quoted(declared)} and {len(data)} came",
        )
    return np.ndarray(count, dtype, data)


def _listed_values(tensor: Input, data: Tensor) -> Array:
    """The list must be flat, or nested as the shape says. Any other nesting suggests that other rows were meant."""
    count, rank = math.prod(tensor.shape), len(data.lengths)
    if len(data.values) != count:
        raise RequestError(
            "wrong_shape", f"shape {tensor.shape} takes {count} numbers, but data has {len(data.values)}"
        )
    follows_shape = all((lengths == axis).all() for lengths, axis in zip(data.lengths, tensor.shape, strict=False))
    if count and rank > 1 and not (rank == len(tensor.shape) and follows_shape):
        nesting = [int(lengths[0]) for lengths in data.lengths]
        found = "unevenly" if nesting == tensor.shape else f"as {nesting}"
        raise RequestError("wrong_shape", f"data is nested {found}; nest it as shape {tensor.shape}, or send it flat")
    return data.values
