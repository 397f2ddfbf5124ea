"""Decides where in memory each of a program's values lies."""

from collections.abc import Sequence

from ffnserve_ir.graph import Graph
from ffnserve_ir.operations import Concat, Edit, Read, Slice, TopK

from .codegen.memory import Buffer, Slot
from .fusion import Group, readers_of


class Buffers:
    """A slice is a view of its input. A value that is only concatenated, or only changed in place, is written straight
    to where its reader's result lies. Scratch space is used again once nothing is left to read it.
    """

    def __init__(self, graph: Graph, groups: Sequence[Group]) -> None:
        self._graph, self._readers = graph, readers_of(graph)
        self._nodes = {node.name: node for node in graph.nodes}
        self._slots: dict[object, int] = {graph.input: Slot.INPUT, graph.output: Slot.OUTPUT}
        self._last_use: dict[object, int] = {}
        for number, group in enumerate(groups):
            for node in group.nodes:
                self._last_use |= {self._home(name)[0]: number for name in (node.name, *node.inputs)}

    def __getitem__(self, name: str) -> Buffer:
        (owner, offset), types = self._home(name), self._graph.types
        return Buffer(self._slot(owner), types[name].width, types[name].pairs or 1, types[owner].width, offset)

    def scratch(self, width: int, rows_per_token: int = 1, is_kept: bool = False) -> Buffer:
        """Space for one group's kernels or, if it `is_kept`, for the rest of the program."""
        self._last_use[owner := object()] = len(self._nodes) if is_kept else 0
        return Buffer(self._slot(owner), width, rows_per_token, width)

    def release(self, number: int) -> None:
        """Frees what no group after this one reads."""
        self._slots = {
            owner: slot for owner, slot in self._slots.items() if slot < Slot.SCRATCH or self._last_use[owner] > number
        }

    def _slot(self, owner: object) -> int:
        if owner not in self._slots:
            taken = set(self._slots.values())
            self._slots[owner] = min(set(range(Slot.SCRATCH, Slot.SCRATCH + len(taken) + 1)) - taken)
        return self._slots[owner]

    def _home(self, name: str) -> tuple[str, int]:
        """The value that owns this one's memory, and the channel at which this one begins."""
        node, readers = self._nodes.get(name), self._readers[name]
        if node is None or name == self._graph.output:
            return name, 0
        if isinstance(node.op, Slice):
            owner, offset = self._home(node.inputs[0])
            return owner, offset + node.op.start
        if len(readers) == 1 and isinstance(readers[0].op, Concat | Edit | TopK | Read):
            reader, (owner, offset) = readers[0], self._home(readers[0].name)
            earlier = reader.inputs[: reader.inputs.index(name)]
            if isinstance(reader.op, Concat) or not earlier:
                return owner, offset + sum(self._graph.types[each].width for each in earlier)
        return name, 0
