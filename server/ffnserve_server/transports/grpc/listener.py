"""grpcio's server, and which call goes where."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from ...core.service import Service
from ...core.ticket import explain
from ...errors import LoadError, RequestError, quoted, too_large
from ...protocols.grpc import messages
from ...protocols.grpc.metadata import HEALTH, INFERENCE, QUERIES, Query, health
from ...protocols.open_inference_envelope import MAX_FIELD_BYTES
from .arrivals import Arrivals
from .call import Call, Context
from .inference import STALL_SECONDS, Stream, infer
from .uploads import Uploads

# A message that passes our limit by less than this gets our own error, which names the flag. Beyond, grpcio refuses it.
_SPARE_BYTES = 4 << 20
_LARGEST_MESSAGE = (1 << 31) - 1
_WATCH_SECONDS = 0.1
_IDLE_SECONDS = 75


class GrpcListener(grpc.GenericRpcHandler):
    def __init__(self, service: Service, address: str) -> None:
        self._service, self._address = service, address
        self._server: grpc.aio.Server | None = None
        self._streams: set[Stream] = set()
        self._stopping, self._aborted = False, asyncio.Event()
        # Callers without a key have turns of their own, so that they cannot take those of inference.
        self._uploads, self._probe_uploads = Uploads(), Uploads()
        self._handlers: dict[str, Callable[[Call], Awaitable[None]]] = {
            f"/{INFERENCE}/ModelInfer": partial(infer, uploads=self._uploads, arrivals=Arrivals()),
            f"/{INFERENCE}/ModelStreamInfer": self._stream,
            f"/{HEALTH}/Watch": self._watch_health,
            **{method: partial(self._query, query) for method, query in QUERIES.items()},
        }

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        """Every call is taken as a stream, so that its key is checked before grpcio reads its message."""
        method = details.method
        handle = self._handlers.get(method) or partial(_not_implemented, method)

        async def run(_messages: object, context: Context) -> None:
            await handle(Call(self._service, context, method.rpartition("/")[2][:80]))

        return grpc.stream_stream_rpc_method_handler(run)

    async def start(self) -> None:
        settings = self._service.settings
        largest = min(settings.max_body_bytes, settings.max_pending_bytes) + _SPARE_BYTES
        options = {
            "grpc.max_receive_message_length": min(largest, _LARGEST_MESSAGE),
            "grpc.so_reuseport": 1,
            "grpc.max_connection_idle_ms": _IDLE_SECONDS * 1000,
            "grpc.keepalive_time_ms": STALL_SECONDS * 1000,
            "grpc.http2.min_ping_interval_without_data_ms": 1000,  # This allows for a client's own keep-alives.
            "grpc.keepalive_permit_without_calls": 1,
        }
        self._server = server = grpc.aio.server(handlers=[self], options=list(options.items()))
        try:
            if certificate := settings.ssl_certfile:
                pair = (settings.ssl_keyfile or certificate).read_bytes(), certificate.read_bytes()
                server.add_secure_port(self._address, grpc.ssl_server_credentials([pair]))
            else:
                server.add_insecure_port(self._address)
        except RuntimeError as error:
            raise LoadError(f"gRPC cannot listen on {self._address}; check --grpc-port and any certificate") from error
        await server.start()

    def review_connections(self) -> None:
        """grpcio's keep-alives do this."""

    async def stop(self) -> None:
        self._stopping = True
        for stream in self._streams:
            stream.stop()
        if server := self._server:
            stopping = asyncio.create_task(server.stop(grace=self._service.settings.timeout + STALL_SECONDS))
            aborting = asyncio.create_task(self._aborted.wait())
            await asyncio.wait((stopping, aborting), return_when=asyncio.FIRST_COMPLETED)
            aborting.cancel()
            await server.stop(grace=None)
            await stopping

    def abort(self) -> None:
        self._aborted.set()

    async def _stream(self, call: Call) -> None:
        stream = Stream(call)
        self._streams.add(stream)
        try:
            await stream.serve()
        finally:
            self._streams.discard(stream)

    async def _query(self, query: Query, call: Call) -> None:
        record, outcome = call.record(is_inference=False), "disconnected"
        try:
            if not query.is_probe:
                call.check_key()
            reply = query.answer(self._service, await self._read_small(call, query.request))
            call.succeed()
            await call.write(reply)
            outcome = "ok"
        except Exception as error:
            refusal = explain(call.request_id, error)
            outcome = refusal.code
            await call.refuse(refusal)
        finally:
            if record:
                self._service.ledger.report(record, outcome)

    async def _watch_health(self, call: Call) -> None:
        try:
            request = await self._read_small(call, "HealthRequest")
        except RequestError as error:
            await call.refuse(error)
        told = None
        while True:
            if (status := health(self._service, request)) != told:
                await call.write(messages.serialise("HealthResponse", status=status))
                told = status
            if self._stopping:
                return
            await asyncio.sleep(_WATCH_SECONDS)

    async def _read_small(self, call: Call, kind: str) -> messages.Message:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                data = await self._probe_uploads.read(call)
        except TimeoutError:
            data = None
        if data is None:
            raise RequestError("undecodable", "the call came without its message")
        if len(data) > MAX_FIELD_BYTES:
            raise too_large("message", len(data), "the protocol", MAX_FIELD_BYTES)
        return messages.parse(kind, data)


async def _not_implemented(method: str, call: Call) -> None:
    message = f"there is no call {quoted(method)}; loading, shared memory, statistics and tracing are not implemented"
    await call.refuse(RequestError("unknown_route", message), grpc.StatusCode.UNIMPLEMENTED)
