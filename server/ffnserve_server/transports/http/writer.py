"""Writes replies to a socket, no faster than the peer takes them."""

import asyncio
from collections.abc import Iterator
from http import HTTPStatus

from ...protocols.messages import Body, Reply

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}".encode() for status in HTTPStatus}
# Joining a reply of up to this size is quicker than handing over its chunks.
_JOINED_BYTES = 1 << 15
# One write takes at most this. TLS encrypts a whole write at once, and keeps the copy until it is sent.
_WRITE_BYTES = 1 << 20


class Writer:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.blocked = False  # The connection sets this when the transport says so.
        self._writes: Iterator[list[Body]] | None = None

    def send(self, reply: Reply, request_id: bytes, keep_alive: bool, with_body: bool) -> bool:
        """Gives whether the system has taken all of it. If not, call `flush` when the transport has room."""
        status, headers, chunks = reply
        size = len(chunks[0]) if len(chunks) == 1 else sum(map(len, chunks))
        head = b"%b\r\n%bcontent-length: %d\r\nx-request-id: %b\r\n%b\r\n" % (
            _STATUS_LINES[status],
            headers,
            size,
            request_id,
            b"" if keep_alive else b"connection: close\r\n",
        )
        if size <= _JOINED_BYTES or not with_body:
            self._transport.write(head + b"".join(chunks) if with_body else head)
            return not self.blocked
        self._writes = _in_writes([head, *chunks])
        return self.flush()

    def flush(self) -> bool:
        while self._writes and not self.blocked and not self._transport.is_closing():
            if chunks := next(self._writes, None):
                self._transport.writelines(chunks)
            else:
                self._writes = None
        return not self._writes and not self.blocked

    def discard(self) -> None:
        self._writes = None


def _in_writes(chunks: list[Body]) -> Iterator[list[Body]]:
    """Cuts and groups the chunks into writes."""
    write: list[Body] = []
    room = _WRITE_BYTES
    for chunk in chunks:
        while len(chunk) > room:
            chunk = memoryview(chunk)
            yield [*write, chunk[:room]]
            write, chunk, room = [], chunk[room:], _WRITE_BYTES
        write.append(chunk)
        room -= len(chunk)
    yield write
