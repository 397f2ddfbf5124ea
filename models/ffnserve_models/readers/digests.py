"""Digests of what an MLP computes: its settings, and its weights after rounding, whatever their layout and order.

A live model may fuse, stack or transpose what its checkpoint stores, so their digest covers only how often each value
occurs. A change to any weight that survives the rounding changes it.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .families.family import Config, setting
from .families.table import ACTIVATION_NAMES, EXPERT_KEYS, family_of

TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_PATTERNS = 1 << 16
_AT_ONCE = 1 << 22
_ADAPTER_SCALE = ("lora_alpha", "alpha_pattern", "use_rslora", "use_dora")


def mlp_settings(config: Config) -> dict[str, Any]:
    """Everything that the family table reads from a config to build its MLPs."""
    family, found = family_of(config, "the model"), dict[str, Any]()
    for stack in family.stacks:
        own = stack.described_in(config)
        rows: dict[str, Any] = {"bias": family.bias, "is_gated": all(each.gate for each in family.projections[:1])}
        if mixture := family.mixture:
            rows |= {"top_k": mixture.top_k, "method": mixture.method, **mixture.routing}
            rows |= mixture.methods.get(str(setting(own, mixture.method)), {})
            rows |= dict(zip(("alpha", "limit"), mixture.clamp or (), strict=False))
            rows |= {key: own.get(key) for key in (*EXPERT_KEYS, "n_shared_experts")}
        activation = family.activation_aliases.get(name := str(setting(own, family.activation)), name)
        rows["activation"] = ACTIVATION_NAMES.get(activation, activation)
        found |= {f"{stack.name} {key}".strip(): setting(own, value) for key, value in rows.items()}
    return found


def settings_digest(config: Config, adapter: Config | None = None) -> str:
    """`adapter` is the config of a LoRA adapter, whose scale is in none of its tensors."""
    settings = mlp_settings(config) | {key: value for key in _ADAPTER_SCALE if adapter and (value := adapter.get(key))}
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]


def rounded_digests(tensors: Iterable[Tensor]) -> dict[str, str]:
    """One digest for each of TYPES. Zeros do not count, so a bias of zeros is the same as none."""
    counts = {name: torch.zeros(_PATTERNS, dtype=torch.int64) for name in TYPES}
    for tensor in filter(torch.is_floating_point, tensors):
        values, occurrences = tensor.detach().flatten(), None
        if tensor.dtype in TYPES.values():  # It has few different values, so only those need be rounded.
            values, occurrences = _every_value(tensor.dtype), _count(values, tensor.dtype)
        for name, dtype in TYPES.items():
            if occurrences is None:
                counts[name] += _count(values, dtype)
            else:
                counts[name].index_add_(0, _patterns(values.to(dtype)), occurrences)
    kept = {name: count[_every_value(TYPES[name]) != 0] for name, count in counts.items()}
    return {
        name: hashlib.sha256(count.numpy().astype("<i8").tobytes()).hexdigest()[:32] for name, count in kept.items()
    }


def _count(values: Tensor, dtype: torch.dtype) -> Tensor:
    total = torch.zeros(_PATTERNS, dtype=torch.int64)
    for piece in values.split(_AT_ONCE):
        total += torch.bincount(_patterns(piece.to("cpu", dtype)), minlength=_PATTERNS)
    return total


def _patterns(values: Tensor) -> Tensor:
    return values.view(torch.int16).int() + _PATTERNS // 2


def _every_value(dtype: torch.dtype) -> Tensor:
    """Every value of the type, in the order of their bit patterns."""
    return torch.arange(-_PATTERNS // 2, _PATTERNS // 2).short().view(dtype)
