"""Turns a mixture of experts into steps: route, sort the rows by expert, multiply, and sum each token's pairs."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ffnserve_ir.folder.manifest import Layer, Part
from ffnserve_ir.formula import Formula
from ffnserve_ir.matrix import Array, StoredMatrix, shaped
from ffnserve_ir.mixture import Mixture

from ..neurons import NeuronWeights
from .codegen import memory
from .codegen.memory import Buffer, Slot, owned
from .codegen.step import ALL_ROWS, Step
from .generators.pairs import combine, dispatch, set_pairs_neurons, sort_pairs, spread
from .generators.routing import SCRATCH_ROWS, choose_experts
from .matmul.linear import Linear, neuron_weights
from .matmul.projection import BLOCK_WORDS
from .program import KernelProgram, Kernels
from .surroundings import surroundings


class MixtureKernels:
    """Raises ValueError if a tensor has another shape than the manifest implies, since kernels check no bounds."""

    engine = "kernels"

    def __init__(
        self,
        kernels: Kernels,
        spec: Layer,
        tensors: Mapping[str, Array],
        read_expert: Callable[[int], Mapping[str, Array]],
    ) -> None:
        assert spec.formula is not None
        assert spec.mixture is not None
        self._formula: Formula = spec.formula
        self._mixture: Mixture = spec.mixture
        self._kernels = kernels
        self._step: Callable[..., Step] = partial(Step, kernels.compiler)
        self._d_model, self._count = d_model, count = spec.d_in, len(spec.mixture.experts)
        self._surroundings = surroundings(kernels, spec, tensors)
        self._router = Linear.named(kernels, ["mlp.router"], tensors, count, d_model)
        self._choice_bias = self._shared_gate = self._shared = None
        if spec.mixture.routing.choice_bias:
            self._choice_bias = owned(shaped(tensors, "mlp.router.choice_bias", count))

        names, d_ff, d_shared = spec.formula.up_matrices, spec.mixture.d_ff, spec.mixture.d_shared
        stored = read_expert(0)  # It shows the formats, and no room is made for widths that it does not have.
        up_format = StoredMatrix.named("up_proj", stored, d_ff, d_model).format
        down_format = StoredMatrix.named("down_proj", stored, d_model, d_ff).format
        self._up = Linear(kernels, names, up_format, d_ff, d_model, count)
        self._down = Linear(kernels, ["down_proj"], down_format, d_model, d_ff, count)
        for expert in range(count):
            stored = read_expert(expert)
            self._up.fill(expert, stored)
            self._down.fill(expert, stored)
        if d_shared:
            stored = read_expert(count)
            shared_up = Linear.named(kernels, names, stored, d_shared, d_model)
            self._shared = shared_up, Linear.named(kernels, ["down_proj"], stored, d_model, d_shared)
            if "mlp.shared_gate.weight" in tensors:
                self._shared_gate = Linear.named(kernels, ["mlp.shared_gate"], tensors, 1, d_model)

        top_k = spec.mixture.top_k
        self._counting_space = memory.allocate((2, count), np.int64)
        self._tables = {"choices": Buffer(Slot.CHOICES, 2 * top_k), "places": Buffer(Slot.PLACES, top_k)}
        self._blocks = Buffer(Slot.BLOCKS, BLOCK_WORDS, top_k)
        self._pairs = Buffer(Slot.PAIR_ROWS, d_model, top_k)  # It holds the experts' inputs, and later their outputs.
        self._hidden = Buffer(Slot.HIDDEN, d_ff, top_k)
        self._shared_hidden = Buffer(Slot.SHARED_HIDDEN, d_shared) if d_shared else None

    def neuron_weights(self, expert: int) -> NeuronWeights:
        if expert == self._count and self._shared:
            return neuron_weights(*self._shared)
        return neuron_weights(self._up, self._down, expert)

    def router(self, part: Part) -> KernelProgram:
        before, source, _ = self._surroundings[part]
        choices = Buffer(Slot.OUTPUT, 2 * self._mixture.top_k)
        steps = [*before, *self._choose(source, choices)]
        return KernelProgram(self._kernels, steps, self._router.weights, self._d_model, choices.width)

    def program(self, part: Part, edits: bool = False, reads: bool = False) -> KernelProgram:
        mixture, (before, source, after) = self._mixture, self._surroundings[part]
        steps = [*before, *self._choose(source, self._tables["choices"]), *self._steps_up(source)]
        neurons = {"hidden": self._hidden, "shared": self._shared_hidden, **self._tables}
        if edits:
            steps.append(self._step(set_pairs_neurons, ALL_ROWS, experts=self._count, **neurons))
        if reads:
            steps.append(self._step(spread, y=Buffer(Slot.OUTPUT, mixture.d_hidden), **neurons))
        else:
            steps += [*self._steps_down(source), *after]
        matrices = len(self._formula.up_matrices) + (not reads)
        weights = matrices * self._d_model * (mixture.top_k * mixture.d_ff + mixture.d_shared)
        d_hidden = mixture.d_hidden if edits or reads else 0
        return KernelProgram(self._kernels, steps, weights, self._d_model, self._d_model, d_hidden)

    def _choose(self, source: Buffer, choices: Buffer) -> list[Step]:
        logits, scratch = Buffer(Slot.LOGITS, self._count), Buffer(Slot.ROUTING, SCRATCH_ROWS * self._count)
        choice = self._step(
            choose_experts,
            logits=logits,
            scratch=scratch,
            choices=choices,
            rule=self._mixture.routing,
            choice_bias=self._choice_bias,
        )
        return [*self._router.steps(source, logits), choice]

    def _steps_up(self, source: Buffer) -> list[Step]:
        activation, clamp, blocks = self._formula.activation, self._formula.clamp, self._blocks
        sizes = {"experts": self._count, "scratch": self._counting_space}
        steps = [
            self._step(sort_pairs, ALL_ROWS, blocks=blocks, **sizes, **self._tables),
            self._step(dispatch, x=source, pairs=self._pairs, weigh=self._mixture.routing.weigh_inputs, **self._tables),
            *self._up.steps(self._pairs, self._hidden, activation, clamp, blocks=blocks),
        ]
        if self._shared and self._shared_hidden:
            steps += self._shared[0].steps(source, self._shared_hidden, activation, clamp)
        return steps

    def _steps_down(self, source: Buffer) -> list[Step]:
        y, shared_weight = Buffer(Slot.OUTPUT, self._d_model), None
        steps = self._down.steps(self._hidden, self._pairs, blocks=self._blocks)
        if self._shared and self._shared_hidden:
            steps += self._shared[1].steps(self._shared_hidden, y)
        if self._shared_gate:
            shared_weight = Buffer(Slot.LOGITS, 1)
            steps += self._shared_gate.steps(source, shared_weight, "sigmoid")
        total = self._step(
            combine,
            pairs=self._pairs,
            y=y,
            weigh=not self._mixture.routing.weigh_inputs,
            has_shared=self._shared is not None,
            shared_weight=shared_weight,
            **self._tables,
        )
        return [*steps, total]
