"""A layer that is loaded on a device, with a program for each thing that a request may ask of it."""

import functools
import threading
from collections.abc import Callable, Container
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.files import ChangedFileError, read_array, read_tensors
from ffnserve_ir.folder.manifest import Layer
from ffnserve_ir.gradients import attributions, gradient, is_differentiable
from ffnserve_ir.graph import Graph
from ffnserve_ir.matrix import Matrix
from ffnserve_ir.operations import Linear
from ffnserve_ir.rewrites import Gives, Variant, variants
from ffnserve_ir.tensors import Tensors

from ..forks import delay_forks
from .deferred import DeferredProgram
from .device import Array, Backend, Device, Program
from .heap import release_free_pages
from .onnx.backend import SessionProgram

_READING = threading.Lock()
# Each has its rewrite, and what the layer must be able to give without it.
_BACKWARD: dict[Gives, tuple[Callable[[Graph, Container[str]], Graph], Gives]] = {
    "gradient": (gradient, "output"),
    "attributions": (attributions, "neurons"),
}


def row_errors(actual: Array, expected: Array) -> Array:
    """[..., width] twice -> [rows]. A row that happens to be near zero is judged by the size of a typical one."""
    actual, expected = (a.reshape(-1, a.shape[-1]).astype(np.float64) for a in (actual, expected))
    sizes = np.linalg.norm(expected, axis=1)
    errors: Array = np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, sizes.mean() or 1.0)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


class NeuronWeights(NamedTuple):
    """`up` and `gate` come with their biases. Neuron i reads by their row i, and writes by column i of `down`."""

    up: tuple[Matrix, Array | None]
    gate: tuple[Matrix, Array | None] | None
    down: Matrix


class LoadedLayer:
    def __init__(
        self,
        device: Device,
        folder: Path,
        spec: Layer,
        is_sequence: bool = False,
        is_only_layer: bool = True,
        experts: Container[int] | None = None,
    ) -> None:
        """With `experts`, the others are not loaded, and no row may choose one of them."""
        self.spec, self._folder = spec, folder
        backend, graphs = device.backend_for(spec.graph, is_only_layer), variants(spec.graph)
        different = list(dict.fromkeys(graphs.values()))
        try:
            tensors = spec.tensors(folder, experts)
            programs, self._matrices, extend = backend.compile(different, tensors, is_sequence)
            self._unbiased = tensors.unbiased_in_experts() if spec.experts else set()
        except ChangedFileError:
            raise
        except ValueError as error:
            raise LoadError(f"layer {spec.name} is not usable: {error}") from error
        self.engine = backend.name
        self.programs = {variant: programs[different.index(graph)] for variant, graph in graphs.items()}
        self._compile = extend or functools.partial(_compile_afresh, backend, spec, folder)
        del tensors
        release_free_pages()

    def program(self, variant: Variant) -> Program | None:
        """None if the layer has no such variant."""
        if variant not in self.programs and variant.gives in _BACKWARD and is_differentiable(self.spec.graph):
            rewrite, needed = _BACKWARD[variant.gives]
            if like := self.programs.get(variant._replace(gives=needed)):
                graph = rewrite(variants(self.spec.graph)[variant._replace(gives="output")], self._unbiased)
                self.programs.setdefault(variant, DeferredProgram(graph, self._compile, like))
        return self.programs.get(variant)

    def neuron_weights(self, expert: int) -> NeuronWeights:
        """A dense layer has only expert 0. Raises ValueError if its neurons have no plain weights."""
        graph, mixture = self.spec.graph, self.spec.mixture
        is_routed = mixture is not None and expert < mixture.experts
        hidden, number = graph.hidden[0 if is_routed else -1], expert if is_routed else 0
        width = graph.types[hidden.value].width

        def read(name: str | None, outputs: int, inputs: int) -> tuple[Matrix, Array | None]:
            if name is None:
                raise ValueError("something other than one matrix, or a gate and its values, feeds them")
            if reader := self._matrices.get((name, is_routed)):
                return reader(number)
            # A session does not give its weights back. Rather than hold all of them twice, this reads them again.
            for node in graph.nodes:
                if isinstance(node.op, Linear) and node.op.weight == name and len(node.inputs) == 1 + is_routed:
                    outputs, inputs = node.op.outputs, graph.types[node.inputs[0]].width
            with delay_forks(), _READING:
                tensors = _last_tensors(
                    self._folder, *([self.spec.experts[number]] if is_routed else self.spec.weights)
                )
            return tensors.adapted(name, outputs, inputs)

        gate = read(hidden.gate, width, graph.d_in) if hidden.gate else None
        return NeuronWeights(read(hidden.up, width, graph.d_in), gate, read(hidden.down, graph.d_out, width)[0])

    def replay(self, tolerance: float) -> None:
        """Checks the programs against the source's stored answers, on this device. That also warms them."""
        reference, programs = self.spec.reference, self.programs
        x, tolerance = (
            read_array(self._folder, reference.input).astype(np.float32),
            max(tolerance, 4 * reference.fp32_error),
        )
        no_change: dict[str, Array] = {"places": np.zeros(1, np.int64), "changes": np.array([[1, 0]], np.float32)}
        try:
            for part in self.spec.parts:
                program, expected = programs[Variant(part)], read_array(self._folder, reference.outputs[part])
                answers = [program.run(x), *_run_in_flight(program, x)]
                if editor := programs.get(Variant(part, edits=True)):
                    answers.append(editor.run(x, **no_change))
                if part == "mlp" and Variant("down") in programs:
                    answers.append(programs[Variant("down")].run(programs[Variant("up")].run(x)))
                if not all(y.shape[-1] == expected.shape[-1] == program.d_out for y in answers):
                    raise LoadError(f"layer {self.spec.name} does not give its manifest's width of {program.d_out}")
                error = max(row_errors(y.reshape(-1, y.shape[-1])[-len(expected) :], expected).max() for y in answers)
                if error > tolerance:
                    raise LoadError(
                        f"layer {self.spec.name} ({part}) differs from PyTorch's stored answers by {error:.1e} "
                        f"on {program.device.name}; at most {tolerance:.0e} is allowed"
                    )
            if self.spec.d_hidden:
                self._check_neurons(x[[0, 0]], self.spec.d_hidden)
        except (LoadError, MemoryError, OSError):
            raise
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise LoadError(f"layer {self.spec.name} does not run on its stored input: {error}") from error

    def _check_neurons(self, x: Array, d_hidden: int) -> None:
        """The last neuron that two rows use is set far above the rest, and must be read back, by index and by rank."""
        value, ends = -(2.0**15), np.full(2, d_hidden)
        if mixture := self.spec.mixture:  # This checks the router's program too: only a chosen expert takes an edit.
            ends = (self.programs[Variant("mlp", gives="experts")].run(x)[:, 0].astype(np.int64) + 1) * mixture.d_ff
        reader = self.programs[Variant("mlp", edits=True, gives="neurons")]
        edits = {"places": ends - 1 + [0, d_hidden], "changes": np.array([[0, value]] * 2, np.float32)}
        chosen = np.stack([np.full(2, -1), ends - 1], axis=1)[:, -min(2, d_hidden) :]
        found = reader.run(x, chosen=chosen, **edits)
        if found[:, -1].tolist() != [[end - 1, value] for end in ends] or (np.abs(found[:, 0, 1]) < -value).any():
            raise LoadError(f"layer {self.spec.name} does not read back an edit to one of its {d_hidden} neurons")


def _compile_afresh(backend: Backend, spec: Layer, folder: Path, graph: Graph) -> Program:
    program = backend.compile([graph], spec.tensors(folder), False).programs[0]
    release_free_pages()
    return program


def _run_in_flight(program: Program, x: Array) -> list[Array]:
    """Each batch has the stored rows in another place, so one that gets another's memory gives wrong answers."""
    lanes = program.device.lanes
    if lanes == 1 or not isinstance(program, SessionProgram):
        return []
    # The first round grows the buffers, which may make the GPU wait.
    rounds = [
        [np.concatenate([-x[:1].repeat(first + lane, axis=0), x]) for lane in range(lanes)] for first in (1, 1 + lanes)
    ]
    return [y for batches in rounds for y in program.run_together(batches)]


@functools.lru_cache(maxsize=1)
def _last_tensors(folder: Path, *names: str) -> Tensors:
    return Tensors({key: tensor for name in names for key, tensor in read_tensors(folder, name).items()})
