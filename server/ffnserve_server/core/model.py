"""A model that is loaded, checked and ready to run."""

from pathlib import Path

from ..engine import TOLERANCES, Device, LoadedLayer, NeuronUse, Program, SessionChain
from ..errors import LoadError, RequestError, layer_required, quoted, unknown_layer
from ..format.manifest import Part, content_name, read_manifest
from ..format.selection import describe_layers, select_layers
from .plan import Plan, check_fingerprint
from .request import Request


class Model:
    """Aliases share one, so its methods are told the name that the caller used."""

    def __init__(self, folder: Path, device: Device, selection: str | None = None) -> None:
        self.manifest = manifest = read_manifest(folder)
        self.folder, self.device = folder, device
        if manifest.precision not in device.precisions:
            raise LoadError(
                f"{device.name} cannot run {manifest.precision}; serve it on CUDA, or export it in one of "
                + ", ".join(device.precisions)
            )
        chosen = select_layers([layer.name for layer in manifest.layers], selection)
        specs = [layer for layer in manifest.layers if layer.name in chosen]
        for name in manifest.files(specs):
            if not (folder / name).is_file() or content_name(folder / name) != name:
                raise LoadError(f"its file {name} is missing or damaged; copy or export the model again")
        self.layers = {spec.name: LoadedLayer(device, folder, spec, manifest.kind) for spec in specs}
        for layer in self.layers.values():
            layer.replay(max(TOLERANCES[manifest.precision], TOLERANCES["tf32"] if device.tf32 else 0))
        self.whole = self._whole_programs()

    def layer(self, name: str, layer: str) -> LoadedLayer:
        if layer not in self.layers:
            raise unknown_layer(name, layer, describe_layers(list(self.layers)))
        return self.layers[layer]

    def hidden_layer(self, name: str, layer: str | None) -> LoadedLayer:
        if layer is None:
            self.program(name, None, "block")  # This refuses a model that has several layers.
        found = next(iter(self.layers.values())) if layer is None else self.layer(name, layer)
        if not found.spec.d_hidden:
            raise RequestError(
                "no_hidden_layer",
                f"model {quoted(name)} has no single hidden layer, so no neurons to read or edit; "
                "FeedForward, Block and checkpoints' FFNs have one",
            )
        return found

    def program(self, name: str, layer: str | None, part: Part) -> Program:
        programs = self.whole if layer is None else self.layer(name, layer).programs
        if not programs:
            raise layer_required(name, describe_layers(list(self.layers)))
        if part not in programs:
            raise RequestError("unknown_part", f"model {quoted(name)} has no part {quoted(part)}; it has only block")
        return programs[part]

    def plan(self, request: Request) -> Plan:
        check_fingerprint(request, self.manifest)
        if request.edits or request.reading:
            use = NeuronUse(request.part, edits=bool(request.edits), reads=request.reading is not None)
            return Plan(request, self.manifest, self.hidden_layer(request.model, request.layer).neuron_programs[use])
        return Plan(request, self.manifest, self.program(request.model, request.layer, request.part))

    def _whole_programs(self) -> dict[Part, SessionChain]:
        """What runs when no layer is named. FFNs chained without their attention would mean nothing."""
        layers = list(self.layers.values())
        if self.manifest.kind == "position_wise":
            return layers[0].programs if len(layers) == 1 else {}
        if len(layers) < self.manifest.source_layers:
            return {}
        steps = [step for layer in layers for step in layer.programs["block"].steps]
        return {"block": SessionChain(self.device, steps, "sequence", layers[0].spec.d_in, layers[-1].spec.d_out)}
