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
from ..expression import Expression, elementwise
from .digits import Digits, outlier_capacity, split_inputs
from .packing import Layout, PackedMatrix
from .projection import BLOCK_ROWS, MULTIPLY_PARAMETERS, multiply, project
from .reordering import reorder
from .sparse import list_fired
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
        is_narrow = outputs <= _NARROW_LANES < compiler.target.lanes and not storage.is_quantised
        self._layout = layout = Layout.fitting(storage, outputs, _NARROW_LANES if is_narrow else compiler.target.lanes)
        self._columns, self._slices = -(-outputs // layout.width), -(-inputs // layout.slice_inputs)
        # The panels of a gate and of its values take turns, as they are read.
        self._panels = memory.allocate((experts or 1, self._columns, len(names), self._slices), layout.slice_type)
        self._biases = memory.allocate((experts or 1, self._columns, len(names), layout.width), np.float32)
        # Each reordered matrix takes inputs of its own, so it lies beside no other.
        self._storage = storage
        self._orders = memory.allocate((experts or 1, inputs), np.int32) if storage.is_reordered else None

    def fill(self, expert: int, tensors: Tensors) -> None:
        """Raises ValueError if the tensors do not fit."""
        storage, width = self._storage, self._layout.width
        for side, name in enumerate(self.names):
            stored = tensors.matrix(name, self._outputs, self._inputs)
            if stored.format != storage:
                raise ValueError(f"its {name} is stored as {stored.format.name}, and not as {storage.name}")
            self.unpacked(side, expert)[0].fill(stored)
            if (bias := tensors.bias(name, self._outputs)) is not None:
                self._biases[expert, :, side] = np.pad(bias, (0, -len(bias) % width)).reshape(-1, width)

    def unpacked(self, side: int, expert: int) -> tuple[PackedMatrix, Array]:
        """One matrix, from which a few weights can be read back, and its bias."""
        order = None if self._orders is None else self._orders[expert]
        matrix = PackedMatrix(self._layout, self._panels[expert, :, side], self._outputs, self._inputs, order)
        return matrix, self._biases[expert, :, side].ravel()[: self._outputs]

    def steps(
        self,
        names: Sequence[str],
        x: Buffer,
        scratch: Callable[[int, int], Buffer],
        often_zero: bool,
        rounds: bool,
        blocks: Buffer | None,
        epilogue: dict[str, Any],
    ) -> list[Step]:
        """The products with `names`, which are all of its matrices or one. `epilogue` has y, and the expression and
        operands that make it from the products. If it `rounds`, the inputs of integer codes may keep only 16 bits.

        With `blocks`, x and y have a row for each pair of a token and an expert, and that table says whose they are.
        """
        layout, step = self._layout, partial(Step, self._compiler)
        steps, split, listed, digits, side = [], None, None, None, self.names.index(names[0])
        if self._orders is not None:
            steps.append(self._reordering(x, x := scratch(x.width, x.rows_per_token), blocks, undoes=False))
        if layout.is_integer:
            digits = Digits.fitting(layout, self._compiler.target, rounds)
            split = scratch(self._slices * layout.slice_inputs // digits.inputs * digits.words, x.rows_per_token)
            listed = scratch(outlier_capacity(x.width) + 2, x.rows_per_token)
            steps.append(
                step(split_inputs, count=x.rows, x=x, split=split, outliers=listed, layout=layout, digits=digits)
            )
        elif often_zero and not layout.format.is_quantised:
            listed = scratch(x.width // _SPARSE_SHARE + 2, 1)
            steps.append(step(list_fired, hidden=x, fired=listed))
        own = {"inputs": self._inputs, "biases": self._biases[:, :, side:], "gated": len(names) == 2}
        own |= {"split": split, "listed": listed}
        return [*steps, self._product(project, layout, digits, side, x, blocks, **own, **epilogue)]

    def transposed_steps(
        self,
        name: str,
        x: Buffer,
        scratch: Callable[[int, int], Buffer],
        blocks: Buffer | None,
        epilogue: dict[str, Any],
    ) -> list[Step]:
        tiles, y = turned_layout(self._compiler.target.lanes), epilogue["y"]
        product = partial(self._product, project_transposed, tiles, None, self.names.index(name), x, blocks)
        if self._orders is None:
            return [product(**epilogue)]
        stored, restored = (scratch(y.width, y.rows_per_token) for _ in range(2))
        return [
            product(y=stored, expression=Expression()),
            self._reordering(stored, restored, blocks, undoes=True),
            Step(self._compiler, elementwise, count=y.rows, product=restored, **epilogue),
        ]

    def _reordering(self, x: Buffer, y: Buffer, blocks: Buffer | None, undoes: bool) -> Step:
        count = Slot.BLOCK_COUNT if blocks else Slot.TOKENS
        return Step(self._compiler, reorder, count=count, x=x, y=y, orders=self._orders, blocks=blocks, undoes=undoes)

    def _product(
        self,
        generator: Callable[..., None],
        tiles: Layout,
        digits: Digits | None,
        side: int,
        x: Buffer,
        blocks: Buffer | None,
        **more: Any,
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
            multiply_address=self._compiler.function(multiply, MULTIPLY_PARAMETERS, tiles, digits),
            blocks=blocks,
            **more,
        )
