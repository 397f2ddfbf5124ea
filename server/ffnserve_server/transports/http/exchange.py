"""One request and its reply over ASGI, within the limits on size, memory and time."""

import asyncio
import itertools
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

import numpy as np
from starlette.types import Message, Receive, Scope, Send

from ...core.batch import Job
from ...core.service import Service
from ...errors import RequestError, too_large, too_late
from ...protocols.json_numbers import Body
from .inflate import compression, inflated
from .status import Headers, error_reply

# In the state of a scope from our own connections: a function that sends a small reply in one write, or returns False.
WHOLE_REPLY = "ffnserve.whole_reply"
TICK_SECONDS = 0.05
_DRAIN_SECONDS = 5
_SMALL_REPLY = 1 << 16
# Up to this, a body is received in the memory that the device reads fastest. Pinning more would stall the loop.
_MAX_DEVICE_BODY = 1 << 25
_USABLE_ID = re.compile(rb"[!-~]{1,128}")
_PROCESS_ID, _numbers = secrets.token_hex(6).encode(), itertools.count(1)


class CallerLeftError(Exception):
    """Nobody is there to answer."""


class Exchange:
    __slots__ = (
        *("_held", "_listener", "_queued", "_receive", "_send", "_task", "_unread"),
        *("deadline", "headers", "id", "interruption", "model", "replying", "scope", "service", "started"),
    )

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self.service, self.scope, self._receive, self._send = service, scope, receive, send
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id")
        self.id = given if given and _USABLE_ID.fullmatch(given) else b"%b-%d" % (_PROCESS_ID, next(_numbers))
        self.model = ""  # once it is known to be a loaded one
        self.started = monotonic()
        self.deadline = self.started + service.settings.timeout
        self.interruption: Exception | None = None
        self.replying = self._queued = False
        self._task = asyncio.current_task()
        self._listener: asyncio.Task[None] | None = None
        self._unread, self._held = True, 0

    def hold(self, size: int) -> None:
        """Takes bytes from the budget until this exchange is over."""
        budget = self.service.budget
        if budget.used + size > budget.limit:
            raise budget.refusal(size, self._held)
        budget.used += size
        self._held += size

    def close(self) -> None:
        self.service.budget.used -= self._held
        if self._listener:
            self._listener.cancel()

    async def body(self, is_json: bool, inflate: bool = True) -> Body:
        settings, budget = self.service.settings, self.service.budget
        limit, flag = settings.max_body_bytes, "--max-body-bytes"
        if is_json and settings.max_json_bytes < limit:
            limit, flag = settings.max_json_bytes, "--max-json-bytes"
        encoding = self.headers.get(b"content-encoding")
        window_bits = encoding and compression(encoding)
        declared = int(self.headers.get(b"content-length", 0))
        if declared > limit:
            raise too_large("body", declared, flag, limit)
        # Bytes are charged as they arrive, so that a stalled upload holds only what it has sent.
        if budget.used + declared > budget.limit:
            raise budget.refusal(declared, 0)
        chunk = await self._next_chunk()
        whole = not self._unread and len(chunk) <= limit
        body = chunk if whole else await self._rest(chunk, declared, is_json, limit, flag)
        if not window_bits or not inflate:
            return body
        if not is_json or settings.max_inflated_bytes < settings.max_json_bytes:
            return await self._inflate(body, window_bits, settings.max_inflated_bytes, "--max-inflated-bytes")
        return await self._inflate(body, window_bits, settings.max_json_bytes, "--max-json-bytes")

    async def _rest(self, chunk: bytes, declared: int, is_json: bool, limit: int, flag: str) -> Body:
        buffer, size = self._buffer(declared, is_json) if declared else bytearray(), 0
        while True:
            if size + len(chunk) > limit:
                raise too_large("body", size + len(chunk), flag, limit)
            buffer[size : size + len(chunk)] = chunk
            size += len(chunk)
            if not self._unread:
                return memoryview(buffer)[:size]
            chunk = await self._next_chunk()

    async def _inflate(self, body: Body, window_bits: int, limit: int, flag: str) -> Body:
        buffer = bytearray()
        for piece in inflated(body, window_bits):
            if len(buffer) + len(piece) > limit:
                raise too_large("inflated body", len(buffer) + len(piece), flag, limit)
            self.hold(len(piece))
            buffer += piece
            await asyncio.sleep(0)
        return memoryview(buffer)

    def _buffer(self, size: int, is_json: bool) -> memoryview:
        if is_json or size > _MAX_DEVICE_BODY:
            return np.empty(size, np.uint8).data  # The system supplies these pages only as they are written.
        return self.service.device.buffer((-(-size // 4),)).view(np.uint8)[:size].data

    async def _next_chunk(self) -> bytes:
        message = await self._receive()
        if message["type"] != "http.request":
            raise CallerLeftError
        self._unread = message.get("more_body", False)
        chunk: bytes = message.get("body", b"")
        self.hold(len(chunk))
        return chunk

    def run(self, job: Job) -> asyncio.Future[None]:
        self._queued = True
        return self.service.dispatcher.submit(job)

    async def reply(self, status: int, headers: Headers, chunks: Sequence[Body]) -> None:
        self.replying = True
        size, send = sum(map(len, chunks)), self._send
        headers += (b"content-length", b"%d" % size), (b"x-request-id", self.id)
        whole = size <= _SMALL_REPLY and not self._unread and self.scope.get("state", {}).get(WHOLE_REPLY)
        if whole and whole(self.scope, status, headers, chunks):
            return
        await send({"type": "http.response.start", "status": status, "headers": headers})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        if self._unread:
            await self.drain()
        # This waits until the socket has taken the rest, so a slow reader's reply stays on the budget.
        await send({"type": "http.response.body"})

    async def send_with_id(self, message: Message) -> None:
        """For the replies that FastAPI makes."""
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"x-request-id", self.id)]
        await self._send(message)

    async def refuse(self, error: RequestError) -> None:
        status, headers, body = error_reply(error)
        await self.reply(status, headers, (body,))

    async def drain(self) -> None:
        """Many clients write their whole body before they read. Closing on them would hide the reply."""
        self.service.budget.used -= self._held
        self._held = 0
        with suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while (await self._receive()).get("more_body"):
                    pass

    def inspect(self, now: float) -> None:
        if self.replying or self.interruption:
            return
        if now > self.deadline:
            self._interrupt(too_late())
        elif self._queued and not self._listener and now - self.started > TICK_SECONDS:
            self._listener = asyncio.create_task(self._listen())

    async def _listen(self) -> None:
        await self._receive()  # After the body, the only message left is that the caller has gone.
        if not self.replying and not self.interruption:
            self._interrupt(CallerLeftError())

    def _interrupt(self, reason: Exception) -> None:
        assert self._task is not None
        self.interruption = reason
        self._task.cancel()
