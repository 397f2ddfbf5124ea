"""uvicorn's HTTP/1.1 connection, with fewer copies of a body, and an end to peers that stall."""

import asyncio
from collections.abc import Sequence
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from ...errors import RequestError
from ...protocols.json_numbers import Body
from .exchange import WHOLE_REPLY
from .status import Headers, error_reply

# Longer than the 60 s of common load balancers, so that they close an idle connection first.
IDLE_SECONDS = 75
STALL_SECONDS = 30
_MAX_HEAD_BYTES = 1 << 20
_PAUSE_BYTES = 1 << 16


class Connection(HttpToolsProtocol):
    _reads = _head_bytes = 0
    # What the last inspection saw, and since when.
    _phase: tuple[object, ...] = ()
    _progress: tuple[int, int] | None = None
    _phase_began = _progressed = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {WHOLE_REPLY: self._reply}  # Each request's scope gets a copy.

    def data_received(self, data: bytes) -> None:
        self._reads += 1
        self._head_bytes += len(data)
        if self._head_bytes > _MAX_HEAD_BYTES:
            return self.send_400_response("its headers are too large")
        super().data_received(data)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        # uvicorn keeps a set of tasks, at the cost of a callback each. Shutting down waits for connections anyway.
        self._task = self.loop.create_task(cycle.run_asgi(app))

    def on_body(self, body: bytes) -> None:
        # uvicorn copies each piece into a bytearray and out again. A lone piece can pass as it is.
        self._head_bytes, cycle = 0, self.cycle
        if cycle.response_complete:
            return
        if not cycle.body:
            cycle.body = body  # type: ignore[assignment]
        else:
            if not isinstance(cycle.body, bytearray):
                cycle.body = bytearray(cycle.body)
            cycle.body += body
        if len(cycle.body) > _PAUSE_BYTES:
            self.flow.pause_reading()
        cycle.message_event.set()

    def on_response_complete(self) -> None:
        self._head_bytes = 0
        if self.pipeline:
            super().on_response_complete()
        elif self.flow.read_paused and not self.transport.is_closing():
            self.flow.resume_reading()  # uvicorn would also set a timer for each request; `inspect` needs none.

    def send_400_response(self, msg: str) -> None:
        status, _, body = error_reply(RequestError("undecodable", f"the request is not valid HTTP: {msg}"))
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self.transport.write(STATUS_LINE[status] + head + body)
        self.transport.close()

    def inspect(self, now: float, timeout: float) -> None:
        """Drops a peer that sends no request, stops sending its body, or does not take its reply."""
        cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
        active = cycle is not None and not cycle.response_complete
        if self._phase != (cycle, active):
            self._phase, self._phase_began, self._progress = (cycle, active), now, None
        if self._progress != (self._reads, unsent):
            self._progress, self._progressed = (self._reads, unsent), now
        if unsent or (active and cycle.more_body):
            overdue = now - self._progressed > min(STALL_SECONDS, timeout) or now - self._phase_began > 2 * timeout
        else:
            overdue = not active and now - self._phase_began > IDLE_SECONDS
        if overdue:
            self.transport.abort()

    def _reply(self, scope: object, status: int, headers: Headers, chunks: Sequence[Body]) -> bool:
        """ASGI takes two messages and two system calls for this, and checks each header with regular expressions."""
        cycle = self.cycle
        if cycle.scope is not scope or cycle.disconnected or self.flow.write_paused or not cycle.keep_alive:
            return False
        cycle.response_started = cycle.response_complete = True
        self.transport.write(b"\r\n".join([STATUS_LINE[status][:-2], *map(b": ".join, headers), b"", b"".join(chunks)]))
        self.on_response_complete()
        return True
