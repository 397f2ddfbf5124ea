"""The limits that hold for a connection, whichever protocol it speaks."""

import asyncio
import fcntl
import socket
import sys
import termios
from contextlib import suppress
from typing import Protocol

# This is longer than the 60 s of common load balancers, so that they close an idle connection first.
IDLE_SECONDS = 75
STALL_SECONDS = 30
# When the server is full, it reads no more of a refused upload for this long.
BACK_OFF_SECONDS = 0.5
# What all the connections of one listener may keep outside the budget. Probes and callers without a key use only this.
MAX_BUFFERED_BYTES = 32 << 20
_SO_NWRITE = 0x1024  # This is macOS's option for the bytes in a socket's send queue.


class Abortable(Protocol):
    def abort(self) -> None: ...


class BufferLimit:
    """Bounds the memory that connections keep and no ticket holds, by dropping those that keep most."""

    def __init__(self) -> None:
        self._sizes: dict[Abortable, int] = {}
        self.total = 0

    def note(self, connection: Abortable, size: int) -> None:
        """One connection may pass the limit, so that no reply is too large to be sent."""
        self.total += size - self._sizes.pop(connection, 0)
        if not size:
            return
        self._sizes[connection] = size
        while self.total > MAX_BUFFERED_BYTES:
            largest = max(self._sizes, key=self._sizes.__getitem__)
            if self.total - self._sizes[largest] <= MAX_BUFFERED_BYTES:
                return
            self.total -= self._sizes.pop(largest)
            largest.abort()


def unsent_bytes(transport: asyncio.Transport) -> int:
    """What the peer has not acknowledged. The system's queue counts: a slow reader takes minutes to empty it."""
    queued = 0
    with suppress(OSError, ValueError, AttributeError):  # The socket has been closed.
        peer = transport.get_extra_info("socket")
        if sys.platform == "darwin":
            queued = peer.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
        else:
            queued = int.from_bytes(fcntl.ioctl(peer.fileno(), termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return queued + transport.get_write_buffer_size()
