"""The JSON of the API: a caller's request, the upstream's reply, and our own."""

import base64
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from ffnserve_ir.errors import quoted

from ...core.request import FLOAT32
from ...core.ticket import PAUSE, Steps
from ...core.validation import all_finite
from ...engine import Array
from ...errors import RequestError, upstream_failed
from ..json_writing import NUMBER_BYTES, NUMBERS_IN_A_STEP
from ..messages import Body

MAX_INPUTS = 2048  # This is OpenAI's own limit.
_VALUE_BYTES = 96  # Parsing makes two objects of each value in the JSON.
_ITEM_BYTES, _ENVELOPE_BYTES = 64, 256  # What our reply takes around each vector, and around them all.

_Count = Annotated[int, Field(ge=0, lt=1 << 53)]
_T = TypeVar("_T")
_List = Annotated[list[_T], Field(fail_fast=True)]  # A long list would otherwise cost an error for each of its items.
Inputs = _List[str] | _List[_List[_Count]]  # These are texts, or the token ids of each.


class EmbeddingsRequest(BaseModel):
    # `read_request` refuses the first unknown key. pydantic would make an error of every one.
    model_config = ConfigDict(extra="allow", strict=True, json_schema_extra={"additionalProperties": False})

    model: str = Field(description="A served model, or one layer of it as `NAME/layers/3`")
    input: str | Inputs | _List[_Count] = Field(description="A text, or a list of texts")
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: PositiveInt | None = Field(None, description="If given, it must be the model's output width")
    user: str | None = Field(None, description="Ignored")

    def inputs(self) -> Inputs:
        """One item for each vector that is asked for."""
        given: Any = self.input
        is_single = isinstance(given, str) or (given and isinstance(given[0], int))
        return [given] if is_single else given


class Usage(BaseModel):
    prompt_tokens: _Count = 0
    total_tokens: _Count = 0


class _Item(BaseModel):
    index: int
    embedding: str | _List[float]


class _UpstreamReply(BaseModel):
    data: _List[_Item]
    usage: Usage | None = None


class Vectors(NamedTuple):
    rows: Array  # [inputs, width] in float32, in the order of the inputs
    usage: Usage


def parsed_bytes(text: bytes | bytearray) -> int:
    """About how much memory this JSON takes once it is parsed."""
    return 2 * len(text) + _VALUE_BYTES * sum(map(text.count, b",[{"))


def read_request(text: bytes) -> EmbeddingsRequest:
    try:
        request = EmbeddingsRequest.model_validate_json(text)
    except ValidationError as error:
        raise _refusal(error) from None
    for key in request.model_extra or ():
        keys = ", ".join(EmbeddingsRequest.model_fields)
        raise RequestError("wrong_key", f"the body has the unknown key {quoted(key)}; the keys are {keys}")
    if not 0 < (count := len(request.inputs())) <= MAX_INPUTS:
        raise RequestError("wrong_shape", f"input has {count} texts; send 1 to {MAX_INPUTS} at once")
    return request


def _refusal(error: ValidationError) -> RequestError:
    first = error.errors()[0]
    if not first["loc"]:
        return RequestError("undecodable", f'{first["msg"]}; send {{"model": "NAME", "input": ["a text"]}}')
    key = quoted(first["loc"][0])
    if first["type"] == "missing":
        return RequestError("wrong_key", f"the body has no key {key}; it needs model and input")
    if first["loc"][0] == "input":
        return RequestError("wrong_type", f"input is {quoted(first['input'])}; send a text, or a list of texts")
    return RequestError("bad_option", f"{key} is {quoted(first['input'])}: {first['msg']}")


def read_vectors(text: bytearray, count: int) -> Vectors:
    """Reads the upstream's reply to `count` inputs. No error quotes it, since it may repeat the upstream's key."""
    try:
        reply = _UpstreamReply.model_validate_json(text, strict=True)
        items = sorted(reply.data, key=lambda item: item.index)
        vectors = [_vector(item.embedding) for item in items]
    except ValueError:
        raise upstream_failed("did not answer in the form of OpenAI's embeddings API; check --embeddings-url") from None
    if len(items) != count:
        raise upstream_failed(f"gave {len(items)} vectors for {count} texts")
    if any(item.index != index for index, item in enumerate(items)):
        raise upstream_failed(f"did not number its vectors 0 to {count - 1}, so they cannot be matched to the texts")
    if len(widths := {len(vector) for vector in vectors}) > 1:
        raise upstream_failed(f"gave vectors of different widths, from {min(widths)} to {max(widths)}")
    rows = np.stack(vectors)
    if not all_finite(rows):
        raise upstream_failed("gave a vector with NaN, infinity, or a number too large for float32")
    return Vectors(rows, reply.usage or Usage())


def _vector(embedding: str | list[float]) -> Array:
    if isinstance(embedding, str):
        return np.frombuffer(base64.b64decode(embedding, validate=True), FLOAT32)
    with np.errstate(over="ignore"):
        return np.array(embedding, FLOAT32)


def reply_bytes(request: EmbeddingsRequest, width: int) -> int:
    """The most that `write_reply` writes."""
    vector = 16 * width // 3 + 4 if request.encoding_format == "base64" else width * NUMBER_BYTES
    return len(request.inputs()) * (vector + _ITEM_BYTES) + len(request.model) + _ENVELOPE_BYTES


def write_reply(request: EmbeddingsRequest, rows: Array, usage: Usage) -> Steps[list[Body]]:
    """`rows` is [inputs, width]. They are written a few at a time, since orjson holds the GIL while it writes."""
    chunks: list[Body] = [b'{"object":"list","data":']
    step, as_base64 = max(1, NUMBERS_IN_A_STEP // rows.shape[1]), request.encoding_format == "base64"
    for start in range(0, len(rows), step):
        if start:
            yield PAUSE
        items = [
            {"object": "embedding", "index": index, "embedding": base64.b64encode(row).decode() if as_base64 else row}
            for index, row in enumerate(np.ascontiguousarray(rows[start : start + step]), start)
        ]
        chunks += [b"," if start else b"[", orjson.dumps(items, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]]
    return [*chunks, b'],"model":%b,"usage":%b}' % (orjson.dumps(request.model), orjson.dumps(usage.model_dump()))]
