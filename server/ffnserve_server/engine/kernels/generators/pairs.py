"""Moves rows between tokens and pairs. A pair is a token and one of its chosen experts.

The pairs are sorted by expert, so that each expert's rows lie together and its weights are read once. For each token,
`choices` has its experts' numbers, each followed by its weight, and `places` has the rows of its pairs.
"""

from ..codegen.code import Code
from ..codegen.memory import Slot
from ..codegen.step import Rows, Tasks
from ..codegen.values import F32, I32, I64, Pointer, Value
from ..matmul.projection import BLOCK_ROWS, BLOCK_WORDS


def _expert(choices: Rows, token: Value, slot: Value) -> Value:
    return choices.at(token)[slot * 2].to(I64)


def _weight(choices: Rows, token: Value, slot: Value) -> Value:
    return choices.at(token)[slot * 2 + 1]


def _place(places: Rows, token: Value, slot: Value) -> Value:
    return places.at(token).viewed(I32)[slot].to(I64)


def sort_pairs(
    code: Code, tasks: Tasks, choices: Rows, places: Rows, blocks: Rows, experts: Value, scratch: Pointer
) -> None:
    """Fills `places`, and the table of blocks that `project` takes. It is one task."""
    tokens, top_k = tasks.frame[Slot.TOKENS], places.width
    counts, next_rows = scratch.viewed(I64), scratch.viewed(I64) + experts
    for expert in code.range(0, experts):
        counts[expert] = 0
    busiest = code.variable(0)
    for token in code.range(0, tokens):
        for slot in code.range(0, top_k):
            expert = _expert(choices, token, slot)
            counts[expert] = counts[expert] + 1
            busiest.set(busiest.apply("smax", counts[expert]))

    # Threads claim long runs of tasks first and single ones last, so the idle experts must come before the busy ones.
    row, block = code.variable(0), code.variable(0)
    for load in code.range(1, busiest.apply("smin", BLOCK_ROWS) + 1):
        for expert in code.range(0, experts):
            count = counts[expert]
            with code.when(count.apply("smin", BLOCK_ROWS).equals(load)):
                next_rows[expert], pieces = row, count.ceil_div(BLOCK_ROWS)
                for piece in code.range(0, pieces):
                    rows = (piece + 1) * count // pieces - piece * count // pieces
                    for word, value in zip(range(BLOCK_WORDS), (expert, row, rows), strict=True):
                        blocks.at(block).viewed(I32)[word] = value.to(I32)
                    row.set(row + rows)
                    block.set(block + 1)
    tasks.frame[Slot.PAIRS], tasks.frame[Slot.BLOCK_COUNT] = row, block

    for token in code.range(0, tokens):
        for slot in code.range(0, top_k):
            expert = _expert(choices, token, slot)
            places.at(token).viewed(I32)[slot] = next_rows[expert].to(I32)
            next_rows[expert] = next_rows[expert] + 1


def dispatch(code: Code, tasks: Tasks, x: Rows, pairs: Rows, choices: Rows, places: Rows, weigh: bool) -> None:
    """Copies each token's row to its pairs."""
    for token in code.range(tasks.first, tasks.last):
        for slot in code.range(0, places.width):
            target, weight = pairs.at(_place(places, token, slot)), _weight(choices, token, slot)
            for span in code.spans(x.width):
                values = span.load(x.at(token))
                span.store(target, values * weight if weigh else values)


def combine(code: Code, tasks: Tasks, pairs: Rows, y: Rows, choices: Rows, places: Rows, weigh: bool) -> None:
    for token in code.range(tasks.first, tasks.last):
        for span in code.spans(y.width):
            total = code.variable(code.constant(0, F32, code.lanes))
            for slot in code.range(0, places.width):
                values = span.load(pairs.at(_place(places, token, slot)))
                total.set(values.fma(_weight(choices, token, slot), total) if weigh else values + total)
            span.store(y.at(token), total)


def spread(code: Code, tasks: Tasks, hidden: Rows, y: Rows, choices: Rows, places: Rows) -> None:
    for token in code.range(tasks.first, tasks.last):
        overflow = _weight(choices, token, code.constant(0)) * 0  # This is NaN if the router has overflowed.
        for span in code.spans(y.width):
            span.store(y.at(token), code.constant(0, F32, code.lanes))
        for slot in code.range(0, places.width):
            target = y.at(token) + _expert(choices, token, slot) * hidden.width
            for span in code.spans(hidden.width):
                span.store(target, span.load(hidden.at(_place(places, token, slot))) + overflow)


def edit(
    code: Code,
    tasks: Tasks,
    hidden: Rows,
    first: Value,
    total: Value,
    offsets: bool,
    choices: Rows | None,
    places: Rows | None,
) -> None:
    """Applies those of the frame's edits that fall in these rows or pairs. It is one task."""
    edited = code.pointer(tasks.frame[Slot.EDIT_PLACES], I64)
    changes = code.pointer(tasks.frame[Slot.EDIT_CHANGES], F32)
    for number in code.range(0, tasks.frame[Slot.EDIT_COUNT]):
        token, neuron = edited[number] // total, edited[number] % total - first
        run, factor = neuron // hidden.width, changes[number * 2]
        offset = changes[number * 2 + 1] if offsets else factor.like(0)
        for slot in code.range(0, 1 if places is None else places.width):
            wanted, row = (
                (_expert(choices, token, slot), _place(places, token, slot)) if choices and places else (0, token)
            )
            with code.when((neuron >= 0) & run.equals(wanted)):
                value = hidden.at(row) + neuron % hidden.width
                value.store(offset.where(factor.equals(0), value.load() * factor + offset))
