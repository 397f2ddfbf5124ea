"""What a request may ask of a layer, each as a function from a graph to a graph. None knows of any backend."""

from dataclasses import replace
from typing import Literal, NamedTuple

from .graph import Graph, Node
from .operations import Concat, Edit, Read, Spread

Part = Literal["block", "mlp"]
Half = Literal["up", "down"]
Gives = Literal["output", "neurons", "experts", "gradient", "attributions"]


class Variant(NamedTuple):
    part: Part | Half
    edits: bool = False
    gives: Gives = "output"


def variants(graph: Graph) -> dict[Variant, Graph]:
    """Every variant that this layer has, but for those of `gradients.py`."""
    parts: dict[Part, Graph] = {"block": graph, **({"mlp": between(graph, *graph.mlp)} if graph.mlp else {})}
    found = {}
    for name, part in parts.items():
        found[Variant(name)] = part
        if part.mixture:
            found[Variant(name, gives="experts")] = between(part, part.input, part.mixture.choices)
        if part.hidden:
            edited = with_edits(part)
            found[Variant(name, edits=True)] = edited
            for edits, source in ((False, part), (True, edited)):
                found[Variant(name, edits, "neurons")] = reading(source)
                if name == "mlp" and not part.mixture:
                    found[Variant("up", edits)] = hidden_layer(source)
    if Variant("up") in found and len(graph.hidden) == 1:
        mlp, hidden = parts["mlp"], graph.hidden[0].value
        # If a residual or a gate passes by the hidden layer, that layer alone does not decide the output.
        if not any(mlp.input in node.inputs for node in mlp.ancestors([mlp.output], [hidden])):
            found[Variant("down")] = replace(between(mlp, hidden, mlp.output), hidden=())
    return found


def between(graph: Graph, first: str, last: str) -> Graph:
    """The part from one value to another. It keeps the tags that lie within it."""
    nodes = graph.ancestors([last], [first])
    names = {first, *(node.name for node in nodes)}
    mlp = graph.mlp if graph.mlp and graph.mlp[0] in names else None
    if mlp and mlp[1] not in names:
        mlp = mlp[0], last
    hidden = graph.hidden if all(each.value in names for each in graph.hidden) else ()
    return Graph(graph.types[first].width, nodes, last, mlp, hidden, first)


def with_edits(graph: Graph) -> Graph:
    """Whatever read the hidden layer now reads it as a request has edited it."""
    choices = (graph.mixture.choices,) if graph.mixture else ()
    edits, first = {}, 0
    for each in graph.hidden:
        inputs = (each.value, *choices) if graph.types[each.value].pairs else (each.value,)
        edits[each.value] = Node(f"{each.value}/edited", Edit(first, graph.d_hidden), inputs)
        first += graph.neurons(each)

    def edited(name: str) -> str:
        return edits[name].name if name in edits else name

    nodes = []
    for node in graph.nodes:
        nodes.append(node._replace(inputs=tuple(map(edited, node.inputs))))
        if node.name in edits:
            nodes.append(edits[node.name])
    hidden = tuple(replace(each, value=edited(each.value)) for each in graph.hidden)
    return replace(graph, nodes=tuple(nodes), output=edited(graph.output), hidden=hidden)


def hidden_layer(graph: Graph) -> Graph:
    """Ends at the hidden layer, in which the experts that a token did not choose are zero."""
    nodes, runs = list(graph.nodes), [each.value for each in graph.hidden]
    if graph.mixture:
        nodes.append(Node("spread", Spread(), (runs[0], graph.mixture.choices)))
        runs[0] = "spread"
    if len(runs) > 1:
        nodes.append(Node("neurons", Concat(), tuple(runs)))
        runs = ["neurons"]
    return between(replace(graph, nodes=tuple(nodes)), graph.input, runs[0])


def reading(graph: Graph) -> Graph:
    """Gives the neurons that a request chose."""
    hidden = hidden_layer(graph)
    return replace(hidden, nodes=(*hidden.nodes, Node("read", Read(), (hidden.output,))), output="read")
