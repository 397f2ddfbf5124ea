"""The HTTP port. uvicorn accepts sockets and sets up TLS, and each socket is then a `Connection` of ours."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import cast

import uvicorn

from ...core.service import Service
from ...errors import LoadError
from .app import create_gateway
from .asgi import as_application
from .connection import Connection, Shared


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the worker's, since they stop every listener."""
        yield


class HttpListener:
    def __init__(self, service: Service) -> None:
        self._settings, gateway = service.settings, create_gateway(service)
        config = uvicorn.Config(
            as_application(gateway),
            http=cast(type[asyncio.Protocol], partial(Connection, Shared(gateway))),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            proxy_headers=False,
            ssl_certfile=service.settings.ssl_certfile,
            ssl_keyfile=service.settings.ssl_keyfile,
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

    async def start(self, listening: socket.socket) -> None:
        self._serving = asyncio.create_task(self._server.serve([listening]))
        while not self._server.started:
            if self._serving.done():
                return self._serving.result()
            await asyncio.sleep(0)

    async def stop(self) -> None:
        """Closes the port, and waits until each connection has sent its last reply."""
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
