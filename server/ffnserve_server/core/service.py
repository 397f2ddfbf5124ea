"""The one way in for every transport. It admits, validates, queues and counts."""

import hmac
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from ..engine import Array, Device
from ..errors import RequestError, too_large, wrong_width
from .batch import Job
from .dispatcher import Dispatcher
from .metrics import Metrics, OtherWorkers, Sample, add_up, process_samples
from .model import Model
from .plan import Plan
from .records import Record
from .repository import Repository
from .request import FLOAT32, Lengths, Result
from .settings import Settings
from .ticket import LARGE_BYTES, WAIT, Ledger, Steps, Ticket, explain
from .validation import all_finite, finite_rows, is_engine_ready, sequence_lengths


class Service:
    """A transport calls `admit`, and has the ticket run its steps, of which `run` is the middle one."""

    # These are set by `open`.
    repository: Repository
    batch_tokens: int
    _dispatcher: Dispatcher

    def __init__(self, settings: Settings, others: OtherWorkers | None = None) -> None:
        """`settings` are this worker's share."""
        self.settings, self._others = settings, others
        self._timeout, self._max_reply_bytes = settings.timeout, settings.max_reply_bytes
        self._max_body_bytes, self._max_json_bytes = settings.max_body_bytes, settings.max_json_bytes
        self.state: Literal["loading", "ready", "draining"] = "loading"
        self.device: Device | None = None
        self.metrics = Metrics(others.inherited_samples() if others else [])
        self.ledger = Ledger(settings.max_pending_bytes, self.metrics)
        self.observers = self.ledger.observers  # A transport makes a record of each request only if there are any.
        self.key = settings.api_key.get_secret_value().encode() if settings.api_key else b""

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

    def accepts(self, authorization: bytes) -> bool:
        """Whether the value of a caller's Authorization header lets it in."""
        scheme, _, token = authorization.partition(b" ")
        return not self.key or (scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self.key))

    def check_key(self, authorization: bytes) -> None:
        if not self.accepts(authorization):
            message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
            raise RequestError("unauthorized", message)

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

    def admit(self, request_id: bytes, model_name: str, on_done: Callable[[Any], None]) -> Ticket:
        """`model_name` labels the request in the metrics. It is a loaded model's or empty, so that labels stay few."""
        return Ticket(self.ledger, request_id, model_name, self._timeout, on_done)

    def refuse(self, request_id: bytes, model_name: str, error: Exception, record: Record | None) -> RequestError:
        """Counts a request that was not admitted, and gives what to tell its caller."""
        refusal = explain(request_id, error)
        self.metrics.requests[model_name, refusal.code] += 1
        if record:
            record.model = model_name
            self.ledger.report(record, refusal.code)
        return refusal

    def buffer(self, size: int) -> memoryview:
        """Room for `size` bytes of rows, in the memory that the device reads fastest."""
        allocate = self.device.buffer if self.device else np.empty
        return allocate((size,), np.dtype(np.uint8)).data

    def check_body_size(self, size: int, is_json: bool) -> None:
        if is_json and size > self._max_json_bytes and self._max_json_bytes < self._max_body_bytes:
            raise too_large("body", size, "--max-json-bytes", self._max_json_bytes)
        if size > self._max_body_bytes:
            raise too_large("body", size, "--max-body-bytes", self._max_body_bytes)

    def check_reply_size(self, size: int) -> None:
        if size > self._max_reply_bytes:
            raise too_large("reply", size, "--max-reply-bytes", self._max_reply_bytes)

    def run(self, ticket: Ticket, plan: Plan, rows: Array, lengths: Lengths, out: Array | None = None) -> Steps[Result]:
        """The plan holds the request to one version of its model. The ticket must hold the bytes of `rows`.

        With `out`, which has the result's shape in float32, the result is put there. If the request fails, a batch may
        still write to it afterwards.
        """
        tokens, width = rows.shape
        if width != plan.d_in:
            raise wrong_width(width, plan.model_name, plan.d_in)
        if out is None:
            # A reading has an index beside each activation, and the two are then copied apart.
            ticket.hold(plan.result_rows(tokens, lengths) * plan.result_width * (16 if plan.reading else 4))
        sequences = None
        if lengths is not None or plan.is_sequence:
            sequences = yield from ticket.compute(tokens, sequence_lengths, plan, tokens, lengths)
        half_types = plan.key.program.device.half_types
        if not is_engine_ready(rows, half_types):
            ticket.hold(4 * rows.size)
            rows = yield from ticket.compute(rows.nbytes, finite_rows, rows, half_types)
        elif rows.size > LARGE_BYTES or not all_finite(rows):
            yield from ticket.compute(rows.nbytes, finite_rows, rows, half_types)

        job = Job(ticket, plan, rows, sequences, out)
        if plan.router and self.settings.expert_metrics:
            job.choices = []
        if tokens:
            self._dispatcher.submit(job)
            try:
                yield WAIT
            except GeneratorExit:  # The ticket was closed.
                self._dispatcher.cancel(job)
                raise
            if job.error:
                self._dispatcher.cancel(job)
                raise RequestError(job.error.code, str(job.error))  # The job's own would tie it to this frame.
        else:
            job.output, job.started = np.empty((0, plan.result_width * (2 if plan.reading else 1)), FLOAT32), job.queued

        ticket.tokens = tokens
        for experts in job.choices or ():
            self.metrics.count_experts(plan.model_name, plan.layer_name, experts)
        queue_seconds = job.started - job.queued
        self.metrics.queue_seconds.observe(queue_seconds)
        if record := ticket.record:
            record.layer, record.queue_seconds, record.compute_seconds = (
                plan.layer_name,
                queue_seconds,
                job.compute_seconds,
            )
        output, neurons = job.output, None
        if plan.reading:
            output, neurons = yield from ticket.compute(output.nbytes, _values_and_indices, output)
        return Result(output, neurons, plan.manifest.fingerprint, queue_seconds, job.compute_seconds)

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
        yield from process_samples(worker)
        if self.device:
            yield "device_busy_seconds", "_total", worker | {"device": self.device.name}, self.metrics.busy_seconds
            for name, model in self.repository.models.items():
                version = {"fingerprint": model.manifest.fingerprint, "manifest_digest": model.manifest.digest}
                yield "model_loaded", "", {"model": name} | version, 1
            for name in self.repository.failures:
                yield "model_failed", "", {"model": name}, 1


def _values_and_indices(pairs: Array) -> tuple[Array, Array]:
    """[tokens, 2 * count] -> [tokens, count] twice"""
    return pairs[:, 1::2].copy(), pairs[:, ::2].astype(np.int32)
