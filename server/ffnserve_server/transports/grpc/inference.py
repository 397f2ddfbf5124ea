"""ModelInfer and ModelStreamInfer. Each message is a request with a ticket of its own."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from time import monotonic

from ...core.service import Service
from ...core.ticket import Steps, Ticket
from ...errors import RequestError
from ...protocols.compression import inflate, inflate_start
from ...protocols.grpc.inference import InferRequest, expected_bytes, peek, stream_error
from ...protocols.messages import Body
from ...protocols.open_inference_envelope import MAX_FIELD_BYTES
from ..connections import BACK_OFF_SECONDS
from ..upload import Upload
from .rpc import LONGEST_DETAILS, OBJECT_BYTES, Rpc
from .stream import Stream

# A stream reads no further while this many of its requests wait for their replies to leave.
_IN_FLIGHT = 64
# This much of a message is enough to find its model and its id.
_START_BYTES = 1 << 10
# Rows come last in a message, so if its end is aligned they are too, and the engine reads them in place.
_ALIGNMENT = 64


class _Request:
    """Making one admits or refuses it. Whoever made it must close it."""

    def __init__(self, call: Rpc, on_outcome: Callable[["_Request"], None], in_stream: bool) -> None:
        self._service = service = call.service
        self._on_outcome, self._in_stream = on_outcome, in_stream
        self.outcome: list[Body] | RequestError | None = None
        self._ticket: Ticket | None = None
        self._upload: Upload | None = None
        self._start = b""
        try:
            service.check_ready()
        except RequestError as error:
            self.outcome = service.refuse(call.request_id, "", error, call.record())
            return
        self._ticket = ticket = service.admit(call.request_id, "", self._settle)
        ticket.record = call.record()
        ticket.shorten(call.deadline - ticket.started)

    def expect(self, size: int, compression: int | None) -> None:
        self._size, self._compression = size, compression

    def receive(self, piece: memoryview, is_last: bool) -> None:
        """A request that has been refused drops all but its start."""
        self._start += piece[: _START_BYTES - len(self._start)]
        if self.outcome is not None or (ticket := self._ticket) is None:
            return
        try:
            if self._upload is None and len(piece) == self._size:
                ticket.hold(len(piece))
                message: Body = bytes(piece)
            else:
                upload = self._upload or self._begin_upload(ticket)
                upload.append(piece)
                if not is_last:
                    return
                message, self._upload = upload.finish(), None
        except Exception as error:
            return ticket.fail(error)
        ticket.run(self._answer(ticket, message))

    def message_id(self) -> str:
        start = inflate_start(self._start, self._compression, _START_BYTES) if self._compression else self._start
        return str(peek(start).id)

    def close(self, outcome: str) -> None:
        self._upload = self.outcome = None
        if self._ticket:
            self._ticket.close(outcome)

    def _begin_upload(self, ticket: Ticket) -> Upload:
        service, size = self._service, self._size
        service.check_body_size(size if self._compression else size - MAX_FIELD_BYTES, is_json=False)
        expected = expected_bytes(service, size, self._start, is_compressed=bool(self._compression))
        self._upload = Upload(service, ticket, size, expected, is_rows=True, offset=-size % _ALIGNMENT)
        return self._upload

    def _answer(self, ticket: Ticket, message: Body) -> Steps[list[Body]]:
        service = self._service
        if self._compression:
            service.check_body_size(len(message), is_json=False)
            message = yield from inflate(message, self._compression, False, service.settings, ticket)
        request = InferRequest(message)
        if request.model_name in service.repository.models:
            ticket.model_name = request.model_name
        if not self._compression:
            service.check_body_size(request.tensor_bytes, is_json=False)
        return (yield from request.answer(service, ticket, self._in_stream))

    def _settle(self, outcome: list[Body] | RequestError) -> None:
        if isinstance(outcome, RequestError):
            # The budget no longer counts this request, and the original's context could keep its message alive.
            outcome = RequestError(outcome.code, str(outcome)[:LONGEST_DETAILS])
        self._upload, self.outcome = None, outcome
        self._on_outcome(self)


class _InferenceRpc(Rpc):
    is_inference = True

    def __init__(self, service: Service, stream: Stream, headers: dict[bytes, bytes], peer: str) -> None:
        super().__init__(service, stream, headers, peer)
        self.requests = deque[_Request]()  # The first one's reply is the next to leave, and the last may be arriving.

    def open(self, authorization: bytes) -> None:
        try:
            self.service.check_key(authorization)
        except RequestError as error:
            raise self.service.refuse(self.request_id, "", error, self.record()) from None

    def close(self) -> None:
        is_late = self.outcome == "disconnected" and monotonic() >= self.deadline
        while self.requests:
            self.requests.pop().close("deadline" if is_late else self.outcome)

    @abstractmethod
    def _deliver(self) -> None:
        """Sends whatever is due."""

    def _on_outcome(self, request: _Request) -> None:
        is_overloaded = isinstance(request.outcome, RequestError) and request.outcome.code == "overloaded"
        if is_overloaded and self.missing and self.service.ledger.should_delay_refusal():
            self.is_backing_off = True
            asyncio.get_running_loop().call_later(BACK_OFF_SECONDS, self._end_back_off)
        else:
            self._deliver()

    def _end_back_off(self) -> None:
        self.is_backing_off = False
        if self.stream.handler:
            self._deliver()
            self.receive(memoryview(b""))


class Infer(_InferenceRpc):
    """A unary call, admitted before its message comes, so that its deadline holds even if that never does."""

    def open(self, authorization: bytes) -> None:
        super().open(authorization)
        self.requests.append(_Request(self, self._on_outcome, in_stream=False))
        self._deliver()

    def begin_message(self, size: int, compression: int | None) -> None:
        self.requests[0].expect(size, compression)

    def continue_message(self, piece: memoryview) -> None:
        self.requests[0].receive(piece, is_last=not self.missing)

    def sent(self) -> None:
        self.succeed()

    def _deliver(self) -> None:
        if isinstance(outcome := self.requests[0].outcome, RequestError):
            self.refuse(RequestError(outcome.code, str(outcome)))
        elif outcome:
            self.send(outcome)


class StreamInfer(_InferenceRpc):
    """Requests run side by side, and so can share a batch. Their replies leave in the order in which they came."""

    def __init__(self, service: Service, stream: Stream, headers: dict[bytes, bytes], peer: str) -> None:
        super().__init__(service, stream, headers, peer)
        self._backlog = bytearray()  # This came while the stream was full. Its window bounds it.
        self._stopping = self._will_resume = False

    def begin_message(self, size: int, compression: int | None) -> None:
        self.requests.append(_Request(self, self._on_outcome, in_stream=True))
        self.requests[-1].expect(size, compression)

    def continue_message(self, piece: memoryview) -> None:
        self.requests[-1].receive(piece, is_last=not self.missing)
        if not self.missing:
            self.wants_message = self._has_room()
            self._deliver()

    def keep(self, data: memoryview) -> None:
        self._backlog += data

    def is_reading(self) -> bool:
        return self.is_within_message()

    def receive_end(self) -> None:
        super().receive_end()
        self._deliver()

    def sent(self) -> None:
        self.requests.popleft().close("ok")
        if not self.wants_message and not self._will_resume:
            self._will_resume = True
            asyncio.get_running_loop().call_soon(self._resume)
        self._deliver()

    def stop(self) -> None:
        """Takes no more requests, and ends once the replies that are due have left."""
        self._stopping, self.wants_message = True, False
        self._deliver()

    def buffered_bytes(self) -> int:
        return super().buffered_bytes() + len(self._backlog) + OBJECT_BYTES * len(self.requests)

    def _has_room(self) -> bool:
        return len(self.requests) < _IN_FLIGHT and not self._stopping

    def _resume(self) -> None:
        self._will_resume = False
        if self.stream.handler and not self.missing and self._has_room():
            backlog, self._backlog, self.wants_message = self._backlog, bytearray(), True
            self.receive(memoryview(backlog))
            if self.stream.peer_ended:
                self.receive_end()

    def _deliver(self) -> None:
        if self.stream.unsent or not self.stream.handler:
            return
        if not self.requests:
            if self._stopping:
                self.refuse(RequestError("draining", "the server is draining; open the stream again"))
            elif self.stream.peer_ended and not self._backlog:
                self.succeed()
        elif (outcome := self.requests[0].outcome) is not None and not (self.missing and len(self.requests) == 1):
            self.send(outcome if isinstance(outcome, list) else [stream_error(outcome, self.requests[0].message_id())])
