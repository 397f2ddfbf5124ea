"""A matrix is spread over tensors whose names differ only at the end, such as `weight` and `weight_scale`."""

import warnings
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

# These give a matrix's tensors by the ends of their names.
Parts = Mapping[str, Tensor]
# These say how a runtime would round a layer's input or output. We round neither.
ACTIVATION_TENSORS = ("activation_scale", "input_scale", "input_zero_point", "output_scale", "output_zero_point")

SUPPORTED = "supported are fp8, mxfp4, and compressed-tensors' fp8, int8 and int4; or export the unquantised model"


class Scheme(NamedTuple):
    endings: tuple[str, ...]  # A matrix with a tensor of the first is quantised. It may have the others.
    read: Callable[[Parts], StoredMatrix]  # It raises ValueError or KeyError if the tensors do not make a matrix.


def warn_of_activations(label: str) -> None:
    warnings.warn(
        f"{label} asks for its activations to be rounded too; ffnserve keeps them in fp32, "
        "so its answers are those of the checkpoint's weights once widened",
        stacklevel=1,
    )
