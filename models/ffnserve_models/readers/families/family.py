"""What a row of the family table can say."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

Config = Mapping[str, Any]


class Setting(NamedTuple):
    """A key of config.json (None if the family has no such key), and what holds without it."""

    key: str | None
    default: "Derived | str | float | None"


Derived = Setting | Callable[[Config], Any]


def setting(config: Config, value: Any) -> Any:
    """A row's value is a constant, a Setting, or a function of the config."""
    if isinstance(value, Setting):
        return config[value.key] if value.key and value.key in config else setting(config, value.default)
    return value(config) if callable(value) else value


class Stack(NamedTuple):
    path: str  # of one layer, below any task head's prefix; {} is its number
    name: str = ""  # before the number in our layer names
    configs: tuple[str, ...] = ()  # The first of these parts of config.json that exists describes it.
    depth: Setting = Setting("num_hidden_layers", None)

    def described_in(self, config: Config) -> Config:
        return next((config[key] for key in self.configs if config.get(key) is not None), config)


class Projections(NamedTuple):
    """Module names within a layer. If `up` and `gate` are the same, its first half is the gate."""

    up: str
    down: str
    gate: str | None = None


@dataclass(frozen=True)
class Mixture:
    """A layer's mixture of experts. Names other than the routers' start inside the mixture's module, if it has one."""

    routers: tuple[str, ...]  # These are alternatives, as saved and as in memory. Each starts with that module's name.
    experts: tuple[Projections, ...]  # These are alternatives too. {} is an expert's number, unless they are stacked.
    top_k: Setting
    routing: Mapping[str, object] = field(default_factory=dict)  # Each field of Routing is a constant or a Setting.
    method: Setting = Setting(None, None)  # noqa: RUF009
    methods: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # Each method adds these to `routing`.
    choice_bias: str | None = None
    shared: Projections | None = None
    shared_gate: str | None = None
    has_module: bool = True  # One module of the layer is the whole mixture.
    norms: Mapping[str, str] = field(default_factory=dict)  # The gain of each of MixtureOfExperts's `norms`
    expert_scales: str | None = None  # Each expert's output is multiplied by its entry.
    transposed: bool | None = False  # Stacked experts' matrices are [in, out]. With None, their shapes tell.
    bias: bool = False  # The router and the routed experts have biases.
    interleaved: bool = False  # Where the gate and up are one matrix, their rows take turns.
    clamp: tuple[Setting, Setting] | None = None
    returns_pair: bool = False  # In transformers, the module returns the router's scores beside its output.

    def names(self) -> list[str]:
        """Everything that starts at the layer."""
        if self.has_module:
            return list(self.routers)
        modules = [name for projections in (*self.experts, self.shared or ()) for name in projections]
        return [name for name in (*self.routers, *modules, *self.norms.values(), self.expert_scales) if name]


@dataclass(frozen=True)
class Gguf:
    """What llama.cpp makes of a family. Its files name no activation, so that is the family's default."""

    architecture: str
    sign: str | None = None  # Where families share an architecture, a layer of this one has this tensor.
    input_norms: tuple[str, ...] = ("ffn_norm",)  # The first of these that the file has comes before the MLP.
    final_norm: str = "output_norm"
    is_fused: bool = False  # ffn_up has the gate's rows, and then its own.
    keys: Mapping[str, str] = field(default_factory=dict)  # The file's key for each of these keys of the config
    # The architecture fixes these keys of the config. Each is a constant, or a function of a layer's tensors' names.
    fixed: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    stacks: tuple[Stack, ...]
    projections: tuple[Projections, ...]  # alternatives; a checkpoint holds one of them
    activation: Setting
    eps: Setting
    bias: Derived | bool = True  # The projections have biases.
    input_norm: str | None = None
    output_norm: str | None = None
    final_norm: str | None = None  # before the output, beside the layers
    norm: str = "layer"
    placement: str = "pre"
    transposed: bool = False  # matrices are [in, out]
    affine: bool = True  # norms have weights
    norm_bias: Derived | bool = True  # A LayerNorm with weights has biases too.
    norm_offset: float = 0.0  # added to the stored norm weights
    layer_scale: str | None = None
    residual_scale: Derived | None = None  # The MLP's output is multiplied by this number.
    output_scale: str | None = None  # The block's output, residual and all, is multiplied by this tensor.
    mixture: Mixture | None = None  # A layer that has one of its routers is a mixture, and any other is dense.
    activation_aliases: Mapping[str, str] = field(default_factory=dict)
    # These fields change if a setting is true, or if it is false.
    variants: Mapping[tuple[Derived, bool], Mapping[str, Any]] = field(default_factory=dict)
    refused: tuple[str, ...] = ()  # If one of these keys is true, the layer computes something that we do not.
    # Tensors whose names start like this belong to no stack. transformers does not run a head for further tokens.
    ignored: str = r"mtp\."
    gguf: Gguf | None = None

    def in_gguf(self, architecture: str, **how: Any) -> "Family":
        return replace(self, gguf=Gguf(architecture, **how))
