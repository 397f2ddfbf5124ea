"""One HTTP/1.1 connection. The usual request goes from the parser to the core, and back in one write, with no task.

Requests are answered one at a time. While one is in hand, the connection reads only to learn whether its caller has
gone. If more bytes come, it keeps them unparsed and stops reading, so pipelining takes no more memory than one read.
"""

import asyncio
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

import httptools

from ffnserve_ir.errors import quoted

from ...errors import RequestError, overloaded
from ...protocols.messages import Reply
from ...protocols.status import error_reply
from ..connections import BACK_OFF_SECONDS, IDLE_SECONDS, STALL_SECONDS, BufferLimit, unsent_bytes
from .exchange import Exchange, InferenceExchange, OtherExchange, request_id
from .gateway import Gateway, Peer, path_of
from .parser import Message, RequestParser
from .shared_memory import SharedMemory
from .writer import Writer

MAX_HEAD_BYTES = 1 << 20
# Any connection may have a head of this size, which has room for the longest URL. Only a few may have a larger one.
_USUAL_HEAD_BYTES, _MAX_LARGE_HEADS = 80 << 10, 16
_READ_BYTES, _DROP_BYTES = 1 << 16, 1 << 19
# The parser cannot be stopped between two requests, so it gets this much at a time unless a body's length is known.
_FEED_BYTES = 1 << 12
_MESSAGE_BYTES = 512  # About what the objects of one parsed request take.


@dataclass
class ListenerState:
    """What the connections of one listener have in common."""

    gateway: Gateway
    is_same_host: bool
    # Each read is used up or copied before the next, so one buffer serves all.
    read_buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(_READ_BYTES)))
    drop_buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(_DROP_BYTES)))
    large_heads: set["Connection"] = field(default_factory=set)
    buffers: BufferLimit = field(default_factory=BufferLimit)


class Connection(asyncio.BufferedProtocol):
    """One socket. It is in `connections` while it is open, and uvicorn calls `shutdown` on those."""

    def __init__(self, shared: ListenerState, connections: set["Connection"]) -> None:
        self._shared, self._gateway, self._read_buffer = shared, shared.gateway, shared.read_buffer
        self._connections = connections
        self._parser = RequestParser()
        self._messages = self._parser.messages  # The first is in hand. Any others were pipelined behind it.
        self._unparsed = b""
        self._failure: RequestError | None = None  # The bytes after the last whole message were refused for this.
        # These describe the message in hand.
        self._exchange: Exchange | None = None
        self._request_id = b""
        self._first_byte = 0.0  # This is noted only for a head that takes more than one read.
        self._replied = self._delivered = False
        self._missing = 0  # This much of a body of known length is still to come. It is read without the parser.
        self._in_place = False  # The read in progress goes straight into the exchange's memory.
        self._paused = self._stopping = self._finished = False
        self._delayed: Reply | None = None  # This refusal waits for the end of a back-off.
        # `review` compares these with what it saw last.
        self._reads = self._answers = 0
        self._may_have_unsent = False
        self._phase: tuple[int, bool] | None = None
        self._progress: tuple[int, int] | None = None
        self._phase_began = self._progressed = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._writer = Writer(self._transport)
        # The transport then reports any byte that the system has not taken, so a reply stays on the budget until then.
        self._transport.set_write_buffer_limits(high=1, low=0)  # With TLS, this may call `pause_writing` at once.
        if self._shared.is_same_host:
            self._peer = Peer("unix", memory=SharedMemory(self._gateway.service, transport))
        else:
            address = transport.get_extra_info("peername")
            self._peer = Peer("http", address[0] if address else "")
        self._connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._connections.discard(self)
        self._shared.large_heads.discard(self)
        self._shared.buffers.note(self, 0)
        self._give_up()
        self._parser.close()
        if self._peer.memory:
            self._peer.memory.release()

    def eof_received(self) -> None:
        """A caller that closes its own side cannot be told from one that has gone, so it counts as gone."""
        self._give_up()
        if self._writer.blocked:
            self._transport.abort()

    def get_buffer(self, sizehint: int) -> memoryview:
        if not self._missing:
            return self._read_buffer
        if self._replied or not self._exchange:
            return self._shared.drop_buffer[: self._missing]
        room = self._exchange.room()
        self._in_place = room is not None
        return (self._read_buffer if room is None else room)[: self._missing]

    def buffer_updated(self, nbytes: int) -> None:
        if self._messages or self._unparsed or self._failure or self._finished:
            self._continue_reading(nbytes)
        else:
            self._parse(self._read_buffer[:nbytes])
            self._advance()

    def pause_writing(self) -> None:
        self._writer.blocked = True

    def resume_writing(self) -> None:
        self._writer.blocked = False
        if self._replied and not (self._delivered or self._finished or self._delayed) and self._writer.flush():
            self._after_delivery()

    def shutdown(self) -> None:
        """Closes once the request in hand, if there is one, has its reply."""
        self._stopping = True
        if not self._is_answering():
            self._close()

    def abort(self) -> None:
        self._give_up()
        self._transport.abort()

    def review(self, now: float, timeout: float) -> None:
        """Drops a peer that sends no request, stops sending its body, or does not take its reply."""
        unsent = unsent_bytes(self._transport) if self._may_have_unsent else 0
        self._may_have_unsent = bool(unsent)
        in_hand = self._is_answering()
        if (self._answers, in_hand) != self._phase:
            self._phase, self._phase_began, self._progress = (self._answers, in_hand), now, None
        # While a reply waits, only taking it is progress. Sending us more is not.
        progress = (0, unsent) if unsent else (self._reads, 0)
        if progress != self._progress:
            self._progress, self._progressed = progress, now
        stalled = now - self._progressed > STALL_SECONDS
        if unsent:
            overdue, self._phase_began = stalled, now
        elif in_hand:
            overdue = self._messages[0].ending is None and (
                stalled or now - self._phase_began > timeout + STALL_SECONDS
            )
        else:
            overdue = self._finished or now - self._phase_began > IDLE_SECONDS
        if overdue:
            self.abort()
        else:
            self._shared.buffers.note(self, self._buffered_bytes())

    def _buffered_bytes(self) -> int:
        size = len(self._unparsed) + self._parser.fed_bytes
        for message in self._messages:
            size += _MESSAGE_BYTES + len(message.url) + len(message.ending or b"")
            size += sum(map(len, message.headers.values()))
        if isinstance(self._exchange, OtherExchange):
            return size + self._exchange.buffered_bytes
        if self._exchange:
            return size - len(self._messages[0].url)  # Its ticket holds the URL and the reply.
        return size + self._transport.get_write_buffer_size()

    def _continue_reading(self, size: int) -> None:
        """Handles bytes that are not the start of a request on an idle connection."""
        self._reads += 1
        if self._finished:
            return
        if self._missing:
            self._read_past_parser(size)
        elif self._unparsed or self._failure or self._messages[0].ending is not None:
            self._keep_for_later(self._read_buffer[:size])
        else:
            self._parse(self._read_buffer[:size])
            self._advance()

    def _parse(self, data: memoryview) -> None:
        """Feeds the parser until the first message is complete, and keeps the rest."""
        parser = self._parser
        try:
            if len(data) <= _FEED_BYTES:
                parser.feed(data)
            else:
                self._parse_in_parts(data)
        except httptools.HttpParserError as error:
            self._failure = _not_http(str(error))
        if parser.fed_bytes > _USUAL_HEAD_BYTES and not parser.chunks:
            self._check_large_head()

    def _parse_in_parts(self, data: memoryview) -> None:
        messages = self._messages
        while data:
            if messages and messages[0].ending is not None:
                return self._keep_for_later(data)
            size = self._unparsed_body_bytes() or _FEED_BYTES
            self._parser.feed(data[:size])
            data = data[size:]

    def _unparsed_body_bytes(self) -> int:
        """Of the incomplete message in hand, if its length is known and the parser has had all of it so far."""
        declared = _declared_length(self._messages[0]) if self._messages else 0
        return declared and declared - sum(map(len, self._parser.chunks))

    def _check_large_head(self) -> None:
        large_heads = self._shared.large_heads
        if self._parser.fed_bytes > MAX_HEAD_BYTES:
            self._failure = _not_http("its headers are too large")
        elif self in large_heads or len(large_heads) < _MAX_LARGE_HEADS:
            large_heads.add(self)
        else:
            self._failure = overloaded()

    def _keep_for_later(self, data: memoryview) -> None:
        self._unparsed += data
        self._paused = True
        self._transport.pause_reading()

    def _advance(self) -> None:
        """Gives the first message, or what has come of it, to its exchange."""
        if not self._messages:
            if self._failure:
                self._refuse_and_close(self._failure)
            elif self._parser.has_begun and not self._first_byte:
                self._first_byte = monotonic()
            return
        message = self._messages[0]
        if message.ending is None:
            self._advance_upload(message)
        elif self._delivered:
            self._move_on()
        elif not self._replied and (exchange := self._exchange or self._open(message)):
            ending, message.ending = message.ending, b""
            exchange.finish(ending)

    def _advance_upload(self, message: Message) -> None:
        if self._failure:
            return self._refuse_and_close(self._failure)
        if not self._exchange and not self._replied:
            if exchange := self._open(message):
                exchange.expect(_declared_length(message))
            if not self._replied and _expects_continue(message):
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if self._finished:
            return
        self._missing = self._unparsed_body_bytes()
        if self._missing:
            self._parser.restart()
        if self._parser.chunks:
            chunk = self._parser.take_chunks()
            if self._exchange and not self._replied:
                self._exchange.receive(chunk)

    def _open(self, message: Message) -> Exchange | None:
        """Gives None if it refused the message."""
        headers = message.headers
        self._request_id = request_id(headers)
        first_byte, self._first_byte = self._first_byte, 0
        try:
            if b"transfer-encoding" in headers:
                _check_transfer_encoding(message)
            self._exchange = self._gateway.open(
                message.method, message.url, headers, self._request_id, self._send, self._peer
            )
        except RequestError as error:
            self._send(error)
            return None
        if first_byte and isinstance(self._exchange, InferenceExchange):
            self._exchange.ticket.first_byte = first_byte
        return self._exchange

    def _read_past_parser(self, size: int) -> None:
        self._missing -= size
        if self._exchange and not self._replied:
            if self._in_place:
                self._exchange.filled(size)
            else:
                self._exchange.receive(self._read_buffer[:size])
        if not self._missing and not self._finished:
            self._messages[0].ending = b""
            self._advance()

    def _send(self, outcome: Reply | RequestError) -> None:
        """The body may still be coming. It is then read and dropped, as many clients write it all before they read."""
        message = self._messages[0]
        if self._stopping or (message.ending is None and _expects_continue(message)):
            message.keep_alive = False  # A caller that was not told to continue may or may not send its body.
        if message.ending is None and isinstance(outcome, RequestError) and self._refuse_upload(outcome):
            return
        self._replied = self._may_have_unsent = True
        reply = outcome if isinstance(outcome, Reply) else error_reply(outcome, path=path_of(message.url))
        if self._writer.send(reply, self._request_id, message.keep_alive, message.method != b"HEAD"):
            self._after_delivery()

    def _refuse_upload(self, error: RequestError) -> bool:
        """Frees what has come of it. Gives whether its reply is delayed."""
        if isinstance(self._exchange, InferenceExchange):
            self._exchange.close(delivered=False)
            self._exchange = None
        if error.code == "overloaded":
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(BACK_OFF_SECONDS, self._end_back_off)
            # A body of a few megabytes fits the system's buffers, so not reading it does not slow its caller.
            if self._gateway.service.ledger.should_delay_refusal():
                self._replied, self._delayed = True, error_reply(error, path=path_of(self._messages[0].url))
        return self._delayed is not None

    def _end_back_off(self) -> None:
        delayed, self._delayed = self._delayed, None
        if delayed and not self._finished:
            self._send(delayed)
        if not self._finished and not self._paused:
            self._transport.resume_reading()

    def _after_delivery(self) -> None:
        self._answers += 1
        if self._exchange:
            self._exchange.close(True)
            self._exchange = None
        if self._messages[0].ending is None and not self._stopping:
            self._delivered = True
        else:
            self._move_on()

    def _move_on(self) -> None:
        """Ends the message in hand, which has been both read and answered."""
        self._replied = self._delivered = False
        if not self._messages.popleft().keep_alive or self._stopping:
            return self._close()
        if self._shared.large_heads:
            self._shared.large_heads.discard(self)
        if self._messages or self._paused or self._failure:
            # Other connections have their turn between two pipelined requests.
            asyncio.get_running_loop().call_soon(self._read_pipelined)

    def _read_pipelined(self) -> None:
        if self._finished or self._exchange or self._replied:
            return  # A read came first, and took up the next message.
        if self._unparsed and not self._failure and not (self._messages and self._messages[0].ending is not None):
            data, self._unparsed = self._unparsed, b""
            self._parse(memoryview(data))
        if self._paused and not self._unparsed:
            self._paused = False
            self._transport.resume_reading()
        self._advance()

    def _is_answering(self) -> bool:
        """Whether a message is in hand, and its reply has not left."""
        return self._exchange is not None or (self._replied and not self._delivered)

    def _refuse_and_close(self, error: RequestError) -> None:
        """For bytes that cannot be read as a request. Nothing after them can be trusted either."""
        if not self._replied:
            self._may_have_unsent = True
            self._writer.send(error_reply(error), request_id({}), keep_alive=False, with_body=True)
        self._close()

    def _close(self) -> None:
        self._give_up()
        # Closing TLS has a time limit of its own, so a slow reader's connection is left for `review` to close.
        if not (self._may_have_unsent and self._transport.get_extra_info("sslcontext")) or (
            unsent_bytes(self._transport) <= _READ_BYTES
        ):
            self._transport.close()

    def _give_up(self) -> None:
        """Drops all that is in hand. Nothing more is read or answered."""
        self._finished, self._missing, self._unparsed = True, 0, b""
        self._replied = self._delivered = False
        self._writer.discard()
        if self._exchange:
            self._exchange.close(delivered=False)
            self._exchange = None


def _declared_length(message: Message) -> int:
    """A chunked body declares none, and gets 0. The parser has checked that this is a number."""
    return int(message.headers.get(b"content-length", b"").lstrip(b"0").strip() or 0)


def _check_transfer_encoding(message: Message) -> None:
    """The parser takes a body out of its chunks, but would leave any other coding in place."""
    coding = message.headers[b"transfer-encoding"]
    if coding.strip().lower() != b"chunked":
        shown = quoted(coding.decode("latin-1"))
        raise RequestError("unsupported_encoding", f"Transfer-Encoding is {shown}; use chunked or none")


def _expects_continue(message: Message) -> bool:
    return message.headers.get(b"expect", b"").lower() == b"100-continue"


def _not_http(reason: str) -> RequestError:
    return RequestError("undecodable", f"the request is not valid HTTP: {reason}")
