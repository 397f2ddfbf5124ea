"""Sends a span for each inference request to an OpenTelemetry collector. Only --otlp-endpoint imports this."""

import threading
import time
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from ..core.records import Record
from ..protocols.status import STATUSES

# A collector that is down delays the server's exit by no more than this.
_FLUSH_SECONDS = 5
_LONGEST_TEXT = 256


class Traces:
    """The sampler is OpenTelemetry's usual one, which obeys the caller's choice, and the OTEL_ variables apply."""

    def __init__(self, endpoint: str) -> None:
        if not urlsplit(endpoint).path.strip("/"):
            endpoint = f"{endpoint.rstrip('/')}/v1/traces"
        ours = {"service.name": "ffnserve", "service.version": version("ffnserve")}
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer, self._propagator = self._provider.get_tracer("ffnserve"), TraceContextTextMapPropagator()

    def observe(self, record: Record) -> None:
        """The span is made once the request has ended, so that the request's own path knows nothing of traces."""
        if not record.is_inference:
            return
        ended = time.time_ns()
        span = self._tracer.start_span(
            f"infer {record.model}".strip(),
            self._propagator.extract(record.trace_headers),
            SpanKind.SERVER,
            start_time=ended - round(record.seconds * 1e9),
        )
        if span.is_recording():
            span.set_attributes(_attributes(record))
            if STATUSES.get(record.outcome, 0) >= 500:  # By convention, a caller's mistake is no error of the server's.
                span.set_status(StatusCode.ERROR, record.outcome)
        span.end(ended)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _attributes(record: Record) -> dict[str, str | int | float]:
    found: dict[str, str | int | float] = {
        "client.address": record.peer,
        "url.path": record.target.partition("?")[0][:_LONGEST_TEXT],
        "ffnserve.method": record.method,
    }
    for name in ("request_id", "transport", "outcome", "model", "layer", "tokens", "queue_seconds", "compute_seconds"):
        found[f"ffnserve.{name}"] = getattr(record, name)
    return {name: value for name, value in found.items() if value != ""}
