"""One gRPC call on an HTTP/2 stream: its metadata, the framing of its messages, and its status."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import monotonic
from urllib.parse import quote

from ...core.records import TRACE_HEADERS, Record
from ...core.service import Service
from ...core.ticket import explain, new_request_id
from ...errors import RequestError, too_late
from ...protocols.compression import window_bits_of
from ...protocols.messages import Body
from ...protocols.status import STATUSES
from ..connections import STALL_SECONDS
from .frames import DEFAULT_WINDOW, header_block
from .stream import Stream

UNIMPLEMENTED = 12
_BY_HTTP_STATUS = {
    **dict.fromkeys((400, 415, 422), 3),  # INVALID_ARGUMENT
    **dict.fromkeys((413, 429), 8),  # RESOURCE_EXHAUSTED
    401: 16,  # UNAUTHENTICATED
    404: 5,  # NOT_FOUND
    405: UNIMPLEMENTED,
    409: 9,  # FAILED_PRECONDITION
    500: 13,  # INTERNAL
    503: 14,  # UNAVAILABLE
    504: 4,  # DEADLINE_EXCEEDED
}
# Clients refuse trailers of over 8 KB, and a character may take twelve bytes there.
LONGEST_DETAILS = 600
# About what the objects of one call, or of one request in a stream, take.
OBJECT_BYTES = 2 << 10
_PREFIX_BYTES = 5  # A message opens with a byte that says whether it is compressed, and four for its size.
_TIMEOUT = re.compile(rb"(\d{1,8})([HMSmun])")
_UNIT_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_PRINTABLE = bytes(range(0x20, 0x7F)).replace(b"%", b"")
_HEADERS = (b":status", b"200"), (b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"gzip,deflate")
_HEADER_BLOCK = header_block(_HEADERS)


class Rpc(ABC):
    """Takes one message, unless it sets `wants_message` again. A RequestError from its hooks ends it."""

    is_inference = False

    def __init__(self, service: Service, stream: Stream, headers: dict[bytes, bytes], peer: str) -> None:
        self.service, self.stream, self._peer, self._headers = service, stream, peer, headers
        self.request_id = new_request_id(headers.get(b"x-request-id"))
        self._method = headers.get(b":path", b"").rpartition(b"/")[2][:80].decode("latin-1")
        self._traced: dict[str, str] = {}
        if service.observers:
            self._traced = {n: value.decode("latin-1") for n in TRACE_HEADERS if (value := headers.get(n.encode()))}
        self._heard = monotonic()
        timeout = _TIMEOUT.fullmatch(headers.get(b"grpc-timeout", b""))
        self.deadline = self._heard + int(timeout[1]) * _UNIT_SECONDS[timeout[2]] if timeout else math.inf
        self.wants_message = True
        self.is_backing_off = False  # While this is true, the caller is allowed to send no more.
        self.outcome = "disconnected"  # This becomes ok or an error's code, if the server ends the call.
        self.missing = 0  # This much of the message in hand is still to come.
        self._prefix = b""
        self._compression: int | None = None
        self._has_sent = False

    @abstractmethod
    def open(self, authorization: bytes) -> None:
        """Checks all that can be checked before a message comes."""

    @abstractmethod
    def begin_message(self, size: int, compression: int | None) -> None: ...

    @abstractmethod
    def continue_message(self, piece: memoryview) -> None:
        """The message is whole if nothing is `missing`."""

    def keep(self, data: memoryview) -> None:  # noqa: B027
        """Takes what came while no message was wanted."""

    def start(self) -> None:
        headers, self._headers = self._headers, {}
        try:
            # A web page can send no request of this type to another site.
            if not headers.get(b"content-type", b"").startswith(b"application/grpc"):
                raise RequestError("unsupported_encoding", "this is --grpc-port, which takes only application/grpc")
            self.open(headers.get(b"authorization", b""))
            self._compression = window_bits_of(headers.get(b"grpc-encoding"), "grpc-encoding")
        except Exception as error:
            self.refuse(error)

    def receive(self, data: memoryview) -> None:
        if data:
            self._heard = monotonic()
        try:
            while data and self.stream.handler:
                if not self.missing:
                    if not self.wants_message:
                        return self.keep(data)
                    wanted = _PREFIX_BYTES - len(self._prefix)
                    self._prefix, data = self._prefix + data[:wanted], data[wanted:]
                    if len(self._prefix) < _PREFIX_BYTES:
                        break
                    self._on_prefix()
                piece, data = data[: self.missing], data[self.missing :]
                self.missing -= len(piece)
                if self.stream.handler:
                    self.continue_message(piece)
        except Exception as error:
            return self.refuse(error)
        if (self.missing or self.wants_message) and not self.is_backing_off:
            self.stream.allow(self.missing + DEFAULT_WINDOW)

    def receive_end(self) -> None:
        if self.is_reading():
            self.refuse(RequestError("undecodable", "the call came without its message, or with only part of one"))

    def is_reading(self) -> bool:
        """Whether the caller owes it some bytes."""
        return self.wants_message or self.is_within_message()

    def is_within_message(self) -> bool:
        return bool(self.missing or self._prefix)

    def review(self, now: float) -> None:
        if now > self.deadline:
            self.refuse(too_late())
        elif self.stream.unsent and now - self.stream.progressed > STALL_SECONDS:
            self._drop(f"a reply was not read for {STALL_SECONDS} s, and has been dropped")
        elif self.is_reading() and now - self._heard > STALL_SECONDS:
            self._drop(f"nothing of the message came for {STALL_SECONDS} s")

    def stop(self) -> None:  # noqa: B027
        """A call that has an end is left to reach it."""

    def buffered_bytes(self) -> int:
        return OBJECT_BYTES + sum(map(len, self._traced.values()))

    def record(self) -> Record | None:
        if not self.service.observers:
            return None
        return Record(self.request_id.decode(), "grpc", self._method, "", self._peer, self._traced, self.is_inference)

    def send(self, parts: Sequence[Body]) -> None:
        """Sends one message. The next must wait for `sent`."""
        if not self._has_sent:
            self._has_sent = True
            self.stream.send_headers(_HEADER_BLOCK)
        self.stream.send([b"\0" + sum(map(len, parts)).to_bytes(4), *parts])

    def succeed(self) -> None:
        self._end("ok", (b"grpc-status", b"0"))

    def refuse(self, error: Exception, status: int = 0, outcome: str = "") -> None:
        refusal = explain(self.request_id, error)
        self._end(
            outcome or refusal.code,
            (b"grpc-status", b"%d" % (status or _BY_HTTP_STATUS[STATUSES[refusal.code]])),
            (b"grpc-message", quote(str(refusal)[:LONGEST_DETAILS], _PRINTABLE, errors="replace").encode()),
            (b"x-error-code", refusal.code.encode()),
        )

    def _on_prefix(self) -> None:
        flag, self.missing = self._prefix[0], int.from_bytes(self._prefix[1:])
        self._prefix, self.wants_message = b"", False
        if flag > 1 or (flag and not self._compression):
            raise RequestError("undecodable", "the message is damaged, or is compressed without a grpc-encoding")
        self.begin_message(self.missing, self._compression if flag else None)

    def _drop(self, reason: str) -> None:
        self.refuse(RequestError("deadline", reason), outcome="disconnected")

    def _end(self, outcome: str, *trailers: tuple[bytes, bytes]) -> None:
        if self.stream.handler:
            self.outcome = outcome
            self.stream.end([*(() if self._has_sent else _HEADERS), *trailers, (b"x-request-id", self.request_id)])
