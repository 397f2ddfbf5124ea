"""A model that is loaded, checked and ready to run."""

from itertools import pairwise
from pathlib import Path

import numpy as np

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_ir.gradients import is_differentiable
from ffnserve_ir.rewrites import Variant
from ffnserve_ir.selection import available_layers, describe_layers
from ffnserve_ir.weight_formats import TF32_TOLERANCE, TOLERANCES

from ..engine import Device, LoadedLayer, Program, stack
from ..engine.heap import release_compiler_pages
from ..errors import RequestError, layer_required, unknown_layer
from .plan import Plan, check_fingerprint
from .request import Request
from .weights import WeightInspector

_OPAQUE = "is an opaque ONNX model: it has an operation that export could not lift, or its folder is of an old format"


class Model:
    """Aliases share one, so its methods are told the name that the caller used."""

    def __init__(self, folder: Path, device: Device, selection: str | None = None) -> None:
        self.manifest = manifest = read_manifest(folder)
        self.folder, self.device = folder, device
        chosen = available_layers([layer.name for layer in manifest.layers], selection)
        specs = [layer for layer in manifest.layers if layer.name in chosen]
        if manifest.format_version == 1 and manifest.precision == "bf16" and device.name == "cpu":
            raise LoadError("cpu cannot run bf16 of format 1; serve it on CUDA, or export it again")
        is_sequence = manifest.kind == "sequence"
        self.layers = {spec.name: LoadedLayer(device, folder, spec, is_sequence, len(specs) == 1) for spec in specs}
        for layer in self.layers.values():
            layer.replay(max(TOLERANCES[manifest.precision], TF32_TOLERANCE if device.tf32 else 0))
        self.engine = "kernels" if all(layer.engine == "kernels" for layer in self.layers.values()) else "onnxruntime"
        self.inspector = WeightInspector(folder, manifest, specs)
        self.whole = self._whole_program()
        if is_sequence:
            self._check_lengths()
        release_compiler_pages()

    def layer(self, name: str, layer: str) -> LoadedLayer:
        if layer not in self.layers:
            raise unknown_layer(name, layer, describe_layers(list(self.layers)))
        return self.layers[layer]

    def hidden_layer(self, name: str, layer: str | None) -> LoadedLayer:
        found = self.named_or_only(name, layer)
        if not found.spec.d_hidden:
            raise RequestError(
                "no_hidden_layer",
                f"model {quoted(name)} has no single hidden layer, so no neurons to read or edit; "
                "FFNs, mixtures, sparse coders and modules of two linear layers have one",
            )
        return found

    def plan(self, request: Request) -> Plan:
        check_fingerprint(request, self.manifest)
        variant, is_sequence = request.variant, self.manifest.kind == "sequence"
        if is_sequence and request.layer is None and self.whole and variant == Variant("block"):
            return Plan(request, self.manifest, self.whole, None)
        layer = self.named_or_only(request.model, request.layer)
        if (program := layer.program(variant)) is None:
            raise self._lacks(request, layer, variant)
        return Plan(request, self.manifest, program, None if is_sequence else layer)

    def named_or_only(self, name: str, layer: str | None) -> LoadedLayer:
        if layer is None and not self.whole:
            raise layer_required(name, describe_layers(list(self.layers)))
        return next(iter(self.layers.values())) if layer is None else self.layer(name, layer)

    def _lacks(self, request: Request, layer: LoadedLayer, variant: Variant) -> RequestError:
        """Says why the layer has no such variant."""
        name, (part, edits, gives) = request.model, variant
        where, is_half = f"layer {layer.spec.name} of model {quoted(name)}", part in ("up", "down")
        if request.backward and not is_differentiable(layer.spec.graph):
            reason = "mixes tokens" if self.manifest.kind == "sequence" else _OPAQUE
            return RequestError("no_gradient", f"{where} has no gradient, since it {reason}")
        if gives == "experts" and not is_half:
            mixtures = [other for other, loaded in self.layers.items() if loaded.spec.mixture]
            others = f"; these layers are: {describe_layers(mixtures)}" if mixtures else ""
            return RequestError("not_mixture", f"{where} is not a mixture of experts{others}")
        if not (is_half or edits or request.reading):
            return RequestError("unknown_part", f"model {quoted(name)} has no part {quoted(part)}; it has only block")
        self.hidden_layer(name, request.layer)
        if layer.spec.mixture:
            return RequestError("unknown_part", f"{where} is a mixture of experts, which has only block and mlp")
        if request.reading:
            return RequestError(
                "bad_option", f"part {part} is only for transform and gradient; here, give block or mlp"
            )
        if edits:
            return RequestError("bad_option", "part down takes no edit, scale or add; change the rows that you send")
        return RequestError("unknown_part", f"{where} has no part down, since its output needs its input too")

    def _whole_program(self) -> Program | None:
        """What runs when no layer is named. FFNs chained without their attention would mean nothing."""
        programs = [layer.programs[Variant("block")] for layer in self.layers.values()]
        if len(programs) != (self.manifest.source_layers if self.manifest.kind == "sequence" else 1):
            return None
        if any(first.d_out != second.d_in for first, second in pairwise(programs)):
            raise LoadError("its layers do not fit together: one gives another width than the next takes")
        return stack(programs) if len(programs) > 1 else programs[0]

    def _check_lengths(self) -> None:
        """The stored answers are for one length, and requests rely on the manifest's shortest and longest."""
        for length in {self.manifest.min_length, self.manifest.max_length or 1}:
            for name, layer in self.layers.items():
                try:
                    layer.programs[Variant("block")].run(np.zeros((1, length, layer.spec.d_in), np.float32))
                except Exception as error:  # onnxruntime's exceptions share no other base.
                    raise LoadError(f"layer {name} does not take its manifest's length of {length}") from error
