"""One process that serves: uvicorn around one service."""

import asyncio
import logging
import multiprocessing
import signal
import socket
import time

import uvicorn

from ..errors import LoadError
from ..service import Service
from .app import create_app
from .connection import IDLE_SECONDS, Connection

log = logging.getLogger("ffnserve")


class Worker(uvicorn.Server):
    """Listens at once, so that liveness answers while the models load."""

    def __init__(self, service: Service) -> None:
        self.service, self.gateway = service, create_app(service)
        self.failure: Exception | None = None
        config = uvicorn.Config(
            self.gateway,
            loop="uvloop",
            http=Connection,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)

    def serve_on(self, listener: socket.socket) -> None:
        # uvicorn raises the signal again once it has drained. A stop that was asked for is a success.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))
        self.run([listener])
        if self.failure:
            raise self.failure

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._loading = asyncio.create_task(self._load())
        if self.service.board and self.service.board.complete():
            # A replacement: the others are serving, so it must take no connection until it can too.
            while not self._loading.done() and not self.should_exit:
                await asyncio.sleep(0.05)
        if not self.should_exit:
            await super().startup(sockets)

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, Connection)
                connection.inspect(now, self.service.settings.timeout)
        supervisor = multiprocessing.parent_process()
        return self.should_exit or (supervisor is not None and not supervisor.is_alive())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.state = "draining"
        self._loading.cancel()
        await super().shutdown(sockets)
        self.service.stop()

    async def _load(self) -> None:
        try:
            await self.service.start(self._die)
        except Exception as error:
            self.failure, self.should_exit = error, True
            return
        if not self.service.board:
            log.info("ready")

    def _die(self, reason: str) -> None:
        self.failure = LoadError(f"the worker stopped, because {reason}")
        self.should_exit = self.force_exit = True
