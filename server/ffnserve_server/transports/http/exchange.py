"""One request and its reply. A connection drives an exchange, and so does the ASGI application."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

from ...core.service import Service
from ...core.ticket import Ticket, explain, new_request_id
from ...errors import RequestError
from ...protocols.messages import Body, Call, Head, Reply
from ...protocols.status import outcome_of
from ..upload import Upload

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
    """Gathers the body within the limits, and has the ticket run the route's call on it."""

    __slots__ = ("_call", "_declared", "_sample", "_service", "_upload", "ticket")

    def __init__(self, service: Service, call: Call, ticket: Ticket) -> None:
        self._service, self._call, self.ticket = service, call, ticket
        self._upload: Upload | None = None

    def expect(self, declared: int) -> None:
        self._declared = declared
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
        return self._upload.room() if self._upload else None

    def filled(self, size: int) -> None:
        assert self._upload
        try:
            self._upload.filled(size)
        except RequestError as error:
            self.ticket.fail(error)

    def finish(self, chunk: Body) -> None:
        try:
            if self._upload is None:  # The usual request comes whole, and needs no copy.
                self._service.check_body_size(len(chunk), self._call.is_json)
                self.ticket.hold(len(chunk))
                body = chunk
            else:
                self._append(chunk)
                body, self._upload = self._upload.finish(), None
        except Exception as error:
            return self.ticket.fail(error)
        self.ticket.run(self._call.answer(self.ticket, body))

    def close(self, delivered: bool) -> None:
        self._upload = None
        self.ticket.close("ok" if delivered else "disconnected")

    def _append(self, chunk: Body) -> None:
        service, call = self._service, self._call
        if self._upload is None:
            self._sample = bytes(chunk[:_SAMPLE_BYTES])
            expected = call.expected_bytes(self._declared, self._sample)
            self._upload = Upload(service, self.ticket, self._declared, expected, is_rows=not call.is_json)
        if not self._declared:
            end = self._upload.size + len(chunk)
            service.check_body_size(end, call.is_json)
            self.ticket.reserve(call.expected_bytes(end, self._sample))
        self._upload.append(chunk)


class OtherExchange:
    """A request for any route but those of inference. It takes no ticket, so probes answer when the server is full."""

    def __init__(
        self, respond: Responder, head: Head, request_id: bytes, send: Send, on_close: Callable[[str], None] | None
    ) -> None:
        """`on_close` is told the outcome: ok, disconnected, or an error's code."""
        self._respond, self._head, self._id, self._send = respond, head, request_id, send
        self._on_close, self._outcome = on_close, "disconnected"
        self._body = b""
        self.buffered_bytes = _OTHER_BODY_BYTES  # This is about what it keeps, with its reply once it has one.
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
        if isinstance(reply, Reply):
            self.buffered_bytes += sum(map(len, reply.chunks))
        self._send(reply)
