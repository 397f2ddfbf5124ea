"""Joins the programs of a gMLP's layers end to end."""

from collections.abc import Sequence

from .device import Array, Program, Rows
from .onnx.backend import SessionProgram


def stack(programs: Sequence[Program]) -> Program:
    first, chains = programs[0], [each for each in programs if isinstance(each, SessionProgram)]
    if len(chains) < len(programs):
        return Stack(programs)
    stages = [stage for chain in chains for stage in chain.stages]  # On a GPU, the rows then stay there.
    return SessionProgram(first.device, stages, first.is_sequence, first.d_in, programs[-1].d_out)


class Stack:
    takes_out = False

    def __init__(self, programs: Sequence[Program]) -> None:
        self._programs, first = programs, programs[0]
        self.device, self.is_sequence, self.d_in = first.device, first.is_sequence, first.d_in
        self.d_out, self.is_pooled = programs[-1].d_out, programs[-1].is_pooled
        self.widest = max(each.widest for each in programs)
        self.needs_private_input_copy = first.needs_private_input_copy

    def run(self, x: Rows, **extras: Array) -> Array:
        y = self._programs[0].run(x, **extras)
        for program in self._programs[1:]:
            y = program.run(y, **extras)
        return y
