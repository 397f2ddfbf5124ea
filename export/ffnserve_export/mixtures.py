"""Stores a layer that is a mixture of experts, with one expert in memory at a time.

An engine would need all of them at once, so the stored experts are checked in PyTorch. The server checks its engine
against the stored answers when it loads the layer.
"""

import copy
from dataclasses import asdict
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ffnserve_ir.folder.files import read_tensors
from ffnserve_ir.folder.manifest import Layer, Part, Reference, Stage
from ffnserve_ir.formula import Formula
from ffnserve_ir.matrix import dequantised
from ffnserve_ir.mixture import Mixture, Routing, in_storage
from ffnserve_ir.weight_formats import FP32, WeightFormat
from ffnserve_models import Block, MixtureOfExperts
from ffnserve_models.blocks.mixture import ExpertsOnDisk
from ffnserve_server.engine import Array

from . import stages
from .errors import ExportError
from .experts import ExpertWriter
from .folder import Folder
from .frontends.tracing import Tracer
from .mixture_graphs import MixtureGraphs, Tensors
from .neuron_graphs import store_neuron_stages
from .storing import store_graph
from .verifier import checked_errors

_CANDIDATE_ROWS, _PROBE_ROWS, _REFERENCE_ROWS = 256, 32, 4
_LEAST_MARGIN = 1e-5
Module = TypeVar("Module", bound=nn.Module)


class StoredMixture(NamedTuple):
    layer: Layer
    errors: Array  # Each probe row has a relative error for each part.
    identity: list[str]  # These names cover its weights and what it computes.


class _Route(nn.Module):
    def __init__(self, mixture: MixtureOfExperts) -> None:
        super().__init__()
        self.mlp = _without(mixture, "experts", "shared")

    def route(self, x: Tensor) -> Tensor:
        """[tokens, d_model] -> the same rows, each followed by its experts, their weights and the shared weight"""
        logits = self.mlp.router(x)
        # A row that has overflowed gets NaN for its weights, and still chooses experts that exist.
        overflow = (logits - logits).sum(-1, keepdim=True)
        indices, weights = self.mlp.router.choose(logits.where(overflow == 0, 0))
        return torch.cat([x, indices.float(), weights + overflow, self.mlp._shared_weight(x)], -1)


def store_mixture(
    name: str, plan: stages.Plan, folder: Folder, precision: WeightFormat, tracer: Tracer
) -> StoredMixture:
    block, mlp, formula = plan.references["block"], plan.references["mlp"], plan.formula
    assert isinstance(mlp, MixtureOfExperts)
    assert formula is not None
    writer = ExpertWriter(folder, precision)
    files = writer.write(mlp)
    mixture = described(mlp, files).model_copy(update={"quantised": writer.storage.is_exact})
    to_trace = {"route": stages.Stage(_Route(mlp), "route", {"x": mlp.d_model})}
    for key, stage in plan.stages.items():
        to_trace[key] = stages.Stage(_without(stage.owner, "mlp"), stage.method, stage.inputs)
    stored = {key: tracer.trace(stage, plan).narrowed().store(folder) for key, stage in to_trace.items()}
    identity = [*files, *(stage.graph for stage in stored.values()), formula.model_dump_json()]
    stored |= _store_graphs(mixture, formula, mlp.d_model, folder, precision, writer.storage)

    x = _steady_rows(name, block, mlp)
    exact = _answers(block, mlp, x)
    as_stored = _without(mlp, "experts", "shared")
    as_stored.experts = ExpertsOnDisk(len(mlp.experts), lambda number: writer.read(files[number], mlp, mlp.d_ff))
    as_stored.shared = writer.read(files[-1], mlp, mixture.d_shared) if mlp.shared else None
    errors = [
        checked_errors(f"layer {name} ({part})", y, exact[part], precision)
        for part, y in _answers(block, as_stored, x).items()
    ]
    reference = Reference(
        input=folder.add_array(x[:_REFERENCE_ROWS].half().numpy()),
        outputs={part: folder.add_array(y[:_REFERENCE_ROWS]) for part, y in exact.items()},
    )
    layer = Layer(
        name=name,
        d_in=plan.d_in,
        d_out=plan.d_out,
        d_hidden=mixture.d_hidden,
        stages=stored,
        parts=plan.parts,
        reference=reference,
        formula=formula,
        storage=writer.storage.name,
        mixture=mixture,
    )
    return StoredMixture(layer, np.concatenate(errors), identity)


def described(mlp: MixtureOfExperts, files: list[str]) -> Mixture:
    """`files` are those of its routed experts, and then of any shared ones."""
    return Mixture(
        experts=files[: len(mlp.experts)],
        shared=files[-1] if mlp.shared else None,
        top_k=mlp.router.top_k,
        d_ff=mlp.d_ff,
        d_shared=mlp.shared.d_ff if mlp.shared else 0,
        routing=Routing.model_validate(asdict(mlp.router.routing)),
    )


def _store_graphs(
    mixture: Mixture, formula: Formula, d_model: int, folder: Folder, precision: WeightFormat, storage: WeightFormat
) -> dict[str, Stage]:
    def shapes(name: str | None) -> Tensors:
        tensors = read_tensors(folder.path, name)
        tensors = dequantised(tensors) if mixture.quantised else in_storage(tensors, storage)
        return {key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()}

    def add(graph: bytes) -> str:
        return folder.add_bytes(".onnx", graph)

    graphs = MixtureGraphs(mixture, formula, d_model, shapes(mixture.experts[0]), shapes(mixture.shared))
    stored = store_neuron_stages(folder, FP32, ["read"])
    for key, build in (("up", graphs.up), ("down", graphs.down)):
        stored[key] = store_graph(build(precision, for_cpu=False), folder)
        if precision.is_half:
            stored[key].cpu_graph = add(build(precision, for_cpu=True))
    weightless = {"edit": graphs.edit(), "spread": graphs.spread(), "choices": graphs.choices()}
    return stored | {key: Stage(graph=add(graph)) for key, graph in weightless.items()}


def _steady_rows(name: str, block: nn.Module, mlp: MixtureOfExperts) -> Tensor:
    """At a tie two runtimes are both right, and yet differ. These are the rows furthest from one, furthest first."""
    drawn = np.random.default_rng(0).standard_normal((_CANDIDATE_ROWS, mlp.d_model))
    x = torch.from_numpy(drawn.astype(np.float16)).float()
    normed = block._before(x) if isinstance(block, Block) else x
    margins = torch.minimum(*(mlp.router.margin(mlp.router(rows)) for rows in (x, normed)))
    margins, order = margins.sort(descending=True, stable=True)
    if margins[_REFERENCE_ROWS - 1] < _LEAST_MARGIN:
        raise ExportError(
            f"layer {name}'s router is at a tie on nearly every row, so its answers would be left to chance"
        )
    return x[order[:_PROBE_ROWS]]


def _answers(block: nn.Module, mlp: MixtureOfExperts, x: Tensor) -> dict[Part, Array]:
    """Both parts come from one pass over the experts."""
    if not isinstance(block, Block):
        y = mlp(x).numpy()
        return {"block": y, "mlp": y}
    inner, alone = mlp(torch.cat([block._before(x), x])).chunk(2)
    return {"block": block._after(inner, x).numpy(), "mlp": alone.numpy()}


def _without(module: Module, *children: str) -> Module:
    """A copy that shares the module's tensors, and lacks these children."""
    lighter = copy.copy(module)
    lighter._modules = {name: child for name, child in module._modules.items() if name not in children}
    return lighter
