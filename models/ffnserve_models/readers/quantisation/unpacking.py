"""Takes codes out of their words, and matches them with their scales."""

import math

import torch
from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

from ...blocks.matrices import as_array

WHOLE = 1 << 40  # A tile of this size covers a whole axis.
NVFP4_GROUP = 16
_FP8_NAN = 127  # The bytes above it are negative.


def unpacked(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> [rows, codes], with the low bits first. A code of 3 bits may straddle two bytes."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    if bits == 3:
        low, middle, high = octets.view(len(words), -1, 3).int().unbind(-1)
        octets = low | middle << 8 | high << 16
    fields = [(octets >> shift & (1 << bits) - 1).byte() for shift in range(0, math.lcm(bits, 8), bits)]
    return torch.stack(fields, -1).flatten(1)


def fp8_codes(weight: Tensor) -> Tensor:
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"it has scales, but is stored as {weight.dtype}")
    return weight.view(torch.uint8)


def tiled(
    kind: str,
    codes: Tensor,
    scales: Tensor,
    tiles: list[tuple[int, ...]],
    zeros: Tensor | None = None,
    order: Tensor | None = None,
) -> StoredMatrix:
    """`tiles` are the sizes that the config allows. Those at the matrix's edges may be partial.

    `order` lists the inputs in the order in which the tiles cover them.
    """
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
    return StoredMatrix.of_codes(
        kind,
        as_array((codes if order is None else codes[:, order]).contiguous()),
        as_array(scales.view(grid)[rows]),
        block=width,
        order=None if order is None else as_array(order),
        zeros=None if zeros is None else as_array(zeros.reshape(grid)[rows]),
    )


def nvfp4(packed: Tensor, factors: Tensor, scale: Tensor) -> StoredMatrix:
    """Two codes in each byte, a factor in fp8 for each 16 of them, and one scale for the matrix."""
    if packed.dtype != torch.uint8 or factors.dtype != torch.float8_e4m3fn or scale.numel() != 1:
        raise ValueError("NVFP4 needs codes in bytes, scales in float8_e4m3fn, and one global scale")
    codes, factors = unpacked(packed, 4), factors.view(torch.uint8)
    outputs, inputs = codes.shape
    if factors.shape != (outputs, -(-inputs // NVFP4_GROUP)):
        raise ValueError(f"scales of shape {list(factors.shape)} do not cover {outputs} by {inputs} weights in 16s")
    if factors.max() >= _FP8_NAN:
        raise ValueError("one of its scales is negative or not a number")
    block = next((size for size in (256, 128) if inputs % size == 0), 64)
    groups = block // NVFP4_GROUP
    factors = torch.nn.functional.pad(factors, (0, -factors.shape[1] % groups)).view(outputs, -1, groups)
    scales = scale.float().reshape(1, 1).expand(factors.shape[:2])
    return StoredMatrix.of_codes("nvfp4", as_array(codes), as_array(scales), block=block, factors=as_array(factors))
