"""Lower precisions. Only the MLP's own arithmetic is narrowed: what surrounds it stays in fp32."""

import copy
from dataclasses import replace

import torch
from torch import Tensor, nn

from ffnserve_ir.weight_formats import FP32, WeightFormat
from ffnserve_models import Block, FeedForward
from ffnserve_models.blocks.gmlp import GMLPBlock
from ffnserve_models.blocks.sparse import SparseMLP

from .errors import ExportError
from .rounding.codes import packed, rounded
from .stages import Plan, Stage
from .storing import TORCH_TYPES

_SAMPLE_BATCHES, _SAMPLE_TOKENS = 8, 512


class IntegerLinear(nn.Module):
    """Traces to MatMulNBits, which scales each row of its input apart, so that requests cannot affect each other."""

    def __init__(self, linear: nn.Linear, weight_format: WeightFormat, samples: Tensor | None) -> None:
        super().__init__()
        self.d_out, self.d_in = linear.weight.shape
        self.bits, self.group = weight_format.bits, weight_format.group
        codes, scales, zeros = rounded(linear.weight, weight_format, samples)
        self.weight = nn.Buffer(packed(codes, self.bits))
        self.scales, self.bias = nn.Buffer(scales), linear.bias
        self.zeros = None if zeros is None else nn.Buffer(packed(zeros, self.bits))

    def forward(self, x: Tensor) -> Tensor:
        """[..., d_in] -> [..., d_out]"""
        # Without accuracy_level 4, which multiplies in int8, one row is many times slower than in fp32.
        attributes = {"K": self.d_in, "N": self.d_out, "bits": self.bits, "block_size": self.group, "accuracy_level": 4}
        y = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits",
            (x, self.weight, self.scales, *([] if self.zeros is None else [self.zeros])),
            attributes,  # type: ignore[arg-type]
            dtype=x.dtype,
            shape=(*x.shape[:-1], self.d_out),
            version=1,
        )
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        return f"d_in={self.d_in}"


def lowered(plan: Plan, precision: WeightFormat) -> Plan:
    """The same plan, with its heavy stages in this precision. Its references are still the fp32 originals."""
    if precision is FP32:
        return plan
    if plan.graph:
        raise ExportError(
            f"{precision.name} applies to nn.Linear layers, which ONNX and TorchScript do not show; use fp32"
        )
    stages = dict(plan.stages)
    owner = stages["up" if "up" in stages else "whole"].owner
    if isinstance(owner, SparseMLP) and owner.jumps:
        raise ExportError(
            f"in {precision.name}, rounding would change which features fire; export top-k and JumpReLU in fp32"
        )
    swaps = _swaps(owner, plan, precision)
    # The memo makes the copy take our modules in place of the originals.
    narrow = copy.deepcopy(owner, {id(old): new for old, new in swaps.items()})
    for name, stage in plan.stages.items():
        if name in ("up", "down", "whole"):
            takes_half = name == "down" and isinstance(owner, FeedForward) and precision.is_half
            stages[name] = Stage(
                narrow, stage.method, stage.inputs, TORCH_TYPES[precision.name] if takes_half else None
            )
    return replace(plan, stages=stages)


def _swaps(owner: nn.Module, plan: Plan, precision: WeightFormat) -> dict[nn.Module, nn.Module]:
    dtype = TORCH_TYPES[precision.name]
    if precision.is_half and isinstance(owner, GMLPBlock):
        return {owner.mlp: _halved(owner.mlp, dtype, widen=True)}
    linears = _called_linears(owner, plan)
    if not linears:
        raise ExportError(
            f"{precision.name} applies to nn.Linear layers, and this module calls none; export it in fp32"
        )
    if precision.is_integer:
        is_searched = precision.zero is None and plan.formula is not None
        samples = _hidden_samples(plan.references["block"]) if is_searched else {}
        return {linear: IntegerLinear(linear, precision, samples.get(linear)) for linear in linears}
    inner = (owner.up_proj, owner.gate_proj) if isinstance(owner, FeedForward) else ()
    return {linear: _halved(linear, dtype, widen=linear not in inner) for linear in linears}


def _hidden_samples(module: nn.Module) -> dict[nn.Module, Tensor]:
    """Made-up inputs for the down projection. They need no text, and only this layer's weights.

    A trained layer's neurons point along the directions in which its real inputs vary, so the layer is given random
    mixtures of its own neurons' directions.
    """
    mlp = module.mlp if isinstance(module, Block) else module
    assert isinstance(mlp, FeedForward)
    norm = module.input_norm if isinstance(module, Block) else None
    gain, generator = 1.0 if norm is None else norm.weight, torch.Generator().manual_seed(0)
    directions = torch.cat([each.weight for each in (mlp.gate_proj, mlp.up_proj) if each is not None]) * gain
    hidden = []
    for _ in range(_SAMPLE_BATCHES):
        mixtures = torch.randn(_SAMPLE_TOKENS, len(directions), generator=generator) @ directions
        hidden.append(mlp._up(nn.functional.normalize(mixtures) * mlp.d_model**0.5 * gain))
    return {mlp.down_proj: torch.cat(hidden)}


def _called_linears(owner: nn.Module, plan: Plan) -> list[nn.Linear]:
    """A layer that is never called may still lend its weight to another, as in nn.MultiheadAttention."""
    called: dict[nn.Linear, None] = {}
    linears = [child for child in owner.modules() if type(child).forward is nn.Linear.forward]
    hooks = [linear.register_forward_pre_hook(lambda linear, _: called.setdefault(linear)) for linear in linears]
    try:
        owner(torch.zeros(2, plan.d_in) if plan.max_length is None else torch.zeros(2, plan.min_length, plan.d_in))
    finally:
        for hook in hooks:
            hook.remove()
    return list(called)


def _halved(module: nn.Module, dtype: torch.dtype, widen: bool) -> nn.Module:
    module = copy.deepcopy(module).to(dtype)
    module.register_forward_pre_hook(lambda _, arguments: (arguments[0].to(dtype), *arguments[1:]))
    if widen:
        module.register_forward_hook(lambda _, __, y: y.float())
    return module
