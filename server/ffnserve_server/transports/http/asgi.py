"""ASGI, in both directions: a gateway as an application for other servers, and FastAPI as a gateway's responder."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import RequestError
from ...protocols.messages import Head, Reply, header_lines, header_pairs
from ...protocols.status import error_reply
from .exchange import Exchange, Responder, request_id
from .gateway import Gateway

Outcome = asyncio.Future[Reply | RequestError]

# Many clients write their whole body before they read. Closing on them at once would hide an early refusal.
_DRAIN_SECONDS = 5


def as_application(gateway: Gateway) -> Callable[[Scope, Receive, Send], Awaitable[None]]:
    """An ASGI application that serves every route, as our own connections do. Ray's proxy calls this."""

    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        head = Head(scope["method"].encode(), path, scope["query_string"], dict(scope["headers"]))
        identifier, loop = request_id(head.headers), asyncio.get_running_loop()
        outcome: Outcome = loop.create_future()
        body_ended: asyncio.Future[None] = loop.create_future()
        exchange, delivered = None, False
        try:
            exchange = gateway.open_head(head, identifier, outcome.set_result)
            exchange.expect(int(head.headers.get(b"content-length", 0)))
        except RequestError as error:
            outcome.set_result(error)
        listening = asyncio.create_task(_listen(receive, exchange, outcome, body_ended))
        try:
            await _first_of(outcome, listening)
            if not outcome.done():
                return listening.result()
            await _send_reply(outcome.result(), path, identifier, send)
            await _first_of(body_ended, listening, timeout=_DRAIN_SECONDS)
            await send({"type": "http.response.body", "body": b""})
            delivered = True
        finally:
            listening.cancel()
            if exchange:
                exchange.close(delivered)

    return application


async def _first_of(*futures: "asyncio.Future[Any]", timeout: float | None = None) -> None:
    await asyncio.wait(futures, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


async def _listen(receive: Receive, exchange: Exchange | None, outcome: Outcome, ended: "asyncio.Future[None]") -> None:
    """Feeds the body to the exchange, and returns when the caller has gone."""
    while (message := await receive())["type"] == "http.request":
        chunk, is_last = message.get("body", b""), not message.get("more_body")
        if exchange and not outcome.done():
            if is_last:
                exchange.finish(chunk)
            elif chunk:
                exchange.receive(chunk)
        if is_last:
            ended.set_result(None)


async def _send_reply(outcome: Reply | RequestError, path: str, identifier: bytes, send: Send) -> None:
    """Sends all but the message that ends the reply."""
    status, lines, chunks = error_reply(outcome, path=path) if isinstance(outcome, RequestError) else outcome
    headers = [*header_pairs(lines), (b"content-length", b"%d" % sum(map(len, chunks))), (b"x-request-id", identifier)]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    for chunk in chunks:
        await send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})


def as_responder(application: ASGIApp, root_path: str) -> Responder:
    """The application's replies are small, so each is gathered whole."""

    async def respond(head: Head, body: bytes) -> Reply:
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "method": head.method.decode(),
            "root_path": root_path,
            "path": root_path + head.path,
            "query_string": head.query,
            "headers": list(head.headers.items()),
        }
        received, sent = asyncio.Queue[Message](), list[Message]()
        received.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            sent.append(message)

        await application(scope, received.get, send)
        start, *rest = sent
        headers = header_lines((name, value) for name, value in start["headers"] if name != b"content-length")
        return Reply(start["status"], headers, [message.get("body", b"") for message in rest])

    return respond
