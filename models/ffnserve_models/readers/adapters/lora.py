"""A LoRA adapter as PEFT saves it, applied to the base model's matrices as they are read.

Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models": https://arxiv.org/abs/2106.09685
Liu et al., "DoRA: Weight-Decomposed Low-Rank Adaptation": https://arxiv.org/abs/2402.09353
"""

import re
from typing import Any

from torch import Tensor

from ...blocks.matrices import LowRankMatrix
from ..sources.files import CheckpointError, Files
from ..sources.tensors import Tensors

ADAPTER_CONFIG = "adapter_config.json"

_IMPLEMENTED = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "bias", "lora_bias", "modules_to_save"),
}
# These concern training, or weights that are in no FFN. PEFT sets fan_in_fan_out by the kind of layer.
_WITHOUT_EFFECT = {
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out", "eva_config"),
    *("megatron_core", "qalora_group_size", "trainable_token_indices", "ensure_weight_tying"),
}
# The other ways of starting an adapter also change the base model's weights, each time that it is loaded.
_HARMLESS_STARTS = (True, False, "gaussian", "orthogonal", "eva")
_ADVICE = "merge it with PEFT's merge_and_unload(), save the model and export that"


class Adapter:
    def __init__(self, files: Files) -> None:
        self.config = config = files.read_json(ADAPTER_CONFIG)
        self.label = files.label
        refused = [key for key in config if config[key] and key not in _IMPLEMENTED | _WITHOUT_EFFECT]
        if config.get("peft_type") != "LORA":
            refused.append("peft_type")
        if config.get("init_lora_weights", True) not in _HARMLESS_STARTS:
            refused.append("init_lora_weights")
        if refused:
            key = refused[-1]
            raise CheckpointError(
                f"the adapter {self.label} has {key} {config.get(key)!r}, which is not implemented; {_ADVICE}"
            )
        self.tensors = Tensors(files, ("adapter_model.safetensors", "adapter_model.bin"))
        # Each tensor's name in the base model, and its name in the file.
        self.names = {
            name.removeprefix("base_model.model.").replace(".base_layer.", "."): name for name in self.tensors.locations
        }

    def tensor(self, name: str) -> Tensor | None:
        return self.tensors[self.names[name]] if name in self.names else None

    def changes(self, module: str) -> bool:
        return f"{module}.lora_A.weight" in self.names

    def applied(self, module: str, weight: Tensor, bias: Tensor | None) -> tuple[LowRankMatrix, Tensor | None]:
        """`weight` is [outputs, inputs]."""
        config, rank = self.config, self._for_module(module, "r", "rank_pattern")
        first, second = self._needed(f"{module}.lora_A.weight"), self._needed(f"{module}.lora_B.weight")
        if not self._targets(module):
            raise CheckpointError(f"the adapter {self.label} has weights for {module}, and does not target it")
        if (first.shape, second.shape) != ((rank, weight.shape[1]), (len(weight), rank)):
            raise CheckpointError(
                f"the adapter {self.label} does not fit: {module} is {len(weight)} by {weight.shape[1]} with rank "
                f"{rank}, and its factors are {list(second.shape)} and {list(first.shape)}; check its base model"
            )
        scale = self._for_module(module, "lora_alpha", "alpha_pattern") / rank ** (
            0.5 if config.get("use_rslora") else 1
        )
        weight = weight.addmm(second, first, alpha=scale)
        if config.get("use_dora"):
            factors = (self._needed(f"{module}.lora_magnitude_vector") / weight.norm(dim=1))[:, None]
            return LowRankMatrix(weight * factors, first, second * scale * factors, factors[:, 0]), bias
        if config.get("lora_bias"):
            bias = self._needed(f"{module}.lora_B.bias") * scale + (0 if bias is None else bias)
        return LowRankMatrix(weight, first, second * scale), bias

    def _needed(self, name: str) -> Tensor:
        return self.tensors[self.names.get(name, name)]

    def _for_module(self, module: str, key: str, patterns: str) -> Any:
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self.config.get(key, 8)

    def _targets(self, module: str) -> bool:
        def is_among(key: str) -> bool:
            names = self.config.get(key) or []
            if isinstance(names, str):
                return names == "all-linear" or bool(re.fullmatch(names, module))
            return any(f".{module}".endswith(f".{name}") for name in names)

        layers, number = self.config.get("layers_to_transform"), re.search(r"\.(\d+)\.", module)
        layers = [layers] if isinstance(layers, int) else layers
        is_in_layers = not (layers and number) or int(number[1]) in layers
        return is_among("target_modules") and not is_among("exclude_modules") and is_in_layers
