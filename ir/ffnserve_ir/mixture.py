"""What the manifest says of a mixture of experts."""

from collections.abc import Mapping
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from .folder.files import File
from .formula import Exact
from .matrix import Array
from .weight_formats import WeightFormat

# A neuron's index travels as a float32, which counts exactly up to here.
_MAX_NEURONS = 1 << 24


class Routing(Exact):
    """These are the fields of ffnserve_models.Routing, which explains them."""

    scoring: Literal["softmax", "sigmoid", "sparse_mixer"]
    renormalise: bool
    choice_bias: bool
    groups: PositiveInt
    top_groups: PositiveInt
    group_best: PositiveInt
    scale: float
    jitter: NonNegativeFloat
    weigh_inputs: bool


class Mixture(Exact):
    experts: list[File] = Field(min_length=1)  # Each routed expert's tensors are in a file of their own.
    shared: File | None
    top_k: PositiveInt
    d_ff: PositiveInt
    d_shared: NonNegativeInt
    routing: Routing
    quantised: bool = False  # The routed experts have a checkpoint's own codes, all in the same form.

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        rule = self.routing
        size, left_over = divmod(len(self.experts), rule.groups)
        if left_over or rule.top_groups > rule.groups or self.top_k > rule.top_groups * size:
            raise ValueError("its groups of experts do not leave a token top_k to choose")
        if rule.top_groups < rule.groups and rule.group_best > size:
            raise ValueError("its groups have fewer members than group_best")
        if bool(self.shared) != bool(self.d_shared):
            raise ValueError("shared experts need both a file and a width")
        if self.d_hidden > _MAX_NEURONS:
            raise ValueError(f"it has {self.d_hidden} neurons, and at most {_MAX_NEURONS} are allowed")
        return self

    @property
    def d_hidden(self) -> int:
        """The neurons of all experts. The shared ones come last."""
        return len(self.experts) * self.d_ff + self.d_shared

    @property
    def choice_width(self) -> int:
        """Between graphs, a row is followed by its experts, their weights and the shared experts' weight."""
        return 2 * self.top_k + 1

    @property
    def hidden_width(self) -> int:
        """Between graphs, a hidden row has the chosen experts' neurons, the shared ones, and then the choice."""
        return self.top_k * self.d_ff + self.d_shared + self.choice_width

    def files(self) -> list[str]:
        """They are in the order of the neurons."""
        return [*self.experts, self.shared] if self.shared else self.experts

    def locate(self, neuron: int) -> tuple[int, int]:
        """The expert that has this neuron, and its place there. The shared experts count as one more expert."""
        expert = min(neuron // self.d_ff, len(self.experts))
        return expert, neuron - expert * self.d_ff


def in_storage(tensors: Mapping[str, Array], storage: WeightFormat) -> dict[str, Array]:
    """An expert's tensors, with its matrices in the layer's one format.

    Export writes each expert before it has seen the next, so an early one may be narrower than the layer needs.
    """
    converted = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.dtype != storage.dtype:
            converted[name] = tensor.astype(np.float32).astype(storage.dtype)
            if storage.is_integer or not np.array_equal(converted[name].astype(np.float32), tensor.astype(np.float32)):
                raise ValueError(f"an expert's {name} does not fit its storage, {storage.name}")
    return converted
