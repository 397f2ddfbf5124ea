"""Compiles graphs for the CPU kernels. Each becomes a list of steps, which one native call runs."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ffnserve_ir import operations as ops
from ffnserve_ir.graph import Graph, Node
from ffnserve_ir.tensors import Tensors

from ..device import Compiled, Device
from ..pool import Pool
from .buffers import Buffers
from .codegen import memory
from .codegen.compiler import compiler_for
from .codegen.memory import Buffer, Slot
from .codegen.step import ALL_ROWS, Step
from .codegen.target import Target
from .expression import Expression, elementwise
from .fusion import Group, fuse
from .generators import neurons, pairs, routing, rows, tokens
from .matmul.projection import BLOCK_WORDS
from .program import KernelProgram, Runner
from .weights import Weights


class KernelBackend:
    name = "kernels"

    def __init__(self, device: Device, pool: Pool, turn: threading.Lock) -> None:
        self._runner = Runner(device, pool, turn, compiler_for(Target.host()))

    def compile(self, graphs: Sequence[Graph], tensors: Tensors, is_sequence: bool) -> Compiled:
        weights = Weights(self._runner.compiler, self._runner.pool.helpers + 1, tensors)

        def compiled(graph: Graph) -> KernelProgram:
            lowered = _Lowering(self._runner, graph, weights)
            return KernelProgram(self._runner, graph, lowered.steps, lowered.products, is_sequence)

        programs = list(map(compiled, graphs))
        weights.finish()
        return Compiled(programs, weights.readers(), compiled)


class _Lowering:
    def __init__(self, runner: Runner, graph: Graph, weights: Weights) -> None:
        self.graph, self._weights, self._compiler = graph, weights, runner.compiler
        self.steps: list[Step] = []
        self.products = 0  # This counts the multiplications for each token.
        self._nodes = {node.name: node for node in graph.nodes}
        groups = fuse(graph, partial(weights.pack_together, graph))
        late = [each for each in groups if any(graph.types[name].is_pooled for name in each.nodes[-1].inputs)]
        groups = [*(each for each in groups if each not in late), *late]
        self._buffers = Buffers(graph, groups)
        self._tables: dict[str, Buffer] = {}  # In a mixture, these are the choices and the places of their pairs.
        self._blocks: Buffer | None = None
        for number, group in enumerate(groups):
            if late and group is late[0]:
                self._add(tokens.count_sequences, ALL_ROWS)
            if isinstance(group.nodes[-1].op, ops.Elementwise | ops.Linear | ops.Spatial):
                self._add_fused(group)
            else:
                self._add_single(*group.nodes)
            self._buffers.release(number)

    def _add(self, generator: Callable[..., None], *tasks: Any, **arguments: Any) -> None:
        self.steps.append(Step(self._compiler, generator, *tasks, **arguments))

    def _copy(self, source: Buffer, y: Buffer) -> None:
        if source != y:
            self._add(elementwise, count=y.rows, y=y, expression=Expression(), source=source)

    def _add_fused(self, group: Group) -> None:
        y, (expression, operands) = self._buffers[group.nodes[-1].name], group.expression(self.graph)
        epilogue = {"y": y, "expression": expression, **{key: self._operand(name) for key, name in operands.items()}}
        if not group.products:
            return self._add(elementwise, count=y.rows, **epilogue)
        _, op, (source, *choices) = group.products[0]
        x = self._buffers[source]
        if isinstance(op, ops.Spatial):
            self.products += op.length * y.width
            self.steps.append(
                tokens.spatial_step(self._compiler, x, *self._weights.spatial(op), self._buffers.scratch, epilogue)
            )
            return
        assert isinstance(op, ops.Linear)
        if choices and not self.graph.types[source].pairs:
            x, rows_of_tokens = self._buffers.scratch(x.width, y.rows_per_token), x
            self._add(pairs.dispatch, x=rows_of_tokens, pairs=x, weigh=op.weigh, **self._sorted(*choices))
        linear = self._weights.linear(self.graph, group.products)
        names = [node.op.weight for node in group.products if isinstance(node.op, ops.Linear)]
        self.products += len(names) * x.width * y.width * y.rows_per_token
        blocks = self._blocks if choices else None
        if op.transposed:
            self.steps += linear.transposed_steps(op.weight, x, self._buffers.scratch, blocks, epilogue)
        else:
            often_zero, rounds = self._is_often_zero(source), op.precision != "fp32"
            self.steps += linear.steps(names, x, self._buffers.scratch, often_zero, rounds, blocks, epilogue)

    def _add_single(self, node: Node) -> None:
        y, inputs, weights = self._buffers[node.name], [self._buffers[name] for name in node.inputs], self._weights
        x = inputs[0] if inputs else y
        match node.op:
            case ops.Norm(kind, eps, name):
                gain, bias = weights.vector(name and f"{name}.weight", x.width), weights.bias(name, x.width)
                self._add(rows.normalise, x=x, y=y, centred=kind == "layer", eps=float(eps), gain=gain, bias=bias)
            case ops.Sum():
                self._add(rows.sum_row, count=y.rows, x=x, y=y)
            case ops.Softmax(log):
                self._add(rows.softmax, x=x, y=y, log=log)
            case ops.Slice(start, stop):
                self._copy(x._replace(width=stop - start, offset=x.offset + start), y)
            case ops.Concat() | ops.Read():
                for source in inputs:
                    self._copy(source, y._replace(width=source.width))
                    y = y._replace(offset=y.offset + source.width)
            case ops.TopK(keep, groups):
                self._copy(x, y)
                self._add(neurons.keep_largest, hidden=y, keep=keep, group_size=y.width // groups)
            case ops.Edit(first, total, offsets):
                tables = self._sorted(node.inputs[1]) if inputs[1:] else {"choices": None, "places": None}
                self._copy(x, y)
                self._add(pairs.edit, ALL_ROWS, hidden=y, first=first, total=total, offsets=offsets, **tables)
            case ops.Route(_, rule, name):
                scratch, bias = self._buffers.scratch(routing.SCRATCH_ROWS * x.width), weights.vector(name, x.width)
                self._add(routing.choose_experts, logits=x, scratch=scratch, choices=y, rule=rule, choice_bias=bias)
            case ops.Dispatch(weigh):
                self._add(pairs.dispatch, x=x, pairs=y, weigh=weigh, **self._sorted(node.inputs[1]))
            case ops.Combine(weigh):
                self._add(pairs.combine, pairs=x, y=y, weigh=weigh, **self._sorted(node.inputs[1]))
            case ops.Spread():
                self._add(pairs.spread, hidden=x, y=y, **self._sorted(node.inputs[1]))
            case ops.Attention(scale, causal):
                query, key, value = inputs
                self._add(tokens.attend, query=query, key=key, value=value, y=y, scale=float(scale), causal=causal)
            case ops.Positions(name, length, width):
                self._add(tokens.look_up_positions, y=y, table=weights.vector(name, length, width))
            case ops.Pool(kind):
                self._add(tokens.pool, count=Slot.SEQUENCES, x=x, y=y, kind=kind)
            case _:
                raise ValueError(f"the kernels cannot run its node {node.name}")

    def _operand(self, name: str) -> object:
        if not (name in self._nodes and isinstance(op := self._nodes[name].op, ops.Constant)):
            return self._buffers[name]
        vector = self._weights.vector(op.tensor, op.width)
        return float(op.value) if vector is None else float(vector[0]) if op.width == 1 else vector

    def _sorted(self, choices: str) -> dict[str, Buffer]:
        """The tables of a mixture's pairs, which are sorted by expert when they are first needed."""
        if not self._tables:
            top_k, experts = self.graph.types[choices].width // 2, self.graph.types[choices].experts
            self._tables = {"choices": self._buffers[choices], "places": self._buffers.scratch(top_k, is_kept=True)}
            self._blocks = self._buffers.scratch(BLOCK_WORDS, top_k, is_kept=True)
            sizes = {"experts": experts, "scratch": memory.allocate((2, experts), "i8")}
            self._add(pairs.sort_pairs, ALL_ROWS, blocks=self._blocks, **sizes, **self._tables)
        return self._tables

    def _is_often_zero(self, name: str) -> bool:
        if (node := self._nodes.get(name)) is None or self.graph.types[name].pairs:
            return False
        if isinstance(node.op, ops.Edit) or node.op == ops.Elementwise("mul"):
            return any(map(self._is_often_zero, set(node.inputs)))
        return isinstance(node.op, ops.TopK) or node.op in (ops.Elementwise("relu"), ops.Elementwise("where_above"))
