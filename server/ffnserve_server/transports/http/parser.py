"""httptools' callbacks, gathered into messages. It does the parsing; this keeps what the server needs of it."""

from collections import deque

import httptools

from ...protocols.messages import BODY_HEADERS
from .hosts import BROWSER_HEADERS

# Other headers are dropped as they are parsed, so that a flood of small ones takes no memory.
_KEPT_HEADERS = frozenset(
    (
        *BODY_HEADERS,
        *BROWSER_HEADERS,
        *(b"authorization", b"connection", b"content-length", b"expect", b"transfer-encoding", b"x-request-id"),
        *(b"shared-memory", b"traceparent", b"tracestate"),
    )
)
# When one of these comes twice, it means both values. Keeping only one would misread the body.
_LIST_HEADERS = frozenset((b"content-encoding", b"transfer-encoding"))


class Message:
    """A request whose head has been parsed."""

    __slots__ = ("ending", "headers", "keep_alive", "method", "url")

    def __init__(self, method: bytes, url: bytes, headers: dict[bytes, bytes], keep_alive: bool) -> None:
        self.method, self.url = method, url
        self.headers, self.keep_alive = headers, keep_alive
        # Once the message is complete, this is the part of its body that was not taken earlier. Usually that is all.
        self.ending: bytes | None = None


class RequestParser:
    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        self.chunks: list[bytes] = []  # These pieces of the last message's body have not been taken.
        self.on_body = self.chunks.append
        self.fed_bytes = 0  # This counts from the end of the last request, or from when chunks were last taken.
        self.restart()

    def restart(self) -> None:
        """Expects a new request next. The connection calls this when it reads the rest of a body for itself."""
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # This ignores such data.

    @property
    def has_begun(self) -> bool:
        """Whether some of a head has come, and not yet all of it."""
        return bool(self._url)

    def close(self) -> None:
        del self._parser  # It refers back to this object.
        self.messages.clear()
        self.chunks.clear()
        self._url, self._headers = b"", {}

    def feed(self, data: memoryview) -> None:
        """Raises httptools.HttpParserError if the bytes are not HTTP."""
        self.fed_bytes += len(data)
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
                self._decline_upgrade(self.messages.pop())

    def take_chunks(self) -> bytes:
        taken = b"".join(self.chunks)
        self.chunks.clear()
        self.fed_bytes = 0
        return taken

    def _decline_upgrade(self, message: Message) -> None:
        """httptools ends a request that offers an upgrade at its head. Parsing it without the offer finds its body."""
        if message.method == b"CONNECT":
            raise httptools.HttpParserError("this server is no proxy")
        headers = message.headers | {b"connection": b"keep-alive" if message.keep_alive else b"close"}
        lines = [b"%b %b HTTP/1.1" % (message.method, message.url), *map(b": ".join, headers.items())]
        self.restart()
        self._parser.feed_data(b"\r\n".join(lines) + b"\r\n\r\n")

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in _KEPT_HEADERS:
            if name in _LIST_HEADERS and name in self._headers:
                value = b"%b, %b" % (self._headers[name][:80], value)  # It will be refused, so its start is enough.
            self._headers[name] = value

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        keep_alive = parser.should_keep_alive()
        if b"connection" in headers and parser.get_http_version() == "1.0":
            keep_alive = False
        self.messages.append(Message(parser.get_method(), self._url, headers, keep_alive))
        self._url, self._headers = b"", {}

    def on_message_complete(self) -> None:
        self.messages[-1].ending = self.take_chunks()
        if self._headers:
            self._headers = {}  # These were trailers, and must not become the next request's headers.
