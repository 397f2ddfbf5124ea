"""The elementwise functions, on vectors. Each keeps its relative accuracy far into the negative tail."""

import math
import operator
from collections.abc import Callable, Iterable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from .codegen.values import F32, I32, Value

MAGNITUDE_BITS = 0x7FFFFFFF
# A float32 of this size has no fraction, so adding it rounds a small number and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23
# The logarithm of 2, in two parts. The first is short enough for its product with any exponent to be exact.
_LN2_HIGH = math.floor(math.log(2) * 2**12) / 2**12
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_LIMIT = 86.0  # Within this, an exponential is a normal float32.
_TAIL_LIMIT = 13.0  # Past this, the normal distribution's tail is too small for one.


def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The coefficients of a polynomial that is close to the function between these bounds, lowest power first."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in series.convert(kind=Polynomial).coef]


def _polynomial(x: Value, coefficients: Iterable[float]) -> Value:
    highest, *rest = reversed(list(coefficients))
    total = x.like(highest)
    for coefficient in rest:
        total = total.fma(x, coefficient)
    return total


def exp(x: Value) -> Value:
    """e^x for x of at most 0, as 2^n e^r with a small r."""
    rounded = x.fma(1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    small = _polynomial(r, _fitted(math.exp, -0.35, 0.35, 6))
    scaled = (small.viewed(I32) + (rounded.viewed(I32) << 23)).viewed(F32)
    return scaled.where(x > -_EXP_LIMIT, 0)


def sigmoid(x: Value) -> Value:
    small = exp(x.apply("fabs") * -1)
    return small.where(x < 0, 1) / (small + 1)


def _tail_ratio(t: float) -> float:
    """The normal distribution's tail beyond x, over t e^(-x^2 / 2), where t = 4 / (4 + x). It is smooth in t."""
    x = 4 / t - 4
    return math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2) / t


def _normal_tail(size: Value) -> Value:
    t = size.like(4) / (size + 4)
    return _polynomial(t, _fitted(_tail_ratio, 4 / (4 + _TAIL_LIMIT), 1, 9)) * t * exp(size * size * -0.5)


def _gelu(x: Value) -> Value:
    tail = _normal_tail(x.apply("fabs"))
    return x * tail.where(x < 0, x.like(1) - tail)


def _erf(x: Value) -> Value:
    size = x.apply("fabs")
    near_zero = size * _polynomial(x * x, _fitted(lambda square: math.erf(square**0.5) / square**0.5, 0, 1, 6))
    return near_zero.where(size < 1, _normal_tail(size * math.sqrt(2)).fma(-2, 1)).apply("copysign", x)


def _expm1(x: Value) -> Value:
    """e^x - 1 for x of at most 0."""
    return (x * _polynomial(x, _fitted(lambda u: math.expm1(u) / u, -1, 0, 7))).where(x > -1, exp(x) - 1)


def _tanh(x: Value) -> Value:
    below_one = _expm1(x.apply("fabs") * -2)
    return (below_one / (below_one + 2)).apply("copysign", x)


def _softplus(x: Value) -> Value:
    # log(1 + e) is 2 atanh(s), where s = e / (2 + e).
    small = exp(x.apply("fabs") * -1)
    s = small / (small + 2)
    series = _polynomial(s * s, _fitted(lambda square: 2 * math.atanh(square**0.5) / square**0.5, 0, 1 / 9, 4))
    return s.fma(series, x.where(x > 0, 0))


def _gelu_tanh(x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    factor = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid((x * x).fma(0.044715 * factor, factor) * x)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "max": lambda x, y: x.where(x > y, y),
    "min": lambda x, y: x.where(x < y, y),
    "where_above": lambda x, limit, above, other: above.where(x > limit, other),
    "abs": lambda x: x.apply("fabs"),
    "sqrt": lambda x: x.apply("sqrt"),
    "relu": lambda x: x.where(x > 0, 0),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "quick_gelu": lambda x: x * sigmoid(x * 1.702),
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": _tanh,
    "elu": lambda x: x.where(x > 0, _expm1(x)),
    "softplus": _softplus,
    "erf": _erf,
}


def propagate_nan(source: Value, result: Value) -> Value:
    """`result`, but NaN wherever `source` is not finite, so that nothing later can hide an overflow."""
    return source.fma(0, result)
