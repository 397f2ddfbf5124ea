"""Tells from a checkpoint's settings how it is quantised."""

from collections.abc import Callable, Collection

import torch

from ffnserve_ir.matrix import StoredMatrix

from ..families.family import Config
from ..sources.files import CheckpointError, Files
from ..sources.quantisation_settings import GPTQ_FILE, SETTINGS_FILES, method_of, settings_in
from .compressed_tensors import compressed_tensors
from .gptq import awq, gptq
from .scheme import Parts, Scheme, refusal, warn_of_activations
from .unpacking import WHOLE, fp8_codes, nvfp4, tiled, unpacked

_MXFP4_GROUP = 32
_MODELOPT_ALGORITHMS = {"FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"}


def scheme_of(config: Config, files: Files) -> Scheme | None:
    """None if the config does not say that the checkpoint is quantised."""
    settings = settings_in(config)
    if config.get("quantization"):
        raise refusal(files.label, "MLX")
    if not settings:
        return None
    scheme = _scheme(settings, files.label)
    if settings.get("quant_method") == "gptq" and files.has(GPTQ_FILE):
        # Some loaders read one file, and some the other. The tensors do not tell v1's zeros from v2's.
        both = settings, files.read_json(GPTQ_FILE)
        formats = {str(each.get("checkpoint_format") or each.get("format") or "gptq") for each in both}
        if len(formats) > 1:
            raise CheckpointError(
                f"config.json and {GPTQ_FILE} of {files.label} disagree on its checkpoint_format, which is "
                f"{' or '.join(sorted(formats))}; correct one of them"
            )
    return scheme


def scheme_beside_config(files: Files, tensors: Collection[str]) -> Scheme | None:
    """The Hub is asked for these files only if the tensors call for one, so other checkpoints still load offline."""
    for ending, name, method in SETTINGS_FILES:
        if any(tensor.endswith(ending) for tensor in tensors) and files.has(name):
            return _scheme({"quant_method": method} | files.read_json(name), files.label)
    if packed := next((tensor for tensor in tensors if tensor.endswith(".qweight")), None):
        raise CheckpointError(
            f"{files.label} has {packed}, as GPTQ and AWQ write, but no quantization_config in its config.json, "
            "and no quantize_config.json or quant_config.json"
        )
    return None


def _scheme(settings: Config, label: str) -> Scheme:
    try:
        if (method := method_of(settings)) is None or method not in _METHODS:
            raise refusal(label, method or "a scheme that its quantization_config does not name")
        return _METHODS[method](settings, label)
    except (AttributeError, TypeError) as error:
        raise CheckpointError(f"the quantisation settings of {label} are malformed: {error}") from error


def _fp8(settings: Config, label: str) -> Scheme:
    """DeepSeek names the scale `weight_scale_inv`, and AutoFP8 `weight_scale`. Both multiply by it."""
    warn_of_activations(label)
    tiles = [tuple(settings.get("weight_block_size") or (128, 128)), (WHOLE, WHOLE)]

    def read(parts: Parts) -> StoredMatrix:
        scales, *more = (parts[end] for end in ("_scale_inv", "_scale") if end in parts)
        if more:
            raise ValueError("it has both weight_scale and weight_scale_inv")
        return tiled("fp8", fp8_codes(parts[""]), scales, tiles)

    return Scheme(("_scale_inv", "_scale"), ("",), read)


def _mxfp4(settings: Config, label: str) -> Scheme:
    def read(parts: Parts) -> StoredMatrix:
        if (blocks := parts["_blocks"]).dtype != torch.uint8:
            raise ValueError(f"its blocks are {blocks.dtype}, and not bytes")
        return tiled("mxfp4", unpacked(blocks.flatten(1), 4), parts["_scales"], [(1, _MXFP4_GROUP)])

    return Scheme(("_scales",), ("_blocks",), read, outputs_first=True)


def _modelopt(settings: Config, label: str) -> Scheme:
    settings = settings.get("quantization") or settings
    layers = settings["quantized_layers"].values() if settings.get("quantized_layers") else [settings]
    algorithms = {str(layer["quant_algo"]).upper() for layer in layers if layer.get("quant_algo")}
    if others := algorithms - _MODELOPT_ALGORITHMS:
        raise refusal(label, f"ModelOpt's {min(others)}")
    if algorithms - {"W4A16_NVFP4"}:
        warn_of_activations(label)

    def read(parts: Parts) -> StoredMatrix:
        if parts[""].dtype == torch.uint8 or "_scale_2" in parts:
            return nvfp4(parts[""], parts["_scale"], parts["_scale_2"])
        return tiled("fp8", fp8_codes(parts[""]), parts["_scale"].reshape(-1, 1), [(WHOLE, WHOLE), (1, WHOLE)])

    return Scheme(("_scale",), ("", "_scale_2"), read)


_METHODS: dict[str, Callable[[Config, str], Scheme]] = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq,
    "awq": awq,
    "modelopt": _modelopt,
}
