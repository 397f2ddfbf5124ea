"""The gRPC port's socket, and which call goes where."""

import asyncio
import socket
import ssl
from functools import partial
from time import monotonic

from ffnserve_ir.errors import LoadError

from ...core.service import Service
from ...protocols.grpc.metadata import HEALTH, INFERENCE
from .connection import Connection, ListenerState
from .inference import Infer, StreamInfer
from .queries import HealthWatch, QueryRpc
from .stream import Handler, Stream

_BACKLOG = 2048
_POLL_SECONDS = 0.02
_CALLS: dict[bytes, type[Infer | StreamInfer | QueryRpc]] = {
    f"/{INFERENCE}/ModelInfer".encode(): Infer,
    f"/{INFERENCE}/ModelStreamInfer".encode(): StreamInfer,
    f"/{HEALTH}/Watch".encode(): HealthWatch,
}


class GrpcListener:
    def __init__(self, service: Service, address: str) -> None:
        self._service, self._address = service, address
        self._server: asyncio.Server | None = None
        self._shared = ListenerState(self._accept)
        self.connections = self._shared.connections

    async def start(self) -> None:
        host, _, port = self._address.rpartition(":")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            tls = self._tls()
            listening = socket.create_server((host.strip("[]"), int(port)), family=family, reuse_port=True)
        except OSError as error:
            raise LoadError(f"gRPC cannot listen on {self._address}; check --grpc-port and any certificate") from error
        loop, connect = asyncio.get_running_loop(), partial(Connection, self._shared)
        self._server = await loop.create_server(connect, sock=listening, ssl=tls, backlog=_BACKLOG)

    def review_connections(self) -> None:
        now = monotonic()
        for connection in list(self.connections):
            connection.review(now)

    async def stop(self) -> None:
        if self._server:
            self._server.close()
        while self.connections:
            for connection in list(self.connections):
                connection.shutdown()
                connection.review(monotonic())
            await asyncio.sleep(_POLL_SECONDS)

    def abort(self) -> None:
        for connection in list(self.connections):
            connection.abort()

    def _accept(self, stream: Stream, headers: dict[bytes, bytes], peer: str) -> Handler:
        return _CALLS.get(headers.get(b":path", b""), QueryRpc)(self._service, stream, headers, peer)

    def _tls(self) -> ssl.SSLContext | None:
        settings = self._service.settings
        if not settings.ssl_certfile:
            return None
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
        context.set_alpn_protocols(["h2"])
        return context
