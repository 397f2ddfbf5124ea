"""One process that serves: a service and its listeners, from loading to draining."""

import asyncio
import logging
import multiprocessing
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from time import monotonic

import uvloop

from ffnserve_ir.errors import LoadError

from ..core.service import Service
from ..core.settings import Settings
from ..transports import Listener
from ..transports.http.app import create_gateway, create_monitoring_gateway
from ..transports.http.listener import HttpListener
from .allocator import tune_for_serving
from .lifecycle import Resolver, drain, load, maintain
from .logs import log_access
from .sockets import Sockets
from .worker_status import WorkerStatus

log = logging.getLogger("ffnserve")

_POLL_SECONDS = 0.05
_HOUSEKEEPING_SECONDS = 0.25
# When the server stops, every request has its result within --timeout. A slow reader then gets this much longer.
LAST_REPLY_SECONDS = 30
# A server that can load nothing for lack of memory or descriptors tries for this long before it exits.
FIRST_LOAD_SECONDS = 20


class Worker:
    """One serving process. It listens at once, so that liveness answers while the models load."""

    def __init__(
        self, settings: Settings, resolve: Resolver, sockets: Sockets, status: WorkerStatus | None = None
    ) -> None:
        """`settings` are this worker's share. It has a `status` if there are other workers beside it."""
        self.service = Service(settings, status)
        self._upstream, embed = None, None
        if settings.embeddings_url:
            from ..transports.upstream import Upstream  # Importing aiohttp would slow the start of every server.

            self._upstream = Upstream(settings)
            embed = self._upstream.embed
        self.http = HttpListener(create_gateway(self.service, embed=embed), sockets.http, with_tls=True)
        self.listeners: list[Listener] = [self.http]
        if sockets.metrics:
            self.listeners.append(HttpListener(create_monitoring_gateway(self.service), sockets.metrics))
        if sockets.unix:
            self.listeners.append(HttpListener(create_gateway(self.service, is_tcp=False, embed=embed), sockets.unix))
        if sockets.grpc_address:
            from ..transports.grpc.listener import GrpcListener  # It needs an extra.

            self.listeners.append(GrpcListener(self.service, sockets.grpc_address))
        self._resolve, self._status = resolve, status
        self.failure: Exception | None = None
        self.stopping = False  # Any thread may set this.
        self._must_not_drain = False
        self._listening = asyncio.Event()

    def serve(self) -> None:
        """Runs in the main thread until a signal stops it, which is a success, or raises why it failed."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        self.run()
        if self.failure:
            raise self.failure

    def run(self) -> None:
        with ExitStack() as stack:
            settings = self.service.settings
            if settings.access_log:
                self.service.observers.append(log_access)
            if settings.otlp_endpoint:
                from .traces import Traces  # It needs an extra.

                self.service.observers.append(stack.enter_context(closing(Traces(str(settings.otlp_endpoint)))).observe)
            uvloop.run(self._serve())

    async def _serve(self) -> None:
        loading = asyncio.create_task(self._load())
        housekeeping = asyncio.create_task(self._run_periodic_checks())
        if self._status and self._status.all_loaded():
            # This worker replaces one that died. The others are serving, so it takes no connection until it can too.
            await _until(lambda: self.service.state == "ready" or self.stopping)
        if not self.stopping:
            for listener in self.listeners:
                await listener.start()
        self._listening.set()
        await _until(lambda: self.stopping)

        loading.cancel()
        draining = asyncio.create_task(self._drain_and_close())
        give_up = monotonic() + self.service.settings.timeout + LAST_REPLY_SECONDS
        await _until(lambda: draining.done() or self._must_not_drain or monotonic() > give_up)
        for listener in self.listeners:
            listener.abort()
        await draining
        housekeeping.cancel()
        if self._upstream:
            await self._upstream.close()
        self.service.close()

    async def _drain_and_close(self) -> None:
        # The ports stay open while requests drain, so that probes and newcomers hear why they are turned away.
        await drain(self.service)
        await asyncio.gather(*(listener.stop() for listener in self.listeners))

    async def _load(self) -> None:
        try:
            await load(self.service, self._resolve, self._die, patience=FIRST_LOAD_SECONDS, status=self._status)
        except Exception as error:
            self.failure, self.stopping = error, True
            return
        tune_for_serving()
        if not self._status:
            await self._listening.wait()
            log.info("ready")
        await maintain(self.service, self._status)

    async def _run_periodic_checks(self) -> None:
        supervisor = multiprocessing.parent_process()
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            for listener in self.listeners:
                listener.review_connections()
            self.service.publish_samples()
            if supervisor and not supervisor.is_alive():
                self.stopping = True

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.stopping and number == signal.SIGINT:  # Ctrl-C was pressed again.
            self._must_not_drain = True
        self.stopping = True

    def _die(self, reason: str) -> None:
        self.failure = LoadError(f"the worker stopped, because {reason}")
        self.stopping = self._must_not_drain = True


async def _until(condition: Callable[[], bool]) -> None:
    """Signal handlers and other threads set plain flags, so these are polled."""
    while not condition():
        await asyncio.sleep(_POLL_SECONDS)
