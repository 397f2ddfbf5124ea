"""A request on its way through the engine, and the work of one batch: join, run, hand back."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from ..engine import Array, Program
from ..errors import RequestError, our_fault
from .scheduler import Piece

log = logging.getLogger("ffnserve")


class Job:
    __slots__ = (
        *("chosen", "compute_seconds", "deadline", "done", "edit", "lengths", "output", "program"),
        *("queued", "rows", "started", "taken", "tokens"),
    )
    done: asyncio.Future[None]
    output: Array
    queued: float
    # Only for a program that takes them.
    edit: Sequence[tuple[int, float]]
    chosen: Array  # the neurons to read; -1 stands for the neuron of that rank

    def __init__(self, program: Program, rows: Array, lengths: Sequence[int] | None, deadline: float) -> None:
        """`rows` is [tokens, d_in] in float32, with any sequences back to back."""
        self.program, self.rows, self.deadline = program, rows, deadline
        self.lengths = None if lengths is None else deque(filter(None, lengths))
        self.tokens, self.taken = len(rows), 0
        self.started = self.compute_seconds = 0.0


Batch = list[Piece[Job]]
Failures = list[tuple[Job, RequestError]]


def all_finite(values: Array) -> bool:
    # One pass and no temporary. The squares of finite numbers can overflow, so only a finite sum settles it.
    return math.isfinite(np.vdot(values, values)) or bool(np.isfinite(values).all())


def run_batch(batch: Batch) -> Failures:
    """Fills in each job's output. If the batch fails, its pieces run alone, so that only the one at fault fails."""
    try:
        return _run(batch)
    except Exception:
        if len(batch) > 1:
            return [failure for piece in batch for failure in run_batch([piece])]
        log.exception("the engine failed on a request")
        return [(batch[0].job, our_fault())]


def _run(batch: Batch) -> Failures:
    program = batch[0].job.program
    inputs = [job.rows if stop - start == job.tokens else job.rows[start:stop] for job, start, stop in batch]
    if program.d_hidden:
        y, outputs = _run_on_neurons(program, inputs, [piece.job for piece in batch])
    else:
        y, outputs = (_run_joined if program.kind == "position_wise" else _run_padded)(program, inputs)
    suspect = not all_finite(y)
    failures = []
    for (job, start, stop), output in zip(batch, outputs, strict=True):
        if suspect and not all_finite(output):
            row = start + int(np.isfinite(output).all(axis=1).argmin())
            message = f"the result for token {row} is not finite; its input is too large for this model's precision"
            failures.append((job, RequestError("non_finite_result", message)))
        elif stop - start == job.tokens:
            job.output = output
        else:
            if not hasattr(job, "output"):
                job.output = np.empty((job.tokens, output.shape[1]), output.dtype)
            job.output[start:stop] = output
    return failures


def _run_joined(program: Program, inputs: list[Array], **extras: Array) -> tuple[Array, list[Array]]:
    y = program.run(inputs, **extras)
    stop = 0
    return y, [y[stop : (stop := stop + len(rows))] for rows in inputs]


def _run_padded(program: Program, inputs: list[Array]) -> tuple[Array, list[Array]]:
    lengths = [len(rows) for rows in inputs]
    x = program.device.buffer((len(inputs), max(lengths), program.d_in))
    for padded, rows in zip(x, inputs, strict=True):
        padded[: len(rows)] = rows
        padded[len(rows) :] = 0
    y = program.run(x, mask=np.arange(max(lengths)) < np.array(lengths)[:, None])
    return y, [padded[:length] for padded, length in zip(y, lengths, strict=True)]


def _run_on_neurons(program: Program, inputs: list[Array], jobs: list[Job]) -> tuple[Array, list[Array]]:
    """Each job's edits and choice of neurons apply to its own rows alone."""
    stops = np.cumsum([len(rows) for rows in inputs])
    spans = [(job, np.arange(stop - len(rows), stop)) for job, rows, stop in zip(jobs, inputs, stops, strict=True)]
    extras: dict[str, Array] = {}
    if hasattr(jobs[0], "edit"):
        places = [rows[:, None] * program.d_hidden + [index for index, _ in job.edit] for job, rows in spans]
        values = [np.tile([value for _, value in job.edit], len(rows)) for job, rows in spans]
        extras.update(places=np.concatenate(places, None), values=np.concatenate(values, dtype=np.float32))
    if not hasattr(jobs[0], "chosen"):
        return _run_joined(program, inputs, **extras)
    chosen = np.zeros((stops[-1], max(len(job.chosen) for job in jobs)), np.int64)
    for job, rows in spans:
        chosen[rows, : len(job.chosen)] = job.chosen
    y, pairs = _run_joined(program, inputs, chosen=chosen, **extras)
    return y, [own[:, : len(job.chosen)].reshape(len(own), -1) for job, own in zip(jobs, pairs, strict=True)]
