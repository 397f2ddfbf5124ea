"""A matrix as a model folder stores it: one row for each output, in any weight format."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .bit_packing import chunk_codes, pack_codes, unpack_codes
from .weight_formats import BLOCKS, FORMATS, FP32, KINDS, SCALE_TYPES, WeightFormat

Array = NDArray[Any]
# What a block of codes may have beside them. Each is [outputs, blocks], and `factors` has an axis of groups too.
BLOCK_TENSORS = ("scales", "zeros", "offsets", "factors")
_LEAST_GROUP = 16


class Matrix(Protocol):
    """Weights of which a few can be read back, in float32."""

    def row(self, index: int) -> Array: ...

    def column(self, index: int) -> Array: ...


@dataclass(frozen=True)
class StoredMatrix:
    format: WeightFormat
    inputs: int
    weight: Array  # Floats are [outputs, inputs]. Codes are [outputs, blocks, bytes], with the last block padded.
    blocks: Mapping[str, Array] = field(default_factory=dict)  # by the names in BLOCK_TENSORS
    order: Array | None = None  # [inputs], the input that each stored column multiplies

    @classmethod
    def named(cls, name: str, tensors: Mapping[str, Array], outputs: int, inputs: int) -> Self:
        """Raises ValueError unless the tensors `name.*` are a whole matrix of this shape."""
        blocks = {key: tensors[f"{name}.{key}"] for key in BLOCK_TENSORS if f"{name}.{key}" in tensors}
        kind = next((kind for kind in KINDS if f"{name}.{kind}" in tensors), None)
        weight = tensors.get(f"{name}.{kind or 'weight'}", np.empty(0))
        for floats in FORMATS.values():
            if weight.dtype == floats.dtype and not floats.is_quantised:
                return cls(floats, inputs, shaped(tensors, f"{name}.weight", outputs, inputs))
        try:
            if weight.dtype != np.uint8 or weight.ndim != 3 or len(weight) != outputs:
                raise ValueError("there are neither floats nor codes")
            if kind is None and "zeros" in blocks:  # Older exports name no kind, and have two zeros in each byte.
                pairs = np.stack([blocks["zeros"] & 15, blocks["zeros"] >> 4], -1)
                kind, blocks["zeros"] = "int4", pairs.reshape(outputs, -1)[:, : weight.shape[1]]
            return cls._checked(kind or "int8", inputs, weight, blocks, tensors.get(f"{name}.order"))
        except (ValueError, TypeError) as error:
            raise ValueError(f"it has no {outputs} by {inputs} matrix {name} in a known format: {error}") from None

    @classmethod
    def of_codes(
        cls, kind: str, codes: Array, scales: Array, *, block: int, order: Array | None = None, **more: Array | None
    ) -> "StoredMatrix":
        """A checkpoint's matrix, unchanged. `codes` has a byte for each weight, and `more` the other BLOCK_TENSORS."""
        bits, (outputs, inputs) = KINDS[kind].bits, codes.shape
        blocks = {"scales": scales} | {key: each for key, each in more.items() if each is not None}
        # Each of our blocks must lie within one of theirs. The best size takes the fewest bits for a row.
        fitting = [size for size in BLOCKS if size % chunk_codes(bits) == 0 and (block >= inputs or block % size == 0)]
        if not fitting:
            theirs = {key: each[:, np.arange(inputs) // block] for key, each in blocks.items()}
            values = _dequantised(_format_of(kind, 1, theirs), codes[..., None], theirs)
            return cls(FP32, inputs, values if order is None else values[:, np.argsort(order)])
        size = min(fitting, key=lambda size: -(-inputs // size) * (size * bits + 8 * scales.itemsize))
        size = block if "factors" in blocks else size
        packed = pack_codes(np.pad(codes, ((0, 0), (0, -inputs % size))).reshape(outputs, -1, size), bits)
        ours = {key: each[:, np.arange(0, inputs, size) // block] for key, each in blocks.items()}
        return cls._checked(kind, inputs, packed, ours, None if order is None else order.astype(np.int32))

    @classmethod
    def _checked(cls, kind: str, inputs: int, codes: Array, blocks: dict[str, Array], order: Array | None) -> Self:
        """The kernels check no bounds, so nothing else may pass."""
        block, spare_bits = divmod(codes.shape[2] * 8, KINDS[kind].bits)
        if spare_bits or block not in BLOCKS or block % chunk_codes(KINDS[kind].bits):
            raise ValueError("its codes are not in blocks of a known size")
        grid = (len(codes), -(-inputs // block))
        fit = [each.shape[:2] == grid and each.ndim == 2 + (key == "factors") for key, each in blocks.items()]
        if "scales" not in blocks or codes.shape[:2] != grid or not all(fit):
            raise ValueError("its codes and scales do not cover it")
        form = _format_of(kind, block, blocks)._replace(is_reordered=order is not None)
        if form.scale_type not in SCALE_TYPES or any(
            each.dtype not in _types(form)[key] for key, each in blocks.items()
        ):
            raise ValueError(f"it has {', '.join(f'{key} in {each.dtype}' for key, each in blocks.items())}")
        if "factors" in blocks and (form.group < _LEAST_GROUP or block % blocks["factors"].shape[2]):
            raise ValueError("its groups are not of a known size")
        if order is not None and not (order.dtype == np.int32 and np.array_equal(np.sort(order), np.arange(inputs))):
            raise ValueError("its order does not name each input once")
        return cls(form, inputs, codes, blocks, order)

    def __len__(self) -> int:
        return len(self.weight)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, weight=self.weight[rows], blocks={key: each[rows] for key, each in self.blocks.items()})

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.weight), self.inputs

    def tensors(self, name: str) -> dict[str, Array]:
        """What `named` reads."""
        stored = {self.format.name if self.blocks else "weight": self.weight, **self.blocks, "order": self.order}
        return {f"{name}.{key}": np.ascontiguousarray(each) for key, each in stored.items() if each is not None}

    def as_floats(self, floats: WeightFormat) -> "StoredMatrix":
        if self.format == floats:
            return self
        return StoredMatrix(floats, self.inputs, self.values().astype(floats.dtype, copy=False))

    def values(self) -> Array:
        """[outputs, inputs] in float32."""
        if not self.blocks:
            return self.weight.astype(np.float32)
        values = _dequantised(self.format, unpack_codes(self.weight, self.format.bits), self.blocks)[:, : self.inputs]
        return np.ascontiguousarray(values if self.order is None else values[:, np.argsort(self.order)])

    def row(self, index: int) -> Array:
        return self[index : index + 1].values().ravel()

    def column(self, index: int) -> Array:
        size = self.format.block or 1
        block, place = divmod(stored_column(self.order, index), size)
        blocks = {key: each[:, block : block + 1] for key, each in self.blocks.items()}
        return StoredMatrix(self.format, size, self.weight[:, block : block + 1], blocks).values()[:, place]


def stored_column(order: Array | None, index: int) -> int:
    return index if order is None else int(np.argmax(order == index))


def shaped(tensors: Mapping[str, Array], name: str, *shape: int) -> Array:
    if name not in tensors or tensors[name].shape != shape:
        raise ValueError(f"it has no tensor {name} of shape {list(shape)}")
    return tensors[name]


def _format_of(kind: str, block: int, blocks: Mapping[str, Array]) -> WeightFormat:
    factors = blocks.get("factors")
    return KINDS[kind]._replace(
        block=block,
        group=block if factors is None else block // max(1, factors.shape[2]),
        scale_type=blocks["scales"].dtype,
        offset="offsets" if "offsets" in blocks else "zeros" if "zeros" in blocks else None,
        factor_type=None if factors is None else factors.dtype,
    )


def _types(form: WeightFormat) -> dict[str, list[Any]]:
    """Those that each tensor of a block may have."""
    is_integer = form.name.startswith("int")
    factors = ["u1", "u2"] if form.offset == "offsets" else ["u1"] if form.name == "nvfp4" else ["i1"]
    return {
        "scales": [form.scale_type],
        "zeros": ["u1"] if is_integer and form.offset == "zeros" else [],
        "offsets": [form.scale_type] if is_integer else [],
        "factors": [] if form.name == "fp8" else factors,
    }


def group_scales(form: WeightFormat, blocks: Mapping[str, Array]) -> tuple[Array, Array | None]:
    """Each group's scale and any float offset, with its factors applied: [outputs, blocks, groups] in float32."""

    def scaled(key: str, factors: Array) -> Array:
        exact = blocks[key].view(ml_dtypes.float8_e8m0fnu) if form.scale_type == np.uint8 else blocks[key]
        return exact.astype(np.float32)[..., None] * factors.astype(np.float32)

    of_scale = of_offset = blocks.get("factors", np.ones(1, np.int8))
    if form.factor_type is not None and form.name == "nvfp4":
        of_scale = of_scale.view(ml_dtypes.float8_e4m3fn)
    elif form.factor_type is not None and form.offset == "offsets":
        of_offset, of_scale = np.divmod(of_scale, 16**form.factor_type.itemsize)
    return scaled("scales", of_scale), scaled("offsets", of_offset) if form.offset == "offsets" else None


def _dequantised(form: WeightFormat, codes: Array, blocks: Mapping[str, Array]) -> Array:
    """[outputs, blocks, block] -> [outputs, blocks * block]"""
    scales, offsets = group_scales(form, blocks)
    values: Array = form.table[codes].reshape(*codes.shape[:2], -1, form.group)
    if form.offset == "zeros":
        values -= blocks["zeros"].astype(np.float32)[..., None, None] - form.middle
    values *= scales[..., None]
    if offsets is not None:
        values += offsets[..., None]
    return values.reshape(len(values), -1)
