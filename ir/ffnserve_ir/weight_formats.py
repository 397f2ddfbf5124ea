"""The ways of storing a matrix, and how exact a model must be at each precision."""

from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
Kind = Literal["int2", "int3", "int4", "int5", "int6", "int7", "int8", "iq4", "mxfp4", "nvfp4", "fp8"]
Storage = Literal[Precision, Kind]

# At each precision, rounding explains a row's relative error up to here. More is a fault.
TOLERANCES: dict[str, float] = {"fp32": 1e-5, "fp16": 1e-2, "bf16": 5e-2, "int8": 1e-1, "int4": 4e-1}
# TF32 is no way of storing weights, but a way in which CUDA may multiply fp32 ones.
TF32_TOLERANCE = 1e-2

_E2M1 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn)
_NOT_INTEGERS: dict[str, Any] = {
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
    "mxfp4": _E2M1,
    "nvfp4": _E2M1,
    "fp8": np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn),
}


class WeightFormat(NamedTuple):
    """A float format holds each weight itself. A quantised one holds a code, for `table[code] * scale + offset`.

    A block of neighbours in a row has a scale, and perhaps an offset. If the block has several groups, each group has
    a small factor for them.
    """

    name: Storage
    bits: int
    dtype: np.dtype[Any] = np.dtype("uint8")  # of the stored weights, or of the bytes that codes fill
    block: int = 0
    group: int = 0
    scale_type: np.dtype[Any] = np.dtype("float32")  # In uint8, a scale b stands for 2 ** (b - 127).
    # With "zeros", the offset is whatever makes one code of the block stand for 0. "offsets" are floats, as scales are.
    offset: Literal["zeros", "offsets"] | None = None
    # With offsets, a factor's low half is for the scale, and its high half for the offset. nvfp4's factors are fp8.
    factor_type: np.dtype[Any] | None = None
    is_reordered: bool = False  # Its columns are stored in another order than the inputs'.

    @property
    def is_quantised(self) -> bool:
        return self.block > 0

    @property
    def is_half(self) -> bool:
        return self.bits == 16

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def table(self) -> np.ndarray[Any, np.dtype[np.float32]]:
        """What each code stands for. Integers count from the middle code or, if there are offsets, from the first."""
        integers = np.arange(1 << self.bits) - (0 if self.offset == "offsets" else self.middle)
        return np.array(_NOT_INTEGERS.get(self.name, integers)).astype(np.float32)


# A matrix's own tensors settle the rest of its format.
KINDS = {name: WeightFormat(name, int(name[-1])) for name in get_args(Kind)}
BLOCKS = (8, 16, 32, 64, 128, 256, 512)

# What each precision rounds a matrix to.
FORMATS: dict[str, WeightFormat] = {
    "fp32": WeightFormat("fp32", 32, np.dtype("float32")),
    "fp16": WeightFormat("fp16", 16, np.dtype("float16")),
    "bf16": WeightFormat("bf16", 16, np.dtype(ml_dtypes.bfloat16)),
    "int8": WeightFormat("int8", 8, block=32, group=32),
    "int4": WeightFormat("int4", 4, block=32, group=32, offset="zeros"),
}
FP32 = FORMATS["fp32"]
SCALE_TYPES = (np.dtype("uint8"), FORMATS["bf16"].dtype, FORMATS["fp16"].dtype, FP32.dtype)
