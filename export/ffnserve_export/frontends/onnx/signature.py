"""Changes a file's model in place, so that it takes one tensor of float32 and gives one."""

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper

from ..calling import Mask, Output, choose_output

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    stored = {each.name for each in graph.initializer}  # Old files list their weights as inputs too.
    return [each for each in graph.input if each.name not in stored]


def keep_one_output(graph: onnx.GraphProto, key: Output) -> None:
    makers = {name: node for node in graph.node for name in node.output}
    stored = {each.name: each for each in graph.initializer}
    outputs = {}
    for each in graph.output:
        name, element = each.name, each.type.tensor_type.elem_type
        while name in makers and makers[name].op_type in ("Identity", "ZipMap"):
            # skl2onnx turns a classifier's probabilities into a dict for each row.
            name, element = makers[name].input[0], TensorProto.FLOAT if makers[name].op_type == "ZipMap" else element
        if (last := makers.get(name)) and last.op_type == "Reshape" and (shape := stored.get(last.input[-1])):
            # It also puts all of a regressor's targets in one column.
            name = last.input[0] if numpy_helper.to_array(shape).tolist() == [-1, 1] else name
        outputs[each.name] = name, element
    name, _ = choose_output(outputs, [each for each in outputs if outputs[each][1] in _FLOATS], key)
    graph.node.append(helper.make_node("Cast", [name], ["ffnserve/y"], to=TensorProto.FLOAT))
    graph.ClearField("output")
    graph.output.append(helper.make_tensor_value_info("ffnserve/y", TensorProto.FLOAT, None))


def take_float32(graph: onnx.GraphProto) -> None:
    if inputs_of(graph) and (x := inputs_of(graph)[0]).type.tensor_type.elem_type == TensorProto.DOUBLE:
        _prepend(graph, helper.make_node("Cast", ["ffnserve/float32"], [x.name], to=TensorProto.DOUBLE))
        x.name, x.type.tensor_type.elem_type = "ffnserve/float32", TensorProto.FLOAT


def take_rows(graph: onnx.GraphProto, shape: list[int]) -> None:
    x = inputs_of(graph)[0]
    _prepend(graph, helper.make_node("Reshape", ["ffnserve/rows", _stored(graph, "shape", np.array(shape))], [x.name]))
    x.name = "ffnserve/rows"


def make_mask(graph: onnx.GraphProto, mask: Mask) -> None:
    """Its second input becomes the mask of sequences with no padding."""
    x, given = inputs_of(graph)
    real, axes = torch.tensor(mask.real).to(mask.dtype).numpy(), np.arange(2)
    sizes = ["ffnserve/sizes", *([_stored(graph, "one", np.ones(1, np.int64))] if mask.axes == 3 else [])]
    _prepend(
        graph,
        helper.make_node("Shape", [x.name], ["ffnserve/shape_of_x"]),
        helper.make_node("Gather", ["ffnserve/shape_of_x", _stored(graph, "axes", axes)], ["ffnserve/sizes"]),
        helper.make_node("Concat", sizes, ["ffnserve/mask_shape"], axis=0),
        helper.make_node("Expand", [_stored(graph, "real", real), "ffnserve/mask_shape"], [given.name]),
    )
    graph.input.remove(given)


def _stored(graph: onnx.GraphProto, name: str, array: np.typing.NDArray[np.generic]) -> str:
    graph.initializer.append(numpy_helper.from_array(array, f"ffnserve/{name}"))
    return f"ffnserve/{name}"


def _prepend(graph: onnx.GraphProto, *nodes: onnx.NodeProto) -> None:
    for node in reversed(nodes):
        graph.node.insert(0, node)
