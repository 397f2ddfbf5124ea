"""One HTTP/2 connection: it reads frames, and gives each stream's bytes to its handler as they come.

The budget must see a message while it arrives, and must be able to take back a reply. grpcio allows neither. h2 gathers
and copies whole frames, and cannot finish its streams after a GOAWAY. So only the decoding of headers is a library's.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

import hpack

from ..connections import IDLE_SECONDS, STALL_SECONDS, BufferLimit, unsent_bytes
from . import frames
from .frames import HEAD, ID_MASK, MAX_WINDOW, PREFACE, ProtocolError, frame
from .stream import Handler, Sender, Stream

# It takes a new stream, its headers, and the peer's address.
Accept = Callable[[Stream, dict[bytes, bytes], str], Handler]

MAX_STREAMS = 1024
MAX_HEADER_BYTES = 1 << 16  # This bounds every frame but DATA, which is never gathered.
# A peer is dropped when it has caused this much output, such as answers to its pings, while it takes none.
_MAX_OUTPUT_BYTES = 1 << 18
_READ_BYTES = 1 << 18
# After reading for this long, a connection lets the others have their turn.
_TURN_SECONDS = 0.005
_SETTINGS = {
    frames.MAX_CONCURRENT_STREAMS: MAX_STREAMS,
    frames.MAX_FRAME_SIZE: 1 << 20,
    frames.MAX_HEADER_LIST_SIZE: MAX_HEADER_BYTES,
}


@dataclass
class ListenerState:
    """What the connections of one listener have in common."""

    accept: Accept
    connections: set["Connection"] = field(default_factory=set)
    buffers: BufferLimit = field(default_factory=BufferLimit)
    # Each read is used up or copied before the next, so one buffer serves all.
    read_buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(_READ_BYTES)))


class Connection(asyncio.BufferedProtocol):
    def __init__(self, shared: ListenerState) -> None:
        self._shared, self._read_buffer = shared, shared.read_buffer
        self._decoder = hpack.Decoder(MAX_HEADER_BYTES)
        self._unparsed = b""  # This waits for the connection's next turn.
        # The connection waits for `_missing` more bytes, and then calls `_then` with all that it has gathered.
        self._missing, self._gathered = len(PREFACE), bytearray()
        self._then: Callable[[Connection, bytes], None] = Connection._on_preface
        # These describe the frame in hand.
        self._kind = self._flags = self._id = self._size = self._data_left = self._padding = 0
        self._block: bytearray | None = None  # These are headers that a CONTINUATION goes on with.
        self._block_ends_stream = False
        self._last_id = self._block_id = self._received = self._unsent = 0
        self._heard = self._taken = self._used = monotonic()
        self._pinged = self._going_away = self._finished = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._sender = Sender(self._transport)
        self._transport.set_write_buffer_limits(high=1, low=0)  # With TLS, this may call `pause_writing` at once.
        self._streams = self._sender.streams
        self._peer = (transport.get_extra_info("peername") or [""])[0]
        self._shared.connections.add(self)
        self._sender.put(frame(frames.SETTINGS, 0, 0, b"".join(frames.SETTING.pack(*s) for s in _SETTINGS.items())))
        # Only the streams' own windows hold the peer back, so that one which waits does not hold up another.
        self._sender.put(frame(frames.WINDOW_UPDATE, 0, 0, (MAX_WINDOW - frames.DEFAULT_WINDOW).to_bytes(4)))

    def connection_lost(self, error: Exception | None) -> None:
        self._shared.connections.discard(self)
        self._shared.buffers.note(self, 0)
        self._give_up()

    def eof_received(self) -> None:
        self.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._heard, self._pinged = monotonic(), False
        if self._unparsed:
            self._unparsed += self._read_buffer[:nbytes]
        else:
            self._parse(self._read_buffer[:nbytes])

    def pause_writing(self) -> None:
        self._sender.blocked = True

    def resume_writing(self) -> None:
        self._sender.blocked, self._taken = False, monotonic()
        self._sender.flush_soon()

    def shutdown(self) -> None:
        """Takes no more calls. `review` closes it once those that it has have ended."""
        self._go_away(frames.NO_ERROR)
        for stream in list(self._streams.values()):
            if stream.handler:
                stream.handler.stop()

    def abort(self) -> None:
        self._give_up()
        self._transport.abort()

    def review(self, now: float) -> None:
        """Ends the calls that have stalled, and drops a peer that is idle, has gone silent, or takes nothing."""
        unsent = unsent_bytes(self._transport)
        if not unsent or unsent != self._unsent:
            self._taken = now
        self._unsent = unsent
        for stream in list(self._streams.values()):
            self._used = now
            if self._sender.blocked and min(stream.send_window, self._sender.window) > 0:
                stream.progressed = now  # It waits for the socket, whose own progress counts.
            if stream.handler:
                stream.handler.review(now)
        if now - self._taken > STALL_SECONDS:
            self.abort()
        elif unsent:
            self._heard = now  # A ping would wait behind the reply.
        elif self._going_away and not self._streams and not self._sender.output:
            self.abort()
        elif now - self._used > IDLE_SECONDS:
            self.shutdown()
        elif now - self._heard > IDLE_SECONDS and self._pinged:
            self.abort()
        elif self._streams and now - self._heard > STALL_SECONDS and not self._pinged:
            self._pinged = True
            self._sender.put(frame(frames.PING, 0, 0, bytes(8)))
        self._shared.buffers.note(self, self._buffered_bytes())

    def _buffered_bytes(self) -> int:
        calls = sum(stream.handler.buffered_bytes() for stream in self._streams.values() if stream.handler)
        frames_in = len(self._unparsed) + len(self._gathered) + len(self._block or b"")
        return calls + frames_in + len(self._sender.output) + self._transport.get_write_buffer_size()

    def _parse(self, data: memoryview) -> None:
        turn_ends = monotonic() + _TURN_SECONDS
        try:
            while data and not self._finished:
                if monotonic() > turn_ends:
                    self._unparsed = bytes(data)
                    self._transport.pause_reading()
                    asyncio.get_running_loop().call_soon(self._take_next_turn)
                    break
                size = self._data_left or self._missing
                piece, data = data[:size], data[size:]
                if self._data_left:
                    self._on_data(piece)
                elif len(piece) < size:
                    self._gathered += piece
                    self._missing -= len(piece)
                else:
                    whole = b"".join((self._gathered, piece))
                    self._gathered.clear()
                    self._then(self, whole)
        except ProtocolError as error:
            self._go_away(error.code, str(error))
            self._give_up()
        if len(self._sender.output) > _MAX_OUTPUT_BYTES and self._sender.blocked:
            self.abort()

    def _take_next_turn(self) -> None:
        data, self._unparsed = self._unparsed, b""
        self._parse(memoryview(data))
        if not self._unparsed and not self._transport.is_closing():
            self._transport.resume_reading()

    def _expect(self, size: int, then: Callable[["Connection", bytes], None]) -> None:
        self._missing, self._then = size, then
        if not size:
            then(self, b"")

    def _on_preface(self, preface: bytes) -> None:
        if preface != PREFACE:
            raise ProtocolError(frames.PROTOCOL_ERROR, "this is --grpc-port, which speaks only HTTP/2")
        self._expect(HEAD.size, Connection._on_head)

    def _on_head(self, head: bytes) -> None:
        word, self._flags, stream_id = HEAD.unpack(head)
        self._size, self._kind, self._id = size, kind, _ = word >> 8, word & 0xFF, stream_id & ID_MASK
        is_continuation = kind == frames.CONTINUATION
        if is_continuation != (self._block is not None) or (is_continuation and self._id != self._block_id):
            raise ProtocolError(frames.PROTOCOL_ERROR, "a header block is interrupted, or has no start")
        if kind == frames.DATA:
            self._on_data_head()
        elif size != frames.FIXED_SIZES.get(kind, size):
            raise ProtocolError(frames.FRAME_SIZE_ERROR, f"a frame of type {kind} has {size} bytes")
        elif size + len(self._block or b"") > MAX_HEADER_BYTES:
            raise ProtocolError(frames.ENHANCE_YOUR_CALM, f"metadata may have {MAX_HEADER_BYTES} bytes")
        else:
            self._expect(size, Connection._on_frame)

    def _on_data_head(self) -> None:
        if not 0 < self._id <= self._last_id:
            raise ProtocolError(frames.PROTOCOL_ERROR, "data came on a stream that was never opened")
        if stream := self._streams.get(self._id):
            stream.receive_window -= self._size
            if stream.receive_window < 0 or stream.peer_ended:
                raise ProtocolError(frames.FLOW_CONTROL_ERROR, "data came past a stream's window, or after its end")
        self._received += self._size
        if self._received > MAX_WINDOW // 2:
            self._sender.put(frame(frames.WINDOW_UPDATE, 0, 0, self._received.to_bytes(4)))
            self._received = 0
        self._expect(1 if self._flags & frames.PADDED else 0, Connection._on_padding_size)

    def _on_padding_size(self, given: bytes) -> None:
        self._padding = int.from_bytes(given)
        self._data_left = self._size - len(given) - self._padding
        if self._data_left < 0:
            raise ProtocolError(frames.PROTOCOL_ERROR, "a frame's padding is longer than the frame")
        if not self._data_left:
            self._on_data(memoryview(b""))

    def _on_data(self, piece: memoryview) -> None:
        self._data_left -= len(piece)
        if (stream := self._streams.get(self._id)) and stream.handler:
            stream.peer_ended = not self._data_left and bool(self._flags & frames.END_STREAM)
            stream.handler.receive(piece)
            if stream.peer_ended and stream.handler:
                stream.handler.receive_end()
        if not self._data_left:
            self._expect(self._padding, Connection._on_frame)

    def _on_frame(self, payload: bytes) -> None:
        """Frames of any other type mean nothing here."""
        self._expect(HEAD.size, Connection._on_head)
        kind, is_ack = self._kind, self._flags & frames.ACK
        if kind in (frames.HEADERS, frames.CONTINUATION):
            self._on_headers(payload)
        elif kind == frames.WINDOW_UPDATE:
            self._on_window_update(int.from_bytes(payload) & ID_MASK)
        elif kind == frames.RST_STREAM and (stream := self._streams.get(self._id)):
            stream.close()
        elif kind == frames.SETTINGS and not is_ack:
            self._on_settings(payload)
        elif kind == frames.PING and not is_ack:
            self._sender.put(frame(frames.PING, frames.ACK, 0, payload))

    def _on_headers(self, payload: bytes) -> None:
        flags = self._flags
        if self._block is None:
            padding = int.from_bytes(payload[:1]) if flags & frames.PADDED else 0
            start = bool(flags & frames.PADDED) + (5 if flags & frames.HAS_PRIORITY else 0)
            if self._id % 2 == 0 or start + padding > len(payload):
                raise ProtocolError(frames.PROTOCOL_ERROR, "a HEADERS frame is malformed")
            self._block, payload = bytearray(), payload[start : len(payload) - padding]
            self._block_id, self._block_ends_stream = self._id, bool(flags & frames.END_STREAM)
        self._block += payload
        if not flags & frames.END_HEADERS:
            return
        block, self._block = bytes(self._block), None
        try:
            headers = cast(list[tuple[bytes, bytes]], self._decoder.decode(block, raw=True))
        except hpack.HPACKError:
            message = f"the metadata is damaged, or has over {MAX_HEADER_BYTES} bytes"
            raise ProtocolError(frames.COMPRESSION_ERROR, message) from None
        if self._id > self._last_id:
            self._open(dict(headers))
        if self._block_ends_stream and (stream := self._streams.get(self._id)) and stream.handler:
            stream.peer_ended = True
            stream.handler.receive_end()

    def _open(self, headers: dict[bytes, bytes]) -> None:
        self._last_id, self._used = self._id, self._heard
        if self._going_away or len(self._streams) >= MAX_STREAMS:
            return self._sender.put(frame(frames.RST_STREAM, 0, self._id, frames.REFUSED_STREAM.to_bytes(4)))
        stream = Stream(self._sender, self._id)
        stream.handler = self._shared.accept(stream, headers, self._peer)
        self._streams[stream.id] = stream
        stream.handler.start()

    def _on_window_update(self, more: int) -> None:
        if not self._id:
            self._sender.window += more
            self._sender.flush_soon()
        elif stream := self._streams.get(self._id):
            stream.send_window += more
            self._sender.wake(stream)

    def _on_settings(self, payload: bytes) -> None:
        """What we send suits any value of the other settings."""
        if len(payload) % frames.SETTING.size:
            raise ProtocolError(frames.FRAME_SIZE_ERROR, "a SETTINGS frame is cut off")
        sender = self._sender
        window = dict(frames.SETTING.iter_unpack(payload)).get(frames.INITIAL_WINDOW_SIZE, sender.initial_window)
        change, sender.initial_window = window - sender.initial_window, window
        sender.put(frame(frames.SETTINGS, frames.ACK, 0))
        for stream in self._streams.values():
            stream.send_window += change
            sender.wake(stream)

    def _go_away(self, code: int, reason: str = "") -> None:
        if not self._going_away:
            self._going_away = True
            payload = self._last_id.to_bytes(4) + code.to_bytes(4) + reason.encode()
            self._sender.put(frame(frames.GOAWAY, 0, 0, payload))

    def _give_up(self) -> None:
        """Ends every call. Nothing more is read."""
        self._finished, self._unparsed, self._block = True, b"", None
        self._gathered.clear()
        for stream in list(self._streams.values()):
            stream.close()
