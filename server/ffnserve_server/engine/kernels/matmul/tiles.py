"""The innermost loops: a few rows times a few vectors of outputs, with the sums in registers.

An output's sum is always made in the same order, whatever the tile. So a row's answer has the same bits in any batch.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from ffnserve_ir.bit_packing import chunk_codes

from ..codegen.code import Code
from ..codegen.instructions import add_byte_products, byte_pair_products, pair_products, settled
from ..codegen.step import Rows
from ..codegen.target import Target
from ..codegen.values import F32, I16, I32, Pointer, Value, Variable
from .digits import Digits
from .packing import Layout
from .widening import Column, Index, Levels

_MOST_ROWS, _TALL_SUMS = 6, 24
_SIGN_BITS, _EVEN_BYTES = -0x7F7F7F80, 0x00FF00FF


class Tile(NamedTuple):
    """Adds the products for `inputs` inputs to `sums`, which is [rows, layout.width]."""

    layout: Layout
    rows: int
    vectors: list[Index]  # These are the panel's vectors that it covers.
    x: Rows
    inputs: Value
    slices: Pointer
    sums: Pointer
    prefetch: Callable[[], None]  # The tile calls it for each row of words that it reads.

    def sums_at(self, row: int, number: int) -> Pointer:
        return self.sums + row * self.layout.width + self.vectors[number] * self.layout.lanes

    def columns(self, code: Code, offset: Value) -> list[Column]:
        return [Column(code, self.layout, self.slices + offset, number) for number in self.vectors]

    def places(self) -> Iterator[tuple[int, int]]:
        return product(range(self.rows), range(len(self.vectors)))


def tile_shapes(layout: Layout, digits: Digits | None, target: Target) -> dict[int, int]:
    """For each number of rows that a tile may have, the most vectors that fit in registers beside them."""
    widths = [layout.vectors] if target.registers > 16 and not digits else [layout.vectors, -(-layout.vectors // 2)]
    # The registers hold the sums, the weights, one input, and a mask or a product. fp8 needs both.
    sums, spare = digits.parts if digits else 1, 2 + (layout.format.name == "fp8")
    shapes = {
        rows: max(fitting)
        for rows in range(1, _MOST_ROWS + 1)
        if (fitting := [vectors for vectors in widths if (rows * sums + 1) * vectors + spare <= target.registers])
    }
    if digits and target.sums_bytes and target.cpu == "znver4":
        # There, a tall tile of one vector is fastest: it unpacks each code least often, and loads are to spare.
        return {rows: shapes[rows] for rows in range(1, 5)} | {_TALL_SUMS // sums: 1}
    return shapes


def instructions_per_line(layout: Layout, digits: Digits | None, rows: int) -> int:
    """About how many vector instructions a tile spends on 64 bytes of weights: to widen them, and for each row."""
    weight_vectors = 512 // layout.format.bits // layout.lanes
    if digits:
        return weight_vectors * digits.bits * (rows * digits.parts + 1) // 32
    return weight_vectors * (rows + (4 if layout.format.is_quantised else layout.format.bits < 32))


def multiply_tile(code: Code, tile: Tile, digits: Digits | None) -> None:
    if digits:
        _integer_tile(code, tile, digits)
    elif tile.layout.format.is_quantised:
        _fp8_tile(code, tile)
    else:
        totals = _float_products(code, tile, code.constant(0), tile.inputs, code.constant(0))
        for (row, number), total in totals.items():
            sums = tile.sums_at(row, number)
            sums.store(sums.load(tile.layout.lanes) + total)


def _fp8_tile(code: Code, tile: Tile) -> None:
    """Each block is summed apart, and then scaled."""
    size = tile.layout.format.block
    for start in code.range(0, tile.inputs, size):
        offset = start // size * tile.layout.slice_type.itemsize
        totals = _float_products(code, tile, start, (start + size).apply("smin", tile.inputs), offset)
        scales = [column.scale_and_offset(0)[0] for column in tile.columns(code, offset)]
        for (row, number), total in totals.items():
            sums = tile.sums_at(row, number)
            sums.store(total.fma(scales[number], sums.load(code.lanes)))


def _float_products(code: Code, tile: Tile, start: Value, end: Value, first: Value) -> dict[tuple[int, int], Variable]:
    """The sums for some inputs, whose rows of words follow each other from the slice that is `first` bytes in."""
    layout = tile.layout
    totals = {place: code.variable(code.constant(0, F32, layout.lanes)) for place in tile.places()}
    x = [tile.x.at(code.constant(row)) for row in range(tile.rows)]
    index, offset = code.variable(start), code.variable(first)
    with code.loop() as leave_if:
        tile.prefetch()
        for place in range(layout.word_inputs):
            weights = [column.unscaled(0, place) for column in tile.columns(code, offset)]
            for row in range(tile.rows):
                value = x[row][index].spread(layout.lanes)
                for number, weight in enumerate(weights):
                    totals[row, number].set(weight.fma(value, totals[row, number]))
            index.set(index + 1)
            leave_if(index.equals(end))
        offset.set(offset + layout.width * layout.word_bits // 8)
    return totals


def _integer_tile(code: Code, tile: Tile, digits: Digits) -> None:
    """Each group of inputs is summed exactly, and then scaled. A step is whole groups, and whole chunks of codes."""
    layout, form, lanes = tile.layout, tile.layout.format, code.lanes
    step = max(digits.inputs, chunk_codes(form.bits))
    for number in code.range(0, tile.inputs.ceil_div(step)):
        steps = form.block // step
        columns, within = tile.columns(code, number // steps * layout.slice_type.itemsize), number % steps
        for _ in range(step * form.bits // 32):
            tile.prefetch()
        for start in range(0, step, digits.inputs):
            group = (number * (step // digits.inputs) + start // digits.inputs) * digits.words
            x = [(tile.x.at(code.constant(row)) + group).viewed(I32) for row in range(tile.rows)]
            quads = range(start // 4, (start + digits.inputs) // 4)
            totals = _integer_products(code, tile, digits, x, columns, quads, within * (step * form.bits // 32))
            for place, column in enumerate(columns):
                scale, offset = column.scale_and_offset((within * step + start) // form.group)
                for row in range(tile.rows):
                    (x_scale, x_sum, _), sums = digits.extras(x[row]), tile.sums_at(row, place)
                    total = (totals[row, place].to(F32) * scale).fma(x_scale[0], sums.load(lanes))
                    sums.store(total if offset is None else offset.fma(x_sum[0], total))


def _integer_products(
    code: Code, tile: Tile, digits: Digits, x: list[Pointer], columns: list[Column], quads: range, first_word: Value
) -> dict[tuple[int, int], Value]:
    """One group's sums. Each digit has its own until they are joined, where any overflow on the way cancels."""
    lanes, levels = code.lanes, Levels.of(tile.layout.format)
    is_narrow = digits.bits == 8 and not code.target.sums_bytes
    # This many quads' products fit in 16 bits.
    narrow_quads = 2**15 // (2 * 128 * max(levels.bytes))
    zero = code.constant(0, I32, lanes)
    totals = {(row, number, digit): zero for row, number in tile.places() for digit in range(digits.parts)}
    narrow: dict[tuple[int, int, int], Value] = {}
    if levels.lowest or digits.is_signed:
        totals |= {(row, number, 0): digits.extras(x[row])[2][0].spread(lanes) for row, number in tile.places()}
    for count, quad in enumerate(quads):
        words = [column.quad(quad, first_word) for column in columns]
        words = [each ^ _SIGN_BITS for each in words] if digits.is_signed else words
        for half in range(digits.bits // 8):
            weights = words if digits.bits == 8 else [(each >> 8 * half) & _EVEN_BYTES for each in words]
            for row, digit in product(range(tile.rows), range(digits.parts)):
                inputs = x[row][digit * digits.digit_words + count * digits.bits // 8 + half].spread(lanes)
                for number, weight in enumerate(weights):
                    key = row, number, digit
                    if is_narrow:
                        pairs = byte_pair_products(code, weight, inputs)
                        narrow[key] = settled(code, narrow[key] + pairs if key in narrow else pairs)
                    elif digits.bits == 8:
                        totals[key] = add_byte_products(code, totals[key], weight, inputs)
                    else:
                        totals[key] = settled(code, totals[key] + pair_products(code, weight, inputs))
        if is_narrow and (quad == quads[-1] or (count + 1) % narrow_quads == 0):
            ones = code.constant(1, I16, 2 * lanes)
            totals = {key: total + pair_products(code, narrow.pop(key), ones) for key, total in totals.items()}
    return {
        place: sum((totals[*place, n] << n * digits.bits for n in range(1, digits.parts)), totals[*place, 0])
        for place in tile.places()
    }
