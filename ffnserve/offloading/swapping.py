"""Finds a live model's MLPs by the family table, and puts remote ones in their place."""

import re
from collections import defaultdict
from functools import partial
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
from .checkpointing import pin_checkpoints
from .function import Target
from .hooks import check_hooks
from .mlp import RemoteMLP
from .passes import owner_of, watch_passes
from .placeholders import Passthrough, refuse_targeted_weights
from .probing import adapter_layers, check_same
from .saving import guard_saving

SUPPORTED = [*FAMILIES, *WRAPPERS]


def family_to_offload(config: Any) -> Family:
    if config.model_type not in SUPPORTED:
        raise ValueError(f"cannot offload a {config.model_type} model; supported are {', '.join(SUPPORTED)}")
    family = family_of(config.to_dict(), "the model")
    if family.mixture and not family.mixture.has_module:
        raise ValueError(
            f"cannot offload a {config.model_type} mixture of experts, since transformers spreads it over several "
            "modules of each layer; it can be served, and called with Client.transform"
        )
    return family


class Mlp(NamedTuple):
    paths: tuple[str, ...]  # These modules, one after the other, are a layer's MLP.
    layer_path: str
    is_mixture: bool = False


def chosen_layers(names: list[str], layers: Layers) -> list[str]:
    return select_layers(names, layers if layers is None or isinstance(layers, str) else ",".join(map(str, layers)))


def find_mlps(model: Any, layers: Layers) -> dict[str, Mlp]:
    family, modules = family_to_offload(model.config), dict(model.named_modules())
    remote = defaultdict[str, list[str]](list)
    for path, module in modules.items():
        if isinstance(module, RemoteMLP | Passthrough):
            remote[module.layer].append(path)
    for each in remote.values():
        each.sort(key=lambda path: (not isinstance(modules[path], RemoteMLP), bool(modules[path].gives_output)))
    found = {layer: Mlp(tuple(paths), re.sub(r"(.*\.\d+)\..*", r"\1", paths[0])) for layer, paths in remote.items()}
    for layer, place in locate(family, [f"{path}.weight" for path in modules], "the model").items():
        if layer in found:
            continue
        paths = mlp_modules(place)
        if "." not in place.projections.up and not place.is_mixture:  # The layer itself has the bare projections.
            paths = (paths[0], f"{place.prefix}activation_fn", *paths[1:])
        found[layer] = Mlp(paths, place.prefix.removesuffix("."), place.is_mixture)
    order = {path: number for number, path in enumerate(modules)}
    names = sorted(found, key=lambda layer: order[found[layer].paths[0]])
    return {layer: found[layer] for layer in chosen_layers(names, layers)}


def swap(model: Any, mlps: dict[str, Mlp], client: Client, name: str, fingerprint: str) -> None:
    mixture, remotes = family_to_offload(model.config).mixture, {}
    for layer, (paths, layer_path, is_mixture) in mlps.items():
        own = [model.get_submodule(path) for path in paths]
        remote = RemoteMLP(
            Target(client, name, layer, "mlp", fingerprint),
            returns_pair=is_mixture and mixture is not None and mixture.returns_pair,
            in_training=_only_in_training(own, model.get_submodule(layer_path)),
        )
        if adapted := adapter_layers(own):
            from .adapters import ServedAdapter

            remote.served_adapter = ServedAdapter.of(adapted)
        remotes[layer] = [remote, *(Passthrough(layer) for _ in paths[1:])]
    watched = {owner_of(model, path) for path, module in model.named_modules() if isinstance(module, RemoteMLP)}
    starts = tuple(f"{path}." for mlp in mlps.values() for path in mlp.paths)
    weights = [path for path, _ in model.named_parameters() if path.startswith(starts)]
    for layer, mlp in mlps.items():
        for path, placeholder in zip(mlp.paths, remotes[layer], strict=True):
            placeholder.replace(model.get_submodule(path), path, path == mlp.paths[0], path == mlp.paths[-1])
            model.set_submodule(path, placeholder)
    for owner in {owner_of(model, mlp.paths[0]) for mlp in mlps.values()}:
        if owner not in watched:
            watch_passes(owner)
            owner.register_forward_pre_hook(pin_checkpoints)
        owner.register_forward_pre_hook(partial(refuse_targeted_weights, model, weights))
    for stack in {_stack_of(model, mlp.paths[0]) for mlp in mlps.values() if mlp.is_mixture}:
        stack.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
    guard_saving(model)


def _only_in_training(own: list[nn.Module], layer: nn.Module) -> str | None:
    """Names what the MLP does in training alone. Some layers apply dropout between its halves."""
    for inner in adapter_layers(own):
        if any(weight.requires_grad for name, weight in inner.named_parameters() if "lora_" in name):
            return "a trainable adapter"
    rates = {"activation_dropout": getattr(layer, "activation_dropout", 0)}
    for module in own:
        for path, inner in module.named_modules():
            rates |= {key: value for key, value in vars(inner).items() if re.search("dropout|jitter", key)}
            if isinstance(inner, nn.Dropout):
                rates[path] = inner.p
    return next((f"{name}={rate}" for name, rate in rates.items() if isinstance(rate, float) and rate > 0), None)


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
    described = [client._retry_until_timeout(client.describe, name, layer) for layer in layers]
    if len({info["fingerprint"] for info in described}) > 1:
        raise ModelChangedError(f'the layers of "{name}" are served from different versions of it')
    return described


def swap_checked(model: nn.Module, client: Client, name: str, layers: Layers) -> None:
    mlps = find_mlps(model, layers)
    local = {layer: mlp for layer, mlp in mlps.items() if not isinstance(model.get_submodule(mlp.paths[0]), RemoteMLP)}
    if local:
        for (layer, mlp), info in zip(local.items(), describe(client, name, list(local)), strict=True):
            for path in mlp.paths:
                check_hooks(model.get_submodule(path), path, path == mlp.paths[0], path == mlp.paths[-1])
            own = [model.get_submodule(path) for path in mlp.paths]
            check_same(own, Target(client, name, layer, "mlp", info["fingerprint"]), info, mlp.is_mixture)
        swap(model, local, client, name, info["fingerprint"])
