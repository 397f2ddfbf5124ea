"""Stores one layer at a time, and verifies it on each backend that may serve it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from ffnserve_ir.folder.manifest import Layer, MeasuredError, Readout
from ffnserve_ir.operations import Opaque
from ffnserve_ir.tensors import Tensors
from ffnserve_ir.weight_formats import FP32, WeightFormat
from ffnserve_server.engine import Array, LoadedLayer, available_threads, open_device
from ffnserve_server.engine.onnx.lowering import standard_model

from .errors import ExportError
from .folder import Folder
from .frontends.converter import ConvertedLayer
from .frontends.probes import in_float32
from .rounding.overflow import warn_of_overflow
from .verifier import Verifier


class LayerWriter:
    def __init__(self, folder: Folder, precision: WeightFormat) -> None:
        self._folder, self._precision, threads = folder, precision, available_threads()
        self._onnxruntime = open_device("auto" if precision.name == "bf16" else "cpu", threads, engine="onnxruntime")
        self._kernels = open_device("cpu", threads)
        self._layers: list[Layer] = []
        self._errors: list[Array] = []
        self._lengths: tuple[int, int] | None = None
        self._judge = ""

    def write(self, name: str, layer: ConvertedLayer, readout: Readout | None = None) -> None:
        folder, converter, graph = self._folder, layer.converter, layer.graph
        self._judge, self._lengths = layer.judge.name, layer.lengths
        experts, weights = list(map(self._store, converter.experts)), [self._store(converter.tensors)]
        if converter.adapter_tensors:
            weights.append(self._store(converter.adapter_tensors))
        if self._precision is not FP32 and not (experts or converter.has_rounded()):
            raise ExportError(
                f"{self._precision.name} applies to linear layers, and this module has none; export it in fp32"
            )
        for model in converter.models:
            folder.add_bytes(".onnx", model)
        is_opaque = any(isinstance(node.op, Opaque) for node in graph.nodes)
        is_standard = not (is_opaque or experts or any(row.is_quantised for row in converter.formats))
        verifier = Verifier(name, layer)
        spec = Layer(
            name=name,
            graph=graph,
            weights=weights,
            experts=experts,
            storage=converter.storage(),
            onnx=self._store_standard(layer, weights) if is_standard else None,
            reference=verifier.reference(folder),
            readout=readout,
        )
        converter.tensors.clear()
        if self._precision.name == "fp16" and not experts:
            warn_of_overflow(name, in_float32(layer.judge.parts["block"]), map(torch.tensor, verifier.ordinary))
        errors = [
            verifier.measure(LoadedLayer(device, folder.path, spec, bool(layer.lengths), False, verifier.experts))
            for device in ([self._onnxruntime] if is_opaque else [self._onnxruntime, self._kernels])
        ]
        self._errors.append(np.max(errors, axis=0))
        self._layers.append(
            spec.model_copy(update={"reference": verifier.reference(folder)}) if verifier.fp32_error else spec
        )

    def manifest_fields(self) -> dict[str, Any]:
        errors, device = np.concatenate(self._errors), self._onnxruntime.name
        fp32_error = max(layer.reference.fp32_error for layer in self._layers)
        error = MeasuredError(
            max=float(errors.max()),
            median=float(np.median(errors)),
            verified_on="cpu, widened to fp32" if (self._precision.name, device) == ("bf16", "cpu") else device,
            against=f"{self._judge} in float64, from which its own fp32 is {fp32_error:.1e} away"
            if fp32_error
            else self._judge,
        )
        shortest, longest = self._lengths or (1, None)
        shape = {
            "kind": "sequence" if self._lengths else "position_wise",
            "min_length": shortest,
            "max_length": longest,
        }
        return {"layers": self._layers, "precision": self._precision.name, "measured_error": error, **shape}

    def _store(self, tensors: Mapping[str, Array]) -> str:
        return self._folder.add(".safetensors", lambda path: safetensors.numpy.save_file(dict(tensors), path))

    def _store_standard(self, layer: ConvertedLayer, weights: list[str]) -> str:
        """Its initializers point at their bytes in the layer's safetensors files."""
        tensors = Tensors(layer.converter.tensors | layer.converter.adapter_tensors)
        proto = standard_model(layer.graph, tensors, bool(layer.lengths)).proto
        places: dict[str, tuple[Any, ...]] = {}
        for name in weights:
            with (self._folder.path / name).open("rb") as file:
                entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                places |= {key: (name, file.tell(), *entry["data_offsets"]) for key, entry in entries.items()}
        for tensor in proto.graph.initializer:
            if tensor.external_data:
                name, data_start, start, stop = places[tensor.name]
                tensor.ClearField("external_data")
                for key, value in (("location", name), ("offset", data_start + start), ("length", stop - start)):
                    tensor.external_data.add(key=key, value=str(value))
        return self._folder.add_bytes(".onnx", proto.SerializeToString())
