"""Cuts a module into the stages that are stored, and says which of them make up each part."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ffnserve_ir.folder.manifest import Kind, Part
from ffnserve_ir.formula import Formula
from ffnserve_models import GMLP, Block, FeedForward, MixtureOfExperts, SpatialGatingUnit

from .errors import ExportError
from .frontends.blocks import formula_of
from .storing import Traced


class Stage(nn.Module):
    """One method of a module, as a module of its own that can be traced."""

    def __init__(self, owner: nn.Module, method: str, inputs: dict[str, int], dtype: torch.dtype | None = None) -> None:
        """`inputs` has the name and width of each argument, `x` first. They are float32 unless `dtype` is given."""
        super().__init__()
        self.owner, self.method, self.inputs, self.dtype = owner, method, inputs, dtype

    def forward(self, *arguments: Any) -> Tensor:
        y: Tensor = getattr(self.owner, self.method)(*arguments)
        return y.clone() if y is arguments[0] else y  # One value cannot be named both x and y.


@dataclass
class Plan:
    """One layer, ready to be traced."""

    stages: dict[str, Stage]
    parts: dict[Part, list[str]]
    references: dict[Part, nn.Module]  # what each part must compute
    d_in: int
    d_out: int
    d_hidden: int | None = None
    min_length: int = 1
    max_length: int | None = None  # set if and only if tokens mix
    formula: Formula | None = None
    graph: Traced | None = None  # If it is set, it stands for the one stage, and nothing is traced.
    judge: str = "PyTorch"  # This is what runs the references.

    @property
    def kind(self) -> Kind:
        return "position_wise" if self.max_length is None else "sequence"


def plan_feed_forward(module: FeedForward | MixtureOfExperts | Block) -> Plan:
    """A mixture's plan has stages only for what surrounds it. The others are not traced."""
    mlp = module.mlp if isinstance(module, Block) else module
    stages, inner, formula = {}, ["route", "up", "down"], formula_of(module)
    if isinstance(mlp, FeedForward):
        stages = {"up": Stage(mlp, "_up", {"x": mlp.d_model}), "down": Stage(mlp, "_down", {"x": mlp.d_ff})}
        inner = list(stages)
    elif formula is None:
        raise ExportError("a MixtureOfExperts with a subclass, a hook, an adapter or shared weights cannot be exported")
    before, after = module._surroundings() if isinstance(module, Block) else (False, False)
    if before:
        stages = {"pre": Stage(module, "_before", {"x": mlp.d_model})} | stages
    if after:
        stages["post"] = Stage(module, "_after", {"x": mlp.d_out, "skip": mlp.d_model})
    parts: dict[Part, list[str]] = {"block": ["pre"] * before + inner + ["post"] * after, "mlp": inner}
    return Plan(stages, parts, {"block": module, "mlp": mlp}, mlp.d_model, mlp.d_out, mlp.d_ff, formula=formula)


def plan_gmlp(stack: GMLP) -> list[Plan]:
    width, longest = stack.d_model, stack.seq_len
    shortest, inputs = (longest, {"x": width}) if stack.fixed_length else (1, {"x": width, "mask": 1})
    return [
        Plan(
            {"whole": Stage(_with_plain_matrix(block), "forward", inputs)},
            {"block": ["whole"]},
            {"block": block},
            width,
            width,
            None,
            shortest,
            longest,
        )
        for block in stack.blocks
    ]


def _with_plain_matrix(block: nn.Module) -> nn.Module:
    """Toeplitz and causal weights are laid out once here, and not for every batch. Other weights are shared."""
    block = copy.deepcopy(block, {id(parameter): parameter for parameter in block.parameters()})
    for unit in block.modules():
        if isinstance(unit, SpatialGatingUnit):
            unit.weight = nn.Parameter(unit._matrix(unit.seq_len))
            unit.toeplitz = unit.causal = False
    return block
