"""Which tokens the forward pass in progress has. An MLP sees only rows, so a hook on its model notes this."""

import inspect
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

_MAIN_INPUTS = {"input_ids", "pixel_values", "input_features"}


class _Forward(NamedTuple):
    arguments: dict[str, Any]
    cache: Any
    cached: int


# It holds the calls of the models that this thread is inside, with the innermost last.
_FORWARDS: ContextVar[tuple[_Forward, ...]] = ContextVar("calls", default=())


class Pass(NamedTuple):
    batch: int
    tokens: int
    cached: int = 0  # This many tokens, padding too, came in earlier passes.
    mask: Any = None
    position_ids: Tensor | None = None
    is_whole: bool = True  # It is false if the model gives its MLP only some of the tokens at a time.
    cache: Any = None

    def positions(self) -> tuple[Tensor, Tensor]:
        """[batch, tokens] twice: each token's place among its row's real tokens, from the start and from the end.

        For padding, the first is negative.
        """
        if not self.is_whole:
            raise ValueError("positions need the FFN to see all tokens at once; set chunk_size_feed_forward to 0")
        if is_continuous_batch() or self._is_packed():
            raise ValueError(
                "positions need a row for each sequence, and this batch is packed; pad it, as generate does"
            )
        steps = torch.arange(self.tokens).expand(self.batch, -1)
        if isinstance(self.mask, Tensor) and self.mask.shape == (self.batch, self.cached + self.tokens):
            real = self.mask.cpu() != 0
            places = (real.cumsum(1) - 1).where(real, -1)[:, self.cached :]
        elif self.mask is not None and self.position_ids is not None and self.position_ids.ndim == 2:
            # For a static cache, `generate` has turned the mask into something else. It pads on the left.
            places = self.position_ids[:, -1:].cpu() - (self.tokens - 1) + steps
        else:
            places = self.cached + steps
        return places, places - places.amax(1, keepdim=True) - 1

    def _is_packed(self) -> bool:
        """With no mask, transformers starts a new sequence wherever the positions do not count on."""
        ids = self.position_ids
        return self.mask is None and ids is not None and ids.ndim == 2 and bool((ids.diff() != 1).any())


def is_continuous_batch() -> bool:
    """Whether this pass is one of generate_batch's, whose one row has pieces of many sequences."""
    return any("cu_seq_lens_q" in call.arguments and "read_index" in call.arguments for call in _FORWARDS.get())


def owner_of(model: nn.Module, path: str) -> nn.Module:
    """The innermost module above `path` that takes the caller's own inputs, and so the caller's own mask."""
    parts = path.split(".")
    above = (model.get_submodule(".".join(parts[:count])) for count in reversed(range(len(parts))))
    return next((module for module in above if _MAIN_INPUTS.intersection(_parameters(type(module).forward))), model)


def watch_passes(owner: nn.Module) -> None:
    owner.register_forward_pre_hook(_enter, with_kwargs=True)
    owner.register_forward_hook(_leave, always_call=True)


def current_pass(x: Tensor) -> Pass:
    """`x` is [batch, tokens, width] or, in a model that flattens those, [batch * tokens, width]."""
    rows = x.shape[:-1].numel()
    plain = Pass(len(x), rows // max(1, len(x))) if x.ndim > 2 else Pass(1, rows)
    if not (calls := _FORWARDS.get()):
        return plain
    arguments, held, cached = calls[-1]
    given = next((found for name in ("input_ids", "inputs_embeds") if (found := arguments.get(name)) is not None), None)
    if given is None:
        return plain
    batch, tokens = (1, *given.shape)[:2] if given.ndim == 1 else given.shape[:2]
    if batch * tokens != rows:
        return plain._replace(is_whole=rows > batch * tokens)  # If there are more, they are the patches of an image.
    return Pass(batch, tokens, cached, arguments.get("attention_mask"), arguments.get("position_ids"), cache=held)


@cache
def _parameters(forward: Any) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]


def _enter(module: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
    if torch.compiler.is_compiling():  # Only edits and recordings need this, and they never run compiled.
        return
    arguments = dict(zip(_parameters(type(module).forward), given, strict=False)) | named
    # It is found by type, since the argument's name differs between releases of transformers.
    held = next((value for value in arguments.values() if isinstance(value, Cache)), None)
    _FORWARDS.set((*_FORWARDS.get(), _Forward(arguments, held, 0 if held is None else int(held.get_seq_length()))))


def _leave(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _FORWARDS.set(_FORWARDS.get()[:-1])
