"""Groups a graph's nodes into the kernels that compute them."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from ffnserve_ir.graph import Graph, Node
from ffnserve_ir.operations import Constant, Elementwise, Linear, Spatial

from .expression import Expression


class Group(NamedTuple):
    """One kernel's nodes, in order. Only the last one's result is written to memory."""

    nodes: list[Node]

    @property
    def products(self) -> list[Node]:
        """There is at most one, or else a gate and its values, whose matrices are packed together."""
        return [node for node in self.nodes if isinstance(node.op, Linear | Spatial)]

    def expression(self, graph: Graph) -> tuple[Expression, dict[str, str]]:
        """Its elementwise nodes, and the value that each operand stands for."""
        calls = [(node.name, node.op.function, node.inputs) for node in self.nodes if isinstance(node.op, Elementwise)]
        inside = {node.name for node in self.nodes}
        outside = dict.fromkeys(name for _, _, inputs in calls for name in inputs if name not in inside)
        places = [*(node.name for node in self.products), *outside, *(name for name, _, _ in calls)]
        operands = {f"operand_{number}": name for number, name in enumerate(outside)}
        expression = Expression(
            tuple((function, tuple(map(places.index, inputs))) for _, function, inputs in calls),
            frozenset(key for key, name in operands.items() if graph.types[name].width == 1),
        )
        return expression, operands


def readers_of(graph: Graph) -> dict[str, list[Node]]:
    readers = defaultdict(list)
    for node in graph.nodes:
        for name in node.inputs:
            readers[name].append(node)
    return readers


def fuse(graph: Graph, pack_together: Callable[[Node, Node], bool]) -> list[Group]:
    """A node joins the elementwise nodes that read it, if nothing else does. Constants are in no group."""
    groups: dict[str, Group] = {}
    home: dict[str, str] = {}
    readers = readers_of(graph)

    def may_join(node: Node, last: str) -> bool:
        if graph.types[node.name] != graph.types[last] or not isinstance(node.op, Elementwise | Linear | Spatial):
            return False
        products = groups[last].products
        return (
            isinstance(node.op, Elementwise) or not products or (len(products) == 1 and pack_together(node, *products))
        )

    for node in reversed(graph.nodes):
        if isinstance(node.op, Constant):
            continue
        homes = {home[each.name] if isinstance(each.op, Elementwise) else "" for each in readers[node.name]}
        last = homes.pop() if len(homes) == 1 else ""
        home[node.name] = last if last and node.name != graph.output and may_join(node, last) else node.name
        groups.setdefault(home[node.name], Group([])).nodes.insert(0, node)
    return list(reversed(groups.values()))
