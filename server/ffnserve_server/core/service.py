"""The one way in for every transport. It admits, validates, queues and counts."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from ..engine import Array, Device
from ..errors import RequestError, quoted, too_large, wrong_width
from .batch import BatchKey, Job
from .dispatcher import Dispatcher
from .metrics import Metrics, OtherWorkers, Sample, add_up
from .model import Model
from .repository import Repository
from .request import FLOAT32, Request, Result
from .settings import Settings
from .ticket import LARGE_BYTES, Ledger, Step, Steps, Ticket
from .validation import check_neurons, finite_float32, is_engine_ready, sequence_lengths

# Pinning more memory than this for one body would stall the loop.
_MAX_DEVICE_BUFFER_BYTES = 1 << 25


class Service:
    """A transport calls `admit`, and has the ticket run its steps, of which `infer` is the middle one."""

    # These are set by `open`.
    repository: Repository
    batch_tokens: int
    _dispatcher: Dispatcher

    def __init__(self, settings: Settings, others: OtherWorkers | None = None) -> None:
        """`settings` are this worker's share."""
        self.settings, self._others = settings, others
        self.state: Literal["loading", "ready", "draining"] = "loading"
        self.device: Device | None = None
        self.metrics = Metrics(others.inherited_samples() if others else [])
        self.ledger = Ledger(settings.max_pending_bytes, self.metrics)

    def open(self, device: Device, repository: Repository, on_death: Callable[[str], None]) -> None:
        """Starts to serve the loaded models. `on_death` hears why, if the device can no longer compute."""
        self.device, self.repository = device, repository
        self.batch_tokens = self.settings.max_batch_tokens or device.batch_tokens
        self._dispatcher = Dispatcher(device, self.batch_tokens, self.metrics, on_death)
        if self.state == "loading":
            self.state = "ready"
        self.publish_samples()

    def close(self) -> None:
        if self.device:
            self._dispatcher.close()

    def check_ready(self) -> None:
        if self.state != "ready":
            raise RequestError(self.state, f"the server is {self.state}; try again shortly")

    def check_all_workers_ready(self) -> None:
        self.check_ready()
        if self._others and not self._others.all_loaded():
            raise RequestError("loading", "some workers are still loading; try again shortly")

    def model(self, name: str) -> Model:
        self.check_ready()
        return self.repository.get(name)

    def admit(self, request_id: bytes, on_done: Callable[[Any], None]) -> Ticket:
        return Ticket(self.ledger, request_id, self.settings.timeout, on_done)

    def pin_model(self, ticket: Ticket, name: str) -> Model:
        """The version that answers this ticket, even if the model is replaced or the server drains meanwhile."""
        if ticket.model is None:
            ticket.model, ticket.model_name = self.model(name), name
        return ticket.model

    def prepare(self, ticket: Ticket, request: Request) -> BatchKey:
        """Checks everything but the rows. A transport calls this early to learn the widths, or to refuse sooner."""
        model = self.pin_model(ticket, request.model)
        if request.fingerprint is not None and request.fingerprint != model.manifest.fingerprint:
            raise RequestError(
                "wrong_fingerprint",
                f"model {quoted(request.model)} has fingerprint {model.manifest.fingerprint}, "
                f"not {quoted(request.fingerprint)}; it has been replaced",
            )
        if request.timeout:
            ticket.deadline = min(ticket.deadline, ticket.started + request.timeout)
        edits, reads = bool(request.edits), request.reading is not None
        key = model.batch_key(request.model, request.layer, request.part, edits, reads)
        if edits or reads:
            check_neurons(request, key.program.d_hidden)
        return key

    def buffer(self, size: int) -> memoryview:
        """Room for `size` bytes of rows, in the memory that the device reads fastest."""
        if self.device is None or size > _MAX_DEVICE_BUFFER_BYTES:
            return np.empty(size, np.uint8).data
        return self.device.buffer((size // 4 + 1,)).view(np.uint8)[:size].data

    def check_reply_size(self, size: int) -> None:
        if size > self.settings.max_reply_bytes:
            raise too_large("reply", size, "--max-reply-bytes", self.settings.max_reply_bytes)

    def infer(self, ticket: Ticket, request: Request) -> Steps[Result]:
        """The ticket must hold the bytes of the request's rows already. This adds those of the result."""
        key, rows, reading = self.prepare(ticket, request), request.rows, request.reading
        program, manifest = key.program, self.pin_model(ticket, request.model).manifest
        tokens, width = rows.shape
        if width != program.d_in:
            raise wrong_width(width, request.model, program.d_in)
        # A reading has an index beside each activation, and the two are then copied apart.
        output_width = 2 * reading.width(program.d_hidden) if reading else program.d_out
        output_bytes = 4 * tokens * output_width
        ticket.hold(output_bytes * (2 if reading else 1) + (0 if is_engine_ready(rows) else 4 * tokens * width))

        lengths = None
        if request.lengths is not None or program.kind == "sequence":
            lengths = yield from ticket.compute(tokens, sequence_lengths, request, manifest)
        if tokens * width <= LARGE_BYTES:
            rows = finite_float32(rows)
        else:
            rows = yield from ticket.compute(rows.nbytes, finite_float32, rows)

        job = Job(key, rows, lengths, request.edits, reading, ticket.deadline, ticket.resume)
        if tokens:
            self._dispatcher.submit(job)
            try:
                yield Step.WAIT
            except GeneratorExit:  # The ticket was closed.
                self._dispatcher.cancel(job)
                raise
            if job.error:
                self._dispatcher.cancel(job)
                raise job.error
        else:
            job.output, job.started = np.empty((0, output_width), FLOAT32), job.queued

        ticket.tokens = tokens
        queue_seconds = job.started - job.queued
        self.metrics.queue_seconds.observe(queue_seconds)
        output, neurons = job.output, None
        if reading:
            output, neurons = yield from ticket.compute(output_bytes, _values_and_indices, output)
        return Result(output, neurons, manifest.fingerprint, queue_seconds, job.compute_seconds)

    def publish_samples(self) -> None:
        """Lets the other workers see this one's metrics."""
        if self._others and self.state == "ready":
            self._others.publish(add_up(self._samples()))

    def all_samples(self) -> list[Sample]:
        """The metrics of all workers together."""
        self.publish_samples()  # Another worker could otherwise next report less of ours than we do now.
        return add_up([*self._samples(), *(self._others.their_samples() if self._others else [])])

    def _samples(self) -> Iterator[Sample]:
        yield from self.metrics.samples()
        worker = {"worker": str(self._others.slot if self._others else 0)}
        yield "pending_bytes", "", worker, self.ledger.held
        yield "pending_limit_bytes", "", worker, self.ledger.limit
        if self.device:
            busy = self.metrics.compute_seconds.sum
            yield "device_busy_seconds", "_total", worker | {"device": self.device.name}, busy
            for name, model in self.repository.models.items():
                yield "model_loaded", "", {"model": name, "fingerprint": model.manifest.fingerprint}, 1
            for name in self.repository.failures:
                yield "model_failed", "", {"model": name}, 1


def _values_and_indices(pairs: Array) -> tuple[Array, Array]:
    """[tokens, 2 * count] -> [tokens, count] twice"""
    return pairs[:, 1::2].copy(), pairs[:, ::2].astype(np.int32)
