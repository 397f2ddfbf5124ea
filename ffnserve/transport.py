"""Kept-alive connections, and retries. It is on http.client, which makes more small calls a second than the others."""

import json
import os
import random
import ssl
import time
import weakref
from collections import deque
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlsplit

from .errors import BY_STATUS, DeadlineError, FfnserveError, UnavailableError

_LONGEST_PAUSE = 8


def pause(attempt: int) -> None:
    time.sleep(min(0.5 * 2 ** min(attempt, 10), _LONGEST_PAUSE) * random.uniform(1, 1.5))


class Transport:
    """Safe across threads. A forked or unpickled copy opens connections of its own."""

    def __init__(self, url: str, api_key: str | None, timeout: float, retries: int) -> None:
        self._arguments = url, api_key, timeout, retries
        self._url = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
        if api_key and not api_key.strip().isprintable():
            raise ValueError("the API key has a control character in it")
        self._address, self._root = (self._url.hostname, self._url.port), self._url.path.rstrip("/")
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._headers = {b"Content-Type": b"application/octet-stream"}
        if api_key:
            self._headers[b"Authorization"] = f"Bearer {api_key.strip()}".encode()
        self._timeout, self.retries, self._process = timeout, retries, os.getpid()
        self._idle: deque[HTTPConnection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    def __reduce__(self) -> tuple[object, ...]:
        return Transport, self._arguments

    def close(self) -> None:
        _close_all(self._idle)

    def request(self, path: str, body: bytes | memoryview | None = None) -> bytes:
        """No route changes the server's state, so any request may be sent again."""
        for attempt in range(self.retries):
            try:
                return self._once(path, body)
            except UnavailableError:
                pause(attempt)
        return self._once(path, body)

    def _once(self, path: str, body: bytes | memoryview | None) -> bytes:
        connection = self._connection()
        reused = connection.sock is not None
        try:
            connection.request("GET" if body is None else "POST", self._root + path, body, self._headers)  # type: ignore[arg-type]
            reply = connection.getresponse()
            content = reply.read()
        except BaseException as error:
            connection.close()
            if not isinstance(error, OSError | HTTPException):
                raise
            where = f"{self._url.scheme}://{connection.host}:{connection.port}"
            if isinstance(error, TimeoutError):
                raise DeadlineError(f"{where} did not answer within {self._timeout} s") from None
            if not reused:
                raise UnavailableError(f"no answer from {where}: {error}") from error
            self.close()  # The server closed it while it was idle, and so probably the others too.
            return self._once(path, body)
        self._idle.append(connection)
        if reply.status != 200:
            raise _refusal(reply, content)
        return content

    def _connection(self) -> HTTPConnection:
        if self._process != os.getpid():
            self._process = os.getpid()
            self.close()
        try:
            return self._idle.pop()
        except IndexError:
            if self._tls:
                return HTTPSConnection(*self._address, timeout=self._timeout, context=self._tls)
            return HTTPConnection(*self._address, timeout=self._timeout)


def _close_all(idle: deque[HTTPConnection]) -> None:
    try:
        while True:
            idle.pop().close()
    except IndexError:
        pass


def _refusal(reply: HTTPResponse, content: bytes) -> FfnserveError:
    try:
        fields = json.loads(content)
        message, code = fields["error"], fields["code"]
    except (ValueError, KeyError, TypeError):  # A proxy's page.
        message, code = f"the server answered {reply.status} {reply.reason}", None
        if reply.status == 500:  # Ray's, when the replica behind it dies.
            return UnavailableError(message, code, reply.status)
    return BY_STATUS.get(reply.status, FfnserveError)(message, code, reply.status)
