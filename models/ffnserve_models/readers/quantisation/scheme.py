"""A matrix is spread over tensors whose names differ only at the end, such as `weight` and `weight_scale`."""

import warnings
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

from ..sources.files import CheckpointError

# A matrix's tensors, by the ends of their names. `_scale` follows `weight`, and `.scales` takes its place.
Parts = Mapping[str, Tensor]
# These say how a runtime would round a layer's input or output. We round neither.
ACTIVATION_TENSORS = (
    *("activation_scale", "input_scale", "input_global_scale", "input_zero_point"),
    *("output_scale", "output_zero_point"),
)


class Scheme(NamedTuple):
    marks: tuple[str, ...]  # A matrix with a tensor of one of these endings is quantised.
    others: tuple[str, ...]  # It may have these too.
    read: Callable[[Parts], StoredMatrix]  # It raises ValueError or KeyError if the tensors do not make a matrix.
    outputs_first: bool = False  # Whether `read` gives [outputs, inputs] even where the unquantised layout is otherwise

    def names(self, stem: str, tensors: Container[str]) -> dict[str, str]:
        """The name for each ending, or nothing for a matrix that was left as it was."""
        module = stem.removesuffix(".weight")
        names = {end: (module if end.startswith(".") else stem) + end for end in self.marks + self.others}
        return names if any(names[mark] in tensors for mark in self.marks) else {}


def refusal(label: str, scheme: str) -> CheckpointError:
    return CheckpointError(
        f"{label} is quantised with {scheme}; supported are GPTQ, AWQ's GEMM, fp8, mxfp4, ModelOpt's FP8 and NVFP4, "
        "and compressed-tensors' fp8, int8, int4 and NVFP4; or export the unquantised model"
    )


def warn_of_activations(label: str) -> None:
    warnings.warn(
        f"{label} asks for its activations to be rounded too; ffnserve keeps them in fp32, "
        "so its answers are those of the checkpoint's weights once widened",
        stacklevel=1,
    )
