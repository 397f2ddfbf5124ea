"""The module that stands where an MLP was."""

from collections import defaultdict
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..client import Client


class RemoteMLP(nn.Module):
    def __init__(self, client: Client, model: str, layer: str, fingerprint: str, returns_pair: bool = False) -> None:
        """With `returns_pair`, it gives None beside its output, where the model expects the router's scores."""
        super().__init__()
        self.client, self.model, self.layer, self.fingerprint = client, model, layer, fingerprint
        self.returns_pair = returns_pair

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        """[..., d_model] -> [..., d_model]"""
        edits = [edit for edit in EDITS.get() if edit.mlp is self]
        y = self._edited(x, edits) if edits else self._call(x)
        if x.requires_grad:
            y = _NoGradient.apply(x, y)  # type: ignore[no-untyped-call]
        return (y, None) if self.returns_pair else y

    def _call(self, x: Tensor, edit: dict[int, float] | None = None) -> Tensor:
        y: Tensor = self.client.transform(self.model, x, self.layer, "mlp", edit=edit, fingerprint=self.fingerprint)
        return y

    def _edited(self, x: Tensor, edits: list["Edit"]) -> Tensor:
        """One call for each set of edits that some positions share. An inner `with` block wins."""
        tokens, groups = x.shape[-2], defaultdict(list)
        for token in range(tokens):
            groups[tuple(number for number, edit in enumerate(edits) if edit.covers(token, tokens))].append(token)
        y = torch.empty_like(x, requires_grad=False)
        for numbers, group in groups.items():
            neurons = {index: value for number in numbers for index, value in edits[number].neurons.items()}
            y[..., group, :] = self._call(x[..., group, :], neurons)
        return y

    def extra_repr(self) -> str:
        return f"model={self.model!r}, layer={self.layer}"


@dataclass
class Edit:
    mlp: RemoteMLP
    neurons: dict[int, float]
    positions: frozenset[int] | None
    cached: int = 0  # tokens before those of the forward pass in progress

    def covers(self, token: int, tokens: int) -> bool:
        return self.positions is None or not self.positions.isdisjoint((self.cached + token, token - tokens))


# A variable of the context, so that threads which share a model do not see each other's edits.
EDITS: ContextVar[tuple[Edit, ...]] = ContextVar("edits", default=())


class _NoGradient(torch.autograd.Function):
    """Without this, gradients would flow round by the residual alone, and be wrong without a word."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError("a backward pass reached an offloaded FFN; ffnserve computes no gradients")
