"""A layer's stages as onnxruntime sessions. Its programs share them, and so the weights."""

import functools
import threading
from pathlib import Path

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.files import read_checked, read_tensors
from ffnserve_ir.folder.manifest import Kind, Layer, Part, read_expert
from ffnserve_ir.matrix import Array, dequantised

from ...forks import delay_forks
from ..device import Device, Step
from ..neurons import NeuronWeights
from ..program import SessionChain

_READING = threading.Lock()


class Graphs:
    engine = "onnxruntime"

    def __init__(self, device: Device, folder: Path, spec: Layer, kind: Kind) -> None:
        self._device, self._folder, self._spec, self._kind = device, folder, spec, kind
        from_experts = _experts_weights(folder, spec)
        self._steps = {name: self._open(name, from_experts.pop(name, {})) for name in spec.stages}

    def program(self, part: Part, edits: bool = False, reads: bool = False) -> SessionChain:
        spec, names = self._spec, self._spec.parts[part]
        if edits or reads:
            hidden, reading = names.index("up") + 1, ["spread", "read"] if spec.mixture else ["read"]
            names = [*names[:hidden], *(["edit"] if edits else []), *(reading if reads else names[hidden:])]
        d_hidden = spec.d_hidden or 0 if edits or reads else 0
        steps = [self._steps[name] for name in names]
        return SessionChain(self._device, steps, self._kind, spec.d_in, spec.d_out, d_hidden)

    def up(self, edits: bool) -> SessionChain:
        names, d_hidden = self._spec.parts["mlp"], self._spec.d_hidden or 0
        steps = [self._steps[name] for name in (*names[: names.index("up") + 1], *["edit"] * edits)]
        return SessionChain(self._device, steps, self._kind, self._spec.d_in, d_hidden, d_hidden * edits)

    def down(self) -> SessionChain:
        names = self._spec.parts["mlp"]
        steps = [self._steps[name] for name in names[names.index("up") + 1 :]]
        return SessionChain(self._device, steps, self._kind, self._spec.d_hidden or 0, self._spec.d_out)

    def router(self, part: Part) -> SessionChain:
        names = self._spec.parts[part]
        steps = [self._steps[name] for name in (*names[: names.index("route") + 1], "choices")]
        return SessionChain(self._device, steps, self._kind, self._spec.d_in, steps[-1].width or 0)

    def neuron_weights(self, expert: int) -> NeuronWeights:
        """A session does not give its weights back. Rather than hold all of them twice, this reads them again."""
        spec, mixture = self._spec, self._spec.mixture
        names = tuple(spec.stages[name].weights for name in ("up", "down") if name in spec.stages)
        d_hidden = spec.d_hidden or 0
        if mixture:
            names = (mixture.files()[expert],)
            d_hidden = mixture.d_ff if expert < len(mixture.experts) else mixture.d_shared
        with delay_forks(), _READING:
            return NeuronWeights.stored(spec, d_hidden, _last_tensors(self._folder, names))

    def _open(self, name: str, from_experts: dict[str, Array]) -> Step:
        stage = self._spec.stages[name]
        graph = read_checked(self._folder, stage.graph_for(self._device.name))
        weights = dequantised(read_tensors(self._folder, stage.weights) | from_experts)
        try:
            session = self._device.open(graph, weights)
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise LoadError(f"layer {self._spec.name} does not load on {self._device.name}: {error}") from error
        extras = tuple(graph_input.name for graph_input in session.get_inputs() if graph_input.name != "x")
        is_linear = name in ("down", "edit", "spread", "read", "choices") or (name == "post" and not weights)
        # A module of the user's own does not say how wide it is inside, but its matrices do.
        sides = [side for tensor in weights.values() if tensor.ndim > 1 for side in tensor.shape]
        width, widest = _widths(self._spec, name)
        return Step(name, session, extras, is_linear, width, max(widest, *sides, 1))


def _widths(spec: Layer, stage: str) -> tuple[int | None, int]:
    """The width of a stage's output, and the most values that the manifest implies it holds for each token."""
    widths = {"pre": spec.d_in, "up": spec.d_hidden, "edit": spec.d_hidden, "read": None}
    inside = spec.d_hidden or 0
    if mixture := spec.mixture:
        widths |= dict.fromkeys(("up", "edit"), mixture.hidden_width)
        widths |= {"route": spec.d_in + mixture.choice_width, "spread": inside, "choices": 2 * mixture.top_k}
        of_pairs = max(mixture.hidden_width, (mixture.top_k + 1) * max(spec.d_in + 2, len(mixture.experts)))
        inside = max(of_pairs, inside) if stage in ("edit", "spread", "read") else of_pairs
    return widths.get(stage, spec.d_out), max(spec.d_in, spec.d_out, inside)


def _experts_weights(folder: Path, spec: Layer) -> dict[str, dict[str, Array]]:
    """What the stages `up` and `down` take from the experts' own files, by the names that their graphs use."""
    weights: dict[str, dict[str, Array]] = {"up": {}, "down": {}}
    if spec.mixture:
        count = len(spec.mixture.experts)
        for expert in range(len(spec.mixture.files())):
            prefix = f"experts.{expert}." if expert < count else "shared."
            for name, tensor in read_expert(folder, spec, expert).items():
                weights["down" if name.startswith("down_proj.") else "up"][prefix + name] = tensor
    return weights


@functools.lru_cache(maxsize=1)
def _last_tensors(folder: Path, names: tuple[str | None, ...]) -> dict[str, Array]:
    return {key: tensor for name in names for key, tensor in read_tensors(folder, name).items()}
