"""Checks the Host, the Origin and the key, and sends inference straight to its protocol and all else to FastAPI.

FastAPI's middleware and dependency solving cost more than a one-token request's whole work.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import httptools
from starlette.routing import compile_path

from ...core.records import TRACE_HEADERS, Record
from ...core.service import Service
from ...errors import RequestError
from ...protocols.messages import BODY_HEADERS, Call, Head, Reply
from ...protocols.options import SHORT_TEXT_BYTES, hold_parsed
from ...protocols.status import error_reply
from .exchange import Exchange, InferenceExchange, OtherExchange, Responder, Send, request_id
from .hosts import HostGuard
from .shared_memory import MEMORY_PATH, SHARED_MEMORY, SharedExchange, SharedMemory

# It takes the service, the head, and then the path's parameters in order. The first, if any, is the model.
CallMaker = Callable[..., Call]

# Callers repeat themselves, and making a call costs as much as a small request. Only those with short heads are kept.
_MAX_KEPT_CALLS = 1024
_AUTHORIZATION = b"authorization"
_CONTENT_TYPE, _CONTENT_ENCODING, _JSON_LENGTH = BODY_HEADERS


class InferenceRoute(NamedTuple):
    """A POST route that bypasses FastAPI."""

    path: str
    call: CallMaker
    operation: dict[str, Any]  # This is its entry in OpenAPI.
    example: Callable[[str, list[list[int]]], object]  # It makes a JSON body for this model, which takes these rows.


class Peer(NamedTuple):
    """Who is at the other end of a connection."""

    transport: str = "http"
    address: str = ""
    memory: SharedMemory | None = None  # Only a connection on the same-host socket has this.


_UNKNOWN_PEER = Peer()


class Gateway:
    def __init__(
        self,
        service: Service,
        routes: Sequence[InferenceRoute],
        others: Responder,
        public: Collection[str] | None,
        is_tcp: bool = True,
    ) -> None:
        """`others` answers every other path. `public` are those of its paths that need no API key, or None for all."""
        self.service, self._others, self._public = service, others, public
        self._guard = HostGuard.of(service.settings, has_key=bool(service.key) and public is not None, is_tcp=is_tcp)
        self._patterns = [(compile_path(route.path)[0], route.call) for route in routes]

    def open(
        self,
        method: bytes,
        url: bytes,
        headers: dict[bytes, bytes],
        request_id: bytes,
        send: Send,
        peer: Peer = _UNKNOWN_PEER,
    ) -> Exchange:
        """Raises RequestError if the head alone is reason to refuse. `send` is not called before this returns."""
        service = self.service
        record = _record(method, url, headers, request_id, peer) if service.observers else None
        try:
            self._guard.check(headers)
        except RequestError as error:
            raise service.refuse(request_id, "", error, record) from None
        kept: dict[object, Call] = service.repository.derived if service.state == "ready" and self._patterns else {}
        key = method, url, headers.get(_CONTENT_TYPE), headers.get(_CONTENT_ENCODING), headers.get(_JSON_LENGTH)
        call = kept.get(key)
        if call is None or (service.key and not service.accepts(headers.get(_AUTHORIZATION, b""))):
            head = self._head(method, url, headers, record)
            match = self._match(head.path)
            if not match:
                on_close = partial(self._report_other, record) if record else None
                respond = peer.memory.grant if peer.memory and head.path == MEMORY_PATH else self._answer_other
                return OtherExchange(respond, head, request_id, send, on_close)
            call = self._make_call(head, *match, request_id, record)
            if sum(len(text) for text in key if text) <= SHORT_TEXT_BYTES:
                if len(kept) == _MAX_KEPT_CALLS:
                    del kept[next(iter(kept))]
                kept[key] = call
        ticket = service.admit(request_id, call.model_name, send)
        ticket.record = record
        if call.timeout:
            ticket.shorten(call.timeout)
        if len(url) > SHORT_TEXT_BYTES:
            try:
                hold_parsed(len(url), ticket)
            except RequestError as error:
                ticket.close(error.code)
                raise
        if SHARED_MEMORY in headers:
            return SharedExchange(call, ticket, peer.memory, headers[SHARED_MEMORY])
        return InferenceExchange(service, call, ticket)

    def open_head(self, head: Head, request_id: bytes, send: Send) -> Exchange:
        """`open`, for a request whose URL another server has already taken apart."""
        url = b"%b?%b" % (quote(head.path, errors="replace").encode(), head.query)
        return self.open(head.method, url, head.headers, request_id, send)

    async def answer(self, head: Head, body: bytes) -> Reply:
        """For a caller that has the whole request in hand, as a replica on Ray does."""
        outcome: asyncio.Future[Reply | RequestError] = asyncio.get_running_loop().create_future()
        try:
            exchange = self.open_head(head, request_id(head.headers), outcome.set_result)
        except RequestError as error:
            return error_reply(error, path=head.path)
        try:
            exchange.finish(body)
            reply = await asyncio.shield(outcome)
        finally:
            exchange.close(delivered=outcome.done())
        return error_reply(reply, path=head.path) if isinstance(reply, RequestError) else reply

    def _make_call(
        self, head: Head, make_call: CallMaker, parameters: tuple[str, ...], request_id: bytes, record: Record | None
    ) -> Call:
        service, model_name = self.service, ""
        try:
            service.check_key(head.headers.get(_AUTHORIZATION, b""))
            if head.method != b"POST":
                raise RequestError("wrong_method", f"this route takes POST, not {head.method.decode()}")
            if service.state == "ready" and parameters and parameters[0] in service.repository.models:
                model_name = parameters[0]
            return make_call(service, head, *parameters)
        except Exception as error:
            raise service.refuse(request_id, model_name, error, record) from None

    async def _answer_other(self, head: Head, body: bytes) -> Reply:
        if self._public is not None and head.path not in self._public:
            self.service.check_key(head.headers.get(_AUTHORIZATION, b""))
        return await self._others(head, body)

    def _report_other(self, record: Record, outcome: str) -> None:
        record.is_inference = False
        self.service.ledger.report(record, outcome)

    def _head(self, method: bytes, url: bytes, headers: dict[bytes, bytes], record: Record | None) -> Head:
        try:
            parts = httptools.parse_url(url)
        except httptools.HttpParserInvalidURLError:
            if record:
                self._report_other(record, "undecodable")
            raise RequestError("undecodable", "the request's URL is malformed, or longer than 64 KiB") from None
        return Head(method, _decoded(parts.path), parts.query or b"", headers)

    def _match(self, path: str) -> tuple[CallMaker, tuple[str, ...]] | None:
        for pattern, make_call in self._patterns:
            if found := pattern.fullmatch(path):
                return make_call, found.groups()
        return None


def path_of(url: bytes) -> str:
    """The path by which a request is routed. A malformed URL has none."""
    try:
        return _decoded(httptools.parse_url(url).path)
    except httptools.HttpParserInvalidURLError:
        return ""


def _decoded(path: bytes | None) -> str:
    return unquote((path or b"/").decode(errors="replace"))


def _record(method: bytes, url: bytes, headers: dict[bytes, bytes], request_id: bytes, peer: Peer) -> Record:
    traced = {name: value.decode("latin-1") for name in TRACE_HEADERS if (value := headers.get(name.encode()))}
    return Record(request_id.decode(), peer.transport, method.decode(), url.decode("latin-1"), peer.address, traced)
