"""httptools' callbacks, gathered into messages. It does the parsing; this keeps what the server needs of it."""

from collections import deque

import httptools

# Other headers are dropped as they are parsed, so that a flood of small ones takes no memory.
_KEPT_HEADERS = frozenset(
    (
        *(b"authorization", b"connection", b"content-encoding", b"content-length", b"content-type", b"expect"),
        *(b"host", b"inference-header-content-length", b"transfer-encoding", b"x-request-id"),
    )
)
# When one of these comes twice, it means both values. Keeping only one would misread the body.
_LIST_HEADERS = frozenset((b"content-encoding", b"transfer-encoding"))


class Message:
    """A request whose head has been parsed."""

    __slots__ = ("chunks", "complete", "headers", "keep_alive", "method", "missing", "url")

    def __init__(self, method: bytes, url: bytes, headers: dict[bytes, bytes], keep_alive: bool) -> None:
        self.method, self.url, self.headers, self.keep_alive = method, url, headers, keep_alive
        self.chunks: list[bytes] = []  # The connection has not yet taken these pieces of the body.
        self.missing = int(headers.get(b"content-length", 0))  # A chunked body does not say, so it has 0 here.
        self.complete = False


class RequestParser:
    def __init__(self) -> None:
        self.messages: deque[Message] = deque()
        # This many bytes have come since the last byte of a body, or the end of a request.
        self.head_bytes = 0
        self.restart()

    def restart(self) -> None:
        """Expects a new request next. The connection calls this when it reads the rest of a body for itself."""
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._parser = httptools.HttpRequestParser(self)
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)  # This ignores such data.

    def close(self) -> None:
        del self._parser  # It refers back to this object.
        self.messages.clear()
        self._url, self._headers = b"", {}

    def feed(self, data: memoryview) -> None:
        """Raises httptools.HttpParserError if the bytes are not HTTP."""
        self.head_bytes += len(data)
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = data[upgrade.args[0] :]
                self._decline_upgrade(self.messages.pop())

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
            if name in self._headers and name in _LIST_HEADERS:
                value = b"%b, %b" % (self._headers[name][:80], value)  # It will be refused, so its start is enough.
            self._headers[name] = value

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        keep_alive = parser.should_keep_alive()
        if b"connection" in headers and parser.get_http_version() == "1.0":
            keep_alive = False
        self.messages.append(Message(parser.get_method(), self._url, headers, keep_alive))
        self._url, self._headers = b"", {}

    def on_body(self, chunk: bytes) -> None:
        message = self.messages[-1]
        message.chunks.append(chunk)
        if message.missing:
            message.missing -= len(chunk)
        self.head_bytes = 0

    def on_message_complete(self) -> None:
        self.messages[-1].complete = True
        self.head_bytes = 0
        if self._headers:
            self._headers = {}  # These were trailers, and must not become the next request's headers.
