"""The CPU cannot run bf16. To verify such a layer there, its own graphs and weights are widened to fp32.

Each result that was bf16 is still rounded to it, so that the measured error is near what a card will give.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ffnserve_server.format.manifest import Layer, Stage

from .folder import Folder

_FP32, _BF16 = TensorProto.FLOAT, TensorProto.BFLOAT16


def widened(layer: Layer, folder: Folder) -> Layer:
    """No manifest names the new graphs, so publishing removes them."""
    stages = {name: _widened(stage, folder) for name, stage in layer.stages.items()}
    return layer.model_copy(update={"stages": stages})


def _widened(stage: Stage, folder: Folder) -> Stage:
    model = onnx.load(folder.path / stage.graph, load_external_data=False)
    graph = model.graph
    narrow = {value.name for value in (*graph.value_info, *graph.output) if value.type.tensor_type.elem_type == _BF16}
    del graph.value_info[:]
    for put in (*graph.input, *graph.output):
        if put.type.tensor_type.elem_type == _BF16:
            put.type.tensor_type.elem_type = _FP32
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i == _BF16:
            attribute.i = _FP32
        elif attribute.t.data_type == _BF16:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
    nodes = []
    for tensor in graph.initializer:
        if tensor.data_type == _BF16:
            nodes.append(_cast(f"{tensor.name}/bf16", tensor.name, _FP32))
            tensor.name += "/bf16"
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in narrow:
                node.output[index] = f"{name}/fp32"
                nodes += [_cast(f"{name}/fp32", f"{name}/bf16", _BF16), _cast(f"{name}/bf16", name, _FP32)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    return Stage(
        graph=folder.add(".onnx", lambda path: path.write_bytes(model.SerializeToString())), weights=stage.weights
    )


def _cast(source: str, target: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=to)
