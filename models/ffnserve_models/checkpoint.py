"""Builds one block at a time from a transformers checkpoint, as its row of the family table says."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .families import ACTIVATION_NAMES, FAMILIES
from .family import Family, Projections, Stack
from .feed_forward import GATED, Block, FeedForward
from .files import CheckpointError, Files
from .mixture import MixtureOfExperts
from .mixture_reader import EXPERT_KEYS, MixtureReader, setting
from .tensors import Tensors, filled

_OLD_NAMES = {"weight": "gamma", "bias": "beta"}


class Place(NamedTuple):
    prefix: str
    stack: Stack
    projections: Projections  # In a mixture, both are the router, which is where its input goes first.
    is_mixture: bool


def family_of(config: dict[str, Any], label: str) -> Family:
    model_type = config.get("model_type")
    if config.get("quantization_config") or config.get("quantization"):
        problem = "is quantised"
    elif not isinstance(model_type, str) or model_type not in FAMILIES:
        problem = f"has model_type {model_type or config.get('architecture')!r}"
    elif any(config.get(key) for key in EXPERT_KEYS) and not FAMILIES[model_type].mixture:
        problem = f"is a mixture of experts, which no {model_type} model should be"
    else:
        family = FAMILIES[model_type]
        for (key, value), changes in family.variants.items():
            if config.get(key) == value:
                family = replace(family, **changes)  # type: ignore[arg-type]
        return family
    raise CheckpointError(
        f"{label} {problem}; supported are unquantised checkpoints of {', '.join(FAMILIES)}, and timm's gMLP"
    )


def locate(family: Family, tensors: Collection[str], label: str) -> dict[str, Place]:
    """Where each layer is, among these tensor names."""
    places: dict[str, Place] = {}
    routers = [Projections(router, router) for router in (family.mixture.routers if family.mixture else ())]
    # A head that predicts several tokens ahead is saved with the model, and transformers does not run it.
    tensors = [name for name in tensors if not name.startswith("mtp.")]
    for stack in family.stacks:
        before, after = map(re.escape, stack.path.split("{}"))
        found: dict[int, Place] = {}
        for projections in (*family.projections, *routers):
            pattern = re.compile(rf"((?:.+\.)?{before}(\d+){after}\.){re.escape(projections.up)}\.weight")
            for match in filter(None, map(pattern.fullmatch, tensors)):
                place = Place(match[1], stack, projections, projections in routers)
                if (other := found.setdefault(int(match[2]), place)) != place:
                    raise CheckpointError(
                        f"{label} holds two models, at {other.prefix} and {place.prefix}; save them apart"
                    )
        places |= {f"{stack.name}.{number}".lstrip("."): found[number] for number in sorted(found)}
    return places


class Checkpoint:
    def __init__(self, files: Files) -> None:
        self.files = files
        self.config = files.read_json("config.json")
        self.family = family_of(self.config, files.label)
        # Settled before any weights are downloaded.
        self._activations = {stack: self._activation(stack) for stack in self.family.stacks}
        self.tensors = Tensors(files)
        self._places = locate(self.family, self.tensors.locations, files.label)
        if self.family.mixture:  # Such a head may also follow the layers, as one more of them.
            depth = self._config(self.family.stacks[0]).get("num_hidden_layers") or len(self._places)
            self._places = {layer: place for layer, place in self._places.items() if int(layer) < depth}
        if not self._places:
            raise CheckpointError(f"{files.label} has none of the FFN tensors of a {self.config['model_type']} model")
        self.layers = list(self._places)
        self.notes: dict[str, Any] = {}

    def read(self, layer: str) -> nn.Module:
        family, (prefix, stack, *_) = self.family, self._places[layer]
        label = f"layer {layer} of {self.files.label}"
        mlp = self._mlp(self._places[layer], label)
        d_model, state = mlp.d_model, {f"mlp.{name}": tensor for name, tensor in mlp.state_dict().items()}
        for ours, theirs in (("input_norm", family.input_norm), ("output_norm", family.output_norm)):
            if theirs:
                weight = self.tensors[self._name(prefix + theirs, "weight")] if family.affine else torch.ones(d_model)
                state[f"{ours}.weight"] = weight + family.norm_offset
                if family.norm == "layer":
                    bias = self._name(prefix + theirs, "bias")
                    state[f"{ours}.bias"] = self.tensors[bias] if bias in self.tensors else torch.zeros(d_model)
        if family.layer_scale:
            state["layer_scale"] = self.tensors[prefix + family.layer_scale]
        elif family.residual_scale:
            state["layer_scale"] = torch.full((d_model,), float(setting(self._config(stack), family.residual_scale)))
        with torch.device("meta"):
            block = Block(
                mlp,
                family.norm,
                family.placement,
                eps=float(self._config(stack).get(family.eps.key or "") or setting({}, family.eps)),
                layer_scale=1.0 if "layer_scale" in state else None,
            )
        return filled(block, state, label)

    def final_gain(self, layer: str) -> Tensor | None:
        """The weights of the norm between this layer's stack and the output, if there is one."""
        prefix, stack, *_ = self._places[layer]
        name = f"{prefix.rpartition(stack.path.partition('{')[0])[0]}{self.family.final_norm}.weight"
        return self.tensors[name] + self.family.norm_offset if name in self.tensors else None

    def _mlp(self, place: Place, label: str) -> FeedForward | MixtureOfExperts:
        prefix, stack, projections, is_mixture = place
        activation = self._activations[stack]
        if projections.gate or is_mixture:
            activation = {inner: gated for gated, inner in GATED.items()}.get(activation, f"gated {activation}")
        if is_mixture and self.family.mixture:
            reader = MixtureReader(self.tensors, self.family.mixture, prefix, projections.up, label)
            return reader.read(self._config(stack), activation)
        state = self._mlp_state(prefix, projections)
        (d_ff, d_model), d_out = state["up_proj.weight"].shape, len(state["down_proj.weight"])
        with torch.device("meta"):
            mlp = FeedForward(d_model, d_ff, activation, d_out, bias="up_proj.bias" in state)
        filled(mlp, state, label)
        return mlp

    def _mlp_state(self, prefix: str, projections: Projections) -> dict[str, Tensor]:
        state = {}
        for ours, theirs in projections._asdict().items():
            if theirs and (ours != "gate" or theirs != projections.up):
                weight = self.tensors[f"{prefix}{theirs}.weight"]
                state[f"{ours}_proj.weight"] = weight.T.contiguous() if self.family.transposed else weight
                if f"{prefix}{theirs}.bias" in self.tensors:
                    state[f"{ours}_proj.bias"] = self.tensors[f"{prefix}{theirs}.bias"]
        if projections.gate == projections.up:
            for name in [name for name in state if name.startswith("up_")]:
                state[name.replace("up_", "gate_")], state[name] = state[name].chunk(2)
        return state

    def _name(self, module: str, kind: str) -> str:
        old = f"{module}.{_OLD_NAMES[kind]}"
        return old if old in self.tensors else f"{module}.{kind}"

    def _config(self, stack: Stack) -> dict[str, Any]:
        config: dict[str, Any] = self.config.get(stack.config or "") or self.config
        return config

    def _activation(self, stack: Stack) -> str:
        key, default = self.family.activation
        name = str(self._config(stack).get(key or "") or default)
        name = self.family.activation_aliases.get(name, name)
        if name not in ACTIVATION_NAMES:
            raise CheckpointError(
                f"{self.files.label} uses the activation {name!r}; supported are {', '.join(ACTIVATION_NAMES)}"
            )
        return ACTIVATION_NAMES[name]
