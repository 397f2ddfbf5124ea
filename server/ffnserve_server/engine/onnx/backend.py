"""Compiles graphs for onnxruntime. Each becomes a chain of sessions."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ffnserve_ir.errors import LoadError
from ffnserve_ir.graph import Graph, Node
from ffnserve_ir.operations import Norm, Opaque, Read, Route, Spatial
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import FP32

from ..device import Array, Compiled, Device, Program, Rows
from .builder import DType, OnnxBuilder, OnnxModel, Target
from .lowering import Lowering
from .stages import Port, Stage, cut

_EXTRAS = ("mask", "places", "changes", "chosen")
Batch = tuple[Rows, dict[str, Array]]


class SessionDevice(Device, Protocol):
    def chain(self, stages: Sequence[Stage], gives_indices: bool) -> Callable[[Sequence[Batch]], list[Array]]:
        """What runs these stages on some batches, all in flight at once. Indices come back in float32."""


@dataclass(eq=False)
class SessionProgram:
    device: Device
    stages: list[Stage]
    is_sequence: bool
    d_in: int
    d_out: int
    gives_indices: bool = False
    takes_out = False

    def __post_init__(self) -> None:
        self.is_pooled = self.stages[-1].outputs[0].is_pooled
        self.widest = max(self.d_in, *(stage.widest for stage in self.stages))
        # Some of onnxruntime's operators trust two readings of a value to agree. A card reads its own copy.
        self.needs_private_input_copy = self.device.name == "cpu"
        self._run = cast(SessionDevice, self.device).chain(self.stages, self.gives_indices)

    def run(self, x: Rows, **extras: Array) -> Array:
        return self._run([self._batch(x, extras)])[0]

    def run_together(self, batches: Sequence[Array]) -> list[Array]:
        """Runs one batch on each of the device's lanes, all in flight at once."""
        return self._run([self._batch(x, {}) for x in batches])

    def _batch(self, x: Rows, extras: dict[str, Array]) -> Batch:
        if self.is_sequence and "mask" not in extras:
            extras["mask"] = np.ones(np.shape(x)[:2], bool)
        return x, extras


class _Built(NamedTuple):
    """A stage's model, and its own names and types for its inputs and outputs."""

    model: OnnxModel
    inputs: list[tuple[str, DType]]
    outputs: list[tuple[str, DType]]


class OnnxBackend(NamedTuple):
    device: SessionDevice
    target: Target
    open: Callable[[Sequence[OnnxModel]], Sequence[Any]]  # It gives the device's session for each model of a layer.
    name: str = "onnxruntime"

    def compile(self, graphs: Sequence[Graph], tensors: Tensors, is_sequence: bool) -> Compiled:
        built: dict[Hashable, _Built] = {}
        tensors = tensors._replace(expert=cache(tensors.expert))
        planned = [self._stages(graph, tensors, built) for graph in graphs]
        try:
            sessions = dict(zip(built, self.open([each.model for each in built.values()]), strict=True))
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise LoadError(f"it does not load on {self.device.name}: {error}") from error
        programs: list[Program] = []
        for graph, stages in zip(graphs, planned, strict=True):
            opened = [stage._replace(session=sessions[stage.session]) for stage in stages]
            gives_indices = isinstance(graph.nodes[-1].op, Read | Route)
            programs.append(SessionProgram(self.device, opened, is_sequence, graph.d_in, graph.d_out, gives_indices))
        return Compiled(programs, {})

    def _stages(self, graph: Graph, tensors: Tensors, built: dict[Hashable, _Built]) -> list[Stage]:
        """In place of a session, each has its key in `built`."""
        stages, dtypes, pieces = [], {graph.input: FP32.dtype}, cut(graph)
        makers = {node.name: node.op for node in graph.nodes}

        def port(name: str, dtype: DType, value: str, may_hide: bool = False) -> Port:
            width = None if isinstance(makers.get(value), Read) else graph.types[value].token_values
            is_watched = may_hide and not isinstance(makers.get(value), Norm)  # A norm's own output is small.
            own_name = "x" if value in (graph.input, graph.output) else value
            return Port(name, own_name, width, dtype, is_watched, graph.types[value].is_pooled)

        for number, nodes in enumerate(pieces):
            names = [node.name for node in nodes if not graph.types[node.name].is_constant]
            given = [name for node in nodes for name in node.inputs if name not in names]
            inputs = [name for name in dict.fromkeys(given) if not graph.types[name].is_constant]
            later = {graph.output, *(name for piece in pieces[number + 1 :] for node in piece for name in node.inputs)}
            outputs = [name for name in names if name in later]
            # Variants may feed the same stage from different values, such as the hidden layer with or without edits.
            wiring = [(node.op, *(inputs.index(n) if n in inputs else n for n in node.inputs)) for node in nodes]
            key = (*wiring, *outputs, *((graph.types[name], dtypes[name]) for name in inputs))
            if key not in built:
                built[key] = self._build(graph, nodes, {name: dtypes[name] for name in inputs}, outputs, tensors)
            model, takes, gives = built[key]
            dtypes |= {value: dtype for value, (_, dtype) in zip(outputs, gives, strict=True)}
            may_hide, last = any(node.op.hides_overflow for node in nodes), nodes[-1].op
            # An opaque model does not say how wide it is inside, but its matrices do.
            matrices = model.weights.values() if isinstance(last, Opaque) else ()
            sizes = [side for matrix in matrices if matrix.ndim > 1 for side in matrix.shape]
            sizes += [node.op.length for node in nodes if isinstance(node.op, Spatial)]  # It bounds attention too.
            for node in nodes:  # Sorting pairs compares each with every expert.
                kind = graph.types[node.name]
                sizes += [
                    kind.token_values,
                    *(kind.pairs * max(kind.experts, graph.types[n].width) for n in node.inputs),
                ]
            stages.append(
                Stage(
                    key,
                    tuple(port(*each, value, may_hide) for each, value in zip(takes, inputs * 2, strict=False)),
                    tuple(port(*each, value) for each, value in zip(gives, outputs, strict=True)),
                    tuple(each.name for each in model.proto.graph.input if each.name in _EXTRAS),
                    max(sizes),
                    isinstance(last, Opaque) and last.takes_sequences,
                )
            )
        return stages

    def _build(
        self, graph: Graph, nodes: Sequence[Node], inputs: dict[str, DType], outputs: list[str], tensors: Tensors
    ) -> _Built:
        if isinstance(opaque := nodes[-1].op, Opaque):
            return self._read_opaque(opaque, tensors)
        builder, types = OnnxBuilder(self.target), graph.types
        takes = {
            name: builder.input(f"input_{number}", ["tokens", types[name].token_values], dtype)
            for number, (name, dtype) in enumerate(inputs.items())
        }
        values, gives = Lowering(builder, types, tensors).run(nodes, takes), []
        for number, name in enumerate(outputs):
            row: list[int | str] = ["count", 2] if isinstance(nodes[-1].op, Read) else [types[name].token_values]
            builder.output(f"output_{number}", values[name], ["sequences" if types[name].is_pooled else "tokens", *row])
            gives.append((f"output_{number}", builder.dtype(values[name])))
        return _Built(builder.finish(), list(zip(takes.values(), inputs.values(), strict=True)), gives)

    def _read_opaque(self, opaque: Opaque, tensors: Tensors) -> _Built:
        try:
            proto = onnx.load_from_string(tensors.file((self.target.is_cpu and opaque.cpu_file) or opaque.file))
        except DecodeError as error:
            raise ValueError(f"its file {opaque.file} is no ONNX model") from error
        weights = {each.name: tensors.own[each.name] for each in proto.graph.initializer if each.name in tensors.own}

        def ports(declared: Sequence[onnx.ValueInfoProto]) -> list[tuple[str, DType]]:
            elements = {each.name: each.type.tensor_type.elem_type for each in declared if each.name not in _EXTRAS}
            return [(name, onnx.helper.tensor_dtype_to_np_dtype(element)) for name, element in elements.items()]

        return _Built(OnnxModel(proto, weights), ports(proto.graph.input), ports(proto.graph.output))
