"""Takes codes out of their words, and matches them with their scales."""

import torch
from torch import Tensor

from ffnserve_ir.matrix import StoredMatrix

from ...blocks.matrices import as_array

WHOLE = 1 << 40  # A tile of this size covers a whole axis.


def tiled(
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


def fp8_codes(weight: Tensor) -> Tensor:
    if weight.dtype != torch.float8_e4m3fn:
        raise ValueError(f"it has scales, but is stored as {weight.dtype}")
    return weight.view(torch.uint8)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> [rows, codes], with the low bits first."""
    octets = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return octets if bits == 8 else torch.stack([octets & 15, octets >> 4], -1).flatten(1)
