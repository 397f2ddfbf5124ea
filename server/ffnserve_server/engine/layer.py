"""A layer's stages, each loaded once, and the programs that are chains of them."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..errors import LoadError
from ..format.manifest import Kind, Layer, Part
from ..runtime.allocator import release_free_pages
from .device import Array, Device, Rows, Step

# The relative error of a row that rounding can explain. Anything more is a fault.
TOLERANCES = {"fp32": 1e-5, "tf32": 1e-2, "fp16": 1e-2, "bf16": 5e-2, "int8": 1e-1}
_HEAVY = ("up", "down", "whole")


def row_errors(actual: Array, expected: Array) -> Array:
    """[..., width] twice -> [rows]. A row that happens to be near zero is judged by the size of a typical one."""
    actual, expected = (a.reshape(-1, a.shape[-1]).astype(np.float64) for a in (actual, expected))
    sizes = np.linalg.norm(expected, axis=1)
    errors: Array = np.linalg.norm(actual - expected, axis=1) / np.maximum(sizes, sizes.mean() or 1.0)
    return np.nan_to_num(errors, nan=np.inf, posinf=np.inf)


@dataclass(eq=False, slots=True)
class Program:
    """What one batch runs. Requests share a batch only if they ask for the same program."""

    device: Device
    steps: list[Step]
    kind: Kind
    d_in: int
    d_out: int
    d_hidden: int = 0  # set if it edits or reads the hidden layer
    seconds: dict[int, float] = field(default_factory=dict)  # of the last batch, by the bit length of its size

    def run(self, x: Rows, **extras: Array) -> Array:
        """[tokens, d_in] -> [tokens, d_out], or [sequences, tokens, d_in] -> [sequences, tokens, d_out]"""
        if self.kind == "sequence" and "mask" not in extras:
            extras["mask"] = np.ones(np.shape(x)[:2], bool)
        return self.device.run(self.steps, x, extras)


class LoadedLayer:
    def __init__(self, device: Device, folder: Path, spec: Layer, kind: Kind) -> None:
        self.spec, self._folder = spec, folder
        steps = {}
        for name, stage in spec.stages.items():
            try:
                session = device.open(folder / stage.graph, stage.weights, heavy=name in _HEAVY)
            except Exception as error:  # onnxruntime's exceptions share no other base.
                raise LoadError(f"layer {spec.name} does not load on {device.name}: {error}") from error
            steps[name] = Step(session, tuple(put.name for put in session.get_inputs() if put.name != "x"))
        release_free_pages()
        self.programs: dict[Part, Program] = {
            part: Program(device, [steps[name] for name in names], kind, spec.d_in, spec.d_out)
            for part, names in spec.parts.items()
        }
        # By part, whether it edits, and whether it ends by reading. They share the sessions, and so the weights.
        self.neuron_programs: dict[tuple[Part, bool, bool], Program] = {}
        for part, names in spec.parts.items() if spec.d_hidden else ():
            cut = names.index("up") + 1
            for edits, reads in ((True, False), (False, True), (True, True)):
                chain = [
                    steps[name] for name in (*names[:cut], *["edit"] * edits, *(["read"] if reads else names[cut:]))
                ]
                self.neuron_programs[part, edits, reads] = Program(
                    device, chain, kind, spec.d_in, spec.d_out, spec.d_hidden or 0
                )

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
        found = self.neuron_programs["mlp", True, True].run(x * 0, places=place, values=value, chosen=np.array([[-1]]))
        if found.tolist() != [[[place[0], value[0]]]]:
            raise LoadError(f"layer {self.spec.name} does not read back an edit to one of its neurons")
