"""The calls that are not for inference. They take no ticket, so probes answer when the server is full."""

from ffnserve_ir.errors import quoted

from ...core.service import Service
from ...errors import RequestError, too_large
from ...protocols.compression import inflate_small
from ...protocols.grpc import messages
from ...protocols.grpc.metadata import QUERIES, health
from .rpc import UNIMPLEMENTED, Rpc
from .stream import Stream

# Their messages hold only a name and a version.
MAX_QUERY_BYTES = 4 << 10


class QueryRpc(Rpc):
    """One small message, and one reply. It also refuses the methods that do not exist."""

    def __init__(self, service: Service, stream: Stream, headers: dict[bytes, bytes], peer: str) -> None:
        super().__init__(service, stream, headers, peer)
        self._path, self._record = headers.get(b":path", b"")[:256].decode("latin-1"), self.record()
        self._message = b""

    def open(self, authorization: bytes) -> None:
        if self._path not in QUERIES:
            others = "loading, shared memory, statistics and tracing are not implemented"
            self.refuse(
                RequestError("unknown_route", f"there is no call {quoted(self._path)}; {others}"), UNIMPLEMENTED
            )
        elif not QUERIES[self._path].is_probe:
            self.service.check_key(authorization)

    def begin_message(self, size: int, compression: int | None) -> None:
        if size > MAX_QUERY_BYTES:
            raise too_large("message", size, "this call", MAX_QUERY_BYTES)
        self._message_compression = compression

    def continue_message(self, piece: memoryview) -> None:
        self._message += piece
        if not self.missing:
            message, self._message = self._message, b""
            if self._message_compression:
                message = inflate_small(message, self._message_compression, MAX_QUERY_BYTES)
            self.answer(message)

    def answer(self, message: bytes) -> None:
        query = QUERIES[self._path]
        self.send([query.answer(self.service, messages.parse(query.request, message))])

    def sent(self) -> None:
        self.succeed()

    def close(self) -> None:
        if self._record:
            self.service.ledger.report(self._record, self.outcome)

    def buffered_bytes(self) -> int:
        return super().buffered_bytes() + len(self._message) + sum(map(len, self.stream.unsent))


class HealthWatch(QueryRpc):
    """Sends the server's health at once, and again whenever it has changed."""

    _request: messages.Message = None
    _told: int | None = None
    _stopping = False

    def open(self, authorization: bytes) -> None:
        """Needs no key."""

    def answer(self, message: bytes) -> None:
        self._request = messages.parse("HealthRequest", message)
        self._send_status()

    def sent(self) -> None:
        self._send_status()

    def review(self, now: float) -> None:
        self._send_status()
        super().review(now)

    def stop(self) -> None:
        self._stopping = True
        self._send_status()

    def buffered_bytes(self) -> int:
        return super().buffered_bytes() + (0 if self._request is None else self._request.ByteSize())

    def _send_status(self) -> None:
        if self._request is None or self.stream.unsent:
            return
        if (status := health(self.service, self._request)) != self._told:
            self._told = status
            self.send([messages.serialise("HealthResponse", status=status)])
        elif self._stopping:
            self.succeed()
