"""What one of our own layers computes, so that the CPU kernels need no graph.

Whether it has biases, a layer scale, thresholds, a centre or a skip projection follows from its tensors.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt


class _Exact(BaseModel):
    """A setting that a reader does not know would change the answer, so it is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Norm(_Exact):
    kind: Literal["layer", "rms"]
    eps: NonNegativeFloat


class Coder(_Exact):
    """The settings of a sparse autoencoder or transcoder."""

    normalisation: Literal["none", "constant_norm_rescale", "layer_norm"]
    undo: bool  # The output is given the input's size and mean again.
    keep: NonNegativeInt  # Only this many features of each group stay. If it is 0, they all do.
    groups: PositiveInt


class Formula(_Exact):
    activation: Literal["relu", "gelu", "gelu_tanh", "quick_gelu", "silu"]
    gated: bool
    input_norm: Norm | None = None
    output_norm: Norm | None = None
    residual: bool = False
    norm_after_residual: bool = False
    coder: Coder | None = None
