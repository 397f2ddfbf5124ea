"""Lays matrices out in the order in which the kernels read them, at the size at which they were stored.

A panel holds a few vectors' worth of outputs, and is read straight through. It is a run of slices. In a float format, a
slice has one word for each output, and a word holds one input's weight, or two in bf16. In a quantised format, a slice
has one block for each output: its scales and the like, and then its codes as rows of words.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from ffnserve_ir.bit_packing import planes_of
from ffnserve_ir.matrix import BLOCK_TENSORS, Array, StoredMatrix, stored_column
from ffnserve_ir.weight_formats import WeightFormat

PANEL_VECTORS = 4
LINE_BYTES = 64
# A panel is read in runs of this many inputs, so that a run stays in the cache for all of a block's tiles. Each run is
# summed apart, which also keeps long sums accurate.
RUN_INPUTS = 512


class Layout(NamedTuple):
    format: WeightFormat
    vectors: int
    lanes: int

    @classmethod
    def fitting(cls, weight_format: WeightFormat, outputs: int, lanes: int) -> Self:
        return cls(weight_format._replace(is_reordered=False), PANEL_VECTORS if outputs > 2 * lanes else 1, lanes)

    @property
    def width(self) -> int:
        """The outputs in a panel."""
        return self.vectors * self.lanes

    @property
    def is_integer(self) -> bool:
        """Whether its products are made in integers."""
        return self.format.is_quantised and self.format.name != "fp8"

    @property
    def word_bits(self) -> int:
        # A shift or a mask takes most formats out of a 32-bit word. fp16 has an instruction of its own, which fp8 uses.
        return 16 if self.format.name in ("fp16", "fp8") else 32

    @property
    def word_inputs(self) -> int:
        """The inputs in a word or, if codes have several planes, in a word of the first."""
        return self.word_bits // (planes_of(self.format.bits)[0].bits if self.is_integer else self.format.bits)

    @property
    def slice_inputs(self) -> int:
        return self.format.block or self.word_inputs

    @property
    def slice_words(self) -> int:
        """The words in a slice, for each output."""
        return self.slice_inputs * self.format.bits // self.word_bits

    @property
    def slice_type(self) -> np.dtype[Any]:
        form, fields = self.format, list[tuple[str, Any, tuple[int, ...]]]()
        if form.is_quantised:
            fields.append(("scales", form.scale_type, (self.width,)))
        if form.offset:
            fields.append((form.offset, "u1" if form.offset == "zeros" else form.scale_type, (self.width,)))
        if form.factor_type:
            fields.append(("factors", form.factor_type, (form.block // form.group, self.width)))
        return np.dtype([*fields, ("words", f"u{self.word_bits // 8}", (self.slice_words, self.width))])

    def offset(self, field: str) -> int:
        """Where this part of a slice starts, in bytes."""
        fields = self.slice_type.fields
        assert fields is not None
        return fields[field][1]


class PackedMatrix(NamedTuple):
    """`panels` is [panels, slices]. Outputs past the matrix's own have weights of zero."""

    layout: Layout
    panels: Array
    outputs: int
    inputs: int
    order: Array | None

    def fill(self, matrix: StoredMatrix) -> None:
        width = self.layout.width
        for column, panel in enumerate(self.panels):
            _fill(panel, matrix[column * width : (column + 1) * width], self.layout)
        if self.order is not None:
            self.order[:] = matrix.order

    def row(self, index: int) -> Array:
        panel, lane = divmod(index, self.layout.width)
        row = self._unpacked(self.panels[panel : panel + 1], slice(lane, lane + 1)).row(0)[: self.inputs]
        return row if self.order is None else row[np.argsort(self.order)]

    def column(self, index: int) -> Array:
        number, place = divmod(stored_column(self.order, index), self.layout.slice_inputs)
        return self._unpacked(self.panels[:, number : number + 1], slice(None)).column(place)[: self.outputs]

    def _unpacked(self, slices: Array, lanes: slice) -> StoredMatrix:
        def by_output(field: str) -> Array:
            moved = np.moveaxis(slices[field][..., lanes], -1, 1)
            return np.ascontiguousarray(moved).reshape(-1, *moved.shape[2:])

        weight_format, inputs = self.layout.format, slices.shape[1] * self.layout.slice_inputs
        weight = by_output("words").view(weight_format.dtype)
        blocks = {key: by_output(key) for key in BLOCK_TENSORS if key in (slices.dtype.names or ())}
        return StoredMatrix(weight_format, inputs, weight if blocks else weight.reshape(-1, inputs), blocks)


def _fill(panel: Array, rows: StoredMatrix, layout: Layout) -> None:
    weight = rows.weight
    if not rows.blocks and rows.inputs % layout.slice_inputs:
        weight = np.concatenate([weight, np.zeros((len(rows), 1), weight.dtype)], axis=1)
    words = weight.view(panel["words"].dtype).reshape(len(rows), len(panel), -1)
    for field, values in {"words": words, **rows.blocks}.items():
        panel[field][..., : len(rows)] = np.moveaxis(values, 0, -1)
