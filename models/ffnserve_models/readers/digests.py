"""A digest of a layer's weights as they are after rounding, whatever their names, layout and order.

A live model may fuse, stack or transpose what its checkpoint stores, so the digest covers only how often each value
occurs. A change to any weight that survives the rounding changes it.
"""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor

TYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_PATTERNS = 1 << 16
_AT_ONCE = 1 << 22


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
