"""One process that serves: uvicorn around one service."""

import asyncio
import logging
import multiprocessing
import signal
import socket
import time

import uvicorn

from ..core.service import Service
from ..errors import LoadError
from ..transports.http.app import create_app
from ..transports.http.connection import IDLE_SECONDS, Connection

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
            root_path=service.settings.root_path,
            ssl_certfile=service.settings.ssl_certfile,
            ssl_keyfile=service.settings.ssl_keyfile,
        )
        try:
            config.load()
        except OSError as error:
            raise LoadError(
                f"--ssl-certfile and --ssl-keyfile must be a PEM certificate and its key: {error}"
            ) from error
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
        self._housekeeping = asyncio.create_task(self._keep_house())
        if self.service.board and self.service.board.complete():
            # A replacement: the others are serving, so it must take no connection until it can too.
            while not self._loading.done() and not self.should_exit:
                await asyncio.sleep(0.05)
        if not self.should_exit:
            await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # The port stays open meanwhile, so that probes and newcomers hear why they are turned away.
        self.service.state = "draining"
        self._loading.cancel()
        accepted = set(self.gateway.watchdog.exchanges)
        while accepted and not self.force_exit:
            await asyncio.sleep(0.02)
            accepted &= self.gateway.watchdog.exchanges
        await super().shutdown(sockets)
        self.service.stop()

    async def _keep_house(self) -> None:
        supervisor = multiprocessing.parent_process()
        while True:
            await asyncio.sleep(0.25)
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                assert isinstance(connection, Connection)
                connection.inspect(now, self.service.settings.timeout)
            if supervisor and not supervisor.is_alive():
                self.should_exit = True
            if self.service.state == "ready":
                self.service.post()

    async def _load(self) -> None:
        try:
            await self.service.start(self._die)
        except Exception as error:
            self.failure, self.should_exit = error, True
            return
        if not self.service.board:
            log.info("ready")
        self._watching = asyncio.create_task(self.service.watch())

    def _die(self, reason: str) -> None:
        self.failure = LoadError(f"the worker stopped, because {reason}")
        self.should_exit = self.force_exit = True
