"""A request and its reply as a protocol sees them, whatever carried their bytes."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from ..core.request import Result
from ..core.ticket import Steps, Ticket

Body = bytes | memoryview
# These say how a body is to be read. A call may depend on no other header.
BODY_HEADERS = (b"content-type", b"content-encoding", b"inference-header-content-length")


class Head(NamedTuple):
    """All of a request but its body."""

    method: bytes
    path: str  # It is decoded, and has no root path.
    query: bytes
    headers: dict[bytes, bytes]  # Their names are in lower case.


class Reply(NamedTuple):
    status: int
    headers: bytes  # Each is a line as HTTP/1.1 writes it. The transport adds the length and the request's id.
    chunks: Sequence[Body]


class Call(Protocol):
    """What a head asks of an inference route. Making one checks all that can be checked before the body comes.

    It keeps nothing of any one request, so it serves all that have the same URL and the same BODY_HEADERS.
    """

    model_name: str
    timeout: float | None
    is_json: bool

    def expected_bytes(self, size: int, sample: bytes) -> int:
        """About how much memory a body of `size` bytes will need, with its reply. `sample` is how the body starts."""

    def answer(self, ticket: Ticket, body: Body) -> Steps[Reply]:
        """Decodes the body, has the service run it, and encodes the result."""


def result_headers(media_type: bytes, result: Result) -> bytes:
    return b"content-type: %b\r\nx-model-fingerprint: %b\r\nserver-timing: queue;dur=%.3f, compute;dur=%.3f\r\n" % (
        media_type,
        result.fingerprint.encode(),
        result.queue_seconds * 1e3,
        result.compute_seconds * 1e3,
    )


def header_lines(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"".join(b"%b: %b\r\n" % header for header in headers)


def header_pairs(lines: bytes) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, _, value in (line.partition(b": ") for line in lines.splitlines())]
