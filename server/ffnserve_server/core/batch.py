"""A request on its way through the engine, and the work of one batch: join, run, hand back."""

import logging
from collections.abc import Sequence
from time import monotonic
from typing import Any

import numpy as np

from ffnserve_ir.folder.files import ChangedFileError

from ..engine import Array, Program
from ..errors import RequestError, files_changed, our_fault
from .plan import BatchKey, Plan
from .request import FLOAT32, NO_ROWS, Reading
from .scheduler import Piece
from .ticket import Ticket
from .validation import all_finite

log = logging.getLogger("ffnserve")


class Job:
    """`rows` is [tokens, d_in] in a type that the device takes, all finite, with any sequences back to back."""

    __slots__ = (
        *("choices", "compute_seconds", "computed", "counted_until", "done", "ends", "error", "lengths", "output"),
        *("plan", "queued", "rows", "sequences_taken", "started", "taken", "ticket", "tokens"),
    )

    def __init__(
        self, ticket: Ticket, plan: Plan, rows: Array, lengths: Sequence[int] | None, out: Array | None = None
    ) -> None:
        self.ticket, self.plan = ticket, plan
        self.rows, self.lengths = rows, lengths
        self.tokens = len(rows)
        self.ends = np.cumsum(lengths) if plan.is_pooled and lengths else None
        self.taken = self.sequences_taken = 0
        self.computed = 0  # This many rows have their result. Batches that overlap may end in any order.
        self.queued = monotonic()
        self.started = self.compute_seconds = self.counted_until = 0.0
        self.done = False
        self.output = NO_ROWS if out is None else out  # For a reading, each index is followed by its activation.
        self.error: RequestError | None = None
        self.choices: list[Array] | None = None  # If this is a list, each batch adds the experts that its rows chose.

    @property
    def takes_padding(self) -> bool:
        return self.plan.manifest.takes_padding

    def place_of(self, start: int, stop: int) -> slice:
        """The rows of the output that come from these tokens."""
        return slice(start, stop) if self.ends is None else slice(*self.ends.searchsorted([start, stop], "right"))


Batch = list[Piece[Job]]
Failures = list[tuple[Job, RequestError]]


def run_batch(batch: Batch) -> Failures:
    """Fills in each job's output. If the batch fails, its pieces run alone, so that only the one at fault fails."""
    try:
        return _run(batch)
    except ChangedFileError:  # onnxruntime reads the weights again for a layer's first gradient.
        return [(piece.job, files_changed()) for piece in batch]
    except Exception:
        if len(batch) > 1:
            return [failure for piece in batch for failure in run_batch([piece])]
        log.exception("the engine failed on a request")
        return [(batch[0].job, our_fault())]


def _run(batch: Batch) -> Failures:
    key = batch[0].job.plan.key
    inputs = [job.rows if stop - start == job.tokens else job.rows[start:stop] for job, start, stop in batch]
    room = _room_for(batch[0], key) if len(batch) == 1 else None
    if room is not None:
        y = key.program.run(inputs, out=room)
        outputs = [y]
    elif key.edits or key.reads:
        y, outputs = _run_on_neurons(key, inputs, [piece.job for piece in batch])
    elif key.program.is_sequence:
        y, outputs = _run_padded(key.program, inputs)
    else:
        y = key.program.run(inputs)
        outputs = _split(y, inputs)
    if batch[0].job.choices is not None:
        _note_choices(batch, inputs)
    # A device that checks its own results leaves only the first column to be looked at.
    columns = 1 if key.program.device.marks_failed_rows else None
    suspect = not all_finite(y[..., :columns])
    failures = []
    for (job, start, stop), output in zip(batch, outputs, strict=True):
        if suspect and not all_finite(output[:, :columns]):
            row = job.place_of(start, stop).start + int(np.isfinite(output[:, :columns]).all(axis=1).argmin())
            failures.append((job, _not_finite(f"{'sequence' if job.plan.is_pooled else 'token'} {row}", output)))
        elif stop - start == job.tokens and job.output is NO_ROWS:
            job.output = output
        elif room is None:
            _whole_output(job, output.shape[1], output.dtype)[job.place_of(start, stop)] = output
    return failures


def _room_for(piece: Piece[Job], key: BatchKey) -> Array | None:
    """The piece's place in its job's output, if the program can write there and so save a copy."""
    job, start, stop = piece
    if (stop - start == job.tokens and job.output is NO_ROWS) or key.edits or key.reads or not key.program.takes_out:
        return None
    return _whole_output(job, key.program.d_out, FLOAT32)[start:stop]


def _whole_output(job: Job, width: int, dtype: np.dtype[Any]) -> Array:
    with job.plan.making_output:
        if job.output is NO_ROWS:
            job.output = np.empty((job.plan.result_rows(job.tokens, job.lengths), width), dtype)
        return job.output


def _note_choices(batch: Batch, inputs: list[Array]) -> None:
    """The router runs once more. That is little beside the experts, and no engine need know of the counting."""
    router = batch[0].job.plan.router
    assert router is not None
    for (job, _, _), pairs in zip(batch, _split(router.run(inputs), inputs), strict=True):
        assert job.choices is not None
        job.choices.append(pairs[:, ::2])


def _not_finite(row: str, output: Array) -> RequestError:
    problem = "is not finite; its input is too large for this model's precision"
    if output.dtype != FLOAT32:
        problem = f"is too large for {output.dtype}; send float32"
    return RequestError("non_finite_result", f"the result for {row} {problem}")


def _split(y: Array, inputs: list[Array]) -> list[Array]:
    """The rows of `y` that belong to each input."""
    if len(inputs) == 1:
        return [y]
    outputs, start = [], 0
    for rows in inputs:
        stop = start + len(rows)
        outputs.append(y[start:stop])
        start = stop
    return outputs


def _run_padded(program: Program, inputs: list[Array]) -> tuple[Array, list[Array]]:
    lengths = [len(rows) for rows in inputs]
    x = program.device.buffer((len(inputs), max(lengths), program.d_in), inputs[0].dtype)
    for padded, rows in zip(x, inputs, strict=True):
        padded[: len(rows)] = rows
        padded[len(rows) :] = 0
    y = program.run(x, mask=np.arange(max(lengths)) < np.array(lengths)[:, None])
    return y, [padded[:length] for padded, length in zip(y, lengths, strict=True)]


def _run_on_neurons(key: BatchKey, inputs: list[Array], jobs: list[Job]) -> tuple[Array, list[Array]]:
    """Each job's edits and choice of neurons apply to its own rows alone."""
    program, tokens, d_hidden = key.program, sum(map(len, inputs)), jobs[0].plan.d_hidden
    row_numbers = _split(np.arange(tokens), inputs)
    extras: dict[str, Array] = {}
    if key.edits:
        tables = [(job.plan.edits, numbers) for job, numbers in zip(jobs, row_numbers, strict=True) if job.plan.edits]
        extras["places"] = np.concatenate(
            [numbers[:, None] * d_hidden + table.neurons for table, numbers in tables], None
        )
        extras["changes"] = np.concatenate([np.tile(table.changes, (len(numbers), 1)) for table, numbers in tables])
    if not key.reads:
        y = program.run(inputs, **extras)
        return y, _split(y, inputs)
    choices = [_columns(job.plan.reading, d_hidden) for job in jobs if job.plan.reading]
    chosen = np.zeros((tokens, max(len(asked) for asked, _ in choices)), np.int64)
    for numbers, (asked, _) in zip(row_numbers, choices, strict=True):
        chosen[numbers, : len(asked)] = asked
    y = program.run(inputs, chosen=chosen, **extras)
    outputs = [pairs.take(order, axis=1) for pairs, (_, order) in zip(_split(y, inputs), choices, strict=True)]
    return y, [pairs.reshape(len(pairs), -1) for pairs in outputs]


def _columns(reading: Reading, d_hidden: int) -> tuple[Array, Array]:
    """The columns to ask the program for, and which of them goes in each column of the result.

    A program gives at most `d_hidden` columns, so a neuron that is named twice is read once.
    """
    if reading.neurons:
        return np.unique(reading.neurons, return_inverse=True)
    count = reading.width(d_hidden)
    return np.full(count, -1), np.arange(count)
