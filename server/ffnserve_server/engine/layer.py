"""A layer that is loaded on a device, with a program for each thing that a request may ask of it."""

from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, cast

import numpy as np

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.files import read_array, read_checked, read_tensors
from ffnserve_ir.folder.manifest import Kind, Layer, Part, read_expert

from .cpu import Cpu
from .device import Array, Device
from .heap import release_free_pages
from .neurons import NeuronWeights
from .onnx.backend import Graphs
from .program import Program, SessionChain


def row_errors(actual: Array, expected: Array) -> Array:
    """[..., width] twice -> [rows]. A row that happens to be near zero is judged by the size of a typical one."""
    actual, expected = (a.reshape(-1, a.shape[-1]).astype(np.float64) for a in (actual, expected))
    sizes = np.linalg.norm(expected, axis=1)
    errors: Array = np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, sizes.mean() or 1.0)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


Half = Literal["up", "down"]


class NeuronUse(NamedTuple):
    """What a program does with the hidden layer. One that reads ends there."""

    part: Part
    edits: bool
    reads: bool


class Implementation(Protocol):
    """A layer as our own kernels, or as onnxruntime's sessions."""

    engine: str

    def program(self, part: Part, edits: bool = False, reads: bool = False) -> Program: ...

    def neuron_weights(self, expert: int) -> NeuronWeights:
        """A dense layer has only expert 0."""


class Halves(Protocol):
    """What the implementation of a dense layer has besides."""

    def up(self, edits: bool) -> Program:
        """[tokens, d_in] -> [tokens, d_hidden]"""

    def down(self) -> Program:
        """[tokens, d_hidden] -> [tokens, d_out]"""


class Routes(Protocol):
    """What the implementation of a mixture has besides."""

    def router(self, part: Part) -> Program:
        """[tokens, d_in] -> [tokens, 2 * top_k] in float32: each expert's number and its weight, heaviest first"""


class LoadedLayer:
    def __init__(self, device: Device, folder: Path, spec: Layer, kind: Kind) -> None:
        self.spec, self._folder = spec, folder
        try:
            implementation = _implement(device, folder, spec, kind)
            self.programs = {part: implementation.program(part) for part in spec.parts}
            self.neuron_programs = {
                NeuronUse(part, edits, reads): implementation.program(part, edits, reads)
                for part in (spec.parts if spec.d_hidden else ())
                for edits, reads in ((True, False), (False, True), (True, True))
            }
            self.routers = {part: cast(Routes, implementation).router(part) for part in spec.parts if spec.mixture}
            self.halves: dict[tuple[Half, bool], Program] = {}  # The second key says whether it takes edits.
            if spec.d_hidden and not spec.mixture:
                dense = cast(Halves, implementation)
                self.halves = {
                    ("up", False): dense.up(False),
                    ("up", True): dense.up(True),
                    ("down", False): dense.down(),
                }
        except LoadError:
            raise
        except ValueError as error:
            raise LoadError(f"layer {spec.name} does not match its manifest: {error}") from error
        self.engine, self.neuron_weights = implementation.engine, implementation.neuron_weights
        release_free_pages()

    def replay(self, tolerance: float) -> None:
        """Checks every program against PyTorch's stored answers, on this device. That also warms them."""
        x = read_array(self._folder, self.spec.reference.input).astype(np.float32)
        if x.shape[-1] != self.spec.d_in:
            raise LoadError(
                f"layer {self.spec.name} takes a width of {x.shape[-1]}, not its manifest's {self.spec.d_in}"
            )
        no_edits: dict[str, Array] = {"places": np.zeros(0, np.int64), "values": np.zeros(0, np.float32)}
        for part, program in self.programs.items():
            expected = read_array(self._folder, self.spec.reference.outputs[part])
            self._compare(part, program, program.run(x), expected, tolerance)
            if isinstance(program, SessionChain) and program.device.lanes > 1:
                self._replay_in_flight(part, program, x, expected, tolerance)
            if self.spec.d_hidden:
                editor = self.neuron_programs[NeuronUse(part, edits=True, reads=False)]
                self._compare(part, program, editor.run(x, **no_edits), expected, tolerance)
        if self.spec.d_hidden:
            self._check_neurons()
        if self.halves:
            expected, down = read_array(self._folder, self.spec.reference.outputs["mlp"]), self.halves["down", False]
            hidden = self.halves["up", False].run(x)
            self._compare("mlp", down, down.run(hidden), expected, tolerance)

    def _replay_in_flight(self, part: Part, program: SessionChain, x: Array, expected: Array, tolerance: float) -> None:
        """Each batch has the stored rows in another place, so one that gets another's memory gives wrong answers."""
        lanes = program.device.lanes
        for first in (1, 1 + lanes):  # The first round grows the buffers, which may make the card wait.
            batches = [np.concatenate([-x[:1].repeat(first + lane, axis=0), x]) for lane in range(lanes)]
            for y in program.run_together(batches):
                self._compare(part, program, y, expected, tolerance)

    def _compare(self, part: Part, program: Program, y: Array, expected: Array, tolerance: float) -> None:
        name, d_out = self.spec.name, self.spec.d_out
        if y.shape[-1] != d_out or y.dtype != np.float32:
            raise LoadError(f"layer {name} gives {y.shape[-1]} {y.dtype} values, not its manifest's {d_out} in float32")
        error = row_errors(y.reshape(-1, d_out)[-len(expected) :], expected).max()
        if error > tolerance:
            raise LoadError(
                f"layer {name} ({part}) differs from PyTorch's stored answers by {error:.1e} "
                f"on {program.device.name}; at most {tolerance:.0e} is allowed"
            )

    def _check_neurons(self) -> None:
        """The last neuron that two rows use is set far above the rest, and must be read as the largest."""
        d_hidden, mixture, value = self.spec.d_hidden or 0, self.spec.mixture, -(2.0**15)
        program, x = self.neuron_programs[NeuronUse("mlp", edits=True, reads=True)], np.zeros((2, self.spec.d_in), "f4")
        failure = f"layer {self.spec.name} does not read back an edit to one of its {d_hidden} neurons"
        try:
            ends = np.full(2, d_hidden)
            if mixture:  # This checks the router's own program too, since only a chosen expert takes an edit.
                choices = self.routers["mlp"].run(x).reshape(2, mixture.top_k, 2)
                ends = (choices[:, 0, 0].astype(np.int64) + 1) * mixture.d_ff
            edits = {"places": ends - 1 + [0, d_hidden], "values": np.full(2, value, np.float32)}
            found = program.run(x, chosen=np.full((2, 1), -1), **edits)[:, 0].tolist()
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise LoadError(failure) from error
        if found != [[end - 1, value] for end in ends]:
            raise LoadError(failure)


def _implement(device: Device, folder: Path, spec: Layer, kind: Kind) -> Implementation:
    if not (spec.formula and isinstance(device, Cpu) and device.kernels):
        return Graphs(device, folder, spec, kind)
    # LLVM is loaded only if it is needed.
    from .kernels.feed_forward import FeedForwardKernels
    from .kernels.mixture import MixtureKernels

    tensors: dict[str, Array] = {}
    for stage in spec.stages.values():
        read_checked(folder, stage.graph)  # A folder that is damaged anywhere is refused by every engine.
        tensors |= read_tensors(folder, stage.weights)
    if spec.mixture:
        return MixtureKernels(device.kernels, spec, tensors, partial(read_expert, folder, spec))
    return FeedForwardKernels(device.kernels, spec, spec.formula, tensors)
