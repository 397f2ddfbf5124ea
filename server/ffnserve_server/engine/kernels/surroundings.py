"""The steps on either side of a layer's MLP: its norms, its scale and its residual."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ffnserve_ir.folder.manifest import Layer, Part
from ffnserve_ir.formula import Coder, Formula, Norm
from ffnserve_ir.matrix import Array, shaped

from .codegen.memory import Buffer, Slot, owned, owned_vector
from .codegen.step import Step
from .generators.rows import affine, normalise, restore
from .matmul.linear import Linear
from .program import Kernels

_CODER_EPS = 1e-5  # SAELens adds this to the deviation.


class Surroundings(NamedTuple):
    before: list[Step]
    source: Buffer  # The MLP reads this, and writes the output buffer.
    after: list[Step]


def surroundings(kernels: Kernels, spec: Layer, tensors: Mapping[str, Array]) -> dict[Part, Surroundings]:
    builder = _Builder(kernels, spec, tensors)
    before = builder.steps_before()
    return {
        "mlp": Surroundings([], builder.x, []),
        "block": Surroundings(before, builder.normed if before else builder.x, builder.steps_after()),
    }


class _Builder:
    def __init__(self, kernels: Kernels, spec: Layer, tensors: Mapping[str, Array]) -> None:
        assert spec.formula is not None
        self._formula: Formula = spec.formula
        self._kernels, self._tensors, self._step = kernels, tensors, partial(Step, kernels.compiler)
        self.x, self.normed = Buffer(Slot.INPUT, spec.d_in), Buffer(Slot.NORMED, spec.d_in)
        self._y = Buffer(Slot.OUTPUT, spec.d_out)

    def steps_before(self) -> list[Step]:
        formula, x, normed = self._formula, self.x, self.normed
        if formula.input_norm:
            return [self._norm("input_norm", formula.input_norm, x, normed)]
        centre = owned_vector(self._tensors, "centre", x.width)
        if formula.coder and formula.coder.normalisation != "none":
            settings = _coder_moments(formula.coder, x.width)
            outer_eps, gain = _CODER_EPS * settings["centred"], owned(np.ones(x.width))
            bias = owned(np.zeros(x.width) if centre is None else -centre)
            return [
                self._step(normalise, x=x, y=normed, eps=0.0, outer_eps=outer_eps, gain=gain, bias=bias, **settings)
            ]
        if centre is not None:
            return [self._step(affine, x=x, y=normed, gain=None, bias=owned(-centre), residual=None)]
        return []

    def steps_after(self) -> list[Step]:
        formula, x, y = self._formula, self.x, self._y
        if formula.residual and x.width != y.width:
            raise ValueError(f"a residual cannot add width {x.width} to width {y.width}")
        residual, gain = x if formula.residual else None, owned_vector(self._tensors, "layer_scale", y.width)
        steps = []
        if formula.coder and formula.coder.undo:
            steps.append(self._step(restore, x=x, y=y, **_coder_moments(formula.coder, x.width)))
        if "skip_proj.weight" in self._tensors:
            residual = Buffer(Slot.NORMED, y.width)
            steps += Linear.named(self._kernels, ["skip_proj"], self._tensors, y.width, x.width).steps(x, residual)
        if residual or gain is not None:
            steps.append(self._step(affine, x=y, y=y, gain=gain, bias=None, residual=residual))
        if formula.output_norm:
            norm = self._norm("output_norm", formula.output_norm, y, y)
            steps.insert(len(steps) if formula.norm_after_residual else 0, norm)
        if (scale := owned_vector(self._tensors, "output_scale", y.width)) is not None:
            steps.append(self._step(affine, x=y, y=y, gain=scale, bias=None, residual=None))
        return steps

    def _norm(self, name: str, norm: Norm, x: Buffer, y: Buffer) -> Step:
        bias = owned_vector(self._tensors, f"{name}.bias", x.width)
        return self._step(
            normalise,
            x=x,
            y=y,
            centred=norm.kind == "layer",
            divisor=float(x.width),
            eps=float(norm.eps),
            outer_eps=0.0,
            size_of_zero=0.0,
            gain=owned(shaped(self._tensors, f"{name}.weight", x.width)),
            bias=owned(np.zeros(x.width)) if bias is None else bias,
        )


def _coder_moments(coder: Coder, width: int) -> dict[str, Any]:
    """A coder divides a row by its sample deviation, or else by its root mean square unless that is zero."""
    centred = coder.normalisation == "layer_norm"
    return {"centred": centred, "divisor": float(width - centred), "size_of_zero": float(not centred)}
