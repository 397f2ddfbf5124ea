"""What a row of the family table can say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Setting(NamedTuple):
    """A key of config.json (None if the family has no such key), and the value that holds without it."""

    key: str | None
    default: str | float | bool | None


class Stack(NamedTuple):
    path: str  # of one layer, below any task head's prefix; {} is its number
    name: str = ""  # before the number in our layer names
    config: str | None = None  # the part of config.json that describes it, where there is one


class Projections(NamedTuple):
    """Module names within a layer. If `up` and `gate` are the same, its first half is the gate."""

    up: str
    down: str
    gate: str | None = None


@dataclass(frozen=True)
class Mixture:
    """A layer's mixture of experts. Names other than the routers' start inside the mixture's own module."""

    routers: tuple[str, ...]  # These are alternatives, as saved and as in memory. Each starts with that module's name.
    experts: tuple[
        Projections, ...
    ]  # These are alternatives too. {} is an expert's number; without it they are stacked.
    top_k: Setting
    routing: Mapping[str, object] = field(default_factory=dict)  # Each field of Routing is a constant or a Setting.
    method: Setting = Setting(None, None)  # noqa: RUF009
    methods: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # Each method adds these to `routing`.
    choice_bias: str | None = None
    shared: str | None = None
    shared_gate: str | None = None
    transposed: bool = False  # The routed experts' matrices are [in, out].
    interleaved: bool = False  # Where the gate and up are one matrix, their rows take turns.
    clamp: tuple[Setting, Setting] | None = None
    returns_pair: bool = False  # In transformers, the module returns the router's scores beside its output.


@dataclass(frozen=True)
class Family:
    stacks: tuple[Stack, ...]
    projections: tuple[Projections, ...]  # alternatives; a checkpoint holds one of them
    activation: Setting
    eps: Setting
    input_norm: str | None = None
    output_norm: str | None = None
    final_norm: str | None = None  # before the output, beside the layers
    norm: str = "layer"
    placement: str = "pre"
    transposed: bool = False  # matrices are [in, out]
    affine: bool = True  # norms have weights
    norm_offset: float = 0.0  # added to the stored norm weights
    layer_scale: str | None = None
    residual_scale: Setting | None = None  # The MLP's output is multiplied by this number.
    mixture: Mixture | None = None  # A layer that has one of its routers is a mixture, and any other is dense.
    activation_aliases: Mapping[str, str] = field(default_factory=dict)
    # Fields that change when a config key has a given value.
    variants: Mapping[tuple[str, object], Mapping[str, object]] = field(default_factory=dict)
