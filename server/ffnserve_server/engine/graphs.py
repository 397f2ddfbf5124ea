"""A layer's stages as onnxruntime sessions. Its programs share them, and so the weights."""

import functools
import threading
from pathlib import Path

from ..errors import LoadError
from ..format.files import read_checked, read_tensors
from ..format.manifest import Kind, Layer, Part
from ..format.matrix import Array
from .device import Device, Step
from .neurons import NeuronWeights
from .program import SessionChain

_READING = threading.Lock()


class Graphs:
    engine = "onnxruntime"

    def __init__(self, device: Device, folder: Path, spec: Layer, kind: Kind) -> None:
        self._device, self._folder, self._spec, self._kind = device, folder, spec, kind
        self._steps = {name: self._open(name) for name in spec.stages}

    def program(self, part: Part, edits: bool = False, reads: bool = False) -> SessionChain:
        spec, names = self._spec, self._spec.parts[part]
        if edits or reads:
            hidden = names.index("up") + 1
            names = [*names[:hidden], *(["edit"] if edits else []), *(["read"] if reads else names[hidden:])]
        d_hidden = spec.d_hidden or 0 if edits or reads else 0
        steps = [self._steps[name] for name in names]
        return SessionChain(self._device, steps, self._kind, spec.d_in, spec.d_out, d_hidden)

    def neuron_weights(self) -> NeuronWeights:
        """A session does not give its weights back. Rather than hold all of them twice, this reads them again."""
        names = tuple(self._spec.stages[name].weights for name in ("up", "down") if name in self._spec.stages)
        with _READING:
            return NeuronWeights.stored(self._spec, _last_tensors(self._folder, names))

    def _open(self, name: str) -> Step:
        stage = self._spec.stages[name]
        graph = read_checked(self._folder, stage.graph_for(self._device.name))
        weights = read_tensors(self._folder, stage.weights)
        try:
            session = self._device.open(graph, weights)
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise LoadError(f"layer {self._spec.name} does not load on {self._device.name}: {error}") from error
        extras = tuple(graph_input.name for graph_input in session.get_inputs() if graph_input.name != "x")
        is_linear = name in ("down", "edit", "read") or (name == "post" and not weights)
        spec = self._spec
        widths = {"pre": spec.d_in, "up": spec.d_hidden, "edit": spec.d_hidden, "read": None}
        # A module of the user's own does not say how wide it is inside, but its matrices do.
        sides = [side for tensor in weights.values() if tensor.ndim > 1 for side in tensor.shape]
        widest = max(spec.d_in, spec.d_out, spec.d_hidden or 0, *sides)
        return Step(name, session, extras, is_linear, widths.get(name, spec.d_out), widest)


@functools.lru_cache(maxsize=1)
def _last_tensors(folder: Path, names: tuple[str | None, ...]) -> dict[str, Array]:
    return {key: tensor for name in names for key, tensor in read_tensors(folder, name).items()}
