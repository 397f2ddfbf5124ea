"""One request and its reply. A connection drives an exchange, and so does the ASGI application."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

import numpy as np

from ...core.service import Service
from ...core.ticket import Ticket, explain, new_request_id
from ...errors import RequestError
from ...protocols.messages import Body, Call, Head, Reply
from ...protocols.status import outcome_of

# It is called at most once, perhaps before the body has come, and never after the exchange is closed.
Send = Callable[[Reply | RequestError], None]
# It answers a request that is not for inference, given its head and the start of its body.
Responder = Callable[[Head, bytes], Awaitable[Reply]]

_SAMPLE_BYTES = 1 << 12
# No route but those for inference has a use for more of a body than this.
_OTHER_BODY_BYTES = 1 << 14


def request_id(headers: dict[bytes, bytes]) -> bytes:
    return new_request_id(headers.get(b"x-request-id"))


class Exchange(Protocol):
    """Once it has sent its reply, it gets no more of the body."""

    def expect(self, declared: int) -> None:
        """Call this first, unless the whole body is in hand. `declared` is its length, or 0 if it is chunked."""

    def receive(self, chunk: Body) -> None:
        """Takes some of the body. More will follow."""

    def room(self) -> memoryview | None:
        """The place for the body's next bytes, if they can be read straight into it. Then call `filled`."""

    def filled(self, size: int) -> None: ...

    def finish(self, chunk: Body) -> None:
        """Takes the end of the body, which may be all of it or nothing."""

    def close(self, delivered: bool) -> None:
        """Ends it, when the reply has left or the caller has."""


class InferenceExchange:
    """It gathers the body within the limits, and has the ticket run the route's call on it."""

    __slots__ = ("_buffer", "_call", "_declared", "_sample", "_service", "_size", "ticket")

    def __init__(self, service: Service, call: Call, ticket: Ticket) -> None:
        self._service, self._call, self.ticket = service, call, ticket
        self._buffer: memoryview | bytearray | None = None

    def expect(self, declared: int) -> None:
        self._declared, self._size = declared, 0
        try:
            self._service.check_body_size(declared, self._call.is_json)
            self.ticket.check_room(declared)
        except RequestError as error:
            self.ticket.fail(error)

    def receive(self, chunk: Body) -> None:
        try:
            self._append(chunk)
        except Exception as error:
            self.ticket.fail(error)

    def room(self) -> memoryview | None:
        return self._buffer[self._size :] if isinstance(self._buffer, memoryview) else None

    def filled(self, size: int) -> None:
        try:
            self.ticket.hold(size)
            self._size += size
        except RequestError as error:
            self.ticket.fail(error)

    def finish(self, chunk: Body) -> None:
        try:
            if self._buffer is None:  # The usual request comes whole, and needs no copy.
                self._service.check_body_size(len(chunk), self._call.is_json)
                self.ticket.hold(len(chunk))
                body = chunk
            else:
                self._append(chunk)
                body, self._buffer = memoryview(self._buffer)[: self._size], None
        except Exception as error:
            return self.ticket.fail(error)
        self.ticket.run(self._call.answer(self.ticket, body))

    def close(self, delivered: bool) -> None:
        self._buffer = None
        self.ticket.close("ok" if delivered else "disconnected")

    def _append(self, chunk: Body) -> None:
        """Bytes are charged as they arrive, so an upload that stalls holds only what it has sent."""
        end = self._size + len(chunk)
        if self._buffer is None:
            self._sample = bytes(chunk[:_SAMPLE_BYTES])
            self._buffer = self._reserve_whole_body() if self._declared else bytearray()
        if not self._declared:
            self._service.check_body_size(end, self._call.is_json)
            self.ticket.reserve(self._call.expected_bytes(end, self._sample))
        self.ticket.hold(len(chunk))
        self._buffer[self._size : end] = chunk
        self._size = end

    def _reserve_whole_body(self) -> memoryview:
        self.ticket.reserve(self._call.expected_bytes(self._declared, self._sample))
        # The system supplies these pages only as they are written.
        return np.empty(self._declared, np.uint8).data if self._call.is_json else self._service.buffer(self._declared)


class OtherExchange:
    """A request for any route but those of inference. It takes no ticket, so probes answer when the server is full."""

    def __init__(
        self, respond: Responder, head: Head, request_id: bytes, send: Send, on_close: Callable[[str], None] | None
    ) -> None:
        """`on_close` is told the outcome: ok, disconnected, or an error's code."""
        self._respond, self._head, self._id, self._send = respond, head, request_id, send
        self._on_close, self._outcome = on_close, "disconnected"
        self._body = b""
        self._task: asyncio.Task[None] | None = None

    def expect(self, declared: int) -> None:
        """Any length will do, as only the start is kept."""

    def receive(self, chunk: Body) -> None:
        self._body += chunk[: _OTHER_BODY_BYTES - len(self._body)]
        if len(self._body) == _OTHER_BODY_BYTES:
            self.finish(b"")

    def room(self) -> None:
        return None

    def filled(self, size: int) -> None:
        raise AssertionError("it offers no room")

    def finish(self, chunk: Body) -> None:
        if self._task is None:
            self._body += chunk[: _OTHER_BODY_BYTES - len(self._body)]
            self._task = asyncio.create_task(self._answer())

    def close(self, delivered: bool) -> None:
        if self._task and not delivered:
            self._task.cancel()
        if self._on_close:
            self._on_close(self._outcome if delivered else "disconnected")

    async def _answer(self) -> None:
        try:
            reply: Reply | RequestError = await self._respond(self._head, self._body)
        except Exception as error:
            reply = explain(self._id, error)
        self._outcome = outcome_of(reply)
        self._send(reply)
