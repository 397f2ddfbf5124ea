"""One process that serves: uvicorn around one service."""

import asyncio
import gc
import logging
import signal
import socket

import uvicorn

from ..errors import LoadError
from ..service import Service
from .app import create_app

log = logging.getLogger("ffnserve")


class Worker(uvicorn.Server):
    """Listens at once, so that liveness answers while the models load."""

    def __init__(self, service: Service) -> None:
        self.service, self.gateway = service, create_app(service)
        self.failure: Exception | None = None
        config = uvicorn.Config(
            self.gateway,
            loop="uvloop",
            http="httptools",
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            # Longer than the 60 s of common load balancers, so that they close an idle connection first.
            timeout_keep_alive=75,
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
        await super().startup(sockets)
        self._loading = asyncio.create_task(self._load())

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
        # What start-up made lives for good; the collector need not walk it again between requests.
        gc.collect()
        gc.freeze()
        log.info("ready")

    def _die(self, reason: str) -> None:
        self.failure = LoadError(f"the worker stopped, because {reason}")
        self.should_exit = self.force_exit = True
