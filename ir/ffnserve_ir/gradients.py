"""Reverse-mode differentiation, as a rewrite. The new graph's row is an input followed by the gradient of its output.

It computes again whatever it needs of the forward pass, so nothing is kept between requests.
"""

from collections.abc import Container, Iterator
from dataclasses import replace

from . import operations as ops
from .functions import FUNCTIONS
from .graph import Graph, GraphBuilder, Node
from .rewrites import reading

_EXCLUDED = -1e30  # A softmax gives such a logit no share.


def is_differentiable(graph: Graph) -> bool:
    return not any(isinstance(node.op, ops.Opaque) or node.op.mixes_tokens for node in graph.nodes)


def gradient(graph: Graph, unbiased: Container[str] = ()) -> Graph:
    """Gives the gradient of the input. Knowing which of the experts' matrices are `unbiased` can save a product."""
    backward = _Backward(graph, unbiased)
    return backward.finish(backward.gradient_of(graph.input))


def attributions(graph: Graph, unbiased: Container[str] = ()) -> Graph:
    """Gives the neurons that a request chose, each as its activation times its gradient."""
    backward = _Backward(graph, unbiased)
    hidden = [
        replace(each, value=backward.apply("mul", backward.forward[each.value], backward.gradient_of(each.value)))
        for each in graph.hidden
    ]
    output = backward.gradient_of(graph.input)
    return reading(Graph(backward.width("x"), tuple(backward.nodes.values()), output, hidden=tuple(hidden)))


class _Backward(GraphBuilder):
    """The gradient of a mixture's choices is that of their weights' logarithms, with a place for every expert."""

    def __init__(self, graph: Graph, unbiased: Container[str]) -> None:
        super().__init__(graph.d_in + graph.d_out)
        self._unbiased = unbiased
        self.forward = {graph.input: self.add(ops.Slice(0, graph.d_in), "x")}
        for name, op, inputs in graph.nodes:
            self.forward[name] = self.add(op, *(self.forward[each] for each in inputs))
        self._gradients = {self.forward[graph.output]: self.add(ops.Slice(graph.d_in, self.width("x")), "x")}
        for node in [self.nodes[self.forward[each.name]] for each in reversed(graph.nodes)]:
            for name, term in self._terms(node, self._gradients[node.name]) if node.name in self._gradients else ():
                earlier = self._gradients.get(name)
                self._gradients[name] = self.apply("add", earlier, term) if earlier else term

    def gradient_of(self, value: str) -> str:
        """`value` is the forward graph's."""
        return self._gradients.get(self.forward[value]) or self.apply("mul", self.forward[value], 0)

    def _terms(self, node: Node, g: str) -> Iterator[tuple[str, str]]:
        """Each input of the node, and what the node adds to its gradient."""
        f, y, (x, *choices) = self.apply, node.name, node.inputs
        match node.op:
            case ops.Elementwise(function):
                for name, rule in zip(node.inputs, FUNCTIONS[function].gradients, strict=True):
                    if rule and not self.types[name].is_constant:
                        term = rule(f, g, *node.inputs)
                        yield name, term if self.width(name) == self.width(y) else self._sum(term)
            case ops.Linear(weigh=weigh):
                term = self._transposed(node.op, x, g, *choices)
                is_shared = choices and not self.types[x].pairs  # Each of the token's experts read the same row.
                yield x, self.add(ops.Combine(weigh), term, *choices) if is_shared else term
                if weigh:
                    yield choices[0], self._dots(term, self.add(ops.Dispatch(weigh), x, *choices), *choices)
            case ops.Combine(weigh):
                yield x, (term := self.add(ops.Dispatch(weigh), g, *choices))
                if weigh:
                    yield choices[0], self._dots(*self._before_product(x, term), *choices)
            case ops.Route():
                yield x, self._through_routing(node.op, x, y, g)
            case ops.Norm():
                yield x, self._through_norm(node.op, x, g)
            case ops.Sum():
                yield x, f("add", f("mul", x, 0), g)
            case ops.Softmax(log=True):
                yield x, f("sub", g, f("mul", self.add(ops.Softmax(), x), self._sum(g)))
            case ops.Softmax():
                yield x, f("mul", y, f("sub", g, self._sum(f("mul", g, y))))
            case ops.Slice(start, stop):
                yield x, self.add(ops.Concat(), *self._zeros(x, 0, start), g, *self._zeros(x, stop, self.width(x)))
            case ops.Concat():
                start = 0
                for name in node.inputs:
                    yield name, self.add(ops.Slice(start, start := start + self.width(name)), g)
            case ops.TopK():
                yield x, f("where_above", f("abs", y), 0, g, 0)
            case ops.Edit():
                yield x, self.add(replace(node.op, offsets=False), g, *choices)
            case _:
                raise ValueError(f"its node {y} has no gradient")

    def _sum(self, x: str) -> str:
        return self.add(ops.Sum(), x)

    def _mean(self, x: str) -> str:
        return self.apply("div", self._sum(x), self.width(x))

    def _zeros(self, x: str, start: int, stop: int) -> list[str]:
        return [self.apply("mul", self.add(ops.Slice(start, stop), x), 0)] if start < stop else []

    def _dots(self, left: str, right: str, choices: str) -> str:
        """Each pair's dot product, in its expert's place."""
        return self.add(ops.Spread(), self._sum(self.apply("mul", left, right)), choices)

    def _before_product(self, y: str, g: str) -> tuple[str, str]:
        """Two values with the same dot product. (h W') . g is h . (g W), which spares computing h W'."""
        _, op, (h, *choices) = self.nodes[y]
        if isinstance(op, ops.Linear) and op.weight in self._unbiased and self.types[h].pairs:
            return h, self._transposed(op, h, g, *choices)
        return y, g

    def _transposed(self, op: ops.Linear, x: str, *inputs: str) -> str:
        op = replace(op, outputs=self.width(x), weigh=False, transposed=True)
        same = [node.name for node in self.nodes.values() if (node.op, node.inputs) == (op, inputs)]
        return same[0] if same else self.add(op, *inputs)

    def _through_norm(self, norm: ops.Norm, x: str, g: str) -> str:
        f = self.apply
        if norm.weight:
            g = f("mul", g, self.add(ops.Constant(tensor=f"{norm.weight}.weight", width=self.width(x))))
        normal = self.add(replace(norm, weight=None), x)
        if norm.kind == "layer":
            x, g = f("sub", x, self._mean(x)), f("sub", g, self._mean(g))
        size = f("sqrt", f("add", self._mean(f("mul", x, x)), norm.eps))
        return f("div", f("sub", g, f("mul", normal, self._mean(f("mul", g, normal)))), size)

    def _through_routing(self, route: ops.Route, logits: str, choices: str, g: str) -> str:
        """The choice itself is a step, which has no slope. Only the chosen experts' weights have one."""
        f, rule = self.apply, route.routing
        by_log_score = g
        if rule.renormalise:
            one = f("add", f("mul", self.add(ops.Slice(0, 1), logits), 0), 1)
            weights = self.add(ops.Spread(), self.add(ops.Dispatch(weigh=True), one, choices), choices)
            by_log_score = f("sub", g, f("mul", weights, f("div", self._sum(g), rule.scale)))
        if rule.scoring == "sigmoid":
            return f("mul", by_log_score, f("sigmoid", f("mul", logits, -1)))
        if rule.scoring == "softmax":
            return f("sub", by_log_score, f("mul", self.add(ops.Softmax(), logits), self._sum(by_log_score)))
        # In the sparse mixer, each winner in turn has a softmax of its own, over the logits just below it.
        total, remaining = by_log_score, logits
        for _ in range(route.top_k):
            wins = self.add(ops.TopK(1), self.add(ops.Softmax(), remaining))
            winner, own = (self._sum(f("where_above", wins, 0, each, 0)) for each in (logits, by_log_score))
            reach = f("mul", f("max", f("abs", logits), winner), 2 * rule.jitter)
            rivals = f("where_above", f("sub", winner, logits), reach, _EXCLUDED, remaining)
            total = f("sub", total, f("mul", self.add(ops.Softmax(), rivals), own))
            remaining = f("where_above", wins, 0, _EXCLUDED, remaining)
        return total
