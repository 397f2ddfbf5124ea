"""Collects one layer's graph, tensors and opaque models, as a front end finds them."""

import hashlib
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
from torch import Tensor, nn

from ffnserve_ir.folder.manifest import settings_of
from ffnserve_ir.graph import Graph, GraphBuilder
from ffnserve_ir.matrix import Array, StoredMatrix
from ffnserve_ir.operations import Constant, Linear, Spatial
from ffnserve_ir.rewrites import Part
from ffnserve_ir.weight_formats import FP32, Precision, Storage, WeightFormat
from ffnserve_models.blocks.matrices import as_array

from ..rounding.codes import lossless, stored


@dataclass(frozen=True)
class Options:
    precision: WeightFormat = FP32
    lifts: bool = True  # Without this, whatever is traced stays opaque.
    identifies: bool = True  # A checkpoint or a file needs no digest of its layers, since it has its own.


class Converter(GraphBuilder):
    def __init__(self, d_in: int, options: Options) -> None:
        super().__init__(d_in)
        self.options = options
        self.tensors: dict[str, Array] = {}
        self.adapter_tensors: dict[str, Array] = {}  # These go in a second file, and replace any of the same name.
        self.models: list[bytes] = []
        self.experts: Iterable[dict[str, Array]] = ()  # Each is read as it is written.
        self.formats: list[WeightFormat] = []  # These are the matrices' or, in a mixture, the one of its experts.
        self.traced: set[str] = set()  # These nodes depend on PyTorch's exporter, so they count in no fingerprint.
        self._digest = hashlib.sha256()

    def note(self, *facts: Tensor | Array | str) -> None:
        """Adds the source's own weights and operations to what identifies it."""
        for fact in facts if self.options.identifies else ():
            array = np.frombuffer(fact.encode(), np.uint8) if isinstance(fact, str) else fact
            array = np.ascontiguousarray(as_array(array) if isinstance(array, Tensor) else array)
            self._digest.update(f"{array.dtype}{array.shape}".encode())
            self._digest.update(array.reshape(-1).view(np.uint8).data)

    def identity(self) -> str:
        self.note(json.dumps([settings_of(node.op) for node in self.nodes.values() if node.name not in self.traced]))
        return self._digest.hexdigest()

    def precision(self, rounds: bool = True) -> Precision:
        return cast(Precision, self.options.precision.name) if rounds else "fp32"

    def matrix(self, weight: Tensor, rounds: bool = True, samples: Tensor | None = None) -> StoredMatrix:
        """Unless it is rounded, it takes the narrowest format that loses nothing."""
        precision = self.options.precision
        return stored(weight, precision if rounds and precision is not FP32 else lossless(weight)[0], samples)

    def store(self, name: str, weight: StoredMatrix | Tensor | None, bias: Tensor | None = None) -> None:
        if isinstance(weight, StoredMatrix):
            self.tensors |= weight.tensors(name)
            self.formats.append(weight.format)
        elif weight is not None:
            self.tensors[f"{name}.weight"] = as_array(weight.contiguous())
        if bias is not None:
            self.tensors[f"{name}.bias"] = as_array(bias.contiguous())

    def linear(self, name: str, x: str, matrix: StoredMatrix, bias: Tensor | None, rounds: bool = True) -> str:
        self.store(name, matrix, bias)
        return self.add(Linear(name, len(matrix), self.precision(rounds)), x)

    def spatial(self, name: str, x: str, weight: Tensor, bias: Tensor | None) -> str:
        """An integer precision leaves this small matrix as it is."""
        rounds = self.options.precision.is_half
        self.store(name, self.matrix(weight, rounds), bias)
        return self.add(Spatial(name, len(weight), self.precision(rounds)), x)

    def vector(self, name: str, values: Tensor) -> str:
        self.tensors[name] = as_array(values.contiguous())
        return self.add(Constant(tensor=name, width=len(values)))

    def storage(self) -> Storage:
        """Once the experts have been written."""
        precision, widest = self.options.precision, max(self.formats, key=lambda row: row.bits, default=FP32)
        codes = [row for row in self.formats if row.is_quantised]
        return (widest if precision is FP32 else max(codes, key=lambda row: row.bits, default=precision)).name

    def has_rounded(self) -> bool:
        """Whether a lower precision has changed anything: a matrix, or what codes are multiplied by."""
        return any(row == self.options.precision or row.is_quantised for row in self.formats)


@dataclass
class Judge:
    """The source itself, unaltered, which says what each part must compute."""

    parts: dict[Part, nn.Module]
    name: str = "PyTorch"
    # For a layer that jumps: [tokens, d_in] -> [tokens], how near each row is to a tie in either part.
    margin: Callable[[Tensor], Tensor] | None = None
    experts: Callable[[Tensor], set[int]] | None = None  # For a mixture, those that some rows choose in either part


@dataclass
class ConvertedLayer:
    graph: Graph
    converter: Converter
    judge: Judge
    lengths: tuple[int, int] | None = None  # The shortest and the longest sequence, if and only if tokens may mix
