"""Gives a user's module the one signature that the rest of export knows: a tensor in, and a tensor out."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..errors import ExportError

T = TypeVar("T")
Output = int | str | None


class Mask(NamedTuple):
    """One way to write a mask of [batch, tokens] or, with three `axes`, [batch, tokens, 1]."""

    dtype: torch.dtype
    real: float
    padding: float
    axes: int = 2

    def of(self, is_real: Tensor) -> Tensor:
        mask = torch.where(is_real, float(self.real), float(self.padding)).to(self.dtype)
        return mask if self.axes == 2 else mask[..., None]


class Declared(nn.Module):
    """A program or a file, which says what it takes. `forward` takes `x` and any mask."""

    shape: list[int | None]  # An axis of any size is None.
    mask: tuple[torch.dtype, int] | None = None  # This is its type and its number of axes.
    lengths: tuple[int, int | None] = (1, None)  # It was saved for this many tokens.

    def declare(self, inputs: Sequence[tuple[str, torch.dtype, list[int | None]]]) -> None:
        """From each input's name, type and shape."""
        if not inputs or not inputs[0][1].is_floating_point:
            raise ExportError("its input is not of floats; it must take embeddings")
        self.shape = inputs[0][2]
        if len(inputs) > 1:
            _, dtype, shape = inputs[1]
            if len(inputs) > 2 or len(self.shape) != 3 or len(shape) < 2 or shape[2:] not in ([], [1]):
                raise several_inputs([name for name, _, _ in inputs])
            self.mask = dtype, len(shape)

    def declare_lengths(self, low: int, high: int | None) -> None:
        self.lengths = 1 if low <= 2 else low, high  # PyTorch writes 2 for no limit.


class Called(nn.Module):
    """Calls `module` as its user would for sequences with no padding, and gives the chosen output.

    With `shape`, rows are first given that shape. With `padded_length`, a sequence is padded with zeros to that.
    """

    def __init__(
        self,
        module: nn.Module,
        output: Output = None,
        mask: Mask | None = None,
        shape: list[int] | None = None,
        padded_length: int | None = None,
    ) -> None:
        super().__init__()
        self.module, self.output, self.mask, self.shape, self.padded_length = module, output, mask, shape, padded_length
        self._mask_name = mask_parameter(module)[0]
        if hasattr(module, "declared_type"):
            self.declared_type = module.declared_type

    def forward(self, x: Tensor, is_real: Tensor | None = None) -> Any:
        if self.mask is None:
            return self._chosen(self.module(x if self.shape is None else x.reshape(self.shape)))
        tokens, length = x.shape[1], self.padded_length
        if length:
            x = functional.pad(x, (0, 0, 0, length - tokens))
            is_real = (torch.arange(length) < tokens).expand(x.shape[0], length)
        mask = self.mask.of(x.new_ones(x.shape[:2], dtype=torch.bool) if is_real is None else is_real)
        y = self._chosen(self.module(x, **{self._mask_name: mask.to(x.dtype) if mask.is_floating_point() else mask}))
        if length and y.shape[1:] == (length,):
            raise ExportError(
                f"the module gives [batch, {length}], which may be a number for each token or a row for each "
                f"sequence; return [batch, {length}, 1] for the one, or [batch, 1, {length}] for the other"
            )
        return y[:, :tokens] if length and y.shape[1:2] == (length,) else y

    def _chosen(self, result: object) -> Any:
        if (named := _named(result)) is None:
            if self.output is not None:
                raise ExportError(f"the output {self.output!r} was asked for, but it has only one; leave that out")
            return result
        floats = [name for name, each in named.items() if isinstance(each, Tensor) and each.is_floating_point()]
        return choose_output(named, floats, self.output)


def choose_output(outputs: Mapping[str, T], floats: Sequence[str], key: Output) -> T:
    """`key` is a name or an index. It is not needed if only one output is among the `floats`."""
    names = list(outputs)
    by_index = {str(index): names[index] for index in range(-len(names), len(names))}
    name = str(key) if str(key) in outputs else by_index.get(str(key))
    if key is None and len(floats) == 1:
        name = floats[0]
    if name is not None and name in floats:
        return outputs[name]
    listed = ", ".join(f"{each!r}{'' if each in floats else ' (not floats)'}" for each in names)
    if not floats:
        raise ExportError(f"its outputs are {listed or 'none'}; it must give a tensor of floats")
    asked = "" if key is None else f"it has no output {key!r} of floats; "
    raise ExportError(f"{asked}its outputs are {listed}; choose one with output= or --output")


def mask_parameter(module: nn.Module) -> tuple[str, bool]:
    """The name of the parameter that may be a mask, or an empty one, and whether a call needs it."""
    if isinstance(module, Declared):
        return ("mask", True) if module.mask else ("", False)
    if isinstance(module, torch.jit.ScriptModule):
        arguments = cast(Any, module.forward).schema.arguments[1:]
        is_needed = {each.name: not each.has_default_value() for each in arguments}
    else:
        parameters = inspect.signature(module.forward).parameters.items()
        is_needed = {
            name: each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            for name, each in parameters
        }
    first, *others = is_needed or [""]
    needed = [name for name in others if is_needed[name]]
    if len(needed) > 1:
        raise several_inputs([first, *needed])
    return (needed[0], True) if needed else (next(filter(is_mask_name, others), ""), False)


def is_mask_name(name: str) -> bool:
    return "mask" in name.lower() or "pad" in name.lower()


def several_inputs(names: Sequence[str]) -> ExportError:
    return ExportError(
        f"it takes {' and '.join(names)}, and a model has one input beside any mask; join them: wrap it in a module "
        "whose forward(x) passes on x[..., :n] and x[..., n:], and send the rows side by side"
    )


def _named(result: Any) -> dict[str, Any] | None:
    """What is in a tuple, a dict or a dataclass, at any depth. None for anything else."""
    if isinstance(result, Mapping):
        items = list(result.items())
    elif isinstance(result, tuple | list):
        items = list(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    elif dataclasses.is_dataclass(result):
        items = list(vars(result).items())
    else:
        return None
    named: dict[str, Any] = {}
    for key, each in items:
        inner = _named(each)
        named |= {str(key): each} if inner is None else {f"{key}.{name}": value for name, value in inner.items()}
    return named
