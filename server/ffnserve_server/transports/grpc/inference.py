"""ModelInfer and ModelStreamInfer. Each message is a request with a ticket of its own."""

import asyncio
from functools import partial

from ...errors import RequestError
from ...protocols.grpc.inference import InferRequest, stream_error
from .arrivals import Arrivals
from .call import Call
from .uploads import Uploads

# A stream reads no further while this many of its requests wait for their replies to leave.
_IN_FLIGHT = 64
# grpcio does not tell how much of a reply has been taken, so a reader gets this long, and a second for each MiB.
STALL_SECONDS = 30
_CANCELLATION_SECONDS = 0.5
_GATHERED_BYTES = 1 << 16  # A larger request gains little from sharing a batch.


class _Request:
    """Making one admits it, or raises RequestError. Whoever made it must close it."""

    def __init__(self, call: Call) -> None:
        service, record = call.service, call.record(is_inference=True)
        try:
            call.check_key()
            service.check_ready()
        except RequestError as error:
            raise service.refuse(call.request_id, "", error, record) from None
        self._call, self.message_id = call, ""
        self.outcome: asyncio.Future[bytes | RequestError] = asyncio.get_running_loop().create_future()
        self._ticket = service.admit(call.request_id, "", self._settle)
        self._ticket.record = record
        if (seconds := call.context.time_remaining()) is not None:
            self._ticket.shorten(seconds)

    def start(self, data: bytes | None, in_stream: bool) -> None:
        service, ticket = self._call.service, self._ticket
        if self.outcome.done():
            return  # Its deadline passed while it arrived, or its caller has gone.
        try:
            if data is None:
                raise RequestError("undecodable", "the call came without its message")
            request = InferRequest(data)
        except Exception as error:
            return ticket.fail(error)
        self.message_id = request.id
        if request.model_name in service.repository.models:
            ticket.model_name = request.model_name
        ticket.run(request.answer(service, ticket, in_stream))

    def close(self, delivered: bool) -> None:
        expired = not delivered and self._call.context.time_remaining() == 0
        self._ticket.close("ok" if delivered else "deadline" if expired else "disconnected")

    def _settle(self, outcome: bytes | RequestError) -> None:
        if not self.outcome.done():  # It is cancelled with the task that awaits it.
            self.outcome.set_result(outcome)


async def infer(call: Call, uploads: Uploads, arrivals: Arrivals) -> None:
    try:
        request = _Request(call)
    except RequestError as error:
        await call.refuse(error)
    # A deadline must end the call even if its message never comes.
    reading = asyncio.create_task(_read_into(request, call, uploads, arrivals))
    delivered = False
    try:
        reply = await request.outcome
        if isinstance(reply, RequestError):
            await call.refuse(reply)
        call.succeed()
        await call.write(reply)
        delivered = True
    finally:
        reading.cancel()
        request.close(delivered)


async def _read_into(request: _Request, call: Call, uploads: Uploads, arrivals: Arrivals) -> None:
    number = arrivals.begin()
    if (data := await uploads.read(call)) is None:
        # When a caller has gone, grpcio first says that it has no more to send, and only then cancels the call.
        await asyncio.sleep(_CANCELLATION_SECONDS)
    if data is not None and len(data) <= _GATHERED_BYTES:
        arrivals.add(number, partial(request.start, data, in_stream=False))
    else:
        request.start(data, in_stream=False)


class Stream:
    """Requests run side by side, and so can share a batch. Their replies leave in the order in which they came."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._room = asyncio.Semaphore(_IN_FLIGHT)
        # Each entry is a request, or the reply to one that was not admitted. None ends the stream.
        self._waiting = asyncio.Queue[_Request | bytes | None]()
        self._reading: asyncio.Task[None] | None = None
        self._ending: RequestError | None = None  # This says why the server ended it.

    async def serve(self) -> None:
        call = self._call
        try:
            call.check_key()
        except RequestError as error:
            await call.refuse(call.service.refuse(call.request_id, "", error, call.record(is_inference=True)))
        self._reading = reading = asyncio.create_task(self._read_all())
        reading.add_done_callback(lambda _: self._waiting.put_nowait(None))
        try:
            while (request := await self._waiting.get()) is not None:
                await (self._write(request) if isinstance(request, bytes) else self._deliver(request))
                self._room.release()
                del request  # An idle stream would otherwise keep its last reply.
        finally:
            reading.cancel()
            self._drop_waiting()
        if self._ending:
            await call.refuse(self._ending)
        reading.result()
        call.succeed()

    def stop(self) -> None:
        """Reads no more, and ends once the replies that are due have left."""
        if self._reading and self._reading.cancel():
            self._ending = RequestError("draining", "the server is draining; open the stream again")

    def _give_up(self) -> None:
        """Only the reply that grpcio has already stays in memory, and in the budget."""
        self.stop()
        self._drop_waiting()
        self._ending = RequestError("deadline", f"a reply was not read for {STALL_SECONDS} s, so the rest were dropped")
        self._waiting.put_nowait(None)

    def _drop_waiting(self) -> None:
        while not self._waiting.empty():
            if isinstance(unanswered := self._waiting.get_nowait(), _Request):
                unanswered.close(delivered=False)

    async def _write(self, reply: bytes) -> None:
        timer = asyncio.get_running_loop().call_later(STALL_SECONDS + (len(reply) >> 20), self._give_up)
        try:
            await self._call.write(reply)
        finally:
            timer.cancel()

    async def _read_all(self) -> None:
        while await self._room.acquire() and (data := await self._call.read()) is not None:
            self._waiting.put_nowait(self._start(data))
            del data

    def _start(self, data: bytes) -> _Request | bytes:
        try:
            request = _Request(self._call)
        except RequestError as error:
            return stream_error(error, _id_of(data))
        request.start(data, in_stream=True)
        return request

    async def _deliver(self, request: _Request) -> None:
        delivered = False
        try:
            reply = await request.outcome
            await self._write(reply if isinstance(reply, bytes) else stream_error(reply, request.message_id))
            delivered = True
        finally:
            request.close(delivered)


def _id_of(data: bytes) -> str:
    try:
        return InferRequest(data).id
    except RequestError:
        return ""
