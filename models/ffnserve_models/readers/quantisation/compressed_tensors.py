"""compressed-tensors, which llm-compressor writes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

from ..families.family import Config
from ..sources.files import CheckpointError
from .scheme import SUPPORTED, Parts, warn_of_activations
from .unpacking import WHOLE, fp8_codes, tiled, unpacked

_FORMATS = ("float-quantized", "int-quantized", "pack-quantized", "naive-quantized")
_KINDS: dict[tuple[str, int], str] = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}


class CompressedTensors:
    def __init__(self, settings: Config, label: str) -> None:
        def refuse(what: str) -> CheckpointError:
            return CheckpointError(f"{label} is quantised with compressed-tensors' {what}; {SUPPORTED}")

        for key in ("sparsity_config", "moe_sparsity_config", "transform_config"):
            if settings.get(key) and settings[key].get("format") != "dense":
                raise refuse(key)
        self._tiles: dict[str, list[tuple[int, ...]]] = {}
        groups = list((settings.get("config_groups") or {}).values())
        for group in [group for group in groups if group.get("weights")]:
            weights, stored_as = group["weights"], group.get("format") or settings.get("format")
            number = (weights.get("type", "int"), weights.get("num_bits", 8))
            if stored_as not in _FORMATS:
                raise refuse(f"format {stored_as}")
            if number not in _KINDS:
                raise refuse(f"{number[1]}-bit {number[0]} weights")
            if (tile := _tile_of(weights)) is None:
                raise refuse(f"strategy {weights['strategy']}")
            kind = "int8" if number[0] == "int" and stored_as != "pack-quantized" else _KINDS[number]
            self._tiles.setdefault(kind, []).append(tile)
        if any(group.get("input_activations") or group.get("output_activations") for group in groups):
            warn_of_activations(label)

    def read(self, parts: Parts) -> StoredMatrix:
        zeros, kind = parts.get("_zero_point"), self._kind_of(parts)
        if "_packed" in parts:
            bits, (outputs, inputs) = 4 if kind == "int4" else 8, parts["_shape"].tolist()
            codes = unpacked(parts["_packed"], bits)[:, :inputs]
            if zeros is not None and zeros.dtype == torch.int32:  # These are packed along the other axis.
                zeros = unpacked(zeros.T, bits).T[:outputs]
            elif zeros is not None:
                zeros = _raised(zeros, bits)
        elif kind == "int8":
            codes, zeros = _raised(parts[""], 8), None if zeros is None else _raised(zeros, 8)
        elif zeros is not None and zeros.float().any():
            raise ValueError("fp8 with a zero point is not implemented")
        else:
            codes, zeros = fp8_codes(parts[""]), None
        return tiled(kind, codes, parts["_scale"], self._tiles.get(kind, []), zeros)

    def _kind_of(self, parts: Parts) -> str:
        if "_packed" not in parts:
            return "int8" if parts[""].dtype == torch.int8 else "fp8"
        fits_four_bits = parts["_packed"].shape[-1] == -(-int(parts["_shape"][-1]) // 8)
        return "int4" if fits_four_bits and "int4" in self._tiles else "int8"


def _tile_of(weights: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The rows and columns that share a scale."""
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")
    block = tuple(weights.get("block_structure") or ())
    return {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, size), "block": block}.get(strategy)


def _raised(integers: Tensor, bits: int) -> Tensor:
    return (integers.short() + (1 << (bits - 1))).to(torch.uint8)
