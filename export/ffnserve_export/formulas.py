"""Says what one of our own modules computes, for the CPU kernels.

A module that has been altered, by a subclass, a hook, an adapter or shared weights, gets no formula. It is served from
its traced graphs, which include whatever was changed.
"""

import torch
from torch import nn

from ffnserve_models import Block, FeedForward
from ffnserve_models.feed_forward import GATED
from ffnserve_models.sparse import SparseCoder, SparseMLP
from ffnserve_server.format.formula import Coder, Formula, Norm

_LINEARS = ("up_proj", "gate_proj", "down_proj", "skip_proj")
_NORMS = ("input_norm", "output_norm")
_METHODS = ("forward", "_up", "_down", "_before", "_after")


def formula_of(module: FeedForward | Block) -> Formula | None:
    parameters = list(module.named_parameters(remove_duplicate=False))
    shares_weights = len(parameters) > len(list(module.parameters()))
    if shares_weights or not all(_is_plain(path, child) for path, child in module.named_modules()):
        return None
    mlp = module.mlp if isinstance(module, Block) else module
    gated = mlp.gate_proj is not None
    fields: dict[str, object] = {"activation": GATED[mlp.activation] if gated else mlp.activation, "gated": gated}
    if isinstance(module, Block):
        fields |= {"residual": module.residual, "norm_after_residual": module.placement == "post"}
        fields |= {name: _norm(norm) for name in _NORMS if (norm := getattr(module, name)) is not None}
    if isinstance(mlp, SparseMLP):
        normalisation, undo = (
            (module.normalisation, module.undo) if isinstance(module, SparseCoder) else ("none", False)
        )
        keep = mlp.keep if mlp.jumps and mlp.threshold is None else 0
        coder = {"normalisation": normalisation, "undo": undo, "keep": keep, "groups": mlp.groups}
        fields["coder"] = Coder.model_validate(coder)
    return Formula.model_validate(fields)


def _is_plain(path: str, module: nn.Module) -> bool:
    # torch has no public way to ask whether a module has hooks.
    if module._forward_hooks or module._forward_pre_hooks or any(name in vars(module) for name in _METHODS):
        return False
    name = path.rpartition(".")[2]
    if name in _LINEARS:
        return type(module) is nn.Linear
    if name in _NORMS:
        return type(module) in (nn.LayerNorm, nn.RMSNorm) and getattr(module.weight, "ndim", None) == 1
    # A subclass that only sets itself up differently still computes the same.
    return name in ("", "mlp") and any(
        isinstance(module, ours)
        and all(getattr(type(module), key, None) is getattr(ours, key, None) for key in _METHODS)
        for ours in (FeedForward, Block, SparseMLP, SparseCoder)
    )


def _norm(norm: nn.LayerNorm | nn.RMSNorm) -> Norm:
    eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    return Norm(kind="layer" if isinstance(norm, nn.LayerNorm) else "rms", eps=eps)
