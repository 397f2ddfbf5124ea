"""The front door. Inference requests go straight to their handlers; FastAPI answers everything else.

FastAPI's middleware and dependency solving cost more than a one-token request's whole work.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import RequestError, our_fault
from ..service import Service
from .exchange import CallerLeftError, Exchange, Watchdog

log = logging.getLogger("ffnserve")

Handler = Callable[..., Awaitable[None]]


class LeanRoute(NamedTuple):
    """A POST route. Its handler takes the exchange and the path's parameters."""

    path: str
    handler: Handler
    operation: dict[str, Any]  # its entry in OpenAPI


class Gateway:
    def __init__(self, service: Service, routes: Sequence[LeanRoute], others: ASGIApp) -> None:
        self.service, self.watchdog, self._others = service, Watchdog(), others
        self._patterns = [(compile_path(route.path)[0], route.handler) for route in routes]
        self._match = lru_cache(maxsize=1024)(self._search)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        match = scope["type"] == "http" and self._match(scope["path"], scope.get("root_path", ""))
        if not match:
            return await self._others(scope, receive, send)
        exchange = Exchange(self.service, scope, receive, send)
        self.watchdog.add(exchange)
        try:
            try:
                if scope["method"] != "POST":
                    raise RequestError("wrong_method", f"this route takes POST, not {scope['method']}")
                return await match[0](exchange, **match[1])
            except (Exception, asyncio.CancelledError) as failure:
                error = _explain(exchange, failure)
            # Outside the except block, so that the request's memory is already free.
            if error:
                await exchange.refuse(error)
        finally:
            self.watchdog.exchanges.discard(exchange)
            exchange.close()

    def _search(self, path: str, root: str) -> tuple[Handler, dict[str, str]] | None:
        for pattern, handler in self._patterns:
            if found := pattern.fullmatch(path.removeprefix(root)):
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
    if isinstance(failure, RequestError):
        # A future that holds the error would otherwise keep the request's frames in a cycle.
        return failure.with_traceback(None)
    log.error("a request failed", exc_info=failure)
    return our_fault()
