"""Stores one layer at a time, and verifies it on each engine that may serve it."""

from typing import Any

import numpy as np

from ffnserve_ir.folder.manifest import Layer, MeasuredError, Readout
from ffnserve_ir.weight_formats import FORMATS, FP32
from ffnserve_models import MixtureOfExperts
from ffnserve_server.engine import Array, LoadedLayer, available_threads, open_device

from .errors import ExportError
from .folder import Folder
from .frontends.tracing import Tracer
from .mixtures import store_mixture
from .neuron_graphs import store_neuron_stages
from .precision import lowered
from .rounding.overflow import warn_of_overflow
from .stages import Plan
from .storing import widest_format
from .verifier import measure, store_reference
from .widening import with_cpu_graph


class LayerWriter:
    def __init__(self, folder: Folder, precision: str, identify: bool = False) -> None:
        """With `identify`, `identity` gets a name for each stage that does not depend on how its weights are stored."""
        if precision not in FORMATS:
            raise ExportError(f"precision is {precision!r}; choose from {', '.join(FORMATS)}")
        self._folder, self._precision, self._identify, self._tracer = folder, FORMATS[precision], identify, Tracer()
        self._is_bf16 = precision == "bf16"
        self._for_graphs = open_device("auto" if self._is_bf16 else "cpu", available_threads(), engine="onnxruntime")
        self._for_kernels = open_device("cpu", available_threads())
        self._layers: list[Layer] = []
        self._errors: list[Array] = []
        self._shape: dict[str, Any] = {}
        self._judge = ""
        self.identity: list[str] = []

    def write(self, name: str, plan: Plan, readout: Readout | None = None) -> None:
        self._judge = plan.judge
        self._shape = {"kind": plan.kind, "min_length": plan.min_length, "max_length": plan.max_length}
        if isinstance(plan.references.get("mlp"), MixtureOfExperts):
            stored = store_mixture(name, plan, self._folder, self._precision, self._tracer)
            self._layers.append(stored.layer.model_copy(update={"readout": readout}))
            self._errors.append(stored.errors)
            self.identity += stored.identity
            return
        layer = self._store(name, plan, readout)
        if self._precision.name == "fp16":
            warn_of_overflow(name, plan)
        errors = [
            measure(plan, LoadedLayer(device, self._folder.path, layer, plan.kind), self._precision)
            for device in ([self._for_graphs, self._for_kernels] if layer.formula else [self._for_graphs])
        ]
        self._errors.append(np.max(errors, axis=0))
        self._layers.append(layer)

    def manifest_fields(self) -> dict[str, Any]:
        errors, device = np.concatenate(self._errors), self._for_graphs.name
        where = "cpu, widened to fp32" if self._is_bf16 and device == "cpu" else device
        if any(layer.mixture for layer in self._layers):
            where = "cpu, with the stored experts in PyTorch"
        error = MeasuredError(
            max=float(errors.max()), median=float(np.median(errors)), verified_on=where, against=self._judge
        )
        return {"layers": self._layers, "precision": self._precision.name, "measured_error": error, **self._shape}

    def _store(self, name: str, plan: Plan, readout: Readout | None) -> Layer:
        folder, precision, narrowed = self._folder, self._precision, {}
        for key, stage in lowered(plan, precision).stages.items():
            traced = plan.graph or self._tracer.trace(stage, plan)
            narrowed[key] = traced.narrowed().as_quantised(stage.owner) if precision is FP32 else traced.narrowed()
            if self._identify:
                self.identity.append(traced.name())
        stages = {key: traced.store(folder) for key, traced in narrowed.items()}
        if plan.d_hidden:
            neuron_stages = store_neuron_stages(folder, precision)
            stages |= neuron_stages
            self.identity += [stage.graph for stage in neuron_stages.values()]
        if self._is_bf16:
            stages = {key: with_cpu_graph(stage, folder) for key, stage in stages.items()}
        return Layer(
            name=name,
            d_in=plan.d_in,
            d_out=plan.d_out,
            d_hidden=plan.d_hidden,
            stages=stages,
            parts=plan.parts,
            reference=store_reference(plan, folder),
            readout=readout,
            formula=plan.formula,
            storage=widest_format(narrowed.values(), precision).name,
        )
