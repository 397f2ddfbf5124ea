"""The pieces of feed-forward layers, spelled in operations. Front ends and the migration of old folders share them."""

from collections.abc import Callable
from typing import NamedTuple

from .graph import GraphBuilder, Hidden
from .operations import Combine, Route, Sum, TopK

# From the name of a projection and its inputs, it adds that projection's node.
Project = Callable[..., str]
_CODER_EPS = 1e-5  # SAELens adds this to the deviation.


class Activation(NamedTuple):
    """How a hidden layer follows from its projections. `clamp` is the alpha and the limit of gpt-oss's SwiGLU."""

    name: str
    gated: bool
    clamp: tuple[float, float] | None = None


def activate(builder: GraphBuilder, name: str, x: str) -> str:
    if name == "relu2":
        positive = builder.apply("relu", x)
        return builder.apply("mul", positive, positive)
    return builder.apply(name, x)


def neurons(builder: GraphBuilder, activation: Activation, project: Project, *inputs: str) -> Hidden:
    if not activation.gated:
        return Hidden(activate(builder, activation.name, project("up_proj", *inputs)), "up_proj", None, "down_proj")
    gate, up = project("gate_proj", *inputs), project("up_proj", *inputs)
    if activation.clamp:
        alpha, limit = activation.clamp
        gate = builder.apply("min", gate, limit)
        gate = builder.apply("mul", gate, builder.apply("sigmoid", builder.apply("mul", gate, alpha)))
        up = builder.apply("add", builder.apply("max", builder.apply("min", up, limit), -limit), 1)
    else:
        gate = activate(builder, activation.name, gate)
    return Hidden(builder.apply("mul", gate, up), "up_proj", "gate_proj", "down_proj")


def mixture(
    builder: GraphBuilder,
    x: str,
    route: Route,
    activation: Activation,
    project: Project,
    has_shared: bool,
    has_shared_gate: bool,
    norm: Callable[[str, str], str] = lambda place, x: x,
) -> tuple[str, list[Hidden]]:
    """Its output and its hidden layer. `project` is given the choices too for a routed expert's matrix.

    `norm` adds the norm that a branch has at its input or its output, if any.
    """
    choices = builder.add(route, project("mlp.router", norm("router_input", x)))
    hidden = [neurons(builder, activation, project, norm("routed_input", x), choices)]
    y = builder.add(Combine(not route.routing.weigh_inputs), project("down_proj", hidden[0].value, choices), choices)
    y = norm("routed_output", y)
    if has_shared:
        hidden.append(neurons(builder, activation, project, norm("shared_input", x)))
        shared = project("down_proj", hidden[1].value)
        if has_shared_gate:
            shared = builder.apply("mul", shared, builder.apply("sigmoid", project("mlp.shared_gate", x)))
        y = builder.apply("add", y, norm("shared_output", shared))
    return y, hidden


def sparse(builder: GraphBuilder, features: str, threshold: str | None, keep: int, groups: int) -> str:
    """A coder's features stay if they are above their threshold or, with `keep`, among the largest of their group."""
    if threshold:
        return builder.apply("where_above", features, threshold, features, 0)
    return builder.add(TopK(keep, groups), features) if keep else features


def coder_normalisation(builder: GraphBuilder, x: str, kind: str) -> tuple[str, Callable[[str], str]]:
    """The rows as SAELens normalises them, and a function that gives other rows their size and mean."""
    apply, width = builder.apply, builder.width(x)

    def deviation(rows: str, count: int) -> str:
        return apply("sqrt", apply("div", builder.add(Sum(), apply("mul", rows, rows)), count))

    if kind == "layer_norm":
        mean = apply("div", builder.add(Sum(), x), width)
        size = deviation(centred := apply("sub", x, mean), width - 1)
        return apply("div", centred, apply("add", size, _CODER_EPS)), lambda y: apply(
            "add", apply("mul", y, size), mean
        )
    if kind == "constant_norm_rescale":
        root = deviation(x, width)
        size = apply("where_above", root, 0, root, 1)
        return apply("div", x, size), lambda y: apply("mul", y, size)
    return x, lambda y: y
