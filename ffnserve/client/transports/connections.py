"""Kept-alive HTTP/1.1 connections. httptools parses the replies, in a tenth of the time that http.client takes."""

import mmap
import os
import socket
import ssl
import weakref
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

import httptools

from ...errors import DeadlineError, UnavailableError
from .. import cancellation

Body = bytes | memoryview
T = TypeVar("T")
# It takes a deadline, and gives a connected socket.
Connect = Callable[[float | None], socket.socket]

_READ_BYTES = 1 << 17
# A reply may always take this much, so that there is room for its headers or for an error page.
_SPARE_BYTES = 1 << 20


class Reply:
    """httptools fills it in."""

    def __init__(self) -> None:
        self.status, self.reason, self.content_type = 0, b"", b""
        self.shared_bytes = b""  # This is the header that says how much of the result is in shared memory.
        self.chunks: list[bytes] = []
        self.complete = False  # It stays false if the reply was longer than it could rightly be.
        self.has_length = self.keep_alive = False


class Connection:
    def __init__(self, peer: socket.socket) -> None:
        self.socket = peer
        self.memory: mmap.mmap | bytes = b""  # On a Unix socket, the server may share this with the connection.
        self.reusable = False
        self._parser = httptools.HttpResponseParser(self)
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._reply = Reply()
        self._body_bytes = self._other_bytes = 0

    def exchange(
        self, parts: tuple[Body, ...], most_bytes: int, deadline: float | None, files: list[int] | None = None
    ) -> Reply:
        """Sends the parts of a request, and reads its reply until that ends or passes `most_bytes`.

        Any descriptors that come with the reply are added to `files`, if that is given.
        """
        self.reusable = False
        for part in parts:
            self._send(part, deadline)
        self._body_bytes = self._other_bytes = 0
        while not self._reply.complete and self._body_bytes <= most_bytes + _SPARE_BYTES:
            self.socket.settimeout(_time_left(deadline))
            size = self.socket.recv_into(self._buffer) if files is None else self._receive_with(files)
            if not size:
                if not self._reply.status or self._reply.has_length:
                    raise ConnectionError("the connection closed before the reply was whole")
                self._reply.complete = True  # A reply that gives no length ends with its connection.
                break
            self._other_bytes += size
            self._parser.feed_data(self._buffer[:size])
            if self._other_bytes > _SPARE_BYTES:
                raise ConnectionError("its headers are too large")
        reply, self._reply = self._reply, Reply()
        self.reusable = reply.keep_alive
        return reply

    def close(self) -> None:
        self.socket.close()
        self.memory = b""
        del self._parser  # It refers back to this object.

    def _receive_with(self, files: list[int]) -> int:
        data, received, _, _ = socket.recv_fds(self.socket, _READ_BYTES, maxfds=1)
        files += received
        self._buffer[: len(data)] = data
        return len(data)

    def _send(self, data: Body, deadline: float | None) -> None:
        while data:
            self.socket.settimeout(_time_left(deadline))
            sent = self.socket.send(data)
            data = memoryview(data)[sent:] if sent < len(data) else b""

    def on_message_begin(self) -> None:
        if self._reply.complete:
            raise ValueError("a second reply came for one request")

    def on_status(self, reason: bytes) -> None:
        self._reply.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name == b"content-type":
            self._reply.content_type = value
        elif name == b"shared-memory":
            self._reply.shared_bytes = value
        elif name == b"content-length" or name == b"transfer-encoding":
            self._reply.has_length = True

    def on_headers_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self._reply.chunks.append(chunk)
        self._body_bytes += len(chunk)
        self._other_bytes = 0

    def on_message_complete(self) -> None:
        if self._reply.status < 200:  # The real reply follows this interim one.
            self._reply = Reply()
        else:
            self._reply.complete, self._reply.keep_alive = True, self._parser.should_keep_alive()


class Connections:
    """The connections to one server. They are safe across threads, and a forked copy opens its own."""

    def __init__(self, where: str, connect: Connect, timeout: float | None) -> None:
        self.where, self._connect = where, connect
        self._timeout, self._process = timeout, os.getpid()
        self._idle: deque[Connection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        _close_all(self._idle)

    def request(self, parts: tuple[Body, ...], most_bytes: int) -> Reply:
        return self.use(lambda connection, deadline: connection.exchange(parts, most_bytes, deadline))

    def use(self, talk: Callable[[Connection, float | None], T]) -> T:
        """Lends a connection to `talk`, with its deadline. If an idle one turns out to be closed, it lends a new one.

        The timeout is for all of it, so a reply that only drips does not keep the caller for longer.
        """
        deadline = None if self._timeout is None else monotonic() + self._timeout
        try:
            if connection := self._take_idle():
                try:
                    return self._run(connection, talk, deadline)
                except TimeoutError:
                    raise
                except (OSError, httptools.HttpParserError):
                    self.close()  # The server closed it while it was idle, and so probably the others too.
            return self._run(Connection(self._connect(deadline)), talk, deadline)
        except TimeoutError:
            raise DeadlineError(f"{self.where} did not answer within {self._timeout} s") from None
        except OSError as error:
            raise UnavailableError(f"no answer from {self.where}: {error}") from error
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise UnavailableError(f"the answer from {self.where} is not valid HTTP: {error}") from error

    def _run(self, connection: Connection, talk: Callable[[Connection, float | None], T], deadline: float | None) -> T:
        current, reusable = cancellation.CURRENT.get(), False
        try:
            try:
                if current:
                    current.watch(connection.socket)
                outcome = talk(connection, deadline)
            finally:
                if current:
                    current.watch(None)
            reusable = connection.reusable
            return outcome
        finally:
            if reusable:
                self._idle.append(connection)
            else:
                connection.close()

    def _take_idle(self) -> Connection | None:
        if self._process != os.getpid():
            self._process = os.getpid()
            self.close()
        try:
            return self._idle.pop()
        except IndexError:
            return None


def connect_to_host(host: str, port: int, tls: ssl.SSLContext | None, deadline: float | None) -> socket.socket:
    peer = socket.create_connection((host, port), _time_left(deadline))
    try:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            peer.settimeout(_time_left(deadline))
            peer = tls.wrap_socket(peer, server_hostname=host)
    except BaseException:
        peer.close()
        raise
    return peer


def connect_to_path(path: str, deadline: float | None) -> socket.socket:
    peer = socket.socket(socket.AF_UNIX)
    try:
        peer.settimeout(_time_left(deadline))
        peer.connect(path)
    except BaseException:
        peer.close()
        raise
    return peer


def _time_left(deadline: float | None) -> float | None:
    if deadline is None:
        return None
    left = deadline - monotonic()
    if left <= 0:
        raise TimeoutError
    return left


def _close_all(idle: deque[Connection]) -> None:
    try:
        while True:
            idle.pop().close()
    except IndexError:
        pass
