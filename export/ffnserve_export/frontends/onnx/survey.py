"""Brings a model into one form, and runs it at a few sizes to learn the shape of every value."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx_ir.passes import common as passes

from ffnserve_ir.matrix import Array
from ffnserve_server.engine.onnx.builder import OnnxModel, element_of
from ffnserve_server.engine.onnx.sessions import open_session, session_options

from ...errors import ExportError, UnfitError
from ..probes import Interface

_WEIGHT_TYPES = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.UINT8, ir.DataType.INT8)
_LEAST_WEIGHT = 65  # A smaller tensor may be an operator's setting, and stays in the graph.
_IR_VERSIONS = 8, 10  # Before version 4, every constant had to be an input too. onnxruntime may not know the newest.
_SIZES = (2, 3), (5, 7)  # The two sizes of the first axis, and of the second

Shape = tuple[int, ...]


class Survey:
    """`shapes` and `values` have an entry for each run. A sequence model always runs at its longest."""

    def __init__(self, source: ir.Model, interface: Interface, prefix: str) -> None:
        """`prefix` sets the model's weights apart from those of the rest of its layer."""
        self.interface, self.prefix = interface, prefix
        tokens = interface.shortest if interface.length == interface.shortest else "tokens"
        self.model = normalised(source, prefix, [*("batch", tokens)[: interface.axes - 1], interface.d_in])
        graph = self.model.proto.graph
        self.nodes, self.x, self.y = list(graph.node), graph.input[0].name, graph.output[0].name
        self.opset = next((each.version for each in self.model.proto.opset_import if each.domain in ("", "ai.onnx")), 1)
        self.data, sized = {self.x}, set[str]()  # These depend on the input's values, and those only on its shape.
        for node in self.nodes:
            if any(each.HasField("g") for each in node.attribute):
                raise UnfitError(
                    f"the module has an {node.op_type} that depends on its input's values or on their number"
                )
            if node.op_type in ("Shape", "Size") or (sized & {*node.input} and not self.data & {*node.input}):
                sized.update(node.output)
            elif self.data & {*node.input}:
                self.data.update(filter(None, node.output))
        self.sized = sized - self.data
        self.shapes: list[dict[str, Shape]] = []
        self.values: list[dict[str, Array]] = []  # These are all but `data`.

    def run_batches(self) -> None:
        """The first run has the smaller size on each axis of the batch. Each later one has the larger on one."""
        axes, d_in, _, length = self.interface[:4]
        dynamic, fixed = _SIZES[: 1 if length else axes - 1], [*filter(None, [length]), d_in]
        larger_axes = range(-1, len(dynamic))
        self._run([[*(sizes[axis == larger] for axis, sizes in enumerate(dynamic)), *fixed] for larger in larger_axes])

    def run_one_sequence(self) -> None:
        self._run([[1, self.interface.length or 1, self.interface.d_in]])

    def part_for(self, name: str) -> tuple[Callable[[dict[str, Array]], Array], list[str]]:
        """A function that computes `name` from the nearest values of `data`, and their names."""
        nodes, needed = list[onnx.NodeProto](), {name}
        for node in reversed(self.nodes):
            if name in node.output or needed & self.sized & {*node.output}:
                nodes.insert(0, node)
                needed.update(filter(None, node.input))
        sources = sorted(needed & self.data - {name})
        constants = {each: np.asarray(self.values[0][each]) for each in needed - self.data - self.sized}
        types = dict.fromkeys(sources, np.dtype("f4")) | {each: array.dtype for each, array in constants.items()}
        inputs = [helper.make_tensor_value_info(each, element_of(dtype), None) for each, dtype in types.items()]
        graph, whole = helper.make_graph(nodes, "part", inputs, [onnx.ValueInfoProto(name=name)]), self.model.proto
        session = plain_session(
            OnnxModel(onnx.ModelProto(graph=graph, opset_import=whole.opset_import, ir_version=whole.ir_version))
        )
        return lambda given: _computed(session, [name], constants | given)[0], sources

    def _run(self, inputs: list[list[int]]) -> None:
        self.shapes, self.values, sized = [], [], self.sized
        proto = onnx.ModelProto()
        proto.CopyFrom(self.model.proto)
        known: dict[str, Any] = {each.name: self.model.weights.get(each.name) for each in proto.graph.initializer}
        known |= {
            each.name: numpy_helper.to_array(each) for each in proto.graph.initializer if known[each.name] is None
        }
        constants = [name for node in self.nodes for name in node.output if name and name not in self.data | sized]
        proto.graph.node.extend(helper.make_node("Shape", [name], [f"shape of {name}"]) for name in self.data)
        changing = [*sized, *(f"shape of {name}" for name in self.data)]
        proto.graph.ClearField("output")
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*changing, *constants))
        session = plain_session(self.model._replace(proto=proto))
        for shape in inputs:
            wanted = changing if self.values else [*changing, *constants]
            results = _computed(session, wanted, {self.x: np.ones(shape, "f4")})
            found = known = known | dict(zip(wanted, results, strict=True))
            self.values.append(found)
            shapes = {name: np.shape(value) for name, value in found.items()}
            self.shapes.append(shapes | {name: tuple(found[f"shape of {name}"].tolist()) for name in self.data})

    def setting(self, node: onnx.NodeProto, name: str, position: int | None = None, default: Any = None) -> Any:
        """An attribute or, in the opsets that made it one, the constant input at this position."""
        if position is not None and position < len(node.input) and node.input[position]:
            if node.input[position] in self.data:
                raise UnfitError(f"the {name} of the module's {node.op_type} depend on its input's values")
            return self.values[0][node.input[position]].tolist()
        return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _computed(session: ort.InferenceSession, names: list[str], feeds: dict[str, Array]) -> list[Array]:
    try:
        return list(session.run(names, feeds))
    except Exception as error:  # onnxruntime's exceptions share no other base.
        shape = list(next(iter(feeds.values())).shape)
        raise UnfitError(f"once exported, the module fails on input of shape {shape}: {error}") from error


def normalised(model: ir.Model, prefix: str, shape: list[int | str] | None = None) -> OnnxModel:
    """One graph from `input`, with its weights outside it. Given its input's `shape`, it also folds constants."""
    graph = model.graph
    passes.InlinePass()(model)
    passes.RemoveInitializersFromInputsPass()(model)
    # A graph that was saved for one size of batch usually works for any. Running it shows whether it does.
    for value in graph.inputs:
        value.shape = None if shape is None else ir.Shape(shape)
    for value in (value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs):
        value.shape = None
    model.ir_version = min(max(model.ir_version, _IR_VERSIONS[0]), _IR_VERSIONS[1])
    if shape is not None:
        from onnxscript.optimizer import fold_constants_ir

        # Only folding is safe. The rest of its optimiser takes adding 1e-8 for doing nothing.
        fold_constants_ir(model, onnx_shape_inference=True)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.RemoveUnusedNodesPass()(model)
    passes.ClearMetadataAndDocStringPass()(model)  # Metadata holds the paths of the machine that made the file.
    weights = {}
    for number, value in enumerate(list(graph.initializers.values())):
        tensor = value.const_value
        del graph.initializers[str(value.name)]
        value.name = f"{prefix}constant/{number}"
        if tensor is not None and tensor.dtype in _WEIGHT_TYPES and tensor.size >= _LEAST_WEIGHT:
            weights[value.name] = np.ascontiguousarray(tensor.numpy())
            value.const_value = ir.ExternalTensor(
                "weights", None, None, tensor.dtype, shape=ir.Shape(weights[value.name].shape), name=value.name
            )
        graph.register_initializer(value)
    for number, node in enumerate(ir.traversal.RecursiveGraphIterator(graph)):
        node.name = f"source/{node.op_type}_{number}"  # No name of its own is left to clash with ours.
        for place, value in enumerate(node.outputs):
            value.name = value.name and f"{node.name}_{place}"
    for value, name in zip(graph.inputs, ("input", "mask"), strict=False):
        value.name = name
    return OnnxModel(ir.to_proto(model), weights)


def plain_session(model: OnnxModel) -> ort.InferenceSession:
    options = session_options()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return open_session(model, options, "CPUExecutionProvider")
    except Exception as error:  # onnxruntime's exceptions share no other base.
        has_doubles = any(each.data_type == onnx.TensorProto.DOUBLE for each in model.proto.graph.initializer)
        advice = "; it has few operators in float64, so call .float() on the module" if has_doubles else ""
        raise ExportError(f"onnxruntime cannot load it: {str(error).strip()}{advice}") from error
