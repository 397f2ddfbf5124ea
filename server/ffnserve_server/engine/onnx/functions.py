"""The elementwise functions in ONNX, in forms that keep their relative accuracy where their values are small."""

from collections.abc import Callable
from typing import Any

from .builder import OnnxBuilder

# Given an operator's name and its inputs, which may be plain numbers, it adds a node and gives its output.
Emit = Callable[..., Any]

_OPERATORS = {
    name: name.capitalize()
    for name in ("add", "sub", "mul", "div", "max", "min", "abs", "sqrt", "relu", "gelu", "tanh", "softplus", "erf")
}
# CUDA computes these in 16 bits, if their arguments have 16 bits.
_IN_HALVES = ("add", "mul", "relu", "gelu", "gelu_tanh", "silu", "sigmoid")


def stable_sigmoid(op: Emit, x: Any) -> Any:
    """The CPU provider's own is exact only to 1e-7, however small its value."""
    return op("Reciprocal", op("Add", op("Exp", op("Neg", x)), 1.0))


def stable_expm1(op: Emit, x: Any) -> Any:
    return op("Mul", op("Tanh", op("Mul", x, 0.5)), op("Add", op("Exp", x), 1.0))


def stable_elu(op: Emit, x: Any, alpha: float = 1.0, inner: float = 1.0) -> Any:
    """onnxruntime's own subtracts 1 from an exponential."""
    negative = op("Mul", op("Relu", op("Neg", x)), -inner)
    return op("Add", op("Relu", x), op("Mul", stable_expm1(op, negative), alpha))


def apply(builder: OnnxBuilder, function: str, *arguments: str) -> str:
    if builder.target.is_cpu or function not in _IN_HALVES or len(set(map(builder.dtype, arguments))) > 1:
        arguments = tuple(map(builder.wide, arguments))
    op, x = builder.node, arguments[0]
    match function:
        case "where_above":
            return op("Where", op("Greater", *arguments[:2]), *arguments[2:])
        case "gelu_tanh":
            return op("Gelu", x, approximate="tanh")
        case "quick_gelu":
            return op("Mul", x, apply(builder, "sigmoid", op("Mul", x, 1.702)))
        case "silu":
            return op("Mul", x, apply(builder, "sigmoid", x))
        case "sigmoid":
            return str(stable_sigmoid(op, x)) if builder.target.is_cpu else op("Sigmoid", x)
        case "elu":
            return str(stable_elu(op, x))
    return op(_OPERATORS[function], *arguments)
