"""Finds a live model's MLPs by the family table, and puts remote ones in their place."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import Cache

from ffnserve_models.checkpoint import locate
from ffnserve_models.families import FAMILIES, Family
from ffnserve_server.format.selection import describe_layers, select_layers

from ..client import Client
from ..errors import ModelChangedError
from ..transports import Info
from . import Layers
from .mlp import EDITS, Edit, RemoteMLP

# The rest are for images, or have bare projections in each layer and so no MLP to swap.
SUPPORTED = [name for name in FAMILIES if name not in ("bart", "whisper", "opt", "vit", "dinov2", "clip")]


def family_to_offload(config: Any) -> Family:
    if config.model_type not in SUPPORTED:
        raise ValueError(f"cannot offload a {config.model_type} model; supported are {', '.join(SUPPORTED)}")
    return FAMILIES[config.model_type]


def find_mlps(model: Any, layers: Layers) -> dict[str, tuple[str, ...]]:
    """For each chosen layer, the paths of the modules that, one after the other, are its MLP."""
    family, modules = family_to_offload(model.config), dict(model.named_modules())
    found: dict[str, tuple[str, ...]] = {
        module.layer: (path,) for path, module in modules.items() if isinstance(module, RemoteMLP)
    }
    for layer, (prefix, _, projections) in locate(family, [f"{path}.weight" for path in modules], "the model").items():
        first, last = (name.partition(".")[0] for name in (projections.up, projections.down))
        # BERT's MLP is in two modules, and the second also holds the norm and the residual.
        found[layer] = (prefix + first,) if first == last else (prefix + first, prefix + projections.down)
    order = {path: number for number, path in enumerate(modules)}
    names = sorted(found, key=lambda layer: order[found[layer][0]])
    selection = layers if layers is None or isinstance(layers, str) else ",".join(map(str, layers))
    return {layer: found[layer] for layer in select_layers(names, selection)}


def swap(model: nn.Module, mlps: dict[str, tuple[str, ...]], client: Client, name: str, fingerprint: str) -> None:
    for layer, (first, *rest) in mlps.items():
        model.set_submodule(first, RemoteMLP(client, name, layer, fingerprint).train(model.training))
        for path in rest:
            model.set_submodule(path, nn.Identity())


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

        stack = self._model.get_submodule(re.sub(r"\.?\w+\.\d+\..*", "", path))  # what holds the list of layers
        with stack.register_forward_pre_hook(note_cache, with_kwargs=True):
            before = EDITS.set((*EDITS.get(), edit))
            try:
                yield
            finally:
                EDITS.reset(before)


def swap_checked(model: nn.Module, client: Client, name: str, layers: Layers) -> Offloaded:
    mlps = find_mlps(model, layers)
    local = {layer: paths for layer, paths in mlps.items() if not isinstance(model.get_submodule(paths[0]), RemoteMLP)}
    if local:
        info = describe(client, name, list(local))
        for layer, paths in local.items():
            _probe(
                nn.Sequential(*map(model.get_submodule, paths)),
                RemoteMLP(client, name, layer, info["fingerprint"]),
                info,
            )
        swap(model, local, client, name, info["fingerprint"])
    return Offloaded(model)


@torch.no_grad()
def _probe(local: nn.Module, remote: RemoteMLP, info: Info) -> None:
    rounding = torch.finfo(next(local.parameters()).dtype).eps
    tolerance = max(1e-2 if info["tf32"] else 1e-4, 4 * rounding, 4 * info["measured_error"]["max"])
    x = torch.randn(1, 1, info["layers"][0]["d_in"], generator=torch.Generator().manual_seed(0))
    try:
        expected = copy.deepcopy(local).to("cpu", torch.float32).eval()(x)
        error = float((remote(x) - expected).norm() / expected.norm().clamp_min(1e-30))
    except RuntimeError as failure:
        raise ModelChangedError(f'layer {remote.layer} of "{remote.model}" is not this model\'s: {failure}') from None
    if not error <= tolerance:
        raise ModelChangedError(
            f'layer {remote.layer} of "{remote.model}" is not this model\'s: a probe row differs by {error:.1e}. '
            f"It was exported from {info['source']}"
        )
