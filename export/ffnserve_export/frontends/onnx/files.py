"""Reads a .onnx file, and runs it as a module."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Self, cast

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from google.protobuf.message import DecodeError, Message
from torch import Tensor

from ...errors import ExportError
from ..calling import Declared, Mask, Output
from . import signature
from .stable_ops import with_stable_ops
from .survey import normalised, plain_session

_INPUT_TYPES: dict[int, torch.dtype] = {
    onnx.TensorProto.FLOAT: torch.float32,
    onnx.TensorProto.BOOL: torch.bool,
    onnx.TensorProto.UINT8: torch.uint8,
    onnx.TensorProto.INT32: torch.int32,
    onnx.TensorProto.INT64: torch.int64,
}


class OnnxFile(Declared):
    judge = f"onnxruntime {ort.__version__}, running the file's graph with no optimisation"

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__()
        self._proto = proto
        self.declare([_described(each) for each in signature.inputs_of(proto.graph)])
        model = normalised(self.read(), "")
        self.weight_shapes = [weight.shape for weight in model.weights.values()]
        self._session = plain_session(model._replace(proto=with_stable_ops(model.proto, for_cpu=True)))

    @classmethod
    def open(cls, path: Path, output: Output = None) -> Self:
        proto = _read(path)
        for tensor in list(_external_tensors(proto)):
            _load_external_data(path, tensor)
        signature.keep_one_output(proto.graph, output)
        signature.take_float32(proto.graph)
        return cls(proto)

    def with_one_input(self, mask: Mask | None, shape: list[int] | None) -> Self:
        """What `Called` is to a module."""
        if not (mask or shape):
            return self
        proto = copy.deepcopy(self._proto)
        if mask:
            signature.make_mask(proto.graph, mask)
        if shape:
            signature.take_rows(proto.graph, shape)
        return type(self)(proto)

    def read(self) -> ir.Model:
        return ir.from_proto(copy.deepcopy(self._proto))  # It shares its tensors, and renames them in place.

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        feeds = {"input": x.numpy()} | (
            {"mask": mask.to(self.mask[0]).numpy()} if self.mask and mask is not None else {}
        )
        return torch.from_numpy(self._session.run(None, feeds)[0])


def _described(value: onnx.ValueInfoProto) -> tuple[str, torch.dtype, list[int | None]]:
    tensor = value.type.tensor_type
    if tensor.elem_type not in _INPUT_TYPES:
        kind = onnx.TensorProto.DataType.Name(tensor.elem_type)
        raise ExportError(f"its {value.name} is {kind}; it must take float32 embeddings")
    shape = [max(size.dim_value, 0) or None for size in tensor.shape.dim] or [None, None]
    return value.name, _INPUT_TYPES[tensor.elem_type], shape


def files_of_onnx(path: Path) -> dict[str, Path]:
    """The model and its external data, by their paths within its folder."""
    files = sorted({_weights_file(path, tensor) for tensor in _external_tensors(_read(path))})
    return {path.name: path} | {str(file.relative_to(path.parent.resolve())): file for file in files}


def _read(path: Path) -> onnx.ModelProto:
    try:
        proto = onnx.load_from_string(path.read_bytes())
    except DecodeError as error:
        raise ExportError("it is not an ONNX model, or is cut off; check that the whole file was copied") from error
    if not proto.graph.node:
        raise ExportError("it holds no ONNX graph; check that the whole file was copied")
    return proto


def _external_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """A tensor may lie at any depth: in a branch, a function or an attribute."""
    if isinstance(message, onnx.TensorProto):
        if message.data_location == onnx.TensorProto.EXTERNAL:
            yield message
        return
    for field, content in message.ListFields():
        if field.message_type:
            for part in [content] if isinstance(content, Message) else content:
                yield from _external_tensors(part)


def _load_external_data(path: Path, tensor: onnx.TensorProto) -> None:
    """Moves the data into the tensor. A library that met the file's name would look in the working folder."""
    with _weights_file(path, tensor).open("rb") as file:
        stored = cast(ir.ExternalTensor, ir.serde.deserialize_tensor(tensor))
        file.seek(stored.offset or 0)
        data = file.read(stored.nbytes)
    if len(data) != stored.nbytes or stored.length not in (None, 0, stored.nbytes):
        raise ExportError(f"its weights in {stored.location!r} are cut off or of the wrong size; copy that file again")
    tensor.raw_data, tensor.data_location = data, onnx.TensorProto.DEFAULT
    tensor.ClearField("external_data")


def _weights_file(path: Path, tensor: onnx.TensorProto) -> Path:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    file = (path.parent / str(location)).resolve()
    if not file.is_relative_to(path.parent.resolve()):
        raise ExportError(f"it names weights in {location!r}, which leads outside its folder; copy them beside it")
    if not file.is_file():
        raise ExportError(f"its weights are in {location!r}, which is missing; copy that file beside it")
    return file
