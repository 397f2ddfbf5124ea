"""Stores a model that cannot be lifted as one opaque node, which onnxruntime runs."""

import numpy as np
import torch
from onnx import NodeProto, helper

from ffnserve_ir.folder.files import name_for
from ffnserve_ir.matrix import Array, StoredMatrix
from ffnserve_ir.operations import Opaque
from ffnserve_ir.weight_formats import FP32
from ffnserve_server.engine.onnx.builder import SHAPE_NODE, OnnxBuilder, Target

from ..converter import Converter
from .stable_ops import with_stable_ops
from .survey import Survey


def add_opaque(converter: Converter, survey: Survey, x: str) -> str:
    is_rounded = converter.options.precision is not FP32 and survey.opset >= 13
    products = {node.name: found for node in survey.nodes if is_rounded and (found := _linear(survey, node))}
    rounded = {name: (converter.matrix(torch.tensor(weight)), bias) for name, (weight, bias) in products.items()}
    converter.formats += [matrix.format for matrix, _ in rounded.values()]
    weights = dict(survey.model.weights)
    for name, weight in weights.items():
        if weight.dtype == np.float32 and weight.ndim > 1 and not rounded:
            matrix = converter.matrix(torch.tensor(weight).flatten(1), rounds=False)
            weights[name] = matrix.weight.reshape(weight.shape)
            converter.formats.append(matrix.format)
    files = []
    for is_cpu in (False, True):
        builder = _build(converter, survey, Target(is_cpu), weights, rounded)
        model = builder.finish((each.domain, each.version) for each in survey.model.proto.opset_import)
        converter.tensors |= dict(model.weights)
        converter.models.append(with_stable_ops(model.proto, is_cpu).SerializeToString())
        files.append(name_for(converter.models[-1], ".onnx"))
    interface = survey.interface
    cpu_file, is_variable = None if files[1] == files[0] else files[1], interface.shortest < (interface.length or 0)
    return converter.add(
        Opaque(files[0], interface.d_out, cpu_file, bool(interface.length), is_variable, interface.pooled), x
    )


def _linear(survey: Survey, node: NodeProto) -> tuple[Array, Array | None] | None:
    """The weight [outputs, inputs] and the bias, if the node is a linear layer."""
    if node.op_type not in ("MatMul", "Gemm") or node.input[0] not in survey.data or survey.data & {*node.input[1:]}:
        return None
    weight, *bias = (survey.values[0][name] for name in filter(None, node.input[1:]))
    settings = [
        survey.setting(node, key, default=plain) == plain for key, plain in (("alpha", 1), ("beta", 1), ("transA", 0))
    ]
    if not all(settings) or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    weight = weight if survey.setting(node, "transB") else weight.T
    return None if bias and bias[0].shape != (len(weight),) else (np.ascontiguousarray(weight), next(iter(bias), None))


def _build(
    converter: Converter,
    survey: Survey,
    target: Target,
    weights: dict[str, Array],
    rounded: dict[str, tuple[StoredMatrix, Array | None]],
) -> OnnxBuilder:
    """The model from `x` to `y`, which are [tokens, width] or [sequences, tokens, width]. A pooled `y` has 2 axes."""
    builder, (axes, d_in, d_out, length, _, pooled) = OnnxBuilder(target), survey.interface
    op, graph, precision = builder.node, builder.graph, converter.precision()
    lead = ["sequences", "tokens"] if length else ["tokens"]
    x = builder.input("x", [*lead, d_in])
    x = x if length else op("Reshape", x, [*[1] * (axes - 2), -1, d_in])
    needed = {survey.y}
    nodes = []
    for node in reversed(survey.nodes):
        if needed & {*node.output}:
            needed.update(node.input[:1] if node.name in rounded else node.input)
            nodes.append(node)
    graph.initializer.extend(each for each in survey.model.proto.graph.initializer if each.name in needed - {*weights})
    graph.value_info.extend(each for each in survey.model.proto.graph.value_info if each.name in needed)
    names = {survey.x: x}
    names |= {
        name: builder.weight(name, w, survey.model.weights[name].dtype) for name, w in weights.items() if name in needed
    }
    for node in reversed(nodes):
        inputs = [names.get(name, name) for name in node.input]
        if node.name in rounded:
            matrix, bias = rounded[node.name]
            rows = builder.rounded(op("Reshape", inputs[0], [-1, matrix.inputs]), precision)
            y = builder.product(rows, f"{survey.prefix}{node.name}", matrix, bias, precision)
            y = builder.wide(builder.rounded(y, precision))
            shape = op("Concat", op("Slice", op("Shape", inputs[0]), [0], [-1]), [len(matrix)], axis=0)
            graph.node.append(helper.make_node("Reshape", [y, shape], node.output, node.name))
            continue
        graph.node.append(node)
        graph.node[-1].input[:] = inputs
        if node.output[0] not in survey.data and survey.values[0][node.output[0]].dtype.kind in "ib":
            graph.node[-1].name = SHAPE_NODE + node.name
    # A 0 keeps the size of the first axis.
    lead, sizes = (lead, [0, -1]) if length and not pooled else (lead[:1], [-1])
    builder.output("y", op("Reshape", names.get(survey.y, survey.y), [*sizes, d_out]), [*lead, d_out])
    return builder
