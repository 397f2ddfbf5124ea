"""Runs a stored layer of any kind on a backend, and compares it with its source."""

from contextlib import suppress
from functools import cache

import numpy as np
import torch

from ffnserve_ir.folder.manifest import Reference
from ffnserve_ir.rewrites import Part, Variant
from ffnserve_ir.weight_formats import FP32, TOLERANCES
from ffnserve_server.engine import Array, LoadedLayer, Program, row_errors

from .errors import DifferenceError, ExportError
from .folder import Folder
from .frontends.converter import ConvertedLayer
from .frontends.probes import converted, input_type

_REFERENCE_ROWS, _CANDIDATE_ROWS = 4, 256
_SMALL_SIZES, _LARGE_SIZES = (0, 1e-8, 1e-4), (1e2, 1e4)
_NUDGES = 4
_TIE, _LEAST_MARGIN = 1e-5, 1e-4
# A mixture with more weights than this is tried on one row, and only that row's experts are loaded.
_MOST_EXPERT_WEIGHTS = 1 << 28
# Two orders of summing have errors of one size, but the worst of a few rows can be this many times the other's.
_LUCK = 2
_WORST_CONDITIONING = 1e-2


class Verifier:
    def __init__(self, name: str, layer: ConvertedLayer) -> None:
        self._name, self._judge, self._precision = name, layer.judge, layer.converter.options.precision
        self.ordinary = self._probes(layer)
        # Rounded weights or fp16's range explain too much on large rows for a check to mean anything.
        sizes = *_SMALL_SIZES, *(_LARGE_SIZES if self._precision is FP32 else ())
        self._extreme = {
            size: x for size in sizes if len(x := self._clear_of_ties(self.ordinary[0] * np.float32(size)))
        }
        batches = [*self.ordinary, *self._extreme.values()]
        self.experts = self._judge.experts and self._judge.experts(torch.tensor(np.concatenate(batches)))
        answers = cache(lambda module: self._answers(module, batches))
        self._expected = {part: list(answers(module)) for part, module in self._judge.parts.items()}
        self.fp32_error = 0.0  # It is set if the judge has become the source in float64.

    def reference(self, folder: Folder) -> Reference:
        outputs = {part: folder.add_array(y[0][-_REFERENCE_ROWS:].astype("f4")) for part, y in self._expected.items()}
        return Reference(
            input=folder.add_array(self.ordinary[0].astype("f2")), outputs=outputs, fp32_error=self.fp32_error
        )

    def measure(self, layer: LoadedLayer) -> Array:
        """The relative error of each ordinary row. Raises if any row's is more than rounding explains."""
        found, count = [], len(self.ordinary)
        for part in self._expected:
            label, program = f"layer {self._name} ({part})", layer.programs[Variant(part)]
            if not np.isfinite(expected := np.concatenate(self._expected[part][:count])).all():
                raise ExportError(f"{label} gives NaN or infinity in PyTorch itself; check its weights")
            try:
                actual = np.concatenate([_rows(program.run(x)) for x in self.ordinary])
            except Exception as error:  # onnxruntime's exceptions share no other base.
                raise DifferenceError(f"{label} does not run once exported: {error}") from error
            if row_errors(actual, expected).max() > self._tolerance and self._precision is FP32:
                expected = self._in_float64(part)
            found.append(row_errors(actual, expected))
            self._require(label, found[-1].max())
            floor = np.linalg.norm(expected, axis=1).mean() / (10 if self._precision is FP32 else 1)
            for (size, x), answers in zip(self._extreme.items(), self._expected[part][count:], strict=True):
                self._require(
                    f"{label}, on rows of size {size:g},", self._extreme_error(part, program, x, answers, floor)
                )
        return np.concatenate(found)

    @property
    def _tolerance(self) -> float:
        return max(TOLERANCES[self._precision.name], _LUCK * self.fp32_error)

    def _require(self, label: str, error: float) -> None:
        if error > self._tolerance:
            allowed = f"{self._precision.name} allows {self._tolerance:.0e}"
            raise DifferenceError(f"{label} differs from PyTorch by {error:.1e} once exported; {allowed}")

    def _probes(self, layer: ConvertedLayer) -> list[Array]:
        """Inputs of several sizes. Their values fit float16, in which the first is stored."""
        random, mixture, d_in = np.random.default_rng(0), layer.graph.mixture, layer.graph.d_in

        def draw(*shape: int) -> Array:
            return random.standard_normal((*shape, d_in)).astype(np.float16).astype(np.float32)

        if layer.lengths:
            low, high = layer.lengths
            return [draw(1, max(low, min(high, 7))), draw(3, low), draw(1, high)]
        is_large = mixture and 3 * mixture.experts * mixture.d_ff * d_in > _MOST_EXPERT_WEIGHTS
        counts = [1] if is_large else [_REFERENCE_ROWS, 1, 37]
        if not self._judge.margin:
            return [draw(count) for count in counts]
        # At a tie two runtimes are both right, and yet differ. So the rows are those furthest from one.
        x = draw(_CANDIDATE_ROWS)
        margins, order = self._judge.margin(torch.tensor(x)).sort(descending=True, stable=True)
        if mixture and margins[counts[0] - 1] < _TIE:
            raise ExportError(
                f"layer {self._name}'s router is at a tie on nearly every row, so its answers would be left to chance"
            )
        return [x[order[:count].numpy()].reshape(-1, d_in) for count in counts]

    def _clear_of_ties(self, x: Array) -> Array:
        return x[(self._judge.margin(torch.tensor(x)) > _LEAST_MARGIN).numpy()] if self._judge.margin else x

    def _answers(self, module: torch.nn.Module, batches: list[Array], dtype: torch.dtype | None = None) -> list[Array]:
        """A mixture takes them all in one call, since each call reads a checkpoint's experts again."""

        def run(x: Array) -> Array:
            return _rows(module(torch.tensor(x, dtype=dtype or input_type(module))).double().numpy())

        if not self._judge.experts:
            return list(map(run, batches))
        return np.split(run(np.concatenate(batches)), np.cumsum(list(map(len, batches)))[:-1])

    def _in_float64(self, part: Part) -> Array:
        """The ordinary answers, now from float64: in an ill-conditioned layer, PyTorch's own fp32 is no fair judge."""
        count = len(self.ordinary)
        with suppress(Exception):  # Not every source runs in float64.
            module = converted(self._judge.parts[part], [torch.float32], torch.float64)
            exact = self._answers(module, self.ordinary, torch.float64)
            error = row_errors(np.concatenate(self._expected[part][:count]), np.concatenate(exact)).max()
            if error < _WORST_CONDITIONING:
                self.fp32_error, self._expected[part][:count] = max(self.fp32_error, error), exact
        return np.concatenate(self._expected[part][:count])

    def _extreme_error(self, part: Part, program: Program, x: Array, expected: Array, floor: float) -> float:
        """Each row's error counts against its size, the batch's mean size or `floor`, whichever is largest: a small
        result may be what is left of terms of ordinary size.
        """
        actual = _rows(program.run(x))
        # A row with no finite answer cannot be judged. The server refuses one that overflows, as a large one may.
        judged = np.isfinite(expected).all(axis=1) & (np.isfinite(actual).all(axis=1) | (np.abs(x).max() < 1))
        if not judged.any():
            return 0
        with np.errstate(invalid="ignore"):
            sizes = np.linalg.norm(expected[judged], axis=1)
            sizes = np.maximum(sizes, max(sizes.mean(), floor) or 1.0)
            errors = np.nan_to_num(
                np.linalg.norm((actual - expected)[judged], axis=1) / sizes, nan=np.inf, posinf=np.inf
            )
            if errors.max() > self._tolerance:
                # Where the input's last digits move PyTorch's own answer as far, the difference is rounding.
                size = TOLERANCES[self._precision.name] / 10
                nudges = np.random.default_rng(0).standard_normal((_NUDGES, *x.shape)) * size
                nudged = self._answers(self._judge.parts[part], list(x + nudges * (np.abs(x) + 1e-14)))
                moved = np.max([np.linalg.norm((each - expected)[judged], axis=1) for each in nudged], axis=0)
                errors[errors <= _NUDGES * moved / sizes] = 0
        return float(errors.max())


def _rows(array: Array) -> Array:
    return array.reshape(-1, array.shape[-1])
