"""Reads the matrices of quantised checkpoints: fp8 in blocks, MXFP4, and compressed-tensors.

A matrix is spread over tensors whose names differ only at the end, such as `weight` and `weight_scale`.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

from ..blocks.matrices import as_array
from .families.family import Config
from .sources.files import CheckpointError

# These give a matrix's tensors by the ends of their names.
Parts = Mapping[str, Tensor]
# These say how a runtime would round a layer's input or output. We round neither.
ACTIVATION_TENSORS = ("activation_scale", "input_scale", "input_zero_point", "output_scale", "output_zero_point")

_SUPPORTED = "supported are fp8, mxfp4, and compressed-tensors' fp8, int8 and int4; or export the unquantised model"
_FORMATS = ("float-quantized", "int-quantized", "pack-quantized", "naive-quantized")
_KINDS: dict[tuple[str, int], str] = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}
_WHOLE = 1 << 40  # A tile of this size covers a whole axis.
_MXFP4_GROUP = 32


class Scheme(NamedTuple):
    endings: tuple[str, ...]  # A matrix with a tensor of the first is quantised. It may have the others.
    read: Callable[[Parts], StoredMatrix]  # It raises ValueError or KeyError if the tensors do not make a matrix.


def scheme_of(config: Config, label: str) -> Scheme | None:
    """None if the checkpoint is not quantised."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if config.get("quantization"):
        raise CheckpointError(f"{label} is quantised with MLX; {_SUPPORTED}")
    if not settings:
        return None
    method = settings.get("quant_method", "bitsandbytes")  # Its oldest configs name no method.
    if method == "mxfp4":
        return Scheme(("_scales", "_blocks"), _read_mxfp4)
    if method == "fp8":
        _warn_of_activations(label)
        tiles = [tuple(settings.get("weight_block_size") or (128, 128)), (_WHOLE, _WHOLE)]
        return Scheme(
            ("_scale_inv", ""), lambda parts: _tiled("fp8", _fp8_codes(parts[""]), parts["_scale_inv"], tiles)
        )
    if method == "compressed-tensors":
        return Scheme(("_scale", "", "_packed", "_shape", "_zero_point"), _CompressedTensors(settings, label).read)
    raise CheckpointError(f"{label} is quantised with {method}; {_SUPPORTED}")


class _CompressedTensors:
    def __init__(self, settings: Config, label: str) -> None:
        def refuse(what: str) -> CheckpointError:
            return CheckpointError(f"{label} is quantised with compressed-tensors' {what}; {_SUPPORTED}")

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
            _warn_of_activations(label)

    def read(self, parts: Parts) -> StoredMatrix:
        zeros, kind = parts.get("_zero_point"), self._kind_of(parts)
        if "_packed" in parts:
            bits, (outputs, inputs) = 4 if kind == "int4" else 8, parts["_shape"].tolist()
            codes = _unpacked(parts["_packed"], bits)[:, :inputs]
            if zeros is not None and zeros.dtype == torch.int32:  # These are packed along the other axis.
                zeros = _unpacked(zeros.T, bits).T[:outputs]
            elif zeros is not None:
                zeros = _raised(zeros, bits)
        elif kind == "int8":
            codes, zeros = _raised(parts[""], 8), None if zeros is None else _raised(zeros, 8)
        elif zeros is not None and zeros.float().any():
            raise ValueError("fp8 with a zero point is not implemented")
        else:
            codes, zeros = _fp8_codes(parts[""]), None
        return _tiled(kind, codes, parts["_scale"], self._tiles.get(kind, []), zeros)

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
    return {"tensor": (_WHOLE, _WHOLE), "channel": (1, _WHOLE), "group": (1, size), "block": block}.get(strategy)


def _read_mxfp4(parts: Parts) -> StoredMatrix:
    blocks = parts["_blocks"]
    if blocks.dtype != torch.uint8:
        raise ValueError(f"its blocks are {blocks.dtype}, and not bytes")
    return _tiled("mxfp4", _unpacked(blocks.flatten(1), 4), parts["_scales"], [(1, _MXFP4_GROUP)])


def _tiled(
    kind: str, codes: Tensor, scales: Tensor, tiles: list[tuple[int, ...]], zeros: Tensor | None = None
) -> StoredMatrix:
    """`tiles` are the sizes that the config allows. Those at the matrix's edges may be partial."""
    outputs, inputs = codes.shape
    grid = tuple(scales.shape) if scales.numel() > 1 else (1, 1)
    fitting = {
        (min(height, outputs), min(width, inputs))
        for height, width in tiles
        if grid == (-(-outputs // height), -(-inputs // width))
    }
    if len(fitting) != 1:
        raise ValueError(
            f"its config does not say how scales of shape {list(grid)} cover {outputs} by {inputs} weights"
        )
    height, width = fitting.pop()
    rows = torch.arange(outputs) // height
    if scales.dtype == torch.float8_e8m0fnu:
        scales = scales.view(torch.uint8)
    elif scales.dtype not in (torch.uint8, torch.bfloat16, torch.float16):
        scales = scales.float()
    own_zeros = None if zeros is None else as_array(zeros.reshape(grid)[rows])
    return StoredMatrix.of_codes(kind, as_array(codes), as_array(scales.view(grid)[rows]), block=width, zeros=own_zeros)


def _fp8_codes(weight: Tensor) -> Tensor:
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"it has scales, but is stored as {weight.dtype}")
    return weight.view(torch.uint8)


def _raised(integers: Tensor, bits: int) -> Tensor:
    return (integers.short() + (1 << (bits - 1))).to(torch.uint8)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> [rows, codes], with the low bits first."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)


def _warn_of_activations(label: str) -> None:
    warnings.warn(
        f"{label} asks for its activations to be rounded too; ffnserve keeps them in fp32, "
        "so its answers are those of the checkpoint's weights once widened",
        stacklevel=1,
    )
