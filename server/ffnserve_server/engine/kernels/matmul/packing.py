"""Lays matrices out in the order in which the kernels read them, at the size at which they were stored.

A panel holds a few vectors' worth of outputs, and is read straight through. It is a run of slices. In a float format, a
slice has one word for each output, and a word holds one input's weight, or two in bf16. In any other format, a slice
has one group for each output: the codes as rows of words, then the scales, then any zeros.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ffnserve_ir.matrix import Array, StoredMatrix
from ffnserve_ir.weight_formats import WeightFormat

PANEL_VECTORS = 4


class Layout(NamedTuple):
    format: WeightFormat
    vectors: int
    lanes: int

    @classmethod
    def fitting(cls, weight_format: WeightFormat, outputs: int, lanes: int) -> Self:
        return cls(weight_format, PANEL_VECTORS if outputs > 2 * lanes else 1, lanes)

    @property
    def width(self) -> int:
        """The outputs in a panel."""
        return self.vectors * self.lanes

    @property
    def word_bits(self) -> int:
        # A shift or a mask takes most formats out of a 32-bit word. fp16 has an instruction of its own, which the
        # smaller floats use too.
        return 16 if self.format.name == "fp16" or self.format.exponent_bits else 32

    @property
    def word_inputs(self) -> int:
        return self.word_bits // self.format.bits

    @property
    def slice_inputs(self) -> int:
        return self.format.group or self.word_inputs

    @property
    def slice_words(self) -> int:
        """The words in a slice, for each output."""
        return self.slice_inputs // self.word_inputs

    @property
    def slice_type(self) -> np.dtype[Any]:
        fields: list[tuple[str, Any, tuple[int, ...]]] = [
            ("words", f"u{self.word_bits // 8}", (self.slice_words, self.width))
        ]
        if self.format.group:
            fields.append(("scales", self.format.scale_type, (self.width,)))
            if self.format.zero is None:
                fields.append(("zeros", "u1", (self.width,)))
        return np.dtype(fields)

    def offset(self, field: str) -> int:
        """Where this part of a slice starts, in bytes."""
        fields = self.slice_type.fields
        assert fields is not None
        return fields[field][1]


class PackedMatrix:
    """`panels` is [panels, slices]. Outputs and inputs past the matrix's own have weights of zero."""

    def __init__(self, layout: Layout, panels: Array, outputs: int, inputs: int) -> None:
        self.layout, self.panels, self.outputs, self.inputs = layout, panels, outputs, inputs

    def fill(self, matrix: StoredMatrix) -> None:
        width = self.layout.width
        for column, panel in enumerate(self.panels):
            _fill(panel, matrix, slice(column * width, (column + 1) * width), self.layout)

    def row(self, index: int) -> Array:
        panel, lane = divmod(index, self.layout.width)
        return self._unpacked(self.panels[panel : panel + 1], slice(lane, lane + 1)).row(0)[: self.inputs]

    def column(self, index: int) -> Array:
        number, place = divmod(index, self.layout.slice_inputs)
        return self._unpacked(self.panels[:, number : number + 1], slice(None)).column(place)[: self.outputs]

    def _unpacked(self, slices: Array, lanes: slice) -> StoredMatrix:
        def by_output(field: str) -> Array:
            moved = np.moveaxis(slices[field][..., lanes], -1, 1)
            return np.ascontiguousarray(moved).reshape(-1, *moved.shape[2:])

        weight_format, inputs = self.layout.format, slices.shape[1] * self.layout.slice_inputs
        weight = by_output("words").view(weight_format.dtype)
        if not weight_format.group:
            return StoredMatrix(weight_format, inputs, weight.reshape(-1, inputs))
        zeros = by_output("zeros") if weight_format.zero is None else None
        return StoredMatrix(weight_format, inputs, weight, by_output("scales"), zeros)


def _fill(panel: Array, matrix: StoredMatrix, rows: slice, layout: Layout) -> None:
    weight = matrix.weight[rows]
    count = len(weight)
    if not matrix.format.group and matrix.inputs % layout.slice_inputs:
        weight = np.concatenate([weight, np.zeros((count, 1), weight.dtype)], axis=1)
    words = weight.view(panel["words"].dtype).reshape(count, len(panel), -1)
    panel["words"][..., :count] = words.transpose(1, 2, 0)
    for field, values in (("scales", matrix.scales), ("zeros", matrix.zeros)):
        if values is not None:
            panel[field][:, :count] = values[rows].T
