"""Reads a .onnx file, and runs it as a module."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from google.protobuf.message import DecodeError, Message
from torch import Tensor, nn

from ...errors import ExportError
from .stable_ops import with_stable_ops
from .survey import normalised, plain_session


class OnnxFile(nn.Module):
    """`shape` is that of its input, with None for an axis of any size."""

    judge = f"onnxruntime {ort.__version__}, running the file's graph with no optimisation"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._proto = _read(path)
        for tensor in list(_external_tensors(self._proto)):
            _load_external_data(path, tensor)
        model = normalised(self.read(), "")
        declared = self._proto.graph.input
        stored = {each.name for each in self._proto.graph.initializer}
        x = next(each for each in declared if each.name not in stored).type.tensor_type
        self.shape = [max(size.dim_value, 0) or None for size in x.shape.dim] or [None, None]
        self.weight_shapes = [weight.shape for weight in model.weights.values()]
        self._session = plain_session(model._replace(proto=with_stable_ops(model.proto, for_cpu=True)))

    def read(self) -> ir.Model:
        return ir.from_proto(copy.deepcopy(self._proto))  # It shares its tensors, and renames them in place.

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {"input": x.numpy()})[0])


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
