"""Forms of functions that keep their relative accuracy where their values are small.

onnxruntime's Sigmoid on a CPU is exact only to 1e-7, however small its value. Its Elu subtracts 1 from an exponential.
ONNX has no operator for expm1, log1p and others, which PyTorch exports by their textbook formulas.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from numpy.polynomial import Chebyshev, Polynomial
from onnx import TensorProto, helper

from ffnserve_server.engine.onnx.functions import Emit, stable_elu, stable_expm1, stable_sigmoid
from ffnserve_server.engine.onnx.sessions import is_quantised

_ERFC_LIMIT = 10.0  # Past this, erfc is too small for a float32.


def _selu(op: Emit, x: Any, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Any:
    return op("Mul", stable_elu(op, x, alpha), gamma)


def _celu(op: Emit, x: Any, alpha: float = 1.0) -> Any:
    return stable_elu(op, x, alpha, 1 / alpha)


def _log1p(op: Emit, x: Any) -> Any:
    """The logarithm of the rounded sum, corrected by how much of x survived the rounding."""
    total = op("Add", x, 1.0)
    survived = op("Sub", total, 1.0)
    return op("Where", op("Equal", survived, 0.0), x, op("Mul", op("Log", total), op("Div", x, survived)))


def _softplus_of_minus_size(op: Emit, x: Any) -> Any:
    return _log1p(op, op("Exp", op("Neg", op("Abs", x))))


def _log_sigmoid(op: Emit, x: Any) -> Any:
    return op("Neg", op("Add", op("Relu", op("Neg", x)), _softplus_of_minus_size(op, x)))


def _logaddexp(op: Emit, x: Any, y: Any) -> Any:
    return op("Add", op("Max", x, y), _softplus_of_minus_size(op, op("Sub", x, y)))


def _erfc(op: Emit, x: Any) -> Any:
    """For x of at least 0, erfc(x) is t exp(-x^2) times a smooth function of t = 2 / (2 + x)."""
    smooth = np.vectorize(lambda t: math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t)
    series = Chebyshev.interpolate(smooth, 10, (2 / (2 + _ERFC_LIMIT), 1)).convert(kind=Polynomial)
    t = op("Reciprocal", op("Add", op("Mul", op("Abs", x), 0.5), 1.0))
    total = op("Mul", t, float(series.coef[-1]))
    for coefficient in series.coef[-2::-1]:
        total = op("Mul", t, op("Add", total, float(coefficient)))
    tail = op("Mul", total, op("Exp", op("Neg", op("Mul", x, x))))
    return op("Where", op("Less", x, 0.0), op("Add", op("Neg", tail), 2.0), tail)


def _traced(operator: str, *inputs: Any) -> Any:
    from onnxscript import opset18  # It takes a second to import, and only tracing needs it.

    like = next(value for value in reversed(inputs) if not isinstance(value, float))
    values = [opset18.CastLike(value, like) if isinstance(value, float) else value for value in inputs]  # type: ignore[type-var]
    return getattr(opset18, operator)(*values)


def _translation(form: Callable[[Emit, Any], Any]) -> Callable[[Any], Any]:
    return lambda x: form(_traced, x)


_ATEN = torch.ops.aten
# PyTorch's exporter takes these in place of its own. A formula that a user has spelled out is left as it is.
TRANSLATIONS: dict[Any, Any] = {
    _ATEN.expm1.default: _translation(stable_expm1),
    _ATEN.special_expm1.default: _translation(stable_expm1),
    _ATEN.log1p.default: _translation(_log1p),
    _ATEN.log_sigmoid.default: _translation(_log_sigmoid),
    _ATEN.erfc.default: _translation(_erfc),
    _ATEN.special_erfc.default: _translation(_erfc),
    _ATEN.logaddexp.default: lambda x, y: _logaddexp(_traced, x, y),
}
_EVERYWHERE: dict[str, Callable[..., Any]] = {"Elu": stable_elu, "Selu": _selu, "Celu": _celu}
_ON_CPU = {**_EVERYWHERE, "Sigmoid": stable_sigmoid}  # CUDA's Sigmoid is exact as it is.


def with_stable_ops(model: onnx.ModelProto, for_cpu: bool) -> onnx.ModelProto:
    """A copy with each unstable operator spelled out. A quantised model keeps its own, whose last bits decide codes."""
    forms = {} if is_quantised(model) else _ON_CPU if for_cpu else _EVERYWHERE
    result = onnx.ModelProto()
    result.CopyFrom(model)
    graph = result.graph
    graph.ClearField("node")
    typed = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*typed.input, *typed.value_info, *typed.output)}

    def emit(operator: str, *inputs: str | float, **attributes: Any) -> str:
        names = [
            value
            if isinstance(value, str)
            else emit("Constant", value=helper.make_tensor("", TensorProto.FLOAT, [], [value]))
            for value in inputs
        ]
        name = f"stable/{operator}_{len(graph.node)}"
        graph.node.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    for node in model.graph.node:
        if node.op_type in forms and not node.domain and types.get(node.input[0]) in (TensorProto.FLOAT, None):
            forms[node.op_type](emit, node.input[0], **{each.name: each.f for each in node.attribute})
            graph.node[-1].output[0] = node.output[0]
        else:
            graph.node.append(node)
    return result
