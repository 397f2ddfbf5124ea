"""A model that is loaded, checked and ready to run."""

from itertools import pairwise
from pathlib import Path
from typing import cast

import numpy as np

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_ir.folder.manifest import Part, read_manifest
from ffnserve_ir.selection import available_layers, describe_layers
from ffnserve_ir.weight_formats import FORMATS, TF32_TOLERANCE

from ..engine import Device, Half, LoadedLayer, NeuronUse, Program, SessionChain
from ..engine.heap import release_compiler_pages
from ..errors import RequestError, layer_required, unknown_layer
from .plan import Plan, check_fingerprint
from .request import Request
from .weights import Exhibits


class Model:
    """Aliases share one, so its methods are told the name that the caller used."""

    def __init__(self, folder: Path, device: Device, selection: str | None = None) -> None:
        self.manifest = manifest = read_manifest(folder)
        self.folder, self.device = folder, device
        chosen = available_layers([layer.name for layer in manifest.layers], selection)
        specs = [layer for layer in manifest.layers if layer.name in chosen]
        if manifest.format_version == 1 and manifest.precision == "bf16" and device.name == "cpu":
            raise LoadError("cpu cannot run bf16 of format 1; serve it on CUDA, or export it again")
        self.layers = {spec.name: LoadedLayer(device, folder, spec, manifest.kind) for spec in specs}
        for layer in self.layers.values():
            layer.replay(max(FORMATS[manifest.precision].tolerance, TF32_TOLERANCE if device.tf32 else 0))
        self.engine = "kernels" if all(layer.engine == "kernels" for layer in self.layers.values()) else "onnxruntime"
        self.exhibits = Exhibits(folder, manifest, specs)
        self.whole = self._whole_programs()
        if manifest.kind == "sequence":
            self._check_lengths()
        release_compiler_pages()

    def layer(self, name: str, layer: str) -> LoadedLayer:
        if layer not in self.layers:
            raise unknown_layer(name, layer, describe_layers(list(self.layers)))
        return self.layers[layer]

    def hidden_layer(self, name: str, layer: str | None) -> LoadedLayer:
        found = self._named_or_only(name, layer)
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
        name, reading, edits = request.model, request.reading, any(request.edits)
        if request.part == "up" or request.part == "down":
            program = self._half(request, request.part)
        elif reading and reading.experts:
            program = self._router(name, request.layer, request.part)
        elif edits or reading:
            use = NeuronUse(request.part, edits, reads=reading is not None)
            program = self.hidden_layer(name, request.layer).neuron_programs[use]
        else:
            program = self.program(name, request.layer, request.part)
        layer = self._named_or_only(name, request.layer) if self.manifest.kind == "position_wise" else None
        return Plan(request, self.manifest, program, layer)

    def _named_or_only(self, name: str, layer: str | None) -> LoadedLayer:
        if layer is not None:
            return self.layer(name, layer)
        self.program(name, None, "block")  # This refuses a model that has several layers.
        return next(iter(self.layers.values()))

    def _half(self, request: Request, half: Half) -> Program:
        found, edits = self.hidden_layer(request.model, request.layer), any(request.edits)
        if not found.halves:
            where = f"layer {found.spec.name} of model {quoted(request.model)}"
            raise RequestError("unknown_part", f"{where} is a mixture of experts, which has only block and mlp")
        if request.reading:
            raise RequestError("bad_option", f"part {half} is only for transform; here, give block or mlp")
        if (half, edits) not in found.halves:
            raise RequestError("bad_option", "part down takes no edit, scale or add; change the rows that you send")
        return found.halves[half, edits]

    def _router(self, name: str, layer: str | None, part: Part) -> Program:
        found = self._named_or_only(name, layer)
        if not found.routers:
            mixtures = [other for other, loaded in self.layers.items() if loaded.routers]
            others = f"; these layers are: {describe_layers(mixtures)}" if mixtures else ""
            message = f"layer {found.spec.name} of model {quoted(name)} is not a mixture of experts{others}"
            raise RequestError("not_mixture", message)
        return found.routers[part]

    def _whole_programs(self) -> dict[Part, Program]:
        """What runs when no layer is named. FFNs chained without their attention would mean nothing."""
        layers = list(self.layers.values())
        if self.manifest.kind == "position_wise":
            return layers[0].programs if len(layers) == 1 else {}
        if len(layers) < self.manifest.source_layers:
            return {}
        if any(first.spec.d_out != second.spec.d_in for first, second in pairwise(layers)):
            raise LoadError("its layers do not fit together: one gives another width than the next takes")
        steps = [step for layer in layers for step in cast(SessionChain, layer.programs["block"]).steps]
        return {"block": SessionChain(self.device, steps, "sequence", layers[0].spec.d_in, layers[-1].spec.d_out)}

    def _check_lengths(self) -> None:
        """The stored answers are for one length, and requests rely on the manifest's shortest and longest."""
        for length in {self.manifest.min_length, self.manifest.max_length or 1}:
            for name, layer in self.layers.items():
                try:
                    layer.programs["block"].run(np.zeros((1, length, layer.spec.d_in), np.float32))
                except Exception as error:  # onnxruntime's exceptions share no other base.
                    raise LoadError(f"layer {name} does not take its manifest's length of {length}") from error
