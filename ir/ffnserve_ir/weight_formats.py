"""The ways of storing a matrix, and how exact a model must be when it is rounded to each."""

from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
Storage = Literal[Precision, "fp8", "mxfp4"]


class WeightFormat(NamedTuple):
    """A float format holds each weight itself. The others hold a code, for the weight (code - zero) * scale."""

    name: Storage
    bits: int
    dtype: np.dtype[Any]  # This is the type of the stored tensor. Codes fill its bytes from the low bits up.
    tolerance: float  # At this precision, rounding explains a row's relative error up to here. More is a fault.
    group: int = 0  # This many neighbours in a row share a scale. It is 0 for floats.
    zero: int | None = None  # If it is None, each group of codes has a zero of its own.
    is_prequantised: bool = (
        False  # The codes are a checkpoint's own. They are widened to floats, and no input is rounded.
    )
    exponent_bits: int = 0  # If it is not 0, a code is a small float with a sign, and not an integer.
    scale_type: np.dtype[Any] = np.dtype("float32")  # In uint8, a scale b stands for 2 ** (b - 127).

    @property
    def is_integer(self) -> bool:
        """Whether its products are made in integers."""
        return self.group > 0 and not self.is_prequantised

    @property
    def is_half(self) -> bool:
        return self.bits == 16


FORMATS: dict[str, WeightFormat] = {
    row.name: row
    for row in (
        WeightFormat("fp32", 32, np.dtype("float32"), tolerance=1e-5),
        WeightFormat("fp16", 16, np.dtype("float16"), tolerance=1e-2),
        WeightFormat("bf16", 16, np.dtype(ml_dtypes.bfloat16), tolerance=5e-2),
        WeightFormat("int8", 8, np.dtype("uint8"), tolerance=1e-1, group=32, zero=128),
        WeightFormat("int4", 4, np.dtype("uint8"), tolerance=4e-1, group=32),
    )
}
FP32 = FORMATS["fp32"]
# The formats of quantised checkpoints. A matrix's own tensors settle its group, its zeros and the type of its scales.
QUANTISED: dict[str, WeightFormat] = {
    row.name: row
    for row in (
        WeightFormat("fp8", 8, np.dtype("uint8"), FP32.tolerance, zero=0, is_prequantised=True, exponent_bits=4),
        WeightFormat("mxfp4", 4, np.dtype("uint8"), FP32.tolerance, zero=0, is_prequantised=True, exponent_bits=2),
        WeightFormat("int8", 8, np.dtype("uint8"), FP32.tolerance, zero=128, is_prequantised=True),
        WeightFormat("int4", 4, np.dtype("uint8"), FP32.tolerance, zero=8, is_prequantised=True),
    )
}
QUANTISED_GROUPS = (8, 16, 32, 64, 128, 256, 512)
SCALE_TYPES = (np.dtype("uint8"), FORMATS["bf16"].dtype, FORMATS["fp16"].dtype, FP32.dtype)
# TF32 is no way of storing weights, but a way in which CUDA may multiply fp32 ones.
TF32_TOLERANCE = 1e-2
