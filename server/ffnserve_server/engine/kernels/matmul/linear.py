"""A matrix, or a gate and its values, packed with their biases and ready to be a program's steps."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ffnserve_ir.matrix import Array
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import WeightFormat

from ..codegen import memory
from ..codegen.compiler import Compiler
from ..codegen.memory import Buffer, Slot
from ..codegen.step import Step
from .inputs import list_fired, round_inputs
from .packing import Layout, PackedMatrix
from .projection import BLOCK_ROWS, MULTIPLY_PARAMETERS, multiply, project
from .tiles import code_words
from .transposed import project_transposed, turned_layout

# Reading only the weights of the neurons that fired pays while fewer than one in this many did.
_SPARSE_SHARE = 8
_TASKS_PER_THREAD = 4
# In wider vectors than this, half of a rank-8 adapter's first factor would be padding.
_NARROW_LANES = 8


class Linear:
    """Room for the matrices `names` of each of `experts` experts or, if that is 0, of a dense layer."""

    def __init__(
        self,
        compiler: Compiler,
        threads: int,
        storage: WeightFormat,
        names: Sequence[str],
        outputs: int,
        inputs: int,
        experts: int,
    ) -> None:
        self._compiler, self._threads = compiler, threads
        self.names, self.experts, self._outputs, self._inputs = names, experts, outputs, inputs
        is_narrow = outputs <= _NARROW_LANES < compiler.target.lanes and not storage.group
        self._layout = layout = Layout.fitting(storage, outputs, _NARROW_LANES if is_narrow else compiler.target.lanes)
        self._columns, self._slices = -(-outputs // layout.width), -(-inputs // layout.slice_inputs)
        # The panels of a gate and of its values take turns, as they are read.
        self._panels = memory.allocate((experts or 1, self._columns, len(names), self._slices), layout.slice_type)
        self._biases = memory.allocate((experts or 1, self._columns, len(names), layout.width), np.float32)

    def fill(self, expert: int, tensors: Tensors) -> None:
        """Raises ValueError if the tensors do not fit."""
        storage, width = self._layout.format, self._layout.width
        for side, name in enumerate(self.names):
            stored = tensors.matrix(name, self._outputs, self._inputs)
            if stored.format != storage:
                raise ValueError(f"its {name} is stored as {stored.format.name}, and not as {storage.name}")
            self.unpacked(side, expert)[0].fill(stored)
            if (bias := tensors.bias(name, self._outputs)) is not None:
                self._biases[expert, :, side] = np.pad(bias, (0, -len(bias) % width)).reshape(-1, width)

    def unpacked(self, side: int, expert: int) -> tuple[PackedMatrix, Array]:
        """One matrix, from which a few weights can be read back, and its bias."""
        matrix = PackedMatrix(self._layout, self._panels[expert, :, side], self._outputs, self._inputs)
        return matrix, self._biases[expert, :, side].ravel()[: self._outputs]

    def steps(
        self,
        names: Sequence[str],
        x: Buffer,
        scratch: Callable[[int, int], Buffer],
        often_zero: bool,
        blocks: Buffer | None,
        epilogue: dict[str, Any],
    ) -> list[Step]:
        """The products with `names`, which are all of its matrices or one. `epilogue` has y, and the expression and
        operands that make it from the products.

        With `blocks`, x and y have a row for each pair of a token and an expert, and that table says whose they are.
        """
        layout, step = self._layout, partial(Step, self._compiler)
        steps, fired, side = [], None, self.names.index(names[0])
        if layout.format.is_integer:
            codes = scratch(self._slices * code_words(layout), x.rows_per_token)
            steps.append(step(round_inputs, count=x.rows, x=x, codes=codes, layout=layout))
            x = codes
        elif often_zero and not layout.format.group:
            fired = scratch(x.width // _SPARSE_SHARE + 2, 1)
            steps.append(step(list_fired, hidden=x, fired=fired))
        own = {"inputs": self._inputs, "biases": self._biases[:, :, side:], "gated": len(names) == 2, "fired": fired}
        return [*steps, self._product(project, layout, side, x, blocks, **own, **epilogue)]

    def transposed_step(self, name: str, x: Buffer, blocks: Buffer | None, epilogue: dict[str, Any]) -> Step:
        tiles = turned_layout(self._compiler.target.lanes)
        return self._product(project_transposed, tiles, self.names.index(name), x, blocks, **epilogue)

    def _product(
        self, generator: Callable[..., None], tiles: Layout, side: int, x: Buffer, blocks: Buffer | None, **more: Any
    ) -> Step:
        columns = -(-more["y"].width // tiles.width)
        # With few columns, only smaller blocks of tokens give every thread its share.
        has_few_columns = self._threads > 1 and columns < _TASKS_PER_THREAD * self._threads
        block_rows = BLOCK_ROWS // 4 if has_few_columns else BLOCK_ROWS
        return Step(
            self._compiler,
            generator,
            1 if blocks else block_rows,
            columns,
            count=Slot.BLOCK_COUNT if blocks else Slot.TOKENS,
            x=x,
            rows_per_block=block_rows,
            layout=self._layout,
            panels=self._panels[:, :, side:],
            held=len(self.names),
            multiply_address=self._compiler.function(multiply, MULTIPLY_PARAMETERS, tiles),
            blocks=blocks,
            **more,
        )
