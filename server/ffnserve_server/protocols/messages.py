"""A request and its reply as a protocol sees them, whatever carried their bytes."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..core.request import Result
from ..core.ticket import Steps

Body = bytes | memoryview
Headers = list[tuple[bytes, bytes]]


class Head(NamedTuple):
    """All of a request but its body."""

    method: bytes
    path: str  # It is decoded, and has no root path.
    query: bytes
    headers: dict[bytes, bytes]  # Their names are in lower case.


class Reply(NamedTuple):
    status: int
    headers: Headers  # The transport adds the length and the request's id.
    chunks: Sequence[Body]


class Call(Protocol):
    """One request to an inference route. Making one checks all that can be checked before the body comes."""

    is_json: bool

    def expected_bytes(self, size: int, sample: bytes) -> int:
        """About how much memory a body of `size` bytes will need, with its reply. `sample` is how the body starts."""

    def answer(self, body: Body) -> Steps[Reply]:
        """Decodes the body, has the service run it, and encodes the result."""


def result_headers(media_type: bytes, result: Result) -> Headers:
    timing = b"queue;dur=%.3f, compute;dur=%.3f" % (result.queue_seconds * 1e3, result.compute_seconds * 1e3)
    return [
        (b"content-type", media_type),
        (b"x-model-fingerprint", result.fingerprint.encode()),
        (b"server-timing", timing),
    ]
