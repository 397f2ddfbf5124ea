"""A served layer as a PyTorch operator, which autograd differentiates and torch.compile traces."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ffnserve_server.openmp import lend_threads

from ..client.client import Client, Neurons

# An operator takes only tensors and constants, so it finds its function by a key.
_FUNCTIONS: "WeakValueDictionary[str, RemoteFunction]" = WeakValueDictionary()
_keys = itertools.count()


class Target(NamedTuple):
    client: Client
    model: str
    layer: str | None
    part: str
    fingerprint: str

    def ask(self, method: Callable[..., Any], *tensors: Tensor, **options: Any) -> Any:
        lend_threads(torch.get_num_threads())
        try:
            return self.client._retry_until_timeout(
                method, self.model, *tensors, layer=self.layer, part=self.part, fingerprint=self.fingerprint, **options
            )
        finally:
            lend_threads(0)


class EditedRows(NamedTuple):
    rows: list[int]
    options: dict[str, dict[int, float]]


class RemoteFunction:
    """[..., width] -> [..., width]. Its edits never change, so a backward pass has those of its forward pass."""

    def __init__(self, target: Target, groups: Sequence[EditedRows] = ()) -> None:
        """If there are `groups`, each row of the input is in exactly one."""
        self.target, self._groups, self._key = target, groups, str(next(_keys))
        _FUNCTIONS[self._key] = self

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.target, self._groups)  # A copy needs a key of its own.

    def __call__(self, x: Tensor) -> Tensor:
        # PyTorch would drop the tangent at an operator that has no rule for it.
        if unpack_dual(x).tangent is not None:
            raise NotImplementedError("an offloaded FFN has no forward-mode derivative; use a backward pass")
        if x.requires_grad or torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            y: Tensor = _transform(x, self._key)
            return y
        return self.transform(x)  # The dispatcher's time would be paid at every layer of every token.

    def transform(self, x: Tensor) -> Tensor:
        return self._joined(self._each(self.target.client.transform, x), x)

    def gradient(self, x: Tensor, grad_y: Tensor) -> Tensor:
        return self._joined(self._each(self.target.client.gradient, x, grad_y), x)

    def neurons(self, x: Tensor, grad_y: Tensor | None, choice: dict[str, Any]) -> Neurons:
        def read(model: str, x: Tensor, grad_y: Tensor | None = None, **options: Any) -> Neurons:
            return self.target.client.neurons(model, x, grad_y=grad_y, **choice, **options)

        readings = self._each(read, *(each.detach().float() for each in (x, grad_y) if each is not None))
        return Neurons(*(self._joined(pieces, x) for pieces in zip(*readings, strict=True)))

    def _each(self, method: Callable[..., Any], *tensors: Tensor) -> list[Any]:
        """Makes one call for each set of edits that some rows share."""
        if not self._groups:
            return [self.target.ask(method, *tensors)]
        flat = [tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors]
        return [self.target.ask(method, *(each[rows] for each in flat), **options) for rows, options in self._groups]

    def _joined(self, pieces: Sequence[Tensor], x: Tensor) -> Tensor:
        if not self._groups:
            return pieces[0]
        order = torch.tensor([row for group in self._groups for row in group.rows]).argsort()
        return torch.cat(list(pieces))[order].reshape(*x.shape[:-1], -1)


# A CUDA graph would replay the copies around a call, and not the call.
@torch.library.custom_op("ffnserve::transform", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _transform(x: Tensor, key: str) -> Tensor:
    return _FUNCTIONS[key].transform(x)


@torch.library.custom_op("ffnserve::gradient", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _gradient(x: Tensor, grad_y: Tensor, key: str) -> Tensor:
    return _FUNCTIONS[key].gradient(x, grad_y)


def _like_input(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    x, ctx.key = inputs
    ctx.function = _FUNCTIONS[ctx.key]  # Nothing else keeps an edited one alive.
    ctx.save_for_backward(x)


def _backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, None]:
    if unpack_dual(grad_y).tangent is not None:
        _refuse_second_derivative()
    return _gradient(*ctx.saved_tensors, grad_y, ctx.key), None


def _refuse_second_derivative(*_: object) -> NoReturn:
    raise NotImplementedError("an offloaded FFN has no second derivative")


_transform.register_fake(_like_input)
_gradient.register_fake(_like_input)
_transform.register_autograd(_backward, setup_context=_save)
_gradient.register_autograd(_refuse_second_derivative)
