"""A matrix as a model folder stores it: one row for each output, in any weight format."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from .weight_formats import FORMATS, FP32, WeightFormat

Array = NDArray[Any]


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

    @property
    def outputs(self) -> int:
        return len(self.weight)

    def widened(self) -> "StoredMatrix":
        return StoredMatrix(FP32, self.inputs, self.values())

    def values(self, rows: slice = slice(None), groups: slice = slice(None)) -> Array:
        """The weights of these rows in float32. `groups` counts single inputs in a float format."""
        weight = self.weight[rows, groups]
        if self.scales is None:
            return weight.astype(np.float32)
        zeros = self.format.zero if self.zeros is None else self.zeros[rows, groups, None]
        codes = unpack_codes(weight, self.format.bits).astype(np.float32)
        values: Array = (codes - np.asarray(zeros)) * self.scales[rows, groups, None]
        return values.reshape(len(values), -1)[:, : self.inputs].astype(np.float32)

    def row(self, index: int) -> Array:
        return self.values(rows=slice(index, index + 1)).ravel()

    def column(self, index: int) -> Array:
        group, place = divmod(index, self.format.group or 1)
        return self.values(groups=slice(group, group + 1))[:, place]


def shaped(tensors: Mapping[str, Array], name: str, *shape: int) -> Array:
    if name not in tensors or tensors[name].shape != shape:
        raise ValueError(f"it has no tensor {name} of shape {list(shape)}")
    return tensors[name]


def unpack_codes(packed: Array, bits: int) -> Array:
    """[..., bytes] -> [..., codes]"""
    codes: Array = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return codes.reshape(*packed.shape[:-1], -1)
