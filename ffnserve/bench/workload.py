"""What is sent to a model, how its answers are checked, and how its calls are timed. It is the same for any runner."""

from collections.abc import Callable, Sequence
from itertools import count
from math import prod
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np

from ffnserve_ir.folder.files import read_array
from ffnserve_ir.folder.manifest import Layer, Manifest
from ffnserve_ir.weight_formats import TF32_TOLERANCE, TOLERANCES
from ffnserve_server.engine import Array, row_errors

# From a layer's name, or None for the whole of a sequence model, and an input, it gives the output.
Runner = Callable[[str | None, Array], Array]
Shape = tuple[int, ...]  # [tokens], or [sequences, length]
_INPUTS, _MANY_TOKENS = 7, 1024  # Small calls vary their rows, so that they choose different experts.
_LEAST_CALLS = 5


class WrongAnswerError(ValueError):
    pass


class Figures(NamedTuple):
    calls: int
    median_ms: float
    p95_ms: float
    tokens_per_second: float
    error: float


class Workload(NamedTuple):
    folder: Path
    manifest: Manifest
    layers: Sequence[Layer]
    tf32: bool
    seconds: float

    @property
    def is_whole(self) -> bool:
        """Whether a call runs every layer. Otherwise the calls take the layers in turn."""
        return self.manifest.kind == "sequence" and len(self.layers) == self.manifest.source_layers

    def shapes(self, tokens: Sequence[int]) -> list[Shape]:
        """A sequence model takes the nearest length that it can, and more tokens than that as several sequences."""
        if self.manifest.max_length is None:
            return [(each,) for each in dict.fromkeys(tokens)]
        lengths = [min(max(each, self.manifest.min_length), self.manifest.max_length) for each in tokens]
        return list(dict.fromkeys((max(each // size, 1), size) for each, size in zip(tokens, lengths, strict=True)))

    def measure(self, run: Runner, shape: Shape) -> Figures:
        error = max(self._checked_error(run, layer, shape[0]) for layer in self.layers)
        random, turns = np.random.default_rng(0), self.layers[:1] if self.is_whole else self.layers
        kinds = _INPUTS if prod(shape) <= _MANY_TOKENS else 1
        inputs = {d: random.standard_normal((kinds, *shape, d), np.float32) for d in {each.d_in for each in turns}}

        def timed(number: int) -> float:
            rounds, place = divmod(number, len(turns))
            name, x = None if self.is_whole else turns[place].name, inputs[turns[place].d_in][rounds % kinds]
            start = perf_counter()
            run(name, x)
            return perf_counter() - start

        timed(0)  # A new shape allocates.
        times, end = [], perf_counter() + self.seconds
        for number in count(1):
            times.append(timed(number))
            if number >= _LEAST_CALLS and number % len(turns) == 0 and perf_counter() > end:
                break
        median, p95 = map(float, np.percentile(times, [50, 95]) * 1e3)
        return Figures(len(times), median, p95, float(prod(shape) / np.mean(times)), error)

    def _checked_error(self, run: Runner, layer: Layer, size: int) -> float:
        """Fills batches of `size` rows or sequences with the stored input, whose answers the source itself gave."""
        x = read_array(self.folder, layer.reference.input).astype(np.float32)
        expected = read_array(self.folder, layer.reference.outputs["block"])
        if self.manifest.kind == "sequence":
            y = np.asarray(run(layer.name, np.tile(x, (size, 1, 1))))
            y = y.reshape(size, -1, y.shape[-1])[:, -len(expected) :]
            expected = np.tile(expected, (size, 1))
        else:
            order = np.arange(-(-len(expected) // size) * size) % len(expected)
            y = np.concatenate([run(layer.name, x[-len(expected) :][batch]) for batch in order.reshape(-1, size)])
            expected = expected[order]
        error, precision = float(row_errors(y, expected).max()), self.manifest.precision
        tolerance = max(TOLERANCES[precision], TF32_TOLERANCE if self.tf32 else 0, 4 * layer.reference.fp32_error)
        if error > tolerance:
            raise WrongAnswerError(
                f"layer {layer.name} differs from the source's stored answers by {error:.1e} in a batch of {size}; "
                f"at most {tolerance:.0e} is allowed"
            )
        return error
