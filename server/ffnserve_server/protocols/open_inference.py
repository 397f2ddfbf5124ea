"""Inference by the Open Inference Protocol, with its binary tensor extension."""

import math
import re
from typing import Any

import numpy as np
import orjson

from ..core.request import FLOAT32, Result
from ..core.service import Service
from ..core.ticket import Steps, Ticket
from ..engine import Array
from ..errors import RequestError, quoted, too_large
from . import estimates
from .codecs import JSON, RAW, RAW_TYPES, decode_raw, raw_bytes
from .compression import EXPECTED_RATIO, compression_of, inflate
from .embeddings import Embeddings, Expected
from .json_reading import Tensor, read_document
from .json_writing import FLOAT64_NUMBER_BYTES, NUMBER_BYTES, write_array
from .messages import Body, Head, Reply, result_headers
from .open_inference_envelope import Envelope, Input, read_envelope

HEADER_LENGTH = b"inference-header-content-length"
_TYPES = {"FP32": FLOAT32, "FP16": RAW_TYPES["float16"], "BF16": RAW_TYPES["bfloat16"], "FP64": np.dtype("float64")}
_TYPE_NAME = re.compile(f'"({"|".join(_TYPES)})"'.encode())
_ASKS_FOR_BINARY = re.compile(rb'"binary_data(_output)?"\s*:\s*true')
_DATA = ("inputs", None, "data")
_REPLY_FIELDS_BYTES = 160  # A JSON reply takes at most this beside its numbers, its id and the model's name.


def check_version(version: str) -> None:
    if version != "1":
        raise RequestError("unknown_model", f'there is no version {quoted(version)}; every model has only version "1"')


class OpenInferenceCall:
    timeout: float | None = None  # Any timeout is in the body.

    def __init__(self, service: Service, head: Head, model: str, version: str = "1") -> None:
        self._service, self.model_name = service, model
        self._model = service.model(model)
        check_version(version)
        declared = head.headers.get(HEADER_LENGTH)
        if declared is not None and not (declared.isdigit() and len(declared) < 16):
            raise RequestError("undecodable", "Inference-Header-Content-Length must be the JSON's length in bytes")
        self.is_json = declared is None
        self._json_bytes = int(declared or 0)  # If bytes follow the JSON, they start here.
        if self._json_bytes > service.settings.max_json_bytes:
            raise too_large("JSON", self._json_bytes, "--max-json-bytes", service.settings.max_json_bytes)
        self._compression = compression_of(head)

    def expected_bytes(self, size: int, sample: bytes) -> int:
        """The body names the layer, so this assumes the first. It guesses the types from as much JSON as it has."""
        compressed = 0
        if self._compression:
            compressed, size, sample = size, size * EXPECTED_RATIO, b""
        spec = next(iter(self._model.layers.values())).spec
        text = sample if self.is_json else sample[: self._json_bytes]
        named = _TYPE_NAME.search(text)
        item_size = _TYPES[named[1].decode() if named else "FP32"].itemsize
        if _ASKS_FOR_BINARY.search(text) or not (text or self.is_json):
            row_bytes = estimates.binary_row(spec.d_out, item_size)
        else:
            row_bytes = estimates.json_row(spec.d_out, FLOAT64_NUMBER_BYTES + 8 if item_size == 8 else NUMBER_BYTES)
        if self.is_json:
            return compressed + estimates.for_json(size, sample, spec.d_in, row_bytes)
        is_misaligned = item_size == 4 and self._json_bytes % 4 > 0  # Its rows are then copied too.
        return compressed + estimates.for_binary(size, item_size, spec.d_in, row_bytes) + size * is_misaligned

    def answer(self, ticket: Ticket, body: Body) -> Steps[Reply]:
        service = self._service
        if self._compression:
            body = yield from inflate(body, self._compression, self.is_json, service.settings, ticket)
        envelope, array = yield from self._decode(memoryview(body), ticket)
        request = envelope.options().request(self.model_name, envelope.layer())
        plan = self._model.plan(request)
        datatype, binary = envelope.inputs[0].datatype, envelope.wants_binary()
        if datatype == "BF16" and not binary:
            raise RequestError("wrong_type", "BF16 has no JSON form; ask for the output as binary data")
        embeddings = Embeddings.of(array, Expected(self.model_name, plan.d_in))
        embeddings.dtype = _TYPES[datatype]

        numbers = embeddings.tokens * plan.result_width
        number_bytes = FLOAT64_NUMBER_BYTES if datatype == "FP64" else NUMBER_BYTES
        text_bytes = 0 if binary else numbers * number_bytes + _REPLY_FIELDS_BYTES + len(self.model_name)
        echo_bytes = len(orjson.dumps(envelope.id)) if envelope.id else 0
        service.check_reply_size((text_bytes or numbers * embeddings.dtype.itemsize) + echo_bytes)
        request.rows, request.lengths = yield from embeddings.unpack(request.lengths, ticket)
        copied_bytes = embeddings.copied_bytes(plan.result_width)
        ticket.hold(text_bytes + copied_bytes + 2 * echo_bytes)
        result = yield from service.infer(ticket, request, self._model)
        rows = yield from ticket.compute(copied_bytes, embeddings.pack, result.rows)
        return (yield from self._encode(envelope, [*embeddings.axes, plan.result_width], rows, result))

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
        if math.prod(filter(None, tensor.shape)) >= 1 << 48:
            raise RequestError("wrong_shape", f"shape {tensor.shape} is impossible")
        return envelope, values.reshape(tensor.shape)

    def _bare_tensor(self, body: Body) -> tuple[Envelope, Array]:
        """A body with no JSON is rows in float32, and asks for the same back."""
        width = self._model.program(self.model_name, None, "block").d_in
        rows = decode_raw(body, FLOAT32, Expected(self.model_name, width))
        tensor = Input.model_construct(name="embeddings", datatype="FP32", shape=list(rows.shape))
        return Envelope(inputs=[tensor], parameters={"binary_data_output": True}), rows

    def _encode(self, envelope: Envelope, shape: list[int], rows: Array, result: Result) -> Steps[Reply]:
        tensor: dict[str, Any] = {"name": "output", "datatype": envelope.inputs[0].datatype, "shape": shape}
        fields = {"model_name": self.model_name, "model_version": "1", "id": envelope.id or "", "outputs": [tensor]}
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
    count, dtype = math.prod(tensor.shape), _TYPES[tensor.datatype]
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
