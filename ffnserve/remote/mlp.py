"""The module that stands where an MLP was."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..client import Client


class RemoteMLP(nn.Module):
    def __init__(self, client: Client, model: str, layer: str, fingerprint: str) -> None:
        super().__init__()
        self.client, self.model, self.layer, self.fingerprint = client, model, layer, fingerprint

    def forward(self, x: Tensor) -> Tensor:
        """[..., d_model] -> [..., d_model]"""
        y = self._call(x)
        if x.requires_grad:
            y = _NoGradient.apply(x, y)  # type: ignore[no-untyped-call]
        return y

    def _call(self, x: Tensor) -> Tensor:
        y: Tensor = self.client.transform(self.model, x, self.layer, "mlp", fingerprint=self.fingerprint)
        return y

    def extra_repr(self) -> str:
        return f"model={self.model!r}, layer={self.layer}"


class _NoGradient(torch.autograd.Function):
    """Without this, gradients would flow round by the residual alone, and be wrong without a word."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor) -> Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError("a backward pass reached an offloaded FFN; ffnserve computes no gradients")
