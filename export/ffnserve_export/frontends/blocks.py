"""Says what one of our own modules computes, for the CPU kernels.

A module that has been altered, by a subclass, a hook, an adapter or shared weights, gets no formula. It is served from
its traced graphs, which include whatever was changed.
"""

import torch
from torch import nn

from ffnserve_ir.formula import Clamp, Coder, Formula, Norm
from ffnserve_models import Block, FeedForward, MixtureOfExperts
from ffnserve_models.blocks.feed_forward import GATED, ScaledBlock
from ffnserve_models.blocks.mixture import ClampedFeedForward, ExpertsOnDisk
from ffnserve_models.blocks.routing import Router
from ffnserve_models.blocks.sparse import SparseCoder, SparseMLP

_LINEARS = ("up_proj", "gate_proj", "down_proj", "skip_proj", "shared_gate")
_NORMS = ("input_norm", "output_norm")
_METHODS = ("forward", "_up", "_down", "_before", "_after", "_shared_weight")


def formula_of(module: FeedForward | MixtureOfExperts | Block) -> Formula | None:
    parameters = list(module.named_parameters(remove_duplicate=False))
    shares_weights = len(parameters) > len(list(module.parameters()))
    if shares_weights or not all(_is_plain(path, child) for path, child in module.named_modules()):
        return None
    mlp = module.mlp if isinstance(module, Block) else module
    if isinstance(mlp, MixtureOfExperts) and not _has_its_own_experts(mlp):
        return None
    gated = mlp.activation in GATED if isinstance(mlp, MixtureOfExperts) else mlp.gate_proj is not None
    fields: dict[str, object] = {"activation": GATED[mlp.activation] if gated else mlp.activation, "gated": gated}
    if isinstance(module, Block):
        fields |= {"residual": module.residual, "norm_after_residual": module.placement == "post"}
        fields |= {name: _norm(norm) for name in _NORMS if (norm := getattr(module, name)) is not None}
    if isinstance(mlp, MixtureOfExperts) and mlp.clamp:
        fields["clamp"] = Clamp(alpha=mlp.clamp[0], limit=mlp.clamp[1])
    if isinstance(mlp, SparseMLP):
        normalisation, undo = (
            (module.normalisation, module.undo) if isinstance(module, SparseCoder) else ("none", False)
        )
        keep = mlp.keep if mlp.jumps and mlp.threshold is None else 0
        coder = {"normalisation": normalisation, "undo": undo, "keep": keep, "groups": mlp.groups}
        fields["coder"] = Coder.model_validate(coder)
    return Formula.model_validate(fields)


def _has_its_own_experts(mixture: MixtureOfExperts) -> bool:
    """Whether they are still of the kind that it made. One formula speaks for them all."""

    def form(expert: nn.Module) -> object:
        shapes = {name: tensor.shape for name, tensor in expert.state_dict().items()}
        return type(expert), shapes, [getattr(expert, name, None) for name in ("activation", "alpha", "limit")]

    def fits(expert: nn.Module, d_ff: int, bias: bool) -> bool:
        with torch.device("meta"):
            return form(expert) == form(mixture._new_expert(d_ff, bias))

    routed = [] if isinstance(mixture.experts, ExpertsOnDisk) else list(mixture.experts)
    shared, has_bias = mixture.shared, bool(routed) and "up_proj.bias" in routed[0].state_dict()
    return (
        len(mixture.experts) == mixture.router.out_features
        and all(fits(expert, mixture.d_ff, has_bias) for expert in routed)
        and (shared is None or fits(shared, shared.d_ff, shared.up_proj.bias is not None))
    )


def _is_plain(path: str, module: nn.Module) -> bool:
    # torch has no public way to ask whether a module has hooks.
    if module._forward_hooks or module._forward_pre_hooks or any(name in vars(module) for name in _METHODS):
        return False
    name = path.rpartition(".")[2]
    if name in _LINEARS:
        return type(module) is nn.Linear
    if name in _NORMS:
        return type(module) in (nn.LayerNorm, nn.RMSNorm) and getattr(module.weight, "ndim", None) == 1
    if name in ("router", "experts"):
        return type(module) in (Router, nn.ModuleList, ExpertsOnDisk)
    if name == "shared" or name.isdigit():
        return type(module) in (FeedForward, ClampedFeedForward)
    # A subclass that only sets itself up differently still computes the same.
    return name in ("", "mlp") and any(
        isinstance(module, ours)
        and all(getattr(type(module), key, None) is getattr(ours, key, None) for key in _METHODS)
        for ours in (FeedForward, Block, ScaledBlock, SparseMLP, SparseCoder, MixtureOfExperts)
    )


def _norm(norm: nn.LayerNorm | nn.RMSNorm) -> Norm:
    eps = torch.finfo(torch.float32).eps if norm.eps is None else norm.eps
    return Norm(kind="layer" if isinstance(norm, nn.LayerNorm) else "rms", eps=eps)
