"""Takes an ONNX graph that was made elsewhere as a layer's one stage."""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import torch
from google.protobuf.message import DecodeError, Message
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from ..errors import ExportError
from ..stages import Plan
from ..storing import Traced
from ..tails import with_exact_tails
from .probes import find_width, has_batch_axis, plan_declared
from .tracing import mark_shape_nodes, quiet

_SCRIPT_OPSET = 20  # PyTorch's exporter of TorchScript goes no further.
_WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.UINT8)
_LEAST_WEIGHT = 65  # A smaller tensor may be an operator's setting, and stays in the graph.
_IR_VERSION = 8  # Before version 4, every constant had to be an input too.


class _Graph(nn.Module):
    """A graph of one input and one output. As a module, it runs on onnxruntime with no optimisation."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        super().__init__()
        self._model = model = ir.from_proto(proto)
        graph = model.graph
        passes.InlinePass()(model)
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
        passes.RemoveInitializersFromInputsPass()(model)
        passes.ClearMetadataAndDocStringPass()(model)  # Metadata holds the paths of the machine that made the file.
        if (len(graph.inputs), len(graph.outputs)) != (1, 1):
            names = [", ".join(str(value.name) for value in values) for values in (graph.inputs, graph.outputs)]
            raise ExportError(
                f"it takes ({names[0]}) and gives ({names[1]}), and must have one input and one output; "
                "cut out the part to serve with onnx.utils.extract_model"
            )
        self._x, self._y = graph.inputs[0], graph.outputs[0]
        for value in (self._x, self._y):
            if value.dtype != ir.DataType.FLOAT:
                raise ExportError(f"its {value.name} is {value.dtype}; it must take and give float32 embeddings")
        self.shape = [size if isinstance(size, int) and size > 0 else None for size in self._x.shape or (None, None)]
        self.weights = self._take_weights()
        self._forget_shapes()
        model.ir_version = max(model.ir_version, _IR_VERSION)
        options = ort.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
        try:
            self._session = ort.InferenceSession(
                with_exact_tails(self._bytes(), True), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise ExportError(f"onnxruntime cannot load it: {error}") from error

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run(None, {"source/x": x.numpy(), **self.weights})[0])

    def as_stage(self, plan: Plan, batch_axis: bool) -> Traced:
        """It is given the input `x` and the output `y` of a stage. This may be done only once."""
        graph = self._model.graph
        lead = [-1] if plan.kind == "position_wise" else [-1, plan.min_length]
        axes = ["tokens"] if plan.kind == "position_wise" else ["sequences", plan.min_length]
        x = ir.val("x", ir.DataType.FLOAT, [*axes, plan.d_in])
        first = self._reshape(x, [1] * (batch_axis and len(lead) == 1) + [*lead, plan.d_in], "x_for_source")
        last = self._reshape(self._y, [*lead, plan.d_out], "y")
        last.outputs[0].shape = ir.Shape([*axes, plan.d_out])
        graph.outputs[0] = last.outputs[0]
        ir.convenience.replace_all_uses_with(self._x, first.outputs[0])
        graph.inputs[0] = x
        graph.extend([first, last])
        graph.sort()
        mark_shape_nodes(graph)
        return Traced(self._bytes(), {name: torch.tensor(weight) for name, weight in self.weights.items()})

    def _reshape(self, value: ir.Value, shape: list[int], name: str) -> ir.Node:
        sizes = ir.val(f"{name}_shape", const_value=ir.tensor(np.array(shape, np.int64)))
        self._model.graph.register_initializer(sizes)
        return ir.node("Reshape", [value, sizes], outputs=[ir.val(name, ir.DataType.FLOAT)], name=f"to_{name}")

    def _take_weights(self) -> dict[str, np.ndarray]:
        """They become inputs, so that they can be stored apart. Every name is replaced, so none can clash with ours."""
        graph, weights = self._model.graph, {}
        for number, value in enumerate(list(graph.initializers.values())):
            tensor = value.const_value
            del graph.initializers[str(value.name)]
            value.name = f"source/constant_{number}"
            if tensor is not None and tensor.dtype in _WEIGHT_TYPES and tensor.size >= _LEAST_WEIGHT:
                weights[value.name], value.const_value = tensor.numpy(), None
                value.dtype, value.shape = tensor.dtype, ir.Shape(tensor.shape.numpy())
                graph.inputs.append(value)
            else:
                graph.register_initializer(value)
        for number, node in enumerate(ir.traversal.RecursiveGraphIterator(graph)):
            node.name = f"{node.op_type}_{number}"
            for place, value in enumerate(node.outputs):
                value.name = value.name and f"source/{node.name}_{place}"
        self._x.name = "source/x"
        return weights

    def _forget_shapes(self) -> None:
        """A graph that was saved for one size of batch usually works for any. Running it shows whether it does."""
        self._x.shape = None
        for node in ir.traversal.RecursiveGraphIterator(self._model.graph):
            for value in node.outputs:
                value.shape = None
        passes.ShapeInferencePass(strict_mode=False)(self._model)  # It finds the types, which marking shapes needs.

    def _bytes(self) -> bytes:
        return bytes(ir.to_proto(self._model).SerializeToString())


def plan_onnx_file(path: Path) -> Plan:
    proto = _read(path)
    for tensor in list(_external_tensors(proto)):
        _load_external_data(path, tensor)
    graph = _Graph(proto)
    d_in = graph.shape[-1] if graph.shape else None
    lead = [size or 2 for size in graph.shape[:-1]]
    plan = plan_declared(graph, graph.shape, d_in or find_width(graph, map(np.shape, graph.weights.values()), [lead]))
    judge = f"onnxruntime {ort.__version__}, running the file's graph with no optimisation"
    return replace(plan, graph=graph.as_stage(plan, len(graph.shape) == 3), judge=judge)


def files_of_onnx(path: Path) -> dict[str, Path]:
    """The model and its external data, by their paths within its folder."""
    files = sorted({_weights_file(path, tensor) for tensor in _external_tensors(_read(path))})
    return {path.name: path} | {str(file.relative_to(path.parent.resolve())): file for file in files}


def with_script_graph(plan: Plan, module: nn.Module) -> Plan:
    """Only PyTorch's older exporter takes TorchScript. The module itself still gives the answers."""
    lead = [2, plan.max_length or 5] if has_batch_axis(plan) else [5]
    axes = {"x": dict(enumerate(["rows", "tokens"][: 1 if plan.max_length else len(lead)]))}
    example, file = (torch.zeros(*lead, plan.d_in),), cast(Any, io.BytesIO())
    try:
        with quiet():
            torch.onnx.export(
                module, example, file, dynamo=False, opset_version=_SCRIPT_OPSET, input_names=["x"], dynamic_axes=axes
            )
    except RuntimeError as error:
        raise ExportError(f"PyTorch cannot export the module to ONNX: {str(error).strip().splitlines()[0]}") from error
    return replace(plan, graph=_Graph(onnx.load_from_string(file.getvalue())).as_stage(plan, has_batch_axis(plan)))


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
