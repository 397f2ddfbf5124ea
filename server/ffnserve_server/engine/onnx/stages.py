"""Cuts a graph at its tags into stages, each of which is one session.

A session holds its own copy of its weights. The variants of a layer have most of their stages in common, and so each
matrix is in memory once.
"""

from typing import Any, NamedTuple

from ffnserve_ir.graph import Graph, Node
from ffnserve_ir.operations import Constant, Edit, Opaque, Route

from .builder import DType

# A norm whose sum of squares is infinite gives zeros, and ReLU turns minus infinity into zero. Our own kernels see that
# where it happens, but a session can be watched only from outside. A row of this length leaves room to square it, or
# to add another like it first.
LONGEST_ROW = 4e18


class Port(NamedTuple):
    """One input or output of a stage."""

    name: str  # This is the session's name for it.
    value: str  # This is the program's. Its input is `x`, and so is its result, so programs can be joined end to end.
    width: int | None  # It is None for the neurons that were read.
    dtype: DType
    is_watched: bool = False  # A row longer than LONGEST_ROW is not answered, since the stage could hide an overflow.
    is_pooled: bool = False  # It is then [sequences, width]. Only a program's result can be.


class Stage(NamedTuple):
    session: Any  # It is of the device's own kind.
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    extras: tuple[str, ...] = ()  # These inputs come from the request.
    widest: int = 1  # As far as can be told, no tensor in it has more values than this for each token.
    takes_sequences: bool = False  # Its ports are then [sequences, tokens, width], and else [tokens, width].


def cut(graph: Graph) -> list[tuple[Node, ...]]:
    """Each stage's nodes, with the constants that they read. An opaque node is a stage by itself."""
    ends = [[name] for name in graph.mlp or ()]
    ends += [
        [each.value for each in graph.hidden],
        [inputs[0] for _, op, inputs in graph.nodes if isinstance(op, Edit)],
    ]
    for name, op, inputs in graph.nodes:
        if isinstance(op, Route | Opaque):
            ends += [list(inputs), [name]] if isinstance(op, Opaque) else [[name]]
    position = {name: number for number, name in enumerate(graph.types)}
    stages, done = [], set[str]()
    for end in sorted(filter(None, [*ends, [graph.output]]), key=lambda names: max(map(position.__getitem__, names))):
        if nodes := graph.ancestors(end, done):
            stages.append(nodes)
            done.update(node.name for node in nodes if not isinstance(node.op, Constant))
    return stages
