"""A program that is compiled when it first runs, since most layers are never asked for it."""

import threading
from collections.abc import Callable

from ffnserve_ir.graph import Graph

from ..forks import delay_forks
from .device import Array, Program, Rows


class DeferredProgram:
    is_sequence = is_pooled = False

    def __init__(self, graph: Graph, compile_: Callable[[Graph], Program], like: Program) -> None:
        """`like` is a program that the same backend has made of the same layer."""
        self.device, self.takes_out = like.device, like.takes_out
        self.needs_private_input_copy = like.needs_private_input_copy
        self.d_in, self.d_out = graph.d_in, graph.d_out
        self.widest = max(like.widest, *(kind.token_values for kind in graph.types.values()))
        self._graph, self._compile = graph, compile_
        self._program: Program | None = None
        self._compiling = threading.Lock()

    def run(self, x: Rows, **extras: Array) -> Array:
        if self._program is None:
            with delay_forks(), self._compiling:
                self._program = self._program or self._compile(self._graph)
        return self._program.run(x, **extras)
