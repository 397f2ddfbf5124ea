"""What the access log and the traces are told of a request. No record is made while nothing observes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True)
class Record:
    """A transport fills in who asked for what, and the service how it went. The texts are the caller's own."""

    request_id: str
    transport: str  # This is http, unix, grpc or local.
    method: str  # It is HTTP's method, or the name of the call.
    target: str  # It is the URL's path and query, and empty on a transport that has no URL.
    peer: str
    trace_headers: dict[str, str]  # These are `traceparent` and `tracestate`, if the caller sent them.
    is_inference: bool = True
    started: float = field(default_factory=time.monotonic)
    seconds: float = 0
    outcome: str = ""  # This is ok, disconnected, or an error's code.
    model: str = ""
    layer: str = ""
    tokens: int = 0
    queue_seconds: float = 0
    compute_seconds: float = 0


Observer = Callable[[Record], None]
TRACE_HEADERS = ("traceparent", "tracestate")
