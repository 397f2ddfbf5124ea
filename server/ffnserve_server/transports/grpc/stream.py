"""The sending side of an HTTP/2 connection: its streams, their windows, and the bytes that are ready to leave."""

import asyncio
from collections.abc import Iterable, Sequence
from time import monotonic
from typing import Protocol

from ...protocols.messages import Body
from . import frames
from .frames import DEFAULT_WINDOW, HEAD, frame, header_block

# Replies are copied out this much at a time, so the transport never keeps one alive after its stream has ended.
_WRITE_BYTES = 1 << 16


class Handler(Protocol):
    """What answers one stream."""

    def start(self) -> None: ...

    def receive(self, data: memoryview) -> None:
        """The data is valid only until this returns."""

    def receive_end(self) -> None: ...

    def sent(self) -> None:
        """All that was given to `Stream.send` has left."""

    def review(self, now: float) -> None: ...

    def stop(self) -> None:
        """The server is stopping."""

    def close(self) -> None:
        """The stream has ended, for whatever reason. Nothing else is called after this."""

    def buffered_bytes(self) -> int:
        """About how much memory it keeps that no ticket holds."""


class Stream:
    def __init__(self, sender: "Sender", stream_id: int) -> None:
        self._sender, self.id = sender, stream_id
        self.handler: Handler | None = None  # It is None once the stream has ended.
        self.send_window, self.receive_window = sender.initial_window, DEFAULT_WINDOW
        self.peer_ended = False
        self.unsent: list[memoryview] = []
        self.progressed = 0.0  # This is when the peer last took some of what is unsent.

    def allow(self, size: int) -> None:
        """Lets the peer send this much more, in all. Small steps are saved up."""
        more = min(size, frames.MAX_WINDOW) - self.receive_window
        if more >= DEFAULT_WINDOW // 2 and self.handler and not self.peer_ended:
            self.receive_window += more
            self._sender.put(frame(frames.WINDOW_UPDATE, 0, self.id, more.to_bytes(4)))

    def send_headers(self, block: bytes) -> None:
        self._sender.put(frame(frames.HEADERS, frames.END_HEADERS, self.id, block))

    def send(self, parts: Sequence[Body]) -> None:
        """Call it again only after the handler has heard `sent`."""
        self.unsent, self.progressed = [memoryview(part) for part in parts if len(part)], monotonic()
        self._sender.wake(self)

    def end(self, trailers: Iterable[tuple[bytes, bytes]]) -> None:
        """Drops what is unsent, and tells a peer that is still sending to stop."""
        flags = frames.END_HEADERS | frames.END_STREAM
        self._sender.put(frame(frames.HEADERS, flags, self.id, header_block(trailers)))
        if not self.peer_ended:
            self._sender.put(frame(frames.RST_STREAM, 0, self.id, frames.NO_ERROR.to_bytes(4)))
        self.close()

    def close(self) -> None:
        if handler := self.handler:
            self.handler, self.unsent = None, []
            del self._sender.streams[self.id]
            self._sender.ready.pop(self, None)
            handler.close()


class Sender:
    """Streams take turns, a frame each. All that one pass of the loop produces leaves in one write, if it is small."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.streams: dict[int, Stream] = {}
        self.ready: dict[Stream, None] = {}  # These have something to send, and take their turns in this order.
        self.window = self.initial_window = DEFAULT_WINDOW
        self.output = bytearray()
        self.blocked = False  # The connection sets this when the transport says so.
        self._will_flush = False

    def put(self, data: bytes) -> None:
        self.output += data
        self.flush_soon()

    def wake(self, stream: Stream) -> None:
        if stream.unsent:
            self.ready[stream] = None
            self.flush_soon()

    def flush_soon(self) -> None:
        if not self._will_flush:
            self._will_flush = True
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self) -> None:
        while not self.blocked and not self._transport.is_closing():
            while self.ready and self.window > 0 and len(self.output) < _WRITE_BYTES:
                self._take_turn(next(iter(self.ready)))
            if not self.output:
                break
            output, self.output = self.output, bytearray()
            self._transport.write(output)
        self._will_flush = False

    def _take_turn(self, stream: Stream) -> None:
        del self.ready[stream]
        unsent = stream.unsent
        size = min(sum(map(len, unsent)), stream.send_window, self.window, frames.DEFAULT_FRAME_BYTES)
        if size <= 0:
            return  # It is woken when its window opens.
        stream.send_window -= size
        self.window -= size
        stream.progressed = monotonic()
        self.output += HEAD.pack(size << 8 | frames.DATA, 0, stream.id)
        while size:
            part = unsent.pop(0)
            if len(part) > size:
                unsent.insert(0, part[size:])
            self.output += part[:size]
            size -= min(size, len(part))
        if unsent:
            self.ready[stream] = None
        elif stream.handler:
            stream.handler.sent()
