"""A graph as lines that read like its equations."""

from ffnserve_ir.folder.manifest import settings_of
from ffnserve_ir.graph import Graph
from ffnserve_ir.operations import Constant, Elementwise

# A file is named by its content, which would keep like layers apart.
_NOT_SHOWN = ("op", "outputs", "file", "cpu_file")


def graph_lines(graph: Graph) -> list[str]:
    """Such as `v2 = linear(v1, weight=up_proj) -> 1536`. A constant is written where it is used."""
    tags = [(each.value, "hidden") for each in graph.hidden]
    tags += zip(graph.mlp or (), ("mlp input", "mlp output"), strict=False)
    names, lines = {graph.input: "x"}, list[str]()

    def add(line: str, value: str) -> None:
        kind, tagged = graph.types[value], ", ".join(tag for name, tag in tags if name == value)
        line += f" -> {kind.pairs} x {kind.width}" if kind.pairs else f" -> {kind.width}"
        lines.append(f"{line}  # {tagged}" if tagged else line)

    add("x", graph.input)
    for name, op, inputs in graph.nodes:
        if isinstance(op, Constant):
            names[name] = op.tensor or f"{op.value:g}"
            continue
        settings = settings_of(op)
        function = settings.pop("function" if isinstance(op, Elementwise) else "op")
        shown = [_setting(key, value) for key, value in settings.items() if key not in _NOT_SHOWN]
        names[name] = "y" if name == graph.output else f"v{len(lines)}"
        add(f"{names[name]} = {function}({', '.join([*(names[each] for each in inputs), *shown])})", name)
    return lines


def _setting(key: str, value: object) -> str:
    if isinstance(value, dict):  # In a routing rule, 0, 1 and False all mean that a step is left out.
        return ", ".join(_setting(name, each) for name, each in value.items() if each is True or each not in (0, 1))
    return f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
