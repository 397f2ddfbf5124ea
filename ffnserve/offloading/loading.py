"""Loads a transformers model that has no FFN weights to load."""

import re
import warnings
from typing import Any

import transformers
from torch import nn

from ffnserve_models.readers.adapters.base import base_of, check_unmerged
from ffnserve_models.readers.adapters.lora import ADAPTER_CONFIG, Adapter
from ffnserve_models.readers.digests import mlp_settings, settings_digest
from ffnserve_models.readers.families.places import in_layers
from ffnserve_models.readers.sources.files import Files
from ffnserve_models.readers.sources.tensors import Tensors

from ..client.client import Client
from ..client.transports import Info
from ..errors import ModelChangedError
from . import Layers
from .swapping import Mlp, describe, family_to_offload, find_mlps, swap

# With any of these, transformers would read other weights than those whose digests are compared.
_OTHER_WEIGHTS = ("state_dict", "variant", "subfolder", "gguf_file", "adapter_kwargs", "key_mapping")


def load(source: str, client: Client, name: str, layers: Layers, options: dict[str, Any]) -> Any:
    if refused := next(filter(options.get, _OTHER_WEIGHTS), None):
        raise ValueError(
            f"with {refused}, the weights cannot be compared with those served; load the model whole, and use offload"
        )
    given = Files(source)
    files, adapter = base_of(given), Adapter(given) if given.has(ADAPTER_CONFIG) else None
    check_unmerged(given)
    if adapter and files is given:
        raise ValueError(f"{source} has both weights and an adapter; move the adapter to a folder of its own")
    location, stored = files.for_transformers(), files.read_json("config.json")
    config = transformers.AutoConfig.from_pretrained(**location)
    family_to_offload(config)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    original: Any = saved_as or transformers.MODEL_MAPPING[type(config)]
    digests = Tensors.of_transformers(files, stored).digests | (adapter.tensors.digests if adapter else {})
    mlps, removed, described = dict[str, Mlp](), dict[str, nn.Module](), list[Info]()

    # transformers builds the model with no storage, and then reads only the tensors that it has a place for.
    def build(self: Any, *arguments: Any, **named: Any) -> None:
        original.__init__(self, *arguments, **named)
        _check_overrides(config, self.config)
        mlps.update(find_mlps(self, layers))
        described[:] = describe(client, name, list(mlps))
        _check_source(described, digests, stored, adapter, source)
        for path in (path for mlp in mlps.values() for path in mlp.paths):
            removed[path] = self.get_submodule(path)
            self.set_submodule(path, nn.Identity())
        skipped = [re.escape(path.removeprefix(f"{self.base_model_prefix}.") + ".") for path in removed]
        self._keys_to_ignore_on_load_unexpected = {*(self._keys_to_ignore_on_load_unexpected or ()), *skipped}

    hollow: Any = type(original.__name__, (original,), {"__init__": build, "__module__": original.__module__})
    model = hollow.from_pretrained(**location, **options)
    model.__class__ = original
    adapted = _load_local_half(model, given, adapter, mlps) if adapter else set()
    for path, module in removed.items():
        model.set_submodule(path, module.train(model.training))
    swap(model, mlps, client, name, described[0]["fingerprint"])
    for layer in adapted:
        from .adapters import ServedAdapter

        remote = model.get_submodule(mlps[layer].paths[0])
        remote.served_adapter = ServedAdapter(["default"], ["default"])
        if adapter and (rate := adapter.config.get("lora_dropout")):
            remote.in_training = f"lora_dropout={rate}"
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


def _load_local_half(model: Any, files: Files, adapter: Adapter, mlps: dict[str, Mlp]) -> set[str]:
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
