"""A matrix, or a gate and its values, packed with their biases and ready to be a program's steps."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Self

import numpy as np

from ffnserve_ir.formula import Clamp
from ffnserve_ir.matrix import Array, StoredMatrix, shaped
from ffnserve_ir.weight_formats import FP32, WeightFormat

from ...neurons import NeuronWeights
from ..codegen import memory
from ..codegen.memory import Buffer, Slot
from ..codegen.step import Step
from ..generators.neurons import list_fired
from ..generators.rows import round_inputs
from ..program import Kernels
from .packing import Layout, PackedMatrix
from .projection import BLOCK_ROWS, MULTIPLY_PARAMETERS, multiply, project
from .tiles import code_words

# Reading only the weights of the neurons that fired pays while fewer than one in this many did.
_SPARSE_SHARE = 8
_TASKS_PER_THREAD = 4


class Linear:
    """It has room for the matrices `names` of each of several experts. A dense layer counts as one expert."""

    def __init__(
        self, kernels: Kernels, names: Sequence[str], storage: WeightFormat, outputs: int, inputs: int, experts: int = 1
    ) -> None:
        self._compiler, self._threads = kernels.compiler, kernels.pool.helpers + 1
        self._names, self._outputs, self._inputs = names, outputs, inputs
        self._layout = layout = Layout.fitting(storage, outputs, kernels.compiler.target.lanes)
        self._columns, self._slices = -(-outputs // layout.width), -(-inputs // layout.slice_inputs)
        # The panels of a gate and of its values take turns, as they are read.
        self._panels = memory.allocate((experts, self._columns, len(names), self._slices), layout.slice_type)
        self._biases = memory.allocate((experts, self._columns, len(names), layout.width), np.float32)
        self.weights = len(names) * outputs * inputs  # Each expert has this many.

    @classmethod
    def named(
        cls, kernels: Kernels, names: Sequence[str], tensors: Mapping[str, Array], outputs: int, inputs: int
    ) -> Self:
        formats = {StoredMatrix.named(name, tensors, outputs, inputs).format for name in names}
        linear = cls(kernels, names, formats.pop() if len(formats) == 1 else FP32, outputs, inputs)
        linear.fill(0, tensors)
        return linear

    def fill(self, expert: int, tensors: Mapping[str, Array]) -> None:
        """Raises ValueError if the tensors do not fit."""
        storage, width = self._layout.format, self._layout.width
        for side, name in enumerate(self._names):
            stored = StoredMatrix.named(name, tensors, self._outputs, self._inputs)
            if storage not in (stored.format, FP32):
                raise ValueError(f"its {name} is stored as {stored.format.name}, and not as {storage.name}")
            self.matrix(side, expert).fill(stored if stored.format == storage else stored.widened())
            if f"{name}.bias" in tensors:
                bias = shaped(tensors, f"{name}.bias", self._outputs)
                self._biases[expert, :, side] = np.pad(bias, (0, -len(bias) % width)).reshape(-1, width)

    def matrix(self, side: int, expert: int) -> PackedMatrix:
        return PackedMatrix(self._layout, self._panels[expert, :, side], self._outputs, self._inputs)

    def bias(self, side: int, expert: int) -> Array:
        return self._biases[expert, :, side].ravel()[: self._outputs]

    @property
    def is_gated(self) -> bool:
        return len(self._names) == 2

    def steps(
        self,
        x: Buffer,
        y: Buffer,
        activation: str | None = None,
        clamp: Clamp | None = None,
        often_zero: bool = False,
        blocks: Buffer | None = None,
    ) -> list[Step]:
        """y = activation(x W + b), times the second matrix's product if there is one.

        With `blocks`, x and y have a row for each pair of a token and an expert, and that table says whose they are.
        """
        layout, step = self._layout, partial(Step, self._compiler)
        steps, fired = [], None
        if layout.format.is_integer:
            codes = Buffer(Slot.CODES, self._slices * code_words(layout), x.rows_per_token)
            steps.append(
                step(round_inputs, count=Slot.PAIRS if blocks else Slot.TOKENS, x=x, codes=codes, layout=layout)
            )
            x = codes
        elif often_zero and not layout.format.group:
            fired = Buffer(Slot.FIRED, x.width // _SPARSE_SHARE + 2)
            steps.append(step(list_fired, hidden=x, fired=fired))
        # With few columns, only smaller blocks of tokens give every thread its share.
        has_few_columns = self._threads > 1 and self._columns < _TASKS_PER_THREAD * self._threads
        block_rows = BLOCK_ROWS // 4 if has_few_columns else BLOCK_ROWS
        product = step(
            project,
            1 if blocks else block_rows,
            self._columns,
            count=Slot.BLOCK_COUNT if blocks else Slot.TOKENS,
            x=x,
            y=y,
            inputs=self._inputs,
            rows_per_block=block_rows,
            layout=layout,
            panels=self._panels,
            biases=self._biases,
            multiply_address=self._compiler.function(multiply, MULTIPLY_PARAMETERS, layout),
            activation=activation,
            clamp=clamp,
            gated=self.is_gated,
            fired=fired,
            blocks=blocks,
        )
        return [*steps, product]


def neuron_weights(up: Linear, down: Linear, expert: int = 0) -> NeuronWeights:
    gate, gate_bias = (up.matrix(0, expert), up.bias(0, expert)) if up.is_gated else (None, None)
    return NeuronWeights(up.matrix(-1, expert), up.bias(-1, expert), gate, gate_bias, down.matrix(0, expert))
