"""onnxruntime's CPU provider cannot compute in bf16, so such a stage gets a second graph that is widened to fp32.

Each result that was bf16 is still rounded to it, so that the error which export measures is near what a card will give.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ffnserve_ir.folder.manifest import Stage

from .folder import Folder
from .storing import widen_weight

_FP32, _BF16 = TensorProto.FLOAT, TensorProto.BFLOAT16


def with_cpu_graph(stage: Stage, folder: Folder) -> Stage:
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
    computed = {name for node in graph.node for name in node.output}
    for tensor in graph.initializer:
        if tensor.data_type == _BF16 and f"{tensor.name}/fp32" not in computed:
            widen_weight(graph, tensor.name)
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in narrow:
                node.output[index] = f"{name}/fp32"
                nodes += [_cast(f"{name}/fp32", f"{name}/bf16", _BF16), _cast(f"{name}/bf16", name, _FP32)]
    graph.ClearField("node")
    graph.node.extend(nodes)
    name = folder.add_bytes(".onnx", model.SerializeToString())
    return stage.model_copy(update={"cpu_graph": name})


def _cast(source: str, target: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=to)
