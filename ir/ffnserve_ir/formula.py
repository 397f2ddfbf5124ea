"""What one of our own layers computes, so that the CPU kernels need no graph.

Whether it has biases, a layer scale, an output scale, thresholds, a centre or a skip projection follows from its
tensors.
"""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator


class Exact(BaseModel):
    """A setting that a reader does not know would change the answer, so it is refused."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class Norm(Exact):
    kind: Literal["layer", "rms"]
    eps: NonNegativeFloat


class Coder(Exact):
    """The settings of a sparse autoencoder or transcoder."""

    normalisation: Literal["none", "constant_norm_rescale", "layer_norm"]
    undo: bool  # The output is given the input's size and mean again.
    keep: NonNegativeInt  # Only this many features of each group stay. If it is 0, they all do.
    groups: PositiveInt


class Clamp(Exact):
    """A hidden neuron is (up + 1) * gate * sigmoid(alpha * gate), with gate at most `limit` and up within it."""

    alpha: float
    limit: NonNegativeFloat


class Formula(Exact):
    activation: Literal["relu", "relu2", "gelu", "gelu_tanh", "quick_gelu", "silu"]
    gated: bool
    input_norm: Norm | None = None
    output_norm: Norm | None = None
    residual: bool = False
    norm_after_residual: bool = False
    coder: Coder | None = None
    clamp: Clamp | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.clamp and not (self.gated and self.activation == "silu"):
            raise ValueError("a clamp needs a gated silu")
        return self

    @property
    def up_matrices(self) -> tuple[str, ...]:
        return ("gate_proj", "up_proj") if self.gated else ("up_proj",)
