"""Lets one thread stop a call that another is making. AsyncClient does so when a task is cancelled."""

import socket
import threading
import time
from contextlib import suppress
from contextvars import ContextVar


class CallCancelledError(Exception):
    """Ends the call in its own thread, where nobody waits for it any more."""


class Cancellation:
    def __init__(self) -> None:
        self._cancelled, self._lock = threading.Event(), threading.Lock()
        self._socket: socket.socket | None = None

    def cancel(self) -> None:
        with self._lock:
            self._cancelled.set()
            if self._socket:
                with suppress(OSError):
                    # This wakes the call and tells the server. A TLS socket's own method would pull its state away.
                    socket.socket.shutdown(self._socket, socket.SHUT_RDWR)

    def watch(self, in_use: socket.socket | None) -> None:
        """Names the socket that `cancel` must shut, and raises if the call is cancelled already."""
        with self._lock:
            self._socket = in_use
            if self._cancelled.is_set():
                raise CallCancelledError

    def sleep(self, seconds: float) -> None:
        if self._cancelled.wait(seconds):
            raise CallCancelledError


CURRENT: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def sleep(seconds: float) -> None:
    """Ends early, with an error, if this thread's call is cancelled."""
    if cancellation := CURRENT.get():
        cancellation.sleep(seconds)
    else:
        time.sleep(seconds)
