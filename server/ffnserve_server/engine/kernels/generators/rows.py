"""What surrounds the matrix products: norms, residuals and the rounding of inputs. A task is one token."""

from ..activations import ROUNDER, spoiled_by
from ..codegen.code import Code
from ..codegen.step import Rows, Tasks
from ..codegen.values import F32, F64, I16, I32, Pointer, Value
from ..matmul.packing import Layout
from ..matmul.tiles import code_words, pair_order

MAGNITUDE_BITS = 0x7FFFFFFF
_LARGEST_CODE = 32767
_SMALLEST_SCALE = 2.0**-126  # Below this, a float32 has no finite inverse.


def _moments(code: Code, row: Pointer, width: Value, centred: bool, divisor: Value, eps: Value) -> tuple[Value, Value]:
    """A row's mean, or 0 if it is not `centred`, and the root of its squares about that, over `divisor`, plus `eps`."""
    mean = code.constant(0, F32)
    if centred:
        total = code.variable(code.constant(0, F64, code.lanes))
        for span in code.spans(width):
            total.set(total + span.load(row).to(F64))
        mean = (total.fold("add") / width.to(F64)).to(F32)
    squares = code.variable(code.constant(0, F64, code.lanes))
    for span in code.spans(width):
        difference = span.inside(span.load(row) - mean)
        squares.set(squares + (difference * difference).to(F64))
    sum_of_squares = squares.fold("add").to(F32)
    # Dividing by an infinite size would turn the row into zeros.
    return mean, spoiled_by(sum_of_squares, (sum_of_squares / divisor + eps).apply("sqrt"))


def normalise(
    code: Code,
    tasks: Tasks,
    x: Rows,
    y: Rows,
    centred: bool,
    divisor: Value,
    eps: Value,
    outer_eps: Value,
    size_of_zero: Value,
    gain: Pointer,
    bias: Pointer,
) -> None:
    """y = (x - mean) / (size + outer_eps) * gain + bias"""
    for token in code.range(tasks.first, tasks.last):
        mean, size = _moments(code, x.at(token), x.width, centred, divisor, eps)
        inverse = code.constant(1, F32) / (size_of_zero.where(size.equals(0), size) + outer_eps)
        for span in code.spans(x.width):
            normal = (span.load(x.at(token)) - mean) * inverse
            span.store(y.at(token), normal.times_plus(span.load(gain), span.load(bias)))


def restore(code: Code, tasks: Tasks, x: Rows, y: Rows, centred: bool, divisor: Value, size_of_zero: Value) -> None:
    """Gives y the size and the mean of x, as a sparse autoencoder that normalised x does."""
    for token in code.range(tasks.first, tasks.last):
        mean, size = _moments(code, x.at(token), x.width, centred, divisor, code.constant(0, F32))
        size = size_of_zero.where(size.equals(0), size)
        for span in code.spans(y.width):
            span.store(y.at(token), span.load(y.at(token)).times_plus(size, mean))


def affine(
    code: Code, tasks: Tasks, x: Rows, y: Rows, gain: Pointer | None, bias: Pointer | None, residual: Rows | None
) -> None:
    """y = x * gain + bias + residual"""
    for token in code.range(tasks.first, tasks.last):
        for span in code.spans(y.width):
            value = span.load(x.at(token))
            if gain is not None:
                value = value * span.load(gain)
            if bias is not None:
                value = value + span.load(bias)
            if residual is not None:
                value = value + span.load(residual.at(token))
            span.store(y.at(token), value)


def round_inputs(code: Code, tasks: Tasks, x: Rows, codes: Rows, layout: Layout) -> None:
    """Rounds each group of each row to 16-bit integers with a scale of its own, for an integer format's tiles."""
    size, lanes = layout.format.group, code.lanes
    last_group = code.array(F32, size)
    for token in code.range(tasks.first, tasks.last):
        for group in code.range(0, x.width.ceil_div(size)):
            source = code.variable(code.address(x.at(token) + group * size))
            with code.when((group + 1) * size > x.width):
                for start in range(0, size, lanes):
                    (last_group + start).store(code.span_at(group * size + start, x.width).load(x.at(token)))
                source.set(code.address(last_group))
            values = code.pointer(source, F32).load(size)
            # As integers, NaN is above infinity and that is above any number, so the scale passes an overflow on.
            peak = (values.viewed(I32) & MAGNITUDE_BITS).fold("smax").viewed(F32)
            scale = peak / _LARGEST_CODE + _SMALLEST_SCALE
            rounded = values.times_plus(code.constant(1, F32) / scale, ROUNDER).viewed(I32).to(I16)
            target = codes.at(token) + group * code_words(layout)
            target.store(rounded.shuffled(pair_order(layout)))
            target[size // 2] = spoiled_by(peak, scale)
            target.viewed(I32)[size // 2 + 1] = rounded.to(I32).fold("add") * -1
