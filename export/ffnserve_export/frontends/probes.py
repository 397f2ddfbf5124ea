"""Works out, by running it, what a user's own module takes and gives. That is also a first check that no rows mix."""

import copy
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ffnserve_server.engine import row_errors

from ..errors import ExportError, MixingError, UnfitError

MIXING_ADVICE = "If it is meant to mix tokens, pass max_len, or seq_len for one fixed length"
# Less may be the rounding of an ill-conditioned module. The proof from its operations finds any fainter mixing.
_CLEARLY_DIFFERENT = 1e-2
_ATEN = torch.ops.aten
# What is usually written with dim=1 for [rows, width], and which argument that is.
_ROW_IDIOMS = {_ATEN._softmax: 1, _ATEN._log_softmax: 1, _ATEN.cat: 1, _ATEN.linalg_vector_norm: 2, _ATEN.norm: 2}


class Interface(NamedTuple):
    """A module takes [rows, d_in] or, with three axes, [batch, tokens, d_in]."""

    axes: int
    d_in: int
    d_out: int
    length: int | None = None  # If this is set, tokens may mix, and a sequence has at most this many.
    shortest: int = 1
    pooled: bool = False


class OnRows(nn.Module):
    """Calls a module on rows, or on each sequence alone, and gives [..., d_out] even if it gives bare numbers."""

    def __init__(self, module: nn.Module, interface: Interface) -> None:
        super().__init__()
        self.module, self.interface, self.declared_type = module, interface, input_type(module)

    def forward(self, x: Tensor) -> Tensor:
        if self.interface.length:
            return torch.stack([self.module(each[None]).reshape(-1, self.interface.d_out) for each in x])
        y: Tensor = self.module(x[None] if x.ndim < self.interface.axes else x)
        return y.reshape(*x.shape[:-1], -1)


class FailureError(UnfitError):
    """The module does not run on input of this shape."""


class _RowIdiomsOnLastAxis(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        place = _ROW_IDIOMS.get(function.overloadpacket)
        if place is not None and place < len(args) and args[place] in (1, [1]):
            args = (*args[:place], -1 if args[place] == 1 else [-1], *args[place + 1 :])
        return function(*args, **kwargs or {})


def position_wise(module: nn.Module, d_in: int) -> Interface:
    """The module may be written for [batch, tokens, d_in] or for [rows, d_in]. Axis 1 differs between the two."""
    try:
        return with_axes(module, d_in, 3)
    except UnfitError as error:
        try:
            interface = with_axes(module, d_in, 2)
        except UnfitError:
            advice = MIXING_ADVICE if isinstance(error, MixingError) else f"Check d_in. {MIXING_ADVICE}"
            raise ExportError(f"{error}. {advice}") from error
        if isinstance(error, FailureError):
            return interface
    with suppress(UnfitError), _RowIdiomsOnLastAxis():  # type: ignore[no-untyped-call]
        with_axes(module, d_in, 3)
        return interface
    raise ExportError(
        "the module works along axis 1, which is the channels of [rows, width] but the tokens of "
        "[batch, tokens, width]. For the channels, write dim=-1, or pass torch.export.export(module, (rows,)). "
        "For the tokens, pass max_len or seq_len"
    )


def with_axes(module: nn.Module, d_in: int, axes: int) -> Interface:
    """Raises UnfitError unless it is position-wise on input with this many axes."""
    x = random_input(2, 7, d_in).flatten(0, 3 - axes)
    call = _caller(module, x)
    y = call(x)
    if not y.isfinite().all():
        raise ExportError("the module gives NaN or infinity for ordinary random input, so it cannot be verified")
    if not is_same(call(x), y):
        raise ExportError("the module gives a different answer each time, even in eval mode")
    # Faint mixing shows beside loud neighbours. Dependence on position or length shows when a token runs alone.
    middle = (*[1] * (axes - 2), 3)
    loud, beside_loud = x * 1000, y.clone()
    loud[middle] = x[middle]
    beside_loud[middle] = call(loud)[middle]
    if not is_same(beside_loud, y):
        raise MixingError
    alone = torch.cat([call(row.view(*[1] * (axes - 1), -1)) for row in x.flatten(0, -2)])
    if not is_same(alone.flatten(0, -2), y.flatten(0, -2)):
        raise MixingError
    return Interface(axes, d_in, y.shape[-1])


def find_width(module: nn.Module, weights: Iterable[Sequence[int]], leading: Iterable[Sequence[int]]) -> int:
    """The one side of these weights that the module takes as a width, after any of these leading axes."""
    widths = set()
    for lead, width in product(leading, {side for shape in weights for side in shape}):
        with suppress(FailureError):
            run_module(module, random_input(*lead, width))
            widths.add(width)
    if len(widths) != 1:
        raise ExportError("its weights do not tell its input's width; pass d_in, or declare the width in the file")
    return widths.pop()


def input_type(module: nn.Module) -> torch.dtype:
    """A module takes float64 if all its parameters have that type, or if it is a program that says so."""
    types = {weight.dtype for weight in module.parameters() if weight.is_floating_point()}
    return getattr(module, "declared_type", torch.float64 if types == {torch.float64} else torch.float32)


def converted(module: nn.Module, types: Iterable[torch.dtype], to: torch.dtype) -> nn.Module:
    """A copy on the CPU, whose tensors of these types have another. It is the module itself if nothing would change."""
    types, tensors = set(types), [*module.parameters(), *module.buffers()]
    if all(tensor.is_cpu and tensor.dtype not in types for tensor in tensors):
        return module
    # Plain attributes count too. The older weight_norm keeps one that deepcopy refuses, since it has a gradient.
    tensors += [each for child in module.modules() for each in vars(child).values() if isinstance(each, Tensor)]
    copies = {id(each): each.detach().to("cpu", to if each.dtype in types else each.dtype) for each in tensors}
    copies |= {id(each): nn.Parameter(copies[id(each)], each.requires_grad) for each in module.parameters()}
    return copy.deepcopy(module, copies)


def in_float32(module: nn.Module) -> nn.Module:
    return converted(module, [torch.float64], torch.float32)


def _caller(module: nn.Module, x: Tensor) -> Callable[[Tensor], Tensor]:
    """Tries two sizes, since a module that pools its tokens may happen to be as wide as they are many."""
    gives_numbers, other = run_module(module, x).shape == x.shape[:-1], (2, x.shape[1] + 1)
    with suppress(FailureError):
        gives_numbers &= x.ndim == 2 or run_module(module, random_input(*other, x.shape[-1])).shape == other

    def call(x: Tensor) -> Tensor:
        y = run_module(module, x)
        if gives_numbers and y.numel() == x[..., 0].numel():
            return y.reshape(*x.shape[:-1], 1)
        if y.ndim > x.ndim and y.shape[: x.ndim - 1] == x.shape[:-1] and y[(0,) * (x.ndim - 1)].squeeze().ndim < 2:
            return y.reshape(*x.shape[:-1], -1)
        if y.shape[:-1] != x.shape[:-1]:
            raise UnfitError(
                f"the module turns shape {list(x.shape)} into {list(y.shape)}; it must give one row for each token"
            )
        return y

    return call


def run_module(module: nn.Module, x: Tensor, *others: Tensor) -> Tensor:
    try:
        y = module(x.to(input_type(module), copy=True), *others)  # It may work in place.
    except ExportError:
        raise
    except Exception as error:
        cause = str(error).strip().splitlines() or [type(error).__name__]  # TorchScript puts its own traceback first.
        raise FailureError(f"the module fails on input of shape {list(x.shape)}: {cause[-1]}") from error
    if not isinstance(y, Tensor) or y.dtype not in (torch.float32, torch.float64):
        raise ExportError(
            f"the module returns {getattr(y, 'dtype', type(y).__name__)}; it must return a tensor of floats, "
            "or several things to choose from with output="
        )
    return y


def is_same(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and row_errors(actual.numpy(), expected.numpy()).max() <= _CLEARLY_DIFFERENT


def random_input(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))
