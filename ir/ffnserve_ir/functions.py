"""The elementwise functions, each with its gradient. Each backend has its own arithmetic for them."""

import math
from collections.abc import Callable
from typing import NamedTuple

# From a function's name and its arguments, which may be plain numbers, it adds a node and gives its result.
Apply = Callable[..., str]
_GELU_TANH = 2 * math.sqrt(2 / math.pi)


class Function(NamedTuple):
    # One for each argument: (f, the result's gradient, *arguments) -> that argument's gradient. None stands for zero.
    gradients: tuple[Callable[..., str] | None, ...]
    hides_overflow: bool = True  # An infinite argument can give a finite result.

    @property
    def arguments(self) -> int:
        return len(self.gradients)


def _with_slope(slope: Callable[[Apply, str], str]) -> Function:
    return Function((lambda f, g, x: f("mul", g, slope(f, x)),))


def _one_less_sigmoid(f: Apply, x: str) -> str:
    return f("sigmoid", f("mul", x, -1))


def _exp(f: Apply, x: str) -> str:
    """For x of at most 0."""
    return f("div", f("sigmoid", x), _one_less_sigmoid(f, x))


def _sigmoid_slope(f: Apply, x: str) -> str:
    return f("mul", f("sigmoid", x), _one_less_sigmoid(f, x))


def _gate_slope(f: Apply, u: str, x_times_du: str) -> str:
    """That of x * sigmoid(u)."""
    return f("mul", f("sigmoid", u), f("add", f("mul", x_times_du, _one_less_sigmoid(f, u)), 1))


def _gelu_slope(f: Apply, x: str) -> str:
    density = f("mul", _exp(f, f("mul", f("mul", x, x), -0.5)), (2 * math.pi) ** -0.5)
    return f("add", f("add", f("mul", f("erf", f("mul", x, 0.5**0.5)), 0.5), 0.5), f("mul", x, density))


def _gelu_tanh_slope(f: Apply, x: str) -> str:
    linear = f("mul", x, _GELU_TANH)
    cubic = f("mul", f("mul", f("mul", x, x), linear), 0.044715)
    return _gate_slope(f, f("add", linear, cubic), f("add", linear, f("mul", cubic, 3)))


def _sqrt_gradient(f: Apply, g: str, x: str) -> str:
    """A gradient of 0 stays 0 where x is 0, as it does in PyTorch's norm of a row of zeros."""
    return f("div", g, f("where_above", f("abs", g), 0, f("mul", f("sqrt", x), 2), 1))


FUNCTIONS = {
    "add": Function((lambda f, g, a, b: g,) * 2, hides_overflow=False),
    "sub": Function((lambda f, g, a, b: g, lambda f, g, a, b: f("mul", g, -1)), hides_overflow=False),
    "mul": Function((lambda f, g, a, b: f("mul", g, b), lambda f, g, a, b: f("mul", g, a)), hides_overflow=False),
    "div": Function(
        (lambda f, g, a, b: f("div", g, b), lambda f, g, a, b: f("mul", f("mul", f("div", g, b), f("div", a, b)), -1))
    ),
    # At a tie the first argument has it all, as in PyTorch's clamp.
    "max": Function((lambda f, g, a, b: f("where_above", b, a, 0, g), lambda f, g, a, b: f("where_above", b, a, g, 0))),
    "min": Function((lambda f, g, a, b: f("where_above", a, b, 0, g), lambda f, g, a, b: f("where_above", a, b, g, 0))),
    # The third argument where the first is above the second, and else the fourth
    "where_above": Function(
        (
            None,
            None,
            lambda f, g, x, limit, *_: f("where_above", x, limit, g, 0),
            lambda f, g, x, limit, *_: f("where_above", x, limit, 0, g),
        )
    ),
    "abs": Function(
        (lambda f, g, x: f("where_above", x, 0, g, f("where_above", 0, x, f("mul", g, -1), 0)),), hides_overflow=False
    ),
    "sqrt": Function((_sqrt_gradient,), hides_overflow=False),
    "relu": Function((lambda f, g, x: f("where_above", x, 0, g, 0),)),
    "gelu": _with_slope(_gelu_slope),
    "gelu_tanh": _with_slope(_gelu_tanh_slope),
    "quick_gelu": _with_slope(lambda f, x: _gate_slope(f, u := f("mul", x, 1.702), u)),
    "silu": _with_slope(lambda f, x: _gate_slope(f, x, x)),
    "elu": _with_slope(lambda f, x: _exp(f, f("min", x, 0))),
    "softplus": _with_slope(lambda f, x: f("sigmoid", x)),
    "sigmoid": _with_slope(_sigmoid_slope),
    "tanh": _with_slope(lambda f, x: f("mul", _sigmoid_slope(f, f("mul", x, 2)), 4)),
    "erf": _with_slope(lambda f, x: f("mul", _exp(f, f("mul", f("mul", x, x), -1)), 2 / math.sqrt(math.pi))),
}
