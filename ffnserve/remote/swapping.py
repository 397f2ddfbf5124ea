"""Finds a live model's MLPs by the family table, and puts remote ones in their place."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import nn
from transformers import Cache

from ffnserve_models.families import FAMILIES, WRAPPERS, family_of
from ffnserve_models.family import Family
from ffnserve_models.places import locate
from ffnserve_server.format.selection import describe_layers, select_layers

from ..client import Client
from ..errors import ModelChangedError
from ..transports import Info
from . import Layers
from .mlp import EDITS, Edit, RemoteMLP
from .probing import check_same

# These are for images, have bare projections in each layer and so no MLP to swap, or give their MLP the residual.
_LEFT_OUT = ("bart", "whisper", "opt", "vit", "dinov2", "clip", "siglip", "bloom")
SUPPORTED = [name for name in (*FAMILIES, *WRAPPERS) if name not in _LEFT_OUT]


def family_to_offload(config: Any) -> Family:
    if config.model_type not in SUPPORTED:
        raise ValueError(f"cannot offload a {config.model_type} model; supported are {', '.join(SUPPORTED)}")
    return family_of(config.to_dict(), "the model")


class Mlp(NamedTuple):
    paths: tuple[str, ...]  # These modules, one after the other, are a layer's MLP.
    is_mixture: bool = False


def find_mlps(model: Any, layers: Layers) -> dict[str, Mlp]:
    family, modules = family_to_offload(model.config), dict(model.named_modules())
    found = {module.layer: Mlp((path,)) for path, module in modules.items() if isinstance(module, RemoteMLP)}
    places = locate(family, [f"{path}.weight" for path in modules], "the model")
    for layer, (prefix, _, projections, is_mixture) in places.items():
        first, last = (name.partition(".")[0] for name in (projections.up, projections.down))
        # BERT's MLP is in two modules, and the second also holds the norm and the residual.
        paths = (prefix + first,) if first == last else (prefix + first, prefix + projections.down)
        found[layer] = Mlp(paths, is_mixture)
    order = {path: number for number, path in enumerate(modules)}
    names = sorted(found, key=lambda layer: order[found[layer].paths[0]])
    selection = layers if layers is None or isinstance(layers, str) else ",".join(map(str, layers))
    return {layer: found[layer] for layer in select_layers(names, selection)}


def swap(model: Any, mlps: dict[str, Mlp], client: Client, name: str, fingerprint: str) -> None:
    mixture = family_to_offload(model.config).mixture
    for layer, ((first, *rest), is_mixture) in mlps.items():
        returns_pair = is_mixture and mixture is not None and mixture.returns_pair
        model.set_submodule(first, RemoteMLP(client, name, layer, fingerprint, returns_pair).train(model.training))
        for path in rest:
            model.set_submodule(path, nn.Identity())
    for stack in {_stack_of(model, mlp.paths[0]) for mlp in mlps.values() if mlp.is_mixture}:
        stack.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)


def _stack_of(model: nn.Module, path: str) -> nn.Module:
    """The module that holds the list of layers."""
    return model.get_submodule(re.sub(r"\.?\w+\.\d+\..*", "", path))


def _refuse_router_logits(stack: Any, _: object, named: dict[str, Any]) -> None:
    """transformers would leave the remote layers out of them, and out of its balancing loss, without a word."""
    asked = named.get("output_router_logits")
    if getattr(stack.config, "output_router_logits", False) if asked is None else asked:
        raise ValueError(
            "an offloaded mixture of experts returns no router logits; set output_router_logits=False, "
            "and see Client.experts for each token's experts and weights"
        )


def describe(client: Client, name: str, layers: list[str]) -> Info:
    """Each layer is asked for apart, since each may be on a server of its own."""
    first, *others = (client.describe(name, layer) for layer in layers)
    if any(info["fingerprint"] != first["fingerprint"] for info in others):
        raise ModelChangedError(f'the layers of "{name}" are served from different versions of it')
    return first


class Offloaded:
    """A model's remote layers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._paths = {module.layer: path for path, module in model.named_modules() if isinstance(module, RemoteMLP)}
        self.layers = list(self._paths)

    @contextmanager
    def edit(
        self, layer: int | str, neurons: Mapping[int, float], positions: Iterable[int] | None = None
    ) -> Iterator[None]:
        """Sets these neurons in this thread's calls of the model, at every position or at `positions`.

        They count from the start of the sequence, cached tokens too. Negative ones count back from its newest token.
        """
        if str(layer) not in self._paths:
            raise ValueError(f"layer {layer} is not offloaded; these are: {describe_layers(self.layers)}")
        path = self._paths[str(layer)]
        mlp, chosen = self._model.get_submodule(path), None if positions is None else frozenset(map(int, positions))
        assert isinstance(mlp, RemoteMLP)
        edit = Edit(mlp, dict(neurons), chosen)

        def note_cache(_: object, given: tuple[Any, ...], named: dict[str, Any]) -> None:
            if any(each is edit for each in EDITS.get()):
                # By type, since the argument's name differs between releases of transformers.
                caches = [value for value in (*given, *named.values()) if isinstance(value, Cache)]
                edit.cached = int(caches[0].get_seq_length()) if caches else 0

        with _stack_of(self._model, path).register_forward_pre_hook(note_cache, with_kwargs=True):
            before = EDITS.set((*EDITS.get(), edit))
            try:
                yield
            finally:
                EDITS.reset(before)


def swap_checked(model: nn.Module, client: Client, name: str, layers: Layers) -> Offloaded:
    mlps = find_mlps(model, layers)
    local = {layer: mlp for layer, mlp in mlps.items() if not isinstance(model.get_submodule(mlp.paths[0]), RemoteMLP)}
    if local:
        info = describe(client, name, list(local))
        for layer, (paths, is_mixture) in local.items():
            own = nn.Sequential(*map(model.get_submodule, paths))
            check_same(own, RemoteMLP(client, name, layer, info["fingerprint"]), info, is_mixture)
        swap(model, local, client, name, info["fingerprint"])
    return Offloaded(model)
