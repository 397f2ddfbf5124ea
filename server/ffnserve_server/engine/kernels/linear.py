"""A matrix, or a gate and its values, packed with their biases and ready to be a program's steps."""

from collections.abc import Sequence

from ...format.matrix import Array, StoredMatrix
from .memory import Buffer, Slot
from .neuron_kernels import list_fired
from .packing import pack, pack_biases
from .program import Kernels
from .projection import BLOCK_ROWS, MULTIPLY_PARAMETERS, multiply, project
from .row_kernels import round_inputs
from .step import Step
from .tiles import code_words

# Reading only the weights of the neurons that fired pays while fewer than one in this many did.
_SPARSE_SHARE = 8
_TASKS_PER_THREAD = 4


class Linear:
    def __init__(self, kernels: Kernels, matrices: Sequence[StoredMatrix], biases: Sequence[Array | None]) -> None:
        self._compiler, self._threads = kernels.compiler, kernels.pool.helpers + 1
        self.matrices = pack(matrices, kernels.compiler.target.lanes)
        self._biases = pack_biases(biases, self.matrices[0])
        self.weights = sum(matrix.outputs * matrix.inputs for matrix in matrices)

    def steps(self, x: Buffer, y: Buffer, activation: str | None = None, often_zero: bool = False) -> list[Step]:
        """y = activation(x W + b), times the second matrix's product if there is one."""
        compiler, matrix = self._compiler, self.matrices[0]
        layout, (columns, slices) = matrix.layout, matrix.panels.shape
        steps, fired = [], None
        if layout.format.is_integer:
            codes = Buffer(Slot.CODES, slices * code_words(layout))
            steps.append(Step(compiler, round_inputs, x=x, codes=codes, layout=layout))
            x = codes
        elif often_zero:
            fired = Buffer(Slot.FIRED, x.width // _SPARSE_SHARE + 2)
            steps.append(Step(compiler, list_fired, hidden=x, fired=fired))
        # With few columns, only smaller blocks of tokens give every thread its share.
        has_few_columns = self._threads > 1 and columns < _TASKS_PER_THREAD * self._threads
        block_rows = BLOCK_ROWS // 4 if has_few_columns else BLOCK_ROWS
        product = Step(
            compiler,
            project,
            block_rows,
            columns,
            x=x,
            y=y,
            inputs=matrix.inputs,
            rows_per_block=block_rows,
            layout=layout,
            panels=matrix.panels,
            biases=self._biases,
            multiply_address=compiler.function(multiply, MULTIPLY_PARAMETERS, layout),
            activation=activation,
            gated=len(self.matrices) == 2,
            fired=fired,
        )
        return [*steps, product]
