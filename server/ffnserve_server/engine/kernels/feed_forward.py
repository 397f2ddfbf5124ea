"""Turns a layer's formula and tensors into steps."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from ...format.formula import Coder, Formula, Norm
from ...format.manifest import Layer, Part
from ...format.matrix import Array, StoredMatrix, shaped
from ..neurons import NeuronWeights
from . import memory
from .linear import Linear
from .memory import Buffer, Slot
from .neuron_kernels import keep_above, keep_largest, set_neurons
from .program import KernelProgram, Kernels
from .row_kernels import affine, normalise, restore
from .step import Step

_ALL_TOKENS = 1 << 40  # A step whose blocks are this large is one task.
_CODER_EPS = 1e-5  # SAELens adds this to the deviation.


class FeedForwardKernels:
    """Raises ValueError if a tensor has another shape than the manifest implies, since kernels check no bounds."""

    engine = "kernels"

    def __init__(self, kernels: Kernels, spec: Layer, formula: Formula, tensors: Mapping[str, Array]) -> None:
        self._kernels, self._formula, self._step = kernels, formula, partial(Step, kernels.compiler)
        self._x, self._y = Buffer(Slot.INPUT, spec.d_in), Buffer(Slot.OUTPUT, spec.d_out)
        self._d_hidden = d_hidden = spec.d_hidden or 0
        self._tensors = tensors
        names = ("gate_proj", "up_proj") if formula.gated else ("up_proj",)
        biases = [self._vector(f"{name}.bias", d_hidden) for name in names]
        self._up = Linear(kernels, [StoredMatrix.named(name, tensors, d_hidden, spec.d_in) for name in names], biases)
        self._down = self._linear("down_proj", spec.d_out, d_hidden)
        self._thresholds = self._vector("threshold", d_hidden)
        self._before, self._after = self._steps_before(), self._steps_after()
        del self._tensors  # They are views of whole files.
        gate, gate_bias = (self._up.matrices[0], biases[0]) if formula.gated else (None, None)
        self._neurons = NeuronWeights(self._up.matrices[-1], biases[-1], gate, gate_bias, self._down.matrices[0])

    def neuron_weights(self) -> NeuronWeights:
        return self._neurons

    def program(self, part: Part, edits: bool = False, reads: bool = False) -> KernelProgram:
        before, after = (self._before, self._after) if part == "block" else ([], [])
        source = Buffer(Slot.NORMED, self._x.width) if before else self._x
        hidden = Buffer(Slot.OUTPUT if reads else Slot.HIDDEN, self._d_hidden)
        steps = [*before, *self._up.steps(source, hidden, self._formula.activation), *self._choose_features(hidden)]
        weights = self._up.weights
        if edits:
            steps.append(self._step(set_neurons, _ALL_TOKENS, hidden=hidden))
        if not reads:
            steps += [*self._down.steps(hidden, self._y, often_zero=self._formula.activation == "relu"), *after]
            weights += self._down.weights
        d_hidden = self._d_hidden if edits or reads else 0
        return KernelProgram(self._kernels, steps, weights, self._x.width, self._y.width, d_hidden)

    def _steps_before(self) -> list[Step]:
        formula, x, normed = self._formula, self._x, Buffer(Slot.NORMED, self._x.width)
        if formula.input_norm:
            return [self._norm("input_norm", formula.input_norm, x, normed)]
        centre = self._vector("centre", x.width)
        if formula.coder and formula.coder.normalisation != "none":
            settings = _coder_moments(formula.coder, x.width)
            outer_eps, gain = _CODER_EPS * settings["centred"], _owned(np.ones(x.width))
            bias = _owned(np.zeros(x.width) if centre is None else -centre)
            return [
                self._step(normalise, x=x, y=normed, eps=0.0, outer_eps=outer_eps, gain=gain, bias=bias, **settings)
            ]
        if centre is not None:
            return [self._step(affine, x=x, y=normed, gain=None, bias=_owned(-centre), residual=None)]
        return []

    def _choose_features(self, hidden: Buffer) -> list[Step]:
        coder = self._formula.coder
        if self._thresholds is not None:
            return [self._step(keep_above, hidden=hidden, thresholds=self._thresholds)]
        if not (coder and coder.keep):
            return []
        if hidden.width % coder.groups or coder.keep * coder.groups > hidden.width:
            raise ValueError(f"{hidden.width} features do not make {coder.groups} groups that keep {coder.keep}")
        return [self._step(keep_largest, hidden=hidden, keep=coder.keep, group_size=hidden.width // coder.groups)]

    def _steps_after(self) -> list[Step]:
        formula, x, y = self._formula, self._x, self._y
        if formula.residual and x.width != y.width:
            raise ValueError(f"a residual cannot add width {x.width} to width {y.width}")
        steps, residual, gain = [], x if formula.residual else None, self._vector("layer_scale", y.width)
        if formula.coder and formula.coder.undo:
            steps.append(self._step(restore, x=x, y=y, **_coder_moments(formula.coder, x.width)))
        if "skip_proj.weight" in self._tensors:
            residual = Buffer(Slot.NORMED, y.width)
            steps += self._linear("skip_proj", y.width, x.width).steps(x, residual)
        if residual or gain is not None:
            steps.append(self._step(affine, x=y, y=y, gain=gain, bias=None, residual=residual))
        if formula.output_norm:
            norm = self._norm("output_norm", formula.output_norm, y, y)
            steps.insert(len(steps) if formula.norm_after_residual else 0, norm)
        return steps

    def _norm(self, name: str, norm: Norm, x: Buffer, y: Buffer) -> Step:
        bias = self._vector(f"{name}.bias", x.width)
        return self._step(
            normalise,
            x=x,
            y=y,
            centred=norm.kind == "layer",
            divisor=float(x.width),
            eps=float(norm.eps),
            outer_eps=0.0,
            size_of_zero=0.0,
            gain=_owned(shaped(self._tensors, f"{name}.weight", x.width)),
            bias=_owned(np.zeros(x.width)) if bias is None else bias,
        )

    def _linear(self, name: str, outputs: int, inputs: int) -> Linear:
        matrix = StoredMatrix.named(name, self._tensors, outputs, inputs)
        return Linear(self._kernels, [matrix], [self._vector(f"{name}.bias", outputs)])

    def _vector(self, name: str, width: int) -> Array | None:
        return _owned(shaped(self._tensors, name, width)) if name in self._tensors else None


def _coder_moments(coder: Coder, width: int) -> dict[str, Any]:
    """A coder divides a row by its sample deviation, or else by its root mean square unless that is zero."""
    centred = coder.normalisation == "layer_norm"
    return {"centred": centred, "divisor": float(width - centred), "size_of_zero": float(not centred)}


def _owned(vector: Array) -> Array:
    copy = memory.allocate(vector.shape, np.float32)
    copy[:] = vector
    return copy
