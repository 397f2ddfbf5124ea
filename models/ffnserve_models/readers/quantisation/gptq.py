"""GPTQ and AWQ. Both store integers as [inputs, outputs] in 32-bit words, with a scale and a zero for each group."""

import math
from functools import partial

import torch
from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

from ..families.family import Config
from .scheme import Parts, Scheme, refusal
from .unpacking import WHOLE, tiled, unpacked

_BITS = (2, 3, 4, 8)
# What `dynamic` may change for some modules. The tensors show these, or they mattered only while quantising.
_OVERRIDES = {"bits", "group_size", "desc_act", "sym", "mse", "damp_percent", "static_groups", "act_group_aware"}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # The place in its word of each of eight outputs


def gptq(settings: Config, label: str) -> Scheme:
    layouts = _layouts(settings) | ({"marlin"} if settings.get("is_marlin_format") else set())
    if layouts not in (set(), {"gptq"}, {"gptq_v2"}):
        raise refusal(label, f"GPTQ's format {' and '.join(sorted(layouts))}")
    for key in filter(settings.get, ("rotation", "adapter")):
        raise refusal(label, f"GPTQ's {key}")
    overrides = [each for each in (settings.get("dynamic") or {}).values() if each]
    if unknown := {key for each in overrides for key in each} - _OVERRIDES:
        raise refusal(label, f"GPTQ's dynamic {min(unknown)}")
    widths = {settings.get("bits", 4), *(each["bits"] for each in overrides if "bits" in each)}
    for bits in widths.difference(_BITS):
        raise refusal(label, f"GPTQ in {bits} bits")
    read = partial(_read_gptq, settings, widths, "gptq_v2" not in layouts)
    return Scheme((".qweight",), (".qzeros", ".scales", ".g_idx"), read, outputs_first=True)


def awq(settings: Config, label: str) -> Scheme:
    others = (_layouts(settings) - {"gemm"}) | ({"llm-awq"} if settings.get("backend") == "llm-awq" else set())
    if others:
        raise refusal(label, f"AWQ's {min(others).upper()}")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise refusal(label, f"AWQ in {bits} bits")
    size = settings.get("group_size", settings.get("q_group_size", 128))

    def read(parts: Parts) -> StoredMatrix:
        codes, zeros = (
            unpacked(_words(parts, end), 4).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T
            for end in (".qweight", ".qzeros")
        )
        return tiled("int4", codes, parts[".scales"].T, [_tile(size)], zeros)

    return Scheme((".qweight",), (".qzeros", ".scales"), read, outputs_first=True)


def _read_gptq(settings: Config, widths: set[int], is_v1: bool, parts: Parts) -> StoredMatrix:
    words, zero_words, scales = _words(parts, ".qweight"), _words(parts, ".qzeros"), parts[".scales"].T
    outputs, groups = words.shape[1], len(zero_words)
    fitting = [bits for bits in widths if zero_words.shape[1] * 32 == outputs * bits]
    if not fitting or scales.shape != (outputs, groups):
        raise ValueError(f"its zeros and scales do not fit {outputs} outputs in {sorted(widths)} bits")
    bits = fitting[0]
    codes, zeros = unpacked(words.T, bits), (_v1_zeros if is_v1 else unpacked)(zero_words, bits).T
    if ".g_idx" not in parts and not (settings.get("desc_act") or settings.get("dynamic")):
        return tiled(f"int{bits}", codes, scales, [_tile(settings.get("group_size", 128))], zeros)
    group_of = parts[".g_idx"].long()
    if group_of.shape != codes.shape[1:] or group_of.min() < 0 or group_of.max() >= groups:
        raise ValueError(f"its g_idx does not put each of {codes.shape[1]} inputs in one of {groups} groups")
    in_order, order = group_of.sort(stable=True)
    # Groups may be uneven, and a tile must lie within one.
    width = math.gcd(*(in_order.diff().nonzero().flatten() + 1).tolist()) or len(order)
    # An expert that no calibration reached may be in order by chance, and all of a layer's must have one format.
    is_reordered = (settings.get("desc_act") and groups > 1) or not in_order.equal(group_of)
    scales, zeros = scales[:, in_order[::width]], zeros[:, in_order[::width]]
    return tiled(f"int{bits}", codes, scales, [(1, width)], zeros, order if is_reordered else None)


def _v1_zeros(words: Tensor, bits: int) -> Tensor:
    """Each is stored one too small. GPTQModel, which transformers loads with, lets a 0 borrow from its neighbour."""
    if bits == 3:
        return unpacked(words, bits) + 1 & 7
    return unpacked(words + sum(1 << shift for shift in range(0, 32, bits)), bits)


def _layouts(settings: Config) -> set[str]:
    """Writers differ in the key that names it."""
    keys = ("checkpoint_format", "format", *(("version",) if settings["quant_method"] == "awq" else ()))
    return {str(settings[key]).lower() for key in keys if settings.get(key)}


def _words(parts: Parts, ending: str) -> Tensor:
    if (words := parts[ending]).dtype != torch.int32 or words.ndim != 2:
        raise ValueError(f"its {ending[1:]} is {words.dtype} of shape {list(words.shape)}, and not a matrix of int32")
    return words


def _tile(group_size: int) -> tuple[int, int]:
    return 1, group_size if group_size > 0 else WHOLE
