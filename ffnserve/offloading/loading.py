"""Loads a transformers model that has no FFN weights to load."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import transformers
from torch import nn

from ffnserve_models.readers.adapters.base import base_of, check_unmerged
from ffnserve_models.readers.adapters.lora import ADAPTER_CONFIG, Adapter
from ffnserve_models.readers.digests import mlp_settings, settings_digest
from ffnserve_models.readers.families.places import in_layers
from ffnserve_models.readers.gguf.checkpoint import GgufCheckpoint
from ffnserve_models.readers.gguf.files import GgufFiles, open_files
from ffnserve_models.readers.sources.files import Files
from ffnserve_models.readers.sources.tensors import Tensors

from ..client.client import Client
from ..client.transports import Info
from ..errors import ModelChangedError
from . import Layers
from .gguf.local_half import load_local_half
from .swapping import Mlp, chosen_layers, describe, family_to_offload, find_mlps, swap

# With any of these, transformers would read other weights than those whose digests are compared.
_OTHER_WEIGHTS = ("state_dict", "variant", "subfolder", "gguf_file", "adapter_kwargs", "key_mapping")


class _Hollow:
    """transformers builds a model with no storage, and then reads only the tensors that it has a place for."""

    def __init__(self, layers: Layers, check: Callable[[Any, list[str]], None] | None = None) -> None:
        """`check` is given the model and its remote layers, before any weights are read."""
        self._layers, self._check = layers, check
        self.mlps, self._removed = dict[str, Mlp](), dict[str, nn.Module]()

    def subclass(self, original: Any) -> Any:
        def build(model: Any, *arguments: Any, **named: Any) -> None:
            original.__init__(model, *arguments, **named)
            self.mlps.update(find_mlps(model, self._layers))
            if self._check:
                self._check(model, list(self.mlps))
            for path in (path for mlp in self.mlps.values() for path in mlp.paths):
                self._removed[path] = model.get_submodule(path)
                model.set_submodule(path, nn.Identity())
            skipped = [re.escape(path.removeprefix(f"{model.base_model_prefix}.") + ".") for path in self._removed]
            model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *skipped}

        self.original = original
        return type(original.__name__, (original,), {"__init__": build, "__module__": original.__module__})

    def fill(self, model: Any, client: Client, name: str, fingerprint: str) -> None:
        for path, module in self._removed.items():
            model.set_submodule(path, module.train(model.training))
        swap(model, self.mlps, client, name, fingerprint)


def load(source: str, client: Client, name: str, layers: Layers, options: dict[str, Any]) -> Any:
    if refused := next(filter(options.get, _OTHER_WEIGHTS), None):
        raise ValueError(
            f"with {refused}, the weights cannot be compared with those served; load the model whole, and use offload"
        )
    given = open_files(source)
    if isinstance(given, GgufFiles):
        return _load_gguf(GgufCheckpoint(given), client, name, layers, options)
    files, adapter = base_of(given), Adapter(given) if given.has(ADAPTER_CONFIG) else None
    check_unmerged(given)
    if adapter and files is given:
        raise ValueError(f"{source} has both weights and an adapter; move the adapter to a folder of its own")
    location, stored = files.for_transformers(), files.read_json("config.json")
    config = transformers.AutoConfig.from_pretrained(**location)
    family_to_offload(config)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    digests = Tensors.of_transformers(files, stored).digests | (adapter.tensors.digests if adapter else {})
    described = list[Info]()

    def check(built: Any, remote: list[str]) -> None:
        _check_overrides(config, built.config)
        described[:] = describe(client, name, remote)
        _check_source(described, digests, stored, adapter, source)

    hollow = _Hollow(layers, check)
    model = hollow.subclass(saved_as or transformers.MODEL_MAPPING[type(config)]).from_pretrained(**location, **options)
    model.__class__, mlps = hollow.original, hollow.mlps
    adapted = _load_local_adapter(model, given, adapter, mlps) if adapter else set()
    hollow.fill(model, client, name, described[0]["fingerprint"])
    for layer in adapted:
        from .adapters import ServedAdapter

        remote = model.get_submodule(mlps[layer].paths[0])
        remote.served_adapter = ServedAdapter(["default"], ["default"])
        if adapter and (rate := adapter.config.get("lora_dropout")):
            remote.in_training = f"lora_dropout={rate}"
    return model


def _load_gguf(checkpoint: GgufCheckpoint, client: Client, name: str, layers: Layers, options: dict[str, Any]) -> Any:
    remote, hollow = chosen_layers(checkpoint.layers, layers), _Hollow(layers)
    described = describe(client, name, remote)
    _check_source(described, checkpoint.tensors.digests, checkpoint.config, None, checkpoint.files.label)
    model = load_local_half(checkpoint, remote, hollow.subclass, options)
    model.__class__ = hollow.original
    hollow.fill(model, client, name, described[0]["fingerprint"])
    return model


def _check_overrides(stored: Any, wanted: Any) -> None:
    served = mlp_settings(stored.to_dict())
    for key, value in mlp_settings(wanted.to_dict()).items():
        if value != served.get(key):
            raise ModelChangedError(
                f"these options make the FFNs' {key} {value!r}, and the checkpoint that is served has "
                f"{served.get(key)!r}; export a copy of it whose config.json has that setting"
            )


def _check_source(
    described: list[Info], digests: dict[str, str], config: dict[str, Any], adapter: Adapter | None, source: str
) -> None:
    top_ks = {value for key, value in mlp_settings(config).items() if key.endswith("top_k")}
    settings = settings_digest(config, adapter.config if adapter else None)
    for info in described:
        origin, (layer,) = f'"{info["name"]}" was exported from {info["source"]}', info["layers"]
        if info["source_digests"] != digests:
            raise ModelChangedError(f"{origin}, whose files are not those of {source}")
        served = (layer.get("weight_digests") or {}).get("settings")
        if served not in (None, settings) or layer.get("top_k") not in (None, *top_ks):
            raise ModelChangedError(f"{origin}, whose config gives its FFNs other settings than that of {source}")


def _load_local_adapter(model: Any, files: Files, adapter: Adapter, mlps: dict[str, Mlp]) -> set[str]:
    """Gives the model all of the adapter but what is in these MLPs. Returns the layers in which it has the rest."""
    from peft import PeftConfig

    remote, family = {}, family_to_offload(model.config)
    for within in in_layers(family, adapter.names):
        if (mlp := mlps.get(within.layer)) and f"{mlp.layer_path}.{within.rest}".startswith(
            tuple(f"{path}." for path in mlp.paths)
        ):
            remote[within.prefix + within.rest] = within.layer
    if local := {
        stored: adapter.tensors.as_stored(stored) for name, stored in adapter.names.items() if name not in remote
    }:
        config: Any = PeftConfig.from_pretrained(str(files.get(ADAPTER_CONFIG).parent))
        # The names of the MLPs' own places are taken by modules that PEFT cannot wrap.
        config.exclude_modules = "|".join(
            [*_as_patterns(config.exclude_modules), *(re.escape(path) for mlp in mlps.values() for path in mlp.paths)]
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(exclude_modules|rank_pattern|alpha_pattern)")
            report = model.load_adapter(peft_config=config, adapter_state_dict=local)
        if wrong := sorted({*report.unexpected_keys, *report.missing_keys}):
            raise ValueError(f"the adapter {adapter.label} does not fit a {type(model).__name__}, at {wrong[0]}")
    return set(remote.values())


def _as_patterns(names: str | list[str] | None) -> list[str]:
    """PEFT takes one pattern, or a list of the ends of names."""
    return [f"({names})"] if isinstance(names, str) else [rf"(.*\.)?{re.escape(name)}" for name in names or ()]
