"""Loads a transformers model that has no FFN weights to load."""

import re
from typing import Any

import transformers

from ffnserve_models.readers.adapters.lora import ADAPTER_CONFIG
from ffnserve_models.readers.sources.files import Files
from ffnserve_models.readers.sources.tensors import Tensors

from ..client.client import Client
from ..errors import ModelChangedError
from . import Layers
from .swapping import describe, family_to_offload, find_mlps, swap


def load(source: str, client: Client, name: str, layers: Layers, options: dict[str, Any]) -> Any:
    files = Files(source)
    location = files.for_transformers()
    config = transformers.AutoConfig.from_pretrained(**location)
    family_to_offload(config)
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    original: Any = saved_as or transformers.MODEL_MAPPING[type(config)]
    digests = Tensors.of_transformers(files, files.read_json("config.json")).digests
    if files.has(ADAPTER_CONFIG):
        raise ValueError(
            f"{source} has an adapter, which needs the FFNs that it changes; load it whole, and use offload"
        )

    # transformers builds the model with no storage, and then reads only the tensors that it has a place for.
    def build(self: Any, *arguments: Any, **named: Any) -> None:
        original.__init__(self, *arguments, **named)
        mlps = find_mlps(self, layers)
        info = describe(client, name, list(mlps))[0]
        if info["source_digests"] != digests:
            raise ModelChangedError(
                f'"{name}" was exported from {info["source"]}, whose files are not those of {source}'
            )
        swap(self, mlps, client, name, info["fingerprint"])
        skipped = [
            re.escape(path.removeprefix(f"{self.base_model_prefix}.") + ".")
            for mlp in mlps.values()
            for path in mlp.paths
        ]
        self._keys_to_ignore_on_load_unexpected = {*(self._keys_to_ignore_on_load_unexpected or ()), *skipped}

    hollow: Any = type(original.__name__, (original,), {"__init__": build, "__module__": original.__module__})
    model = hollow.from_pretrained(**location, **options)
    model.__class__ = original
    return model
