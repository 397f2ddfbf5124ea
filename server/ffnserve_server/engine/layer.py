"""A layer's stages, each loaded once, and the programs that are chains of them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import LoadError
from ..format.manifest import Kind, Layer, Part
from .device import Array, Device, Step
from .heap import release_free_pages
from .program import SessionChain

# The relative error of a row that rounding can explain. Anything more is a fault.
TOLERANCES = {"fp32": 1e-5, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 1e-1}
_HEAVY = ("up", "down", "whole")


def row_errors(actual: Array, expected: Array) -> Array:
    """[..., width] twice -> [rows]. A row that happens to be near zero is judged by the size of a typical one."""
    actual, expected = (a.reshape(-1, a.shape[-1]).astype(np.float64) for a in (actual, expected))
    sizes = np.linalg.norm(expected, axis=1)
    errors: Array = np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, sizes.mean() or 1.0)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


class NeuronUse(NamedTuple):
    """What a program does with the hidden layer. One that reads ends there."""

    part: Part
    edits: bool
    reads: bool


class LoadedLayer:
    def __init__(self, device: Device, folder: Path, spec: Layer, kind: Kind) -> None:
        self.spec, self._folder = spec, folder
        steps = {name: self._open_stage(device, name) for name in spec.stages}
        release_free_pages()

        # Programs share the sessions, and so the weights.
        def chain(names: list[str], d_hidden: int = 0) -> SessionChain:
            return SessionChain(device, [steps[name] for name in names], kind, spec.d_in, spec.d_out, d_hidden)

        self.programs = {part: chain(names) for part, names in spec.parts.items()}
        self.neuron_programs: dict[NeuronUse, SessionChain] = {}
        if spec.d_hidden:
            for part, names in spec.parts.items():
                hidden = names.index("up") + 1
                before, after = names[:hidden], names[hidden:]
                self.neuron_programs |= {
                    NeuronUse(part, edits=True, reads=False): chain([*before, "edit", *after], spec.d_hidden),
                    NeuronUse(part, edits=False, reads=True): chain([*before, "read"], spec.d_hidden),
                    NeuronUse(part, edits=True, reads=True): chain([*before, "edit", "read"], spec.d_hidden),
                }

    def _open_stage(self, device: Device, name: str) -> Step:
        stage = self.spec.stages[name]
        try:
            session = device.open(self._folder / stage.graph, stage.weights, heavy=name in _HEAVY)
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise LoadError(f"layer {self.spec.name} does not load on {device.name}: {error}") from error
        return Step(session, tuple(graph_input.name for graph_input in session.get_inputs() if graph_input.name != "x"))

    def replay(self, tolerance: float) -> None:
        """Checks this device against PyTorch's stored answers. That also warms every stage."""
        x = np.load(self._folder / self.spec.reference.input).astype(np.float32)
        for part, program in self.programs.items():
            expected = np.load(self._folder / self.spec.reference.outputs[part])
            error = row_errors(program.run(x).reshape(-1, program.d_out)[-len(expected) :], expected).max()
            if error > tolerance:
                raise LoadError(
                    f"layer {self.spec.name} ({part}) differs from PyTorch's stored answers by {error:.1e} "
                    f"on {program.device.name}; at most {tolerance:.0e} is allowed"
                )
        if self.spec.d_hidden:
            self._check_neuron_stages(x[:1])

    def _check_neuron_stages(self, x: Array) -> None:
        """A neuron that is set far above the rest must be read as the largest."""
        place, value = np.array([(self.spec.d_hidden or 0) - 1]), np.array([-(2.0**15)], np.float32)
        program = self.neuron_programs[NeuronUse("mlp", edits=True, reads=True)]
        found = program.run(x * 0, places=place, values=value, chosen=np.array([[-1]]))
        if found.tolist() != [[[place[0], value[0]]]]:
            raise LoadError(f"layer {self.spec.name} does not read back an edit to one of its neurons")
