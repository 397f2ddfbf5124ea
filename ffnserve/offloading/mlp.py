"""The module that stands where an MLP was."""

from collections import defaultdict
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ..client.client import Client
from .edits import Edit, combined
from .passes import current_pass
from .recording import Recorder
from .scope import Scope


class RemoteMLP(nn.Module):
    def __init__(self, client: Client, model: str, layer: str, fingerprint: str, returns_pair: bool = False) -> None:
        """With `returns_pair`, it gives None beside its output, where the model expects the router's scores."""
        super().__init__()
        self.client, self.model, self.layer, self.fingerprint = client, model, layer, fingerprint
        self.returns_pair = returns_pair
        self.edits, self.recorders = Scope[Edit](), Scope[Recorder]()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, None]:
        """[..., d_model] -> [..., d_model]. Bloom has its MLP add the residual."""
        edits, recorders = self.edits.active(), self.recorders.active()
        y = self._inspected(x, edits, recorders) if edits or recorders else self._ask(self.client.transform, x)
        if x.requires_grad:
            y = _NoGradient.apply(x, y)  # type: ignore[no-untyped-call]
        if residual is not None:
            y = y + residual
        return (y, None) if self.returns_pair else y

    def _ask(self, method: Any, x: Tensor, **options: Any) -> Any:
        options["fingerprint"] = self.fingerprint
        return self.client._retry_until_timeout(method, self.model, x, self.layer, "mlp", **options)

    def _inspected(self, x: Tensor, edits: list[Edit], recorders: list[Recorder]) -> Tensor:
        """Makes one call for each set of edits that some tokens share."""
        tokens, rows = current_pass(x), x.detach().flatten(0, -2) if x.ndim > 1 else x.detach()[None]
        covered = [edit.covers(tokens).flatten().tolist() for edit in edits]
        groups = defaultdict[tuple[bool, ...], list[int]](list)
        for row in range(len(rows)):
            groups[tuple(each[row] for each in covered)].append(row)
        options = {key: combined(edit for edit, on in zip(edits, key, strict=True) if on) for key in groups}
        order = torch.tensor([row for group in groups.values() for row in group], dtype=torch.int64).argsort()

        def for_all(method: Any, given: Tensor, **more: Any) -> list[Any]:
            return [self._ask(method, given[group], **options[key], **more) for key, group in groups.items()]

        if not groups:
            return torch.empty_like(x, requires_grad=False)
        for recorder in recorders:
            readings = for_all(self.client.neurons, rows.float(), **recorder.choice)
            recorder.add(tokens, *(torch.cat(pieces)[order] for pieces in zip(*readings, strict=True)))
        return torch.cat(for_all(self.client.transform, rows))[order].reshape(x.shape)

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
