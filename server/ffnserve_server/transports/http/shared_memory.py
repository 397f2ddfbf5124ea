"""Memory that one connection on the same-host socket shares with its client.

The client asks for it, and is passed the descriptor of a file that has no name. The file is sealed at its size, so
nothing that the client does to it can make a read here fault. It ends when both sides have let go of it.
"""

import asyncio
import fcntl
import mmap
import os
import socket
from contextlib import ExitStack

from ffnserve_ir.errors import quoted

from ...core.service import Service
from ...core.ticket import Steps, Ticket
from ...errors import RequestError, overloaded
from ...protocols.messages import Body, Call, Head, Reply
from ...protocols.native import NativeCall

MEMORY_PATH, SHARED_MEMORY = "/v1/memory", b"shared-memory"
_ALIGNMENT = 64
_INTERIM_REPLY = b"HTTP/1.1 102 Processing\r\n\r\n"


class SharedMemory:
    def __init__(self, service: Service, transport: asyncio.BaseTransport) -> None:
        self._service, self._transport = service, transport
        self.view: memoryview | None = None

    async def grant(self, head: Head, _body: bytes) -> Reply:
        """Answers POST /v1/memory?bytes=N. The new memory takes the place of any that the connection had."""
        self._service.check_key(head.headers.get(b"authorization", b""))
        if not hasattr(os, "memfd_create"):
            raise RequestError("unknown_route", "this system has no sealed memory files; send the rows in the body")
        if head.method != b"POST":
            raise RequestError("wrong_method", f"this route takes POST, not {head.method.decode()}")
        size = _byte_count(head.query.removeprefix(b"bytes="), "option bytes")
        self._service.check_ready()
        self.release()
        if size:
            self._service.ledger.hold_shared(size)
            try:
                self.view = self._make_and_pass(size)
            except OSError:  # The process is short of descriptors or memory, or the client is not reading.
                self._service.ledger.release_shared(size)
                raise overloaded() from None
        return Reply(200, b"%b: %d\r\n" % (SHARED_MEMORY, size), [b""])

    def release(self) -> None:
        """A batch that is still running keeps the mapping alive through its own views of it."""
        if self.view is not None:
            self._service.ledger.release_shared(len(self.view))
            self.view = None

    def _make_and_pass(self, size: int) -> memoryview:
        with ExitStack() as stack:
            file = os.memfd_create("ffnserve", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            stack.callback(os.close, file)
            os.ftruncate(file, size)
            fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL)
            view = memoryview(mmap.mmap(file, size))
            # The event loop cannot pass a descriptor. It has nothing left to write here, since the last reply has left.
            peer = stack.enter_context(socket.socket(fileno=os.dup(self._transport.get_extra_info("socket").fileno())))
            socket.send_fds(peer, [_INTERIM_REPLY], [file])
            return view


class SharedExchange:
    """A request whose rows are at the start of the connection's memory. Its result goes after them."""

    def __init__(self, call: Call, ticket: Ticket, memory: SharedMemory | None, declared: bytes) -> None:
        self._call, self._ticket, self._memory, self._declared = call, ticket, memory, declared
        self._answered = False

    def expect(self, declared: int) -> None:
        """Any body is refused when it comes."""

    def receive(self, chunk: Body) -> None:
        self.finish(chunk)

    def room(self) -> None:
        return None

    def filled(self, size: int) -> None:
        raise AssertionError("it offers no room")

    def finish(self, chunk: Body) -> None:
        self._ticket.run(self._answer(has_body=len(chunk) > 0))

    def close(self, delivered: bool) -> None:
        self._ticket.close("ok" if delivered else "disconnected")
        if self._memory and not self._answered:
            # A batch may still be writing this request's result, and would write it over the next request.
            self._memory.release()

    def _answer(self, has_body: bool) -> Steps[Reply]:
        view = self._memory.view if self._memory else None
        size = _byte_count(self._declared, "header Shared-Memory")
        if view is None or size > len(view):
            raise RequestError(
                "bad_option",
                f"header Shared-Memory names {size} bytes, and this connection shares {len(view or b'')}; "
                f"on the --uds socket, POST {MEMORY_PATH} first, and again after a request has failed",
            )
        if has_body or not isinstance(self._call, NativeCall):
            raise RequestError("bad_option", "header Shared-Memory is only for a request to /v1 that has no body")
        room = view[size + -size % _ALIGNMENT :]
        reply, written = yield from self._call.answer_in_place(self._ticket, view[:size], room)
        self._answered = True
        return reply._replace(headers=b"%b%b: %d\r\n" % (reply.headers, SHARED_MEMORY, written))


def _byte_count(text: bytes, where: str) -> int:
    if not (text.isdigit() and len(text) < 16):
        raise RequestError("bad_option", f"{where} has {quoted(text.decode('latin-1'))}; give a number of bytes")
    return int(text)
