"""Works out, by running it, what a user's own module takes and gives, and whether it mixes positions."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import product

import torch
from torch import Tensor, nn

from ffnserve_ir.weight_formats import FP32
from ffnserve_server.engine import row_errors

from ..errors import ExportError
from ..stages import Plan, Stage

# An input's shape as a file or a program declares it. An axis of any size is None.
Shape = Sequence[int | None]

_MIXING_ADVICE = "If it is meant to mix tokens, pass seq_len to export it as a sequence model"
_SIZES_ADVICE = "If it was saved for one batch size, export it again with a dynamic first axis"


class _AsOneSequence(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, d_in] -> [tokens, d_out], for a module that wants a batch axis."""
        y: Tensor = self.module(x[None])[0]
        return y


class _OfWidthOne(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        """[..., d_in] -> [..., 1], for a module that gives a bare number for each row."""
        y: Tensor = self.module(x).reshape(*x.shape[:-1], 1)
        return y


class _UnfitError(ExportError):
    """The module cannot be served on input of this shape."""


class _FailureError(_UnfitError):
    """It does not even run on it."""


class _MixingError(_UnfitError):
    def __init__(self) -> None:
        super().__init__("the module mixes positions, so one request would change another's answer")


def plan_position_wise(module: nn.Module, d_in: int) -> Plan:
    """The module may be written for [batch, tokens, d_in] or for [rows, d_in]. Axis 1 differs between the two."""
    try:
        return _plan_with_batch_axis(module, d_in)
    except _UnfitError as error:
        try:
            plan = _plan_on_rows(module, d_in)
        except _UnfitError:
            advice = _MIXING_ADVICE if isinstance(error, _MixingError) else f"Check d_in. {_MIXING_ADVICE}"
            raise ExportError(f"{error}. {advice}") from error
        if not isinstance(error, _FailureError):
            warnings.warn(
                "the module works along axis 1, and is served as it computes on [rows, width], where that axis is "
                "the channels. If you meant the tokens of [batch, tokens, width], pass seq_len",
                stacklevel=1,
            )
        return plan


def plan_fixed_length(module: nn.Module, d_in: int, seq_len: int) -> Plan:
    x = _random(3, seq_len, d_in)
    module = _with_last_axis(module, x)
    y = _call(module, x)
    if not _same(torch.cat([_call(module, sequence[None]) for sequence in x]), y):
        raise ExportError("the module mixes the sequences of a batch, so one request would change another's answer")
    stages = {"whole": Stage(module, "__call__", {"x": d_in})}
    return Plan(stages, {"block": ["whole"]}, {"block": module}, d_in, y.shape[-1], None, seq_len, seq_len)


def plan_declared(module: nn.Module, shape: Shape, d_in: int, seq_len: int | None = None) -> Plan:
    """For a program whose input's axes are known. If it mixes a fixed number of tokens, it is a sequence model."""
    if not 1 <= len(shape) <= 3 or (seq_len and len(shape) < 3):
        raise ExportError(f"its input has {len(shape)} axes; it must be [rows, width] or [batch, tokens, width]")
    try:
        if len(shape) < 3:
            return _plan_on_rows(module, d_in)
        if not (length := seq_len or shape[1]):
            return _plan_with_batch_axis(module, d_in)
        if not seq_len:
            with suppress(_UnfitError):
                return _plan_with_batch_axis(module, d_in)
        return plan_fixed_length(module, d_in, length)
    except _MixingError as error:
        advice = ". If it is meant to mix tokens, export it again with a fixed number of them" * (len(shape) == 3)
        raise ExportError(f"{error}{advice}") from error
    except _UnfitError as error:
        raise ExportError(f"{error}. {_SIZES_ADVICE}") from error


def has_batch_axis(plan: Plan) -> bool:
    """Whether the module is given [batch, tokens, d_in]."""
    return plan.kind == "sequence" or isinstance(plan.references["block"], _AsOneSequence)


def find_width(module: nn.Module, weights: Iterable[Sequence[int]], leading: Iterable[Sequence[int]]) -> int:
    """The one side of these weights that the module takes as a width, after any of these leading axes."""
    widths = set()
    for lead, width in product(leading, {side for shape in weights for side in shape}):
        with suppress(_FailureError):
            _run(module, _random(*lead, width))
            widths.add(width)
    if len(widths) != 1:
        raise ExportError("its weights do not tell its input's width; pass d_in, or declare the width in the file")
    return widths.pop()


def _plan_with_batch_axis(module: nn.Module, d_in: int) -> Plan:
    x = _random(2, 7, d_in)
    module = _with_last_axis(module, x)
    expected = _checked_position_wise(module, x).flatten(0, 1)
    with suppress(_UnfitError):
        if _same(_call(module, x.flatten(0, 1)), expected):
            return _whole(module, d_in, expected.shape[-1])
    return _whole(_AsOneSequence(module).eval(), d_in, expected.shape[-1])


def _plan_on_rows(module: nn.Module, d_in: int) -> Plan:
    rows = _random(2, 7, d_in).flatten(0, 1)
    module = _with_last_axis(module, rows)
    return _whole(module, d_in, _checked_position_wise(module, rows).shape[-1])


def _whole(module: nn.Module, d_in: int, d_out: int) -> Plan:
    stages = {"whole": Stage(module, "__call__", {"x": d_in})}
    return Plan(stages, {"block": ["whole"], "mlp": ["whole"]}, {"block": module, "mlp": module}, d_in, d_out)


def _with_last_axis(module: nn.Module, x: Tensor) -> nn.Module:
    """It tries two sizes, since a module that pools its tokens may happen to be as wide as they are many."""
    shapes = [x.shape[:-1]] if x.ndim == 2 else [x.shape[:-1], (2, x.shape[1] + 1)]
    gives_numbers = _run(module, x).shape == shapes[0]
    with suppress(_FailureError):
        gives_numbers = gives_numbers and _run(module, _random(*shapes[-1], x.shape[-1])).shape == shapes[-1]
    return _OfWidthOne(module).eval() if gives_numbers else module


def _checked_position_wise(module: nn.Module, x: Tensor) -> Tensor:
    y = _call(module, x)
    if not y.isfinite().all():
        raise ExportError("the module gives NaN or infinity for ordinary random input, so it cannot be verified")
    if not _same(_call(module, x), y):
        raise ExportError("the module gives a different answer each time, even in eval mode")
    # Faint mixing shows beside loud neighbours. Dependence on position or length shows when a token runs alone.
    middle = (*[1] * (x.ndim - 2), 3)
    loud = x * 1000
    loud[middle] = x[middle]
    beside_loud = y.clone()
    beside_loud[middle] = _call(module, loud)[middle]
    if not _same(beside_loud, y):
        raise _MixingError
    alone = torch.cat([_call(module, row.view(*[1] * (x.ndim - 1), -1)) for row in x.flatten(0, -2)])
    if not _same(alone.flatten(0, -2), y.flatten(0, -2)):
        raise _MixingError
    return y


def _run(module: Callable[[Tensor], object], x: Tensor) -> Tensor:
    try:
        y = module(x.clone())  # It may work in place.
    except ExportError:
        raise
    except Exception as error:
        cause = str(error).strip().splitlines() or [type(error).__name__]  # TorchScript puts its own traceback first.
        raise _FailureError(f"the module fails on input of shape {list(x.shape)}: {cause[-1]}") from error
    if not isinstance(y, Tensor) or y.dtype != torch.float32:
        raise ExportError(
            f"the module returns {getattr(y, 'dtype', type(y).__name__)}; it must return one float tensor"
        )
    return y


def _call(module: Callable[[Tensor], object], x: Tensor) -> Tensor:
    y = _run(module, x)
    if y.shape[:-1] != x.shape[:-1]:
        raise _UnfitError(
            f"the module turns shape {list(x.shape)} into {list(y.shape)}; it must give one row for each token"
        )
    return y


def _same(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(row_errors(actual.numpy(), expected.numpy()).max() <= FP32.tolerance)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
