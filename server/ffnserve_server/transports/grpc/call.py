"""One gRPC call: who makes it, and how its messages are read, written and refused."""

import asyncio
from typing import NoReturn
from urllib.parse import unquote

import grpc
from grpc import StatusCode

from ...core.records import TRACE_HEADERS, Record
from ...core.service import Service
from ...core.ticket import new_request_id
from ...errors import RequestError
from ...protocols.status import STATUSES

Context = grpc.aio.ServicerContext[bytes, bytes]

_BY_HTTP_STATUS = {
    **dict.fromkeys((400, 415, 422), StatusCode.INVALID_ARGUMENT),
    **dict.fromkeys((413, 429), StatusCode.RESOURCE_EXHAUSTED),
    401: StatusCode.UNAUTHENTICATED,
    404: StatusCode.NOT_FOUND,
    405: StatusCode.UNIMPLEMENTED,
    409: StatusCode.FAILED_PRECONDITION,
    500: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# Clients refuse trailers of over 8 KB, and a character may take twelve bytes there.
_LONGEST_DETAILS = 600


class Call:
    def __init__(self, service: Service, context: Context, method: str) -> None:
        self.service, self.context, self._method = service, context, method
        self._headers = {name: value for name, value in context.invocation_metadata() or () if isinstance(value, str)}
        self.request_id = new_request_id(self._headers.get("x-request-id", "").encode())

    def check_key(self) -> None:
        self.service.check_key(self._headers.get("authorization", "").encode())

    def record(self, is_inference: bool) -> Record | None:
        if not self.service.observers:
            return None
        traced = {name: self._headers[name] for name in TRACE_HEADERS if name in self._headers}
        peer = unquote(self.context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")  # It was ipv4:HOST:PORT.
        return Record(self.request_id.decode(), "grpc", self._method, "", peer, traced, is_inference)

    async def read(self) -> bytes | None:
        """Gives None after the last message, or if the caller has gone."""
        message = await self.context.read()
        return message if isinstance(message, bytes) else None

    async def write(self, message: bytes) -> None:
        """Raises CancelledError if the caller has gone. grpcio cannot take a message back, so it waits until then."""
        try:
            await self.context.write(message)
        except grpc.aio.InternalError:
            raise asyncio.CancelledError from None

    def succeed(self) -> None:
        self.context.set_trailing_metadata((("x-request-id", self.request_id.decode()),))

    async def refuse(self, error: RequestError, status: StatusCode | None = None) -> NoReturn:
        trailers = (("x-request-id", self.request_id.decode()), ("x-error-code", error.code))
        await self.context.abort(
            status or _BY_HTTP_STATUS[STATUSES[error.code]], str(error)[:_LONGEST_DETAILS], trailers
        )
