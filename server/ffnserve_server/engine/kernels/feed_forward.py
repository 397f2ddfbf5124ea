"""Turns a dense layer's formula and tensors into steps."""

from collections.abc import Mapping
from functools import partial

from ffnserve_ir.folder.manifest import Layer, Part
from ffnserve_ir.formula import Formula
from ffnserve_ir.matrix import Array

from ..neurons import NeuronWeights
from .codegen.memory import Buffer, Slot, owned_vector
from .codegen.step import ALL_ROWS, Step
from .generators.neurons import keep_above, keep_largest, set_neurons
from .matmul.linear import Linear, neuron_weights
from .program import KernelProgram, Kernels
from .surroundings import surroundings


class FeedForwardKernels:
    """Raises ValueError if a tensor has another shape than the manifest implies, since kernels check no bounds."""

    engine = "kernels"

    def __init__(self, kernels: Kernels, spec: Layer, formula: Formula, tensors: Mapping[str, Array]) -> None:
        self._kernels, self._spec, self._formula = kernels, spec, formula
        self._step = partial(Step, kernels.compiler)
        self._d_hidden = d_hidden = spec.d_hidden or 0
        self._up = Linear.named(kernels, formula.up_matrices, tensors, d_hidden, spec.d_in)
        self._down = Linear.named(kernels, ["down_proj"], tensors, spec.d_out, d_hidden)
        self._thresholds = owned_vector(tensors, "threshold", d_hidden)
        self._surroundings = surroundings(kernels, spec, tensors)

    def neuron_weights(self, expert: int) -> NeuronWeights:
        return neuron_weights(self._up, self._down)

    def program(self, part: Part, edits: bool = False, reads: bool = False) -> KernelProgram:
        spec, formula, after = self._spec, self._formula, self._surroundings[part].after
        hidden = Buffer(Slot.OUTPUT if reads else Slot.HIDDEN, self._d_hidden)
        steps, weights = self._steps_up(part, hidden, edits), self._up.weights
        if not reads:
            y = Buffer(Slot.OUTPUT, spec.d_out)
            steps += [*self._down.steps(hidden, y, often_zero=formula.activation in ("relu", "relu2")), *after]
            weights += self._down.weights
        d_hidden = self._d_hidden if edits or reads else 0
        return KernelProgram(self._kernels, steps, weights, spec.d_in, spec.d_out, d_hidden)

    def up(self, edits: bool) -> KernelProgram:
        d_hidden = self._d_hidden
        steps = self._steps_up("mlp", Buffer(Slot.OUTPUT, d_hidden), edits)
        return KernelProgram(self._kernels, steps, self._up.weights, self._spec.d_in, d_hidden, d_hidden * edits)

    def down(self) -> KernelProgram:
        steps = self._down.steps(Buffer(Slot.INPUT, self._d_hidden), Buffer(Slot.OUTPUT, self._spec.d_out))
        return KernelProgram(self._kernels, steps, self._down.weights, self._d_hidden, self._spec.d_out)

    def _steps_up(self, part: Part, hidden: Buffer, edits: bool) -> list[Step]:
        before, source, _ = self._surroundings[part]
        up = self._up.steps(source, hidden, self._formula.activation, self._formula.clamp)
        editing = [self._step(set_neurons, ALL_ROWS, hidden=hidden)] if edits else []
        return [*before, *up, *self._choose_features(hidden), *editing]

    def _choose_features(self, hidden: Buffer) -> list[Step]:
        coder = self._formula.coder
        if self._thresholds is not None:
            return [self._step(keep_above, hidden=hidden, thresholds=self._thresholds)]
        if not (coder and coder.keep):
            return []
        if hidden.width % coder.groups or coder.keep * coder.groups > hidden.width:
            raise ValueError(f"{hidden.width} features do not make {coder.groups} groups that keep {coder.keep}")
        return [self._step(keep_largest, hidden=hidden, keep=coder.keep, group_size=hidden.width // coder.groups)]
