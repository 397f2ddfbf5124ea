"""Runs a stored layer on the server's engine, and compares it with PyTorch."""

import numpy as np
import torch

from ffnserve_models import Block
from ffnserve_models.sparse import SparseMLP
from ffnserve_server.engine import Array, LoadedLayer, row_errors
from ffnserve_server.format.manifest import Reference
from ffnserve_server.format.weight_formats import WeightFormat

from .errors import ExportError
from .folder import Folder
from .stages import Plan

_REFERENCE_ROWS = 4


def probes(plan: Plan) -> list[Array]:
    """Inputs of sizes that were not traced. Their values fit float16, in which the first is stored."""
    low, high = plan.min_length, plan.max_length
    if high is None:
        shapes: list[tuple[int, ...]] = [(_REFERENCE_ROWS,), (1,), (37,)]
    else:
        shapes = [(1, max(low, min(high, 7))), (3, low), (1, high)]
    random, mlp = np.random.default_rng(0), plan.references.get("mlp")

    def draw(*shape: int) -> Array:
        return random.standard_normal((*shape, plan.d_in)).astype(np.float16).astype(np.float32)

    if not (isinstance(mlp, SparseMLP) and mlp.jumps):
        return [draw(*shape) for shape in shapes]
    # At a tie both runtimes are right, and yet they differ. So the rows are those furthest from one.
    x, block = torch.tensor(draw(256)), plan.references["block"]
    assert isinstance(block, Block)
    steadiest = x[torch.minimum(mlp.margin(x), mlp.margin(block._before(x))).argsort(descending=True, stable=True)]
    return [steadiest[:tokens].numpy() for (tokens,) in shapes]


def store_reference(plan: Plan, folder: Folder) -> Reference:
    x = probes(plan)[0]
    outputs = {
        part: folder.add_array(_rows(reference(torch.tensor(x)).numpy())[-_REFERENCE_ROWS:])
        for part, reference in plan.references.items()
    }
    return Reference(input=folder.add_array(x.astype(np.float16)), outputs=outputs)


def measure(plan: Plan, layer: LoadedLayer, precision: WeightFormat) -> Array:
    """The relative error of each probe row. Raises if any is more than rounding explains."""
    inputs, found = probes(plan), []
    for part, program in layer.programs.items():
        label = f"layer {layer.spec.name} ({part})"
        expected = np.concatenate([_rows(plan.references[part](torch.tensor(x)).numpy()) for x in inputs])
        try:
            actual = np.concatenate([_rows(program.run(x)) for x in inputs])
        except Exception as error:  # onnxruntime's exceptions share no other base.
            raise ExportError(f"{label} does not run at sizes other than the traced one: {error}") from error
        found.append(checked_errors(label, actual, expected, precision))
    return np.concatenate(found)


def checked_errors(label: str, actual: Array, expected: Array, precision: WeightFormat) -> Array:
    if not np.isfinite(expected).all():
        raise ExportError(f"{label} gives NaN or infinity in PyTorch itself; check its weights")
    if actual.shape != expected.shape:
        raise ExportError(f"{label} does not run at sizes other than the traced one: it gives another shape")
    errors = row_errors(actual, expected)
    if errors.max() > precision.tolerance:
        raise ExportError(
            f"{label} differs from PyTorch by {errors.max():.1e} once exported; "
            f"{precision.name} allows {precision.tolerance:.0e}"
        )
    return errors


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
