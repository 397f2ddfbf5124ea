"""The module that stands where an MLP was."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .checkpointing import once, refuse_unpinned_rerun
from .edits import Edit, grouped
from .function import RemoteFunction, Target
from .passes import current_pass
from .placeholders import Placeholder
from .recording import Recorder
from .scope import Scope


class RemoteMLP(Placeholder):
    def __init__(self, target: Target, returns_pair: bool, in_training: str | None) -> None:
        """With `returns_pair`, it gives None beside its output, where the model expects the router's scores.

        `in_training` is anything that the original had in training, and the server has not.
        """
        super().__init__()
        self.client, self.layer, self.function = target.client, str(target.layer), RemoteFunction(target)
        self.returns_pair, self.in_training = returns_pair, in_training
        self.edits, self.recorders = Scope[Edit](), Scope[Recorder]()
        self.served_adapter: Any = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, None]:
        """[..., d_model] -> [..., d_model]. Bloom has its MLP add the residual."""
        if self.training and self.in_training:
            raise ValueError(
                f"{self.path} has {self.in_training} in training, which the server cannot apply; "
                "call eval() on the model, or load it without that"
            )
        if self.served_adapter is not None:
            self.served_adapter.check()
        if torch.compiler.is_compiling() or not (self.edits.was_entered or self.recorders.was_entered):
            y = self.function(x)
        else:
            y = self._inspected(x)
        if residual is not None:
            y = y + residual
        return (y, None) if self.returns_pair else y

    def _inspected(self, x: Tensor) -> Tensor:
        refuse_unpinned_rerun()
        edits, recorders = self.edits.active(), self.recorders.active()
        if not (edits or recorders) or not x.numel():
            return self.function(x)
        tokens = current_pass(x)
        with self.edits.reporting(), self.recorders.reporting():
            function = RemoteFunction(self.function.target, grouped(edits, tokens))
            pieces = [(recorder, once(recorder, partial(recorder.begin, tokens))) for recorder in recorders]
        if any(recorder.needs_gradient for recorder in recorders) and not x.requires_grad:
            x = x.detach().requires_grad_()  # Nothing before this layer is trained.
        y = function(x)
        for recorder, piece in pieces:
            read = partial(piece.read, function, x.detach(), recorder.choice)
            if not recorder.needs_gradient:
                once(piece, read)
            elif y.requires_grad:
                y.register_hook(read)
        return y

    def extra_repr(self) -> str:
        return f"model={self.function.target.model!r}, layer={self.layer}"
