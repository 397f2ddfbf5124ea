"""The CPU cannot run bf16. To verify such a layer there, its own graphs and weights are widened to fp32."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ffnserve_server.manifest import Layer, Stage

from .folder import Folder


def widened(layer: Layer, folder: Folder) -> Layer:
    """No manifest names the new graphs, so publishing removes them."""
    stages = {name: _widened(stage, folder) for name, stage in layer.stages.items()}
    return layer.model_copy(update={"stages": stages})


def _widened(stage: Stage, folder: Folder) -> Stage:
    model = onnx.load(folder.path / stage.graph, load_external_data=False)
    graph = model.graph
    del graph.value_info[:]
    for put in (*graph.input, *graph.output):
        if put.type.tensor_type.elem_type == TensorProto.BFLOAT16:
            put.type.tensor_type.elem_type = TensorProto.FLOAT
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "to" and attribute.i == TensorProto.BFLOAT16:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type == TensorProto.BFLOAT16:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(np.float32)))
    for tensor in graph.initializer:
        if tensor.data_type == TensorProto.BFLOAT16:
            graph.node.insert(0, helper.make_node("Cast", [f"{tensor.name}/bf16"], [tensor.name], to=TensorProto.FLOAT))
            tensor.name += "/bf16"
    return Stage(graph=folder.add(".onnx", lambda path: path.write_bytes(model.SerializeToString())))
