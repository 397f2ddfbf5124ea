"""Which quantised matrices a session keeps as codes, and their operands for MatMulNBits. The rest are widened.

MatMulNBits computes with (code - zero) * scale, for codes of 4 or 8 bits. Every table but fp8's is whole multiples of
one step that fit in those, so it loses nothing. The operators for fp8 and NVFP4 take only inputs of 16 bits.
"""

from typing import NamedTuple

import numpy as np

from ffnserve_ir.bit_packing import pack_codes, unpack_codes
from ffnserve_ir.matrix import Array, StoredMatrix, group_scales
from ffnserve_ir.weight_formats import FORMATS, Precision

# MatMulNBits takes no smaller block. Larger ones are split, since its schema names none above 128.
_LEAST_BLOCK, _LARGEST_BLOCK = 16, 128


class CodeLayout(NamedTuple):
    bits: int
    block: int
    blocks: int  # in a row


def code_layout(matrix: StoredMatrix, precision: Precision, is_cpu: bool) -> CodeLayout | None:
    """None if the session holds floats. A CPU's MatMulNBits is many times slower than those, unless it may round."""
    form, block = matrix.format, min(matrix.format.group, _LARGEST_BLOCK)
    if block < _LEAST_BLOCK or form.name == "fp8" or (is_cpu and not FORMATS[precision].is_quantised):
        return None
    if form.offset == "offsets" and matrix.inputs % block:
        return None
    return CodeLayout(4 if form.name in ("int2", "int3", "int4") else 8, block, -(-matrix.inputs // block))


def session_bytes(matrix: StoredMatrix, precision: Precision, is_cpu: bool) -> int:
    """What a session holds of the matrix."""
    form, float_bytes = matrix.format, 2 if FORMATS[precision].is_half and not is_cpu else 4
    if not (layout := code_layout(matrix, precision, is_cpu)):
        return len(matrix) * matrix.inputs * float_bytes
    row = layout.blocks * (layout.block * layout.bits // 8 + float_bytes * (2 if form.offset == "offsets" else 1))
    zeros = -(-layout.blocks * layout.bits // 8) if form.offset == "zeros" else 0
    return len(matrix) * (row + zeros) + (0 if matrix.order is None else matrix.order.nbytes)


def operands(matrix: StoredMatrix, layout: CodeLayout) -> dict[str, Array]:
    """`codes` [outputs, blocks, bytes], `scales` [outputs, blocks] in float32, and any `zeros` or `offsets`."""
    form, (bits, block, blocks), outputs = matrix.format, layout, len(matrix)
    step = 0.5 if form.name.endswith("fp4") else 1.0
    # Every code moves, so that the middle one of the new width stands for 0, or for the offset.
    centre = form.middle if form.offset == "offsets" else 0
    recoded = (form.table / step - centre + (1 << bits - 1)).astype(np.uint8)

    def for_each_block(values: Array) -> Array:
        return np.ascontiguousarray(values.reshape(outputs, -1)[:, np.arange(blocks) * block // form.group])

    codes = matrix.weight
    if form.name != f"int{bits}":
        codes = pack_codes(recoded[unpack_codes(codes, form.bits)], bits)
    scales, offsets = group_scales(form, matrix.blocks)
    found = {
        "codes": np.ascontiguousarray(codes.reshape(outputs, -1, block * bits // 8)[:, :blocks]),
        "scales": for_each_block(scales * np.float32(step)),
    }
    if form.offset == "zeros":
        zeros = for_each_block(np.broadcast_to(recoded[matrix.blocks["zeros"]][..., None], scales.shape))
        if bits == 4:
            zeros = np.pad(zeros, ((0, 0), (0, blocks % 2)))
        found["zeros"] = zeros[:, ::2] | zeros[:, 1::2] << 4 if bits == 4 else zeros
    if offsets is not None:
        found["offsets"] = for_each_block(offsets + scales * np.float32(centre))
    return found
