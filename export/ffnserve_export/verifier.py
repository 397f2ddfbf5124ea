"""Runs a stored layer on the server's engine, and compares it with PyTorch."""

import numpy as np
import torch
from torch import nn

from ffnserve_ir.folder.manifest import Reference
from ffnserve_ir.weight_formats import FP32, WeightFormat
from ffnserve_models import Block
from ffnserve_models.blocks.sparse import SparseMLP
from ffnserve_server.engine import Array, LoadedLayer, Program, row_errors

from .errors import ExportError
from .folder import Folder
from .stages import Plan

_REFERENCE_ROWS = 4
_SMALL_SIZES, _LARGE_SIZES = (0, 1e-8, 1e-4), (1e2, 1e4)
_NUDGES = 4
_LEAST_MARGIN = 1e-4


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
        # Rounded weights or fp16's range explain too much on large rows for a check to mean anything.
        for size in (*_SMALL_SIZES, *(_LARGE_SIZES if precision is FP32 else ())):
            x = _far_from_jumps(plan, inputs[0] * np.float32(size))
            if len(x):
                floor = np.linalg.norm(expected.astype(np.float64), axis=1).mean() / (10 if precision is FP32 else 1)
                _check_extreme(
                    f"{label}, on rows of size {size:g},", program, plan.references[part], x, floor, precision
                )
    return np.concatenate(found)


def _check_extreme(
    label: str, program: Program, reference: nn.Module, x: Array, floor: float, precision: WeightFormat
) -> None:
    """No row is judged as if it were smaller than `floor`, since it may be what is left of terms of ordinary size."""

    def exact(rows: Array) -> Array:
        return _rows(reference(torch.tensor(rows, dtype=torch.float32)).numpy()).astype(np.float64)

    expected, actual = exact(x), _rows(program.run(x))
    # A row with no finite answer cannot be judged. The server refuses one that overflows, which only a large one may.
    judged = np.isfinite(expected).all(axis=1) & (np.isfinite(actual).all(axis=1) | (np.abs(x).max() < 1))
    if not judged.any():
        return
    with np.errstate(invalid="ignore"):
        sizes = np.linalg.norm(expected[judged], axis=1)
        sizes = np.maximum(sizes, max(sizes.mean(), floor) or 1.0)
        errors = np.nan_to_num(np.linalg.norm((actual - expected)[judged], axis=1) / sizes, nan=np.inf, posinf=np.inf)
        if errors.max() <= precision.tolerance:
            return
        # Where the input's last digits move PyTorch's own answer as far, the difference is rounding.
        nudges = np.random.default_rng(0).standard_normal((_NUDGES, *x.shape)) * precision.tolerance / 10
        moved = [
            np.linalg.norm((exact(x + nudge * (np.abs(x) + 1e-14)) - expected)[judged], axis=1) for nudge in nudges
        ]
        errors[errors <= _NUDGES * np.max(moved, axis=0) / sizes] = 0
    if errors.max() > precision.tolerance:
        raise _too_far(label, errors.max(), precision)


def _far_from_jumps(plan: Plan, x: Array) -> Array:
    mlp, block = plan.references.get("mlp"), plan.references["block"]
    if not (isinstance(mlp, SparseMLP) and mlp.jumps and isinstance(block, Block)):
        return x
    rows = torch.tensor(x)
    return rows[torch.minimum(mlp.margin(rows), mlp.margin(block._before(rows))) > _LEAST_MARGIN].numpy()


def checked_errors(label: str, actual: Array, expected: Array, precision: WeightFormat) -> Array:
    if not np.isfinite(expected).all():
        raise ExportError(f"{label} gives NaN or infinity in PyTorch itself; check its weights")
    if actual.shape != expected.shape:
        raise ExportError(f"{label} does not run at sizes other than the traced one: it gives another shape")
    errors = row_errors(actual, expected)
    if errors.max() > precision.tolerance:
        raise _too_far(label, errors.max(), precision)
    return errors


def _too_far(label: str, error: float, precision: WeightFormat) -> ExportError:
    return ExportError(
        f"{label} differs from PyTorch by {error:.1e} once exported; {precision.name} allows {precision.tolerance:.0e}"
    )


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
