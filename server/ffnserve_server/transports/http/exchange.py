"""One request and its reply. A connection drives an exchange, and so does the ASGI application."""

import asyncio
import itertools
import logging
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import Protocol

import numpy as np

from ...core.service import Service
from ...errors import RequestError, our_fault, too_large
from ...protocols.messages import Body, Call, Head, Reply
from ...protocols.status import error_reply

log = logging.getLogger("ffnserve")

# It is called at most once, perhaps before the body has come.
Send = Callable[[Reply], None]
# It answers a request that is not for inference, given its head and the start of its body.
Responder = Callable[[Head, bytes], Awaitable[Reply]]

_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_PROCESS_ID, _numbers = secrets.token_hex(6).encode(), itertools.count(1)
_SAMPLE_BYTES = 1 << 12
# No route but those for inference has a use for more of a body than this.
_OTHER_BODY_BYTES = 1 << 14


def request_id(headers: dict[bytes, bytes]) -> bytes:
    """The caller's own, if it is fit for a header and a log."""
    given = headers.get(b"x-request-id")
    return given if given and _USABLE_ID.fullmatch(given) else b"%b-%d" % (_PROCESS_ID, next(_numbers))


class Exchange(Protocol):
    """Once it has sent its reply, it gets no more of the body."""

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

    __slots__ = ("_buffer", "_call", "_declared", "_sample", "_send", "_service", "_size", "ticket")

    def __init__(self, service: Service, request_id: bytes, send: Send) -> None:
        self._service = service
        self._send: Send | None = send
        self.ticket = service.admit(request_id, self._reply)
        self._buffer: memoryview | bytearray | None = None
        self._size = 0

    def begin(self, call: Call, head: Head) -> None:
        self._call = call
        self._declared = int(head.headers.get(b"content-length", 0))  # A chunked body declares none.
        self._check_size(self._declared)
        self.ticket.check_room(self._declared)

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
                if len(chunk) != self._declared:
                    self._check_size(len(chunk))
                self.ticket.hold(len(chunk))
                body = chunk
            else:
                self._append(chunk)
                body, self._buffer = memoryview(self._buffer)[: self._size], None
        except Exception as error:
            return self.ticket.fail(error)
        self.ticket.run(self._call.answer(body))

    def close(self, delivered: bool) -> None:
        self._send = None
        self.ticket.close("ok" if delivered else "disconnected")

    def _append(self, chunk: Body) -> None:
        """Bytes are charged as they arrive, so an upload that stalls holds only what it has sent."""
        end = self._size + len(chunk)
        if self._buffer is None:
            self._sample = bytes(chunk[:_SAMPLE_BYTES])
            self._buffer = self._reserve_whole_body() if self._declared else bytearray()
        if not self._declared:
            self._check_size(end)
            self.ticket.reserve(self._call.expected_bytes(end, self._sample))
        self.ticket.hold(len(chunk))
        self._buffer[self._size : end] = chunk
        self._size = end

    def _reserve_whole_body(self) -> memoryview:
        self.ticket.reserve(self._call.expected_bytes(self._declared, self._sample))
        # The system supplies these pages only as they are written.
        return np.empty(self._declared, np.uint8).data if self._call.is_json else self._service.buffer(self._declared)

    def _check_size(self, size: int) -> None:
        settings = self._service.settings
        if self._call.is_json and size > settings.max_json_bytes and settings.max_json_bytes < settings.max_body_bytes:
            raise too_large("body", size, "--max-json-bytes", settings.max_json_bytes)
        if size > settings.max_body_bytes:
            raise too_large("body", size, "--max-body-bytes", settings.max_body_bytes)

    def _reply(self, outcome: Reply | RequestError) -> None:
        self._buffer = None
        if isinstance(outcome, RequestError):
            outcome = error_reply(outcome, [(b"allow", b"POST")] if outcome.code == "wrong_method" else None)
        if self._send:
            self._send(outcome)


class OtherExchange:
    """A request for any route but those of inference. It takes no ticket, so probes answer when the server is full."""

    def __init__(self, respond: Responder, head: Head, request_id: bytes, send: Send) -> None:
        self._respond, self._head, self._id, self._send = respond, head, request_id, send
        self._body = b""
        self._task: asyncio.Task[None] | None = None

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

    async def _answer(self) -> None:
        try:
            reply = await self._respond(self._head, self._body)
        except RequestError as error:
            reply = error_reply(error)
        except Exception:
            log.exception("request %s failed", self._id.decode(), extra={"request_id": self._id.decode()})
            reply = error_reply(our_fault())
        self._send(reply)
