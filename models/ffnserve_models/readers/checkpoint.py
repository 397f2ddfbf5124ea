"""Builds one block at a time from a transformers checkpoint, as its row of the family table says."""

import re
import warnings
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..blocks.feed_forward import GATED, Block, FeedForward, ScaledBlock
from ..blocks.mixture import MixtureOfExperts
from .adapters.lora import Adapter
from .digests import rounded_digests
from .families.family import Config, Family, Stack, setting
from .families.places import MlpLocation, as_configured, in_layers, locate, mlp_modules
from .families.table import ACTIVATION_NAMES, family_of
from .filling import filled
from .layer_tensors import LayerTensors
from .mixtures import MixtureReader
from .quantisation.schemes import scheme_beside_config, scheme_of
from .sources.files import CheckpointError, Files
from .sources.tensors import Tensors


class Checkpoint:
    def __init__(self, files: Files, adapter: Files | None = None) -> None:
        self.files = files
        # These are settled before any weights are downloaded.
        self.config, self.family = self._describe()
        self._scheme = scheme_of(self.config, files)
        self._activations = {stack: self._activation(stack) for stack in self.family.stacks}
        self.adapter = Adapter(adapter) if adapter else None
        self.tensors = self._open_tensors()
        self._scheme = self._scheme or scheme_beside_config(files, self.tensors.locations)
        self._places = as_configured(locate(self.family, self.tensors.locations, files.label), self.config, files.label)
        if not self._places:
            raise CheckpointError(f"{files.label} has none of the FFN tensors of a {self.config['model_type']} model")
        self.layers = list(self._places)
        self.notes: dict[str, Any] = {}
        self._adapted = self._match(self.adapter) if self.adapter else {}

    def read(self, layer: str) -> nn.Module:
        """Any adapter is merged in."""
        return self._read(layer, self.adapter)

    def read_base(self, layer: str) -> nn.Module | None:
        """The layer without its adapter, if that changes it."""
        return self._read(layer, None) if self._adapted.get(layer) else None

    def _describe(self) -> tuple[dict[str, Any], Family]:
        config = self.files.read_json("config.json")
        return config, family_of(config, self.files.label)

    def _open_tensors(self) -> Tensors:
        return Tensors.of_transformers(self.files, self.config)

    def _read(self, layer: str, adapter: Adapter | None) -> nn.Module:
        family, place = self.family, self._places[layer]
        config, label = place.stack.described_in(self.config), f"layer {layer} of {self.files.label}"
        tensors = LayerTensors(self.tensors, place.prefix, self._scheme, adapter, self._adapted.get(layer, {}))
        mlp = self._mlp(tensors, place, config, label)
        state = self._norms_and_scales(tensors, config, mlp.d_model)
        tensors.refuse_unused(self._modules())
        with torch.device("meta"):
            block = (ScaledBlock if "output_scale" in state else Block)(
                mlp,
                family.norm,
                family.placement,
                eps=float(setting(config, family.eps)),
                layer_scale=1.0 if "layer_scale" in state else None,
            )
        return filled(block, state | {f"mlp.{name}": tensor for name, tensor in mlp.state_dict().items()}, label)

    def weight_digests(self, layer: str) -> dict[str, str] | None:
        """By these, a live model can tell that it has this layer's MLP. Its weights must be stored as they run."""
        if self._scheme or self._adapted.get(layer) or (self.family.mixture and not self.family.mixture.has_module):
            return None
        starts = tuple(f"{path}." for path in mlp_modules(self._places[layer]))
        names = [name for name in self.tensors.locations if name.startswith(starts)]
        return rounded_digests(piece for name in names for piece in self.tensors.in_pieces(name))

    def final_gain(self, layer: str) -> Tensor | None:
        """The weights of the norm between this layer's stack and the output, if there is one."""
        prefix, stack, *_ = self._places[layer]
        name = f"{prefix.rpartition(stack.path.partition('{')[0])[0]}{self.family.final_norm}.weight"
        return self.tensors[name] + self.family.norm_offset if name in self.tensors else None

    def _mlp(
        self, tensors: LayerTensors, place: MlpLocation, config: Config, label: str
    ) -> FeedForward | MixtureOfExperts:
        activation, has_bias = self._activations[place.stack], bool(setting(config, self.family.bias))
        if place.projections.gate or place.is_mixture:
            activation = {inner: gated for gated, inner in GATED.items()}.get(activation, f"gated {activation}")
        if place.is_mixture and self.family.mixture:
            reader = MixtureReader(tensors, self.family.mixture, place.projections.up, label)
            return reader.read(config, activation, has_bias, float(setting(config, self.family.eps)))
        state = tensors.projections(place.projections, has_bias, self.family.transposed)
        (d_ff, d_model), d_out = state["up_proj.weight"].shape, len(state["down_proj.weight"])
        with torch.device("meta"):
            mlp = FeedForward(d_model, d_ff, activation, d_out, bias="up_proj.bias" in state)
        return filled(mlp, state, label)

    def _norms_and_scales(self, tensors: LayerTensors, config: Config, d_model: int) -> dict[str, Tensor]:
        family, state = self.family, {}
        for ours, theirs in (("input_norm", family.input_norm), ("output_norm", family.output_norm)):
            if theirs:
                weight = tensors[f"{theirs}.weight"] if family.affine else torch.ones(d_model)
                state[f"{ours}.weight"] = weight + family.norm_offset
                if family.norm == "layer":
                    has_bias = family.affine and setting(config, family.norm_bias) and f"{theirs}.bias" in tensors
                    state[f"{ours}.bias"] = tensors[f"{theirs}.bias"] if has_bias else torch.zeros(d_model)
        if family.layer_scale:
            state["layer_scale"] = tensors[family.layer_scale]
        elif family.residual_scale:
            state["layer_scale"] = torch.full((d_model,), float(setting(config, family.residual_scale)))
        if family.output_scale:
            state["output_scale"] = tensors[family.output_scale].expand(d_model)
        return state

    def _modules(self) -> set[str]:
        """The modules within a layer that make up its FFN, in any of the family's layouts."""
        family = self.family
        names = [name for projections in family.projections for name in projections]
        names += [family.input_norm, family.output_norm, family.layer_scale]
        return {
            name.partition(".")[0] for name in (*names, *(family.mixture.names() if family.mixture else ())) if name
        }

    def _match(self, adapter: Adapter) -> dict[str, dict[str, str]]:
        """For each layer, the adapter's name for each module of the FFN, by the checkpoint's name for it.

        An adapter has the names of the model in memory, which may not be those under which its base was saved.
        """
        adapted: dict[str, dict[str, str]] = defaultdict(dict)
        outside, modules = set(adapter.names), self._modules()
        for within in in_layers(self.family, adapter.names):
            if within.layer not in self._places:
                raise CheckpointError(
                    f"the adapter {adapter.label} changes layer {within.layer}, which {self.files.label} does not have"
                )
            if within.rest.partition(".")[0] in modules:
                outside.discard(within.prefix + within.rest)
                module = re.sub(r"\.lora_.*|\.[^.]*$", "", within.rest)
                adapted[within.layer][self._as_saved(module, self._places[within.layer])] = within.prefix + module
        if outside:
            warnings.warn(
                f"{len(outside)} of the adapter's {len(adapter.names)} tensors, such as {min(outside)}, are for "
                "attention or other weights that are no part of an FFN; they are not served, "
                "so apply them to the model that calls this one",
                stacklevel=1,
            )
        return adapted

    def _as_saved(self, module: str, place: MlpLocation) -> str:
        saved = place.projections
        for other in self.family.projections:
            if module in other and not place.is_mixture and (other.gate == other.up) == (saved.gate == saved.up):
                return saved[other.index(module)] or module
        return module

    def _activation(self, stack: Stack) -> str:
        name = str(setting(stack.described_in(self.config), self.family.activation))
        name = self.family.activation_aliases.get(name, name)
        if name not in ACTIVATION_NAMES:
            raise CheckpointError(
                f"{self.files.label} uses the activation {name!r}; supported are {', '.join(ACTIVATION_NAMES)}"
            )
        return ACTIVATION_NAMES[name]
