"""A socket that speaks HTTP. uvicorn accepts callers and sets up TLS, and each is then a `Connection` of ours."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import cast

import uvicorn

from ffnserve_ir.errors import LoadError

from .asgi import as_application
from .connection import Connection, ListenerState
from .gateway import Gateway

_MOST_ACCEPTS = 256


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the worker's, since they stop every listener."""
        yield


class HttpListener:
    def __init__(self, gateway: Gateway, listening: socket.socket, with_tls: bool = False) -> None:
        """`with_tls` says whether the server's certificate, if it has one, is for this socket."""
        self._settings, self._listening = gateway.service.settings, listening
        self._shared = ListenerState(gateway, listening.family == socket.AF_UNIX)
        self._accepting: set[asyncio.Task[None]] = set()
        config = uvicorn.Config(
            as_application(gateway),
            http=cast(type[asyncio.Protocol], self._on_accept),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            proxy_headers=False,
            ssl_certfile=self._settings.ssl_certfile if with_tls else None,
            ssl_keyfile=self._settings.ssl_keyfile if with_tls else None,
        )
        try:
            config.load()
        except OSError as error:
            raise LoadError(
                f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key: {error}"
            ) from error
        self._server = _Server(config)
        self._serving: asyncio.Task[None] | None = None
        self.connections = cast(set[Connection], self._server.server_state.connections)

    async def start(self) -> None:
        self._listening.setblocking(False)
        self._serving = asyncio.create_task(self._server.serve([self._listening]))
        while not self._server.started:
            if self._serving.done():
                return self._serving.result()
            await asyncio.sleep(0)

    def _on_accept(self, **_: object) -> Connection:
        """libuv accepts one socket in each pass of the loop. A pass may run a whole batch, so a crowd of new callers
        would each wait a batch for the one before. Workers that share the port leave the crowd to each other instead.
        """
        if (self._settings.workers or 1) == 1:
            with suppress(OSError):  # No more are waiting, or the process can open no more.
                for _attempt in range(_MOST_ACCEPTS):
                    task = asyncio.get_running_loop().create_task(self._adopt(self._listening.accept()[0]))
                    self._accepting.add(task)
                    task.add_done_callback(self._accepting.discard)
        return self._new_connection()

    async def _adopt(self, accepted: socket.socket) -> None:
        try:
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(self._new_connection, accepted, ssl=self._server.config.ssl)
        except OSError:  # The caller left, or failed the TLS handshake.
            accepted.close()

    def _new_connection(self) -> Connection:
        return Connection(self._shared, self.connections)

    async def stop(self) -> None:
        self._server.should_exit = True
        if self._serving:
            await self._serving

    def abort(self) -> None:
        self._server.force_exit = True
        for connection in list(self.connections):
            connection.abort()

    def review_connections(self) -> None:
        now = monotonic()
        for connection in list(self.connections):
            connection.review(now, self._settings.timeout)
