"""compressed-tensors, which llm-compressor writes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

from ..families.family import Config
from ..sources.files import CheckpointError
from .scheme import Parts, Scheme, refusal, warn_of_activations
from .unpacking import NVFP4_GROUP, WHOLE, fp8_codes, nvfp4, tiled, unpacked

_FORMATS = ("float-quantized", "int-quantized", "pack-quantized", "naive-quantized")
_KINDS: dict[tuple[str, int], str] = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}


def compressed_tensors(settings: Config, label: str) -> Scheme:
    others = ("", "_packed", "_shape", "_zero_point", "_g_idx", "_global_scale")
    return Scheme(("_scale",), others, _Reader(settings, label).read)


class _Reader:
    def __init__(self, settings: Config, label: str) -> None:
        def refuse(what: str) -> CheckpointError:
            return refusal(label, f"compressed-tensors' {what}")

        for key in ("sparsity_config", "moe_sparsity_config", "transform_config"):
            if settings.get(key) and settings[key].get("format") != "dense":
                raise refuse(key)
        self._tiles: dict[str, list[tuple[int, ...]]] = {}
        groups = list((settings.get("config_groups") or {}).values())
        for group in [group for group in groups if group.get("weights")]:
            weights, stored_as = group["weights"], group.get("format") or settings.get("format")
            number = (weights.get("type", "int"), weights.get("num_bits", 8))
            is_nvfp4 = number == ("float", 4) and weights.get("group_size") == NVFP4_GROUP
            if is_nvfp4 and stored_as == "nvfp4-pack-quantized":
                continue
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
        zeros = parts.get("_zero_point")
        if "_global_scale" in parts or parts["_scale"].dtype == torch.float8_e4m3fn:
            if "_g_idx" in parts or (zeros is not None and zeros.float().any()):
                raise ValueError("NVFP4 with a zero point or a g_idx is not implemented")
            return nvfp4(parts["_packed"], parts["_scale"], 1 / parts["_global_scale"].float())
        kind = self._kind_of(parts)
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
        return tiled(kind, codes, parts["_scale"], self._tiles.get(kind, []), zeros, _order(parts, codes.shape[1]))

    def _kind_of(self, parts: Parts) -> str:
        if "_packed" not in parts:
            return "int8" if parts[""].dtype == torch.int8 else "fp8"
        fits_four_bits = parts["_packed"].shape[-1] == -(-int(parts["_shape"][-1]) // 8)
        return "int4" if fits_four_bits and "int4" in self._tiles else "int8"


def _order(parts: Parts, inputs: int) -> Tensor | None:
    """`actorder: group` gives each input's group, or -1 if that was never filled in."""
    if "_g_idx" not in parts or (parts["_g_idx"] == -1).all():
        return None
    groups, (in_order, order) = parts["_scale"].shape[-1], parts["_g_idx"].long().sort(stable=True)
    if inputs % groups or not in_order.equal(torch.arange(inputs) // (inputs // groups)):
        raise ValueError(f"its g_idx does not share {inputs} inputs evenly among {groups} groups")
    return order


def _tile_of(weights: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The rows and columns that share a scale."""
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "group" if size > 0 else "channel")
    block = tuple(weights.get("block_structure") or ())
    return {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, size), "block": block}.get(strategy)


def _raised(integers: Tensor, bits: int) -> Tensor:
    return (integers.short() + (1 << (bits - 1))).to(torch.uint8)
