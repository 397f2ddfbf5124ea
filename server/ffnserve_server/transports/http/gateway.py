"""The front door. Inference requests go straight to their handlers; FastAPI answers everything else.

FastAPI's middleware and dependency solving cost more than a one-token request's whole work.
"""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from ...core.service import Service
from ...errors import RequestError, our_fault
from .exchange import CallerLeftError, Exchange
from .watchdog import Watchdog

log = logging.getLogger("ffnserve")

Handler = Callable[..., Awaitable[None]]


class LeanRoute(NamedTuple):
    """A POST route. Its handler takes the exchange and the path's parameters."""

    path: str
    handler: Handler
    operation: dict[str, Any]  # its entry in OpenAPI
    example: Callable[[list[list[int]]], object]  # a JSON body that holds these rows


class Gateway:
    def __init__(self, service: Service, routes: Sequence[LeanRoute], others: ASGIApp, public: Collection[str]) -> None:
        """`public` are the paths that need no API key."""
        self.service, self.watchdog, self._others, self._public = service, Watchdog(), others, public
        self._patterns = [(compile_path(route.path)[0], route.handler) for route in routes]
        self._match = lru_cache(maxsize=1024)(self._search)
        self._key = service.settings.api_key and service.settings.api_key.get_secret_value().encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.service, scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        match = self._match(path)
        if not match:
            return await self._pass_on(exchange, path, receive)
        self.watchdog.add(exchange)
        outcome = "disconnected"
        try:
            try:
                if self._key and not self._admits(exchange):
                    raise _unauthorized()
                if scope["method"] != "POST":
                    raise RequestError("wrong_method", f"this route takes POST, not {scope['method']}")
                await match[0](exchange, **match[1])
                outcome = "ok"
                return
            except (Exception, asyncio.CancelledError) as failure:
                error = _explain(exchange, failure)
            # Outside the except block, so that the request's memory is already free.
            if error:
                outcome = error.code
                await exchange.refuse(error)
        finally:
            self.service.metrics.requests[exchange.model, outcome] += 1
            self.watchdog.exchanges.discard(exchange)
            exchange.close()

    async def _pass_on(self, exchange: Exchange, path: str, receive: Receive) -> None:
        if self._key and path not in self._public and not self._admits(exchange):
            return await exchange.refuse(_unauthorized())
        await exchange.drain()  # None of FastAPI's routes takes a body.
        await self._others(exchange.scope, receive, exchange.send_with_id)

    def _admits(self, exchange: Exchange) -> bool:
        scheme, _, token = exchange.headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._key or b"")

    def _search(self, path: str) -> tuple[Handler, dict[str, str]] | None:
        for pattern, handler in self._patterns:
            if found := pattern.fullmatch(path):
                return handler, found.groupdict()
        return None


def _explain(exchange: Exchange, failure: BaseException) -> RequestError | None:
    """What to tell the caller, if there is one to tell."""
    if isinstance(failure, asyncio.CancelledError):
        if exchange.interruption is None:
            raise failure
        failure = exchange.interruption
        if task := asyncio.current_task():
            task.uncancel()
    if isinstance(failure, CallerLeftError):
        return None
    if exchange.replying:
        raise failure
    if isinstance(failure, RequestError) and failure.code != "internal":
        # A future that holds the error would otherwise keep the request's frames in a cycle.
        return failure.with_traceback(None)
    cause = None if isinstance(failure, RequestError) else failure  # The engine has logged its own.
    log.error("request %s failed", exchange.id.decode(), exc_info=cause, extra={"request_id": exchange.id.decode()})
    return our_fault()


def _unauthorized() -> RequestError:
    return RequestError("unauthorized", "the API key is missing or wrong; send the header Authorization: Bearer KEY")
