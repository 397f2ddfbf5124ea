"""ONNX's activations, spelled in a graph's elementwise functions. Each takes its operator's attributes by name."""

from collections.abc import Callable
from typing import Any

# From a function's name and its arguments, which may be plain numbers, it adds a node and gives its result.
Apply = Callable[..., str]


def _leaky(f: Apply, x: str, alpha: float | str = 0.01) -> str:
    return f("where_above", x, 0, x, f("mul", x, alpha))


def _elu(f: Apply, x: str, alpha: float = 1.0, inner: float = 1.0) -> str:
    if alpha == inner == 1:
        return f("elu", x)
    return f("where_above", x, 0, x, f("mul", f("elu", f("div", x, inner)), alpha))


def _hard_sigmoid(f: Apply, x: str, alpha: float = 0.2, beta: float = 0.5) -> str:
    return f("min", f("relu", f("add", f("mul", x, alpha), beta)), 1)


def _plain(function: str) -> Callable[[Apply, str], str]:
    return lambda f, x: f(function, x)


ACTIVATIONS: dict[str, Any] = {
    **{name: _plain(name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Erf", "Abs", "Sqrt")},
    "Gelu": lambda f, x, approximate=b"none": f("gelu_tanh" if approximate == b"tanh" else "gelu", x),
    "Neg": lambda f, x: f("mul", x, -1),
    "Reciprocal": lambda f, x: f("div", 1, x),
    "LeakyRelu": _leaky,
    "ThresholdedRelu": lambda f, x, alpha=1.0: f("where_above", x, alpha, x, 0),
    "Elu": _elu,
    "Celu": lambda f, x, alpha=1.0: _elu(f, x, alpha, alpha),
    "Selu": lambda f, x, alpha=1.6732632423543772, gamma=1.0507009873554805: f("mul", _elu(f, x, alpha), gamma),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda f, x: f("mul", x, _hard_sigmoid(f, x, 1 / 6)),
    "Softsign": lambda f, x: f("div", x, f("add", f("abs", x), 1)),
    "Mish": lambda f, x: f("mul", x, f("tanh", f("softplus", x))),
    "Swish": lambda f, x, alpha=1.0: f("mul", x, f("sigmoid", f("mul", x, alpha))),
}
