"""Works out, by running it, what a user's own module takes and gives, and whether it mixes positions."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ffnserve_server.engine import row_errors
from ffnserve_server.format.weight_formats import FP32

from .errors import ExportError
from .stages import Plan, Stage

_MIXING_ADVICE = "If it is meant to mix tokens, pass seq_len to export it as a sequence model"


class _AsOneSequence(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, d_in] -> [tokens, d_out], for a module that wants a batch axis."""
        y: Tensor = self.module(x[None])[0]
        return y


def plan_position_wise(module: nn.Module, d_in: int) -> Plan:
    x = _random(2, 7, d_in)
    rows = x.flatten(0, 1)
    # With a batch axis first: given bare rows, a module that mixes along axis 1 would mix channels, and look innocent.
    try:
        expected = _checked_position_wise(module, x).flatten(0, 1)
    except _Unfit as error:
        try:
            expected = _checked_position_wise(module, rows)
        except _Unfit:
            raise ExportError(f"{error}. Check d_in. {_MIXING_ADVICE}") from error
    try:
        takes_rows = _same(_call(module, rows), expected)
    except _Unfit:
        takes_rows = False
    whole = module if takes_rows else _AsOneSequence(module).eval()
    stages = {"whole": Stage(whole, "__call__", {"x": d_in})}
    return Plan(
        stages, {"block": ["whole"], "mlp": ["whole"]}, {"block": whole, "mlp": whole}, d_in, expected.shape[-1]
    )


def plan_fixed_length(module: nn.Module, d_in: int, seq_len: int) -> Plan:
    x = _random(3, seq_len, d_in)
    y = _call(module, x)
    if not _same(torch.cat([_call(module, sequence[None]) for sequence in x]), y):
        raise ExportError("the module mixes the sequences of a batch, so one request would change another's answer")
    stages = {"whole": Stage(module, "__call__", {"x": d_in})}
    return Plan(stages, {"block": ["whole"]}, {"block": module}, d_in, y.shape[-1], None, seq_len, seq_len)


class _Unfit(ExportError):
    """The module does not take input of this shape."""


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
    alone = torch.cat([_call(module, row.view(*[1] * (x.ndim - 1), -1)) for row in x.flatten(0, -2)])
    if not (_same(beside_loud, y) and _same(alone.view_as(y), y)):
        raise ExportError(f"the module mixes positions, so one request would change another's answer. {_MIXING_ADVICE}")
    return y


def _call(module: Callable[[Tensor], object], x: Tensor) -> Tensor:
    try:
        y = module(x.clone())  # It may work in place.
    except Exception as error:
        raise _Unfit(f"the module fails on input of shape {list(x.shape)}: {error}") from error
    if not isinstance(y, Tensor) or y.dtype != torch.float32:
        raise ExportError(
            f"the module returns {getattr(y, 'dtype', type(y).__name__)}; it must return one float tensor"
        )
    if y.shape[:-1] != x.shape[:-1]:
        raise ExportError(
            f"the module turns shape {list(x.shape)} into {list(y.shape)}; it must give one row for each token"
        )
    return y


def _same(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(row_errors(actual.numpy(), expected.numpy()).max() <= FP32.tolerance)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
