"""Tells from a checkpoint's settings how it is quantised."""

import torch

from ffnserve_ir.matrix import StoredMatrix

from ..families.family import Config
from ..sources.files import CheckpointError
from .compressed_tensors import CompressedTensors
from .scheme import SUPPORTED, Parts, Scheme, warn_of_activations
from .unpacking import WHOLE, fp8_codes, tiled, unpacked

_MXFP4_GROUP = 32


def scheme_of(config: Config, label: str) -> Scheme | None:
    """None if the checkpoint is not quantised."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if config.get("quantization"):
        raise CheckpointError(f"{label} is quantised with MLX; {SUPPORTED}")
    if not settings:
        return None
    method = settings.get("quant_method", "bitsandbytes")  # Its oldest configs name no method.
    if method == "mxfp4":
        return Scheme(("_scales", "_blocks"), _read_mxfp4)
    if method == "fp8":
        warn_of_activations(label)
        tiles = [tuple(settings.get("weight_block_size") or (128, 128)), (WHOLE, WHOLE)]
        return Scheme(("_scale_inv", ""), lambda parts: tiled("fp8", fp8_codes(parts[""]), parts["_scale_inv"], tiles))
    if method == "compressed-tensors":
        return Scheme(("_scale", "", "_packed", "_shape", "_zero_point"), CompressedTensors(settings, label).read)
    raise CheckpointError(f"{label} is quantised with {method}; {SUPPORTED}")


def _read_mxfp4(parts: Parts) -> StoredMatrix:
    blocks = parts["_blocks"]
    if blocks.dtype != torch.uint8:
        raise ValueError(f"its blocks are {blocks.dtype}, and not bytes")
    return tiled("mxfp4", unpacked(blocks.flatten(1), 4), parts["_scales"], [(1, _MXFP4_GROUP)])
