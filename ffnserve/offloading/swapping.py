"""Finds a live model's MLPs by the family table, and puts remote ones in their place."""

import re
from typing import Any, NamedTuple

from torch import nn

from ffnserve_ir.selection import select_layers
from ffnserve_models.readers.families.family import Family
from ffnserve_models.readers.families.places import locate, mlp_modules
from ffnserve_models.readers.families.table import FAMILIES, WRAPPERS, family_of

from ..client.client import Client
from ..client.transports import Info
from ..errors import ModelChangedError
from . import Layers
from .mlp import RemoteMLP
from .passes import watch_passes
from .probing import check_same
from .saving import guard_saving

SUPPORTED = [*FAMILIES, *WRAPPERS]


def family_to_offload(config: Any) -> Family:
    if config.model_type not in SUPPORTED:
        raise ValueError(f"cannot offload a {config.model_type} model; supported are {', '.join(SUPPORTED)}")
    return family_of(config.to_dict(), "the model")


class Mlp(NamedTuple):
    paths: tuple[str, ...]  # These modules, one after the other, are a layer's MLP.
    layer_path: str
    is_mixture: bool = False


def chosen_layers(names: list[str], layers: Layers) -> list[str]:
    return select_layers(names, layers if layers is None or isinstance(layers, str) else ",".join(map(str, layers)))


def find_mlps(model: Any, layers: Layers) -> dict[str, Mlp]:
    family, modules = family_to_offload(model.config), dict(model.named_modules())
    found = {
        module.layer: Mlp((path,), re.sub(r"(.*\.\d+)\..*", r"\1", path))
        for path, module in modules.items()
        if isinstance(module, RemoteMLP)
    }
    for layer, place in locate(family, [f"{path}.weight" for path in modules], "the model").items():
        paths = mlp_modules(place)
        if "." not in place.projections.up and not place.is_mixture:  # The layer itself has the bare projections.
            paths = (paths[0], f"{place.prefix}activation_fn", *paths[1:])
        found[layer] = Mlp(paths, place.prefix.removesuffix("."), place.is_mixture)
    order = {path: number for number, path in enumerate(modules)}
    names = sorted(found, key=lambda layer: order[found[layer].paths[0]])
    return {layer: found[layer] for layer in chosen_layers(names, layers)}


def swap(model: Any, mlps: dict[str, Mlp], client: Client, name: str, fingerprint: str) -> None:
    mixture = family_to_offload(model.config).mixture
    for layer, ((first, *rest), _, is_mixture) in mlps.items():
        returns_pair = is_mixture and mixture is not None and mixture.returns_pair
        model.set_submodule(first, RemoteMLP(client, name, layer, fingerprint, returns_pair).train(model.training))
        for path in rest:
            model.set_submodule(path, nn.Identity())
        watch_passes(model, first)
    for stack in {_stack_of(model, mlp.paths[0]) for mlp in mlps.values() if mlp.is_mixture}:
        stack.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
    guard_saving(model)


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


def describe(client: Client, name: str, layers: list[str]) -> list[Info]:
    """Each layer is asked for apart, since each may be on a server of its own."""
    described = [client.describe(name, layer) for layer in layers]
    if len({info["fingerprint"] for info in described}) > 1:
        raise ModelChangedError(f'the layers of "{name}" are served from different versions of it')
    return described


def swap_checked(model: nn.Module, client: Client, name: str, layers: Layers) -> None:
    mlps = find_mlps(model, layers)
    local = {layer: mlp for layer, mlp in mlps.items() if not isinstance(model.get_submodule(mlp.paths[0]), RemoteMLP)}
    if local:
        for (layer, mlp), info in zip(local.items(), describe(client, name, list(local)), strict=True):
            own = nn.Sequential(*map(model.get_submodule, mlp.paths))
            check_same(own, RemoteMLP(client, name, layer, info["fingerprint"]), info, mlp.is_mixture)
        swap(model, local, client, name, info["fingerprint"])
