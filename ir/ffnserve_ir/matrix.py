"""A matrix as a model folder stores it: one row for each output, in any weight format."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .weight_formats import FORMATS, FP32, QUANTISED, QUANTISED_GROUPS, SCALE_TYPES, WeightFormat

Array = NDArray[Any]
# The small floats, by the bits of their exponents.
_SMALL_FLOATS = {4: ml_dtypes.float8_e4m3fn, 2: ml_dtypes.float4_e2m1fn}


class Matrix(Protocol):
    """Weights of which a few can be read back, in float32."""

    def row(self, index: int) -> Array: ...

    def column(self, index: int) -> Array: ...


@dataclass(frozen=True)
class StoredMatrix:
    format: WeightFormat
    inputs: int
    weight: Array  # Floats are [outputs, inputs]. Codes are [outputs, groups, bytes], with the last group padded.
    scales: Array | None = None  # [outputs, groups]
    zeros: Array | None = None  # [outputs, groups], a byte each

    @classmethod
    def named(cls, name: str, tensors: Mapping[str, Array], outputs: int, inputs: int) -> Self:
        """Raises ValueError unless the tensors `name.*` are a whole matrix of this shape."""
        for row in QUANTISED.values():
            if f"{name}.{row.name}" in tensors:
                return cls._quantised(name, row, tensors, outputs, inputs)
        weight = tensors.get(f"{name}.weight")
        for candidate in FORMATS.values():
            if weight is None or weight.dtype != candidate.dtype:
                continue
            if not candidate.is_integer:
                return cls(candidate, inputs, shaped(tensors, f"{name}.weight", outputs, inputs))
            groups = -(-inputs // candidate.group)
            if weight.shape == (outputs, groups, candidate.group * candidate.bits // 8):
                scales, zeros = shaped(tensors, f"{name}.scales", outputs, groups).astype(np.float32), None
                if candidate.zero is None:
                    packed = shaped(tensors, f"{name}.zeros", outputs, -(-groups * candidate.bits // 8))
                    zeros = unpack_codes(packed.astype(np.uint8), candidate.bits)[:, :groups]
                return cls(candidate, inputs, weight, scales, zeros)
        raise ValueError(f"it has no {outputs} by {inputs} matrix {name} in a known weight format")

    @classmethod
    def _quantised(cls, name: str, row: WeightFormat, tensors: Mapping[str, Array], outputs: int, inputs: int) -> Self:
        codes = tensors[f"{name}.{row.name}"]
        group = codes.shape[-1] * 8 // row.bits if codes.ndim else 0
        if group not in QUANTISED_GROUPS or codes.dtype != row.dtype:
            raise ValueError(f"the codes of its {name} are not in groups of a known size")
        grid = (outputs, -(-inputs // group))
        scales, zeros = shaped(tensors, f"{name}.scales", *grid), None
        if scales.dtype not in SCALE_TYPES:
            raise ValueError(f"the scales of its {name} are {scales.dtype}")
        if f"{name}.zeros" in tensors and not row.exponent_bits:
            row, zeros = row._replace(zero=None), shaped(tensors, f"{name}.zeros", *grid).astype(np.uint8)
        codes = shaped(tensors, f"{name}.{row.name}", *grid, codes.shape[-1])
        return cls(row._replace(group=group, scale_type=scales.dtype), inputs, codes, scales, zeros)

    @classmethod
    def of_codes(cls, kind: str, codes: Array, scales: Array, zeros: Array | None, group: int) -> "StoredMatrix":
        """A checkpoint's matrix, unchanged. `codes` has a byte for each weight, and `group` of them share a scale."""
        row, (outputs, inputs) = QUANTISED[kind], codes.shape
        # Each of our groups must lie within one of theirs. The best size takes the fewest bits for a row.
        fitting = [size for size in QUANTISED_GROUPS if group >= inputs or group % size == 0]
        size = min(
            fitting, key=lambda size: -(-inputs // size) * (size * row.bits + 8 * scales.itemsize), default=group
        )
        theirs = np.arange(0, inputs, size) // group
        packed = pack_codes(np.pad(codes, ((0, 0), (0, -inputs % size))).reshape(outputs, -1, size), row.bits)
        row = row._replace(group=size, scale_type=scales.dtype, zero=row.zero if zeros is None else None)
        matrix = cls(row, inputs, packed, scales[:, theirs], None if zeros is None else zeros[:, theirs])
        return matrix if fitting else matrix.as_floats(FP32)

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: slice) -> Self:
        scales, zeros = (None if each is None else each[rows] for each in (self.scales, self.zeros))
        return replace(self, weight=self.weight[rows], scales=scales, zeros=zeros)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.inputs

    def tensors(self, name: str) -> dict[str, Array]:
        """What `named` reads."""
        stored = {"weight": self.weight, "scales": self.scales, "zeros": self.zeros}
        if self.format.is_prequantised:
            stored[self.format.name], stored["shape"] = stored.pop("weight"), np.array(self.shape)
        elif self.zeros is not None:
            stored["zeros"] = pack_codes(self.zeros, self.format.bits)
        return {f"{name}.{key}": np.ascontiguousarray(each) for key, each in stored.items() if each is not None}

    def as_floats(self, floats: WeightFormat) -> "StoredMatrix":
        if self.format == floats:
            return self
        return StoredMatrix(floats, self.inputs, self.values().astype(floats.dtype, copy=False))

    def values(self, rows: slice = slice(None), groups: slice = slice(None)) -> Array:
        """The weights of these rows in float32. `groups` counts single inputs in a float format."""
        weight = self.weight[rows, groups]
        if self.scales is None:
            return weight.astype(np.float32)
        zeros = self.format.zero if self.zeros is None else self.zeros[rows, groups, None]
        codes, scales = (
            unpack_codes(weight, self.format.bits)[..., : self.format.group],
            self.scales[rows, groups, None],
        )
        if self.format.exponent_bits:
            codes = codes.view(_SMALL_FLOATS[self.format.exponent_bits])
        if scales.dtype == np.uint8:
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        values: Array = (codes.astype(np.float32) - np.asarray(zeros, np.float32)) * scales.astype(np.float32)
        return values.reshape(len(values), -1)[:, : self.inputs].copy()

    def row(self, index: int) -> Array:
        return self.values(rows=slice(index, index + 1)).ravel()

    def column(self, index: int) -> Array:
        group, place = divmod(index, self.format.group or 1)
        return self.values(groups=slice(group, group + 1))[:, place]


def shaped(tensors: Mapping[str, Array], name: str, *shape: int) -> Array:
    if name not in tensors or tensors[name].shape != shape:
        raise ValueError(f"it has no tensor {name} of shape {list(shape)}")
    return tensors[name]


def pack_codes(codes: Array, bits: int) -> Array:
    """[..., codes] -> [..., bytes], with each byte filled from its low bits up."""
    if bits == 8:
        return codes
    pairs = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, codes.shape[-1] % 2)])
    packed: Array = pairs[..., ::2] | pairs[..., 1::2] << 4
    return packed


def unpack_codes(packed: Array, bits: int) -> Array:
    """[..., bytes] -> [..., codes]"""
    return packed if bits == 8 else np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], -1)
