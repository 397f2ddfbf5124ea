"""The front door. It checks the key, and sends inference straight to its protocol and all else to FastAPI.

FastAPI's middleware and dependency solving cost more than a one-token request's whole work.
"""

import asyncio
import hmac
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from starlette.routing import compile_path

from ...core.service import Service
from ...errors import RequestError
from ...protocols.messages import Call, Head, Reply
from .exchange import Exchange, InferenceExchange, OtherExchange, Responder, Send, request_id

# The caches of paths and URLs keep none that is longer than this, so their memory is bounded.
CACHED_URL_BYTES = 1024

# It takes the service, the ticket, the head, and then the path's parameters in order.
CallMaker = Callable[..., Call]


class InferenceRoute(NamedTuple):
    """A POST route that bypasses FastAPI."""

    path: str
    call: CallMaker
    operation: dict[str, Any]  # This is its entry in OpenAPI.
    example: Callable[[list[list[int]]], object]  # It makes a JSON body that holds these rows.


class Gateway:
    def __init__(
        self, service: Service, routes: Sequence[InferenceRoute], others: Responder, public: Collection[str]
    ) -> None:
        """`others` answers every other path, and `public` are those of its paths that need no API key."""
        self.service, self._others, self._public = service, others, public
        self._patterns = [(compile_path(route.path)[0], route.call) for route in routes]
        self._match_short_path = lru_cache(maxsize=1024)(self._match)
        self._key = service.settings.api_key and service.settings.api_key.get_secret_value().encode()

    def open(self, head: Head, request_id: bytes, send: Send) -> Exchange:
        """If the head alone is reason to refuse, `send` is called before this returns."""
        match = self._match_short_path(head.path) if len(head.path) <= CACHED_URL_BYTES else self._match(head.path)
        if not match:
            return OtherExchange(self._answer_other, head, request_id, send)
        make_call, parameters = match
        exchange = InferenceExchange(self.service, request_id, send)
        try:
            if self._key:
                self._check_key(head)
            if head.method != b"POST":
                raise RequestError("wrong_method", f"this route takes POST, not {head.method.decode()}")
            exchange.begin(make_call(self.service, exchange.ticket, head, *parameters), head)
        except Exception as error:
            exchange.ticket.fail(error)
        return exchange

    async def answer(self, head: Head, body: bytes) -> Reply:
        """For a caller that has the whole request in hand, as a replica on Ray does."""
        reply = asyncio.get_running_loop().create_future()
        exchange = self.open(head, request_id(head.headers), reply.set_result)
        try:
            if not reply.done():
                exchange.finish(body)
            answered: Reply = await asyncio.shield(reply)
            return answered
        finally:
            exchange.close(delivered=reply.done())

    async def _answer_other(self, head: Head, body: bytes) -> Reply:
        if self._key and head.path not in self._public:
            self._check_key(head)
        return await self._others(head, body)

    def _check_key(self, head: Head) -> None:
        scheme, _, token = head.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._key or b""):
            message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
            raise RequestError("unauthorized", message)

    def _match(self, path: str) -> tuple[CallMaker, tuple[str, ...]] | None:
        for pattern, make_call in self._patterns:
            if found := pattern.fullmatch(path):
                return make_call, found.groups()
        return None
