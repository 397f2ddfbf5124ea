"""One address in front of shards. It sends each request to the shard with its layer, and joins their model lists.

How a request reaches a shard, and which replica takes it, is for the engine that runs them.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

import orjson
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ffnserve_server.core.service import Service
from ffnserve_server.core.settings import Settings
from ffnserve_server.engine import open_device
from ffnserve_server.errors import RequestError, layer_required, quoted, too_late, unknown_layer, unknown_model
from ffnserve_server.format.selection import describe_layers
from ffnserve_server.transports.http.app import LEAN_ROUTES, PUBLIC
from ffnserve_server.transports.http.exchange import Exchange
from ffnserve_server.transports.http.gateway import Gateway
from ffnserve_server.transports.http.status import Headers, error_reply

from .shards import Plan

_PATH = re.compile(r"/(v1|v2)/models/([^/]+)(?:/layers/([^/]+))?(/.*)?")
_JSON = (b"content-type", b"application/json")
_READY_SECONDS = 4


class Request(NamedTuple):
    scope: dict[str, Any]
    body: bytes


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


async def answer(app: ASGIApp, request: Request) -> Reply:
    """A shard's side: puts the request through the same application that `serve` runs."""
    received, sent = asyncio.Queue[Message](), list[Message]()
    received.put_nowait({"type": "http.request", "body": request.body})

    async def send(message: Message) -> None:
        sent.append(message)

    await app(request.scope, received.get, send)
    headers = [header for header in sent[0]["headers"] if header[0] not in (b"content-length", b"x-request-id")]
    return Reply(sent[0]["status"], headers, b"".join(message.get("body", b"") for message in sent[1:]))


class Front:
    def __init__(self, settings: Settings, plan: Plan, ask: Callable[[int, Request], Awaitable[Reply]]) -> None:
        self._settings, self._owners, self._shards, self._ask = settings, plan.owners, range(len(plan.shards)), ask
        # A service with no models: the key, the limits and the deadline hold before anything is sent on.
        service = Service(settings, lambda _: [])
        service.device = open_device("cpu", 1)
        routes = [route._replace(handler=self._infer) for route in LEAN_ROUTES]
        self.gateway = Gateway(service, routes, self._other, PUBLIC)

    async def _infer(self, exchange: Exchange, model: str, **_: str) -> None:
        shard, *others = self._holders(exchange.scope["path"])
        if others:
            raise layer_required(model, describe_layers(list(self._owners[model])))
        body = await exchange.body(is_json=False, inflate=False)
        status, headers, reply = await self._ask(shard, _request(exchange.scope, bytes(body)))
        await exchange.reply(status, headers, (reply,))

    async def _other(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            status, headers, body = await self._look_up(_request(scope, b""))
        except RequestError as error:
            status, headers, body = error_reply(error)
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _look_up(self, request: Request) -> Reply:
        path = request.scope["path"]
        if path in ("/health/live", "/v2/health/live") and request.scope["method"] == "GET":
            return Reply(200, [_JSON], b'{"live":true}')
        if path in ("/health/ready", "/v2/health/ready"):
            absent = RequestError("unavailable", "a shard has no replica that answers; try again shortly")
            return (await self._ask_all(self._shards, request, _READY_SECONDS, absent))[0]
        if path in ("/metrics", "/v2/repository/index"):
            raise RequestError(
                "unknown_route", f"a cluster has no route {quoted(path)}; see /v1/models, or Ray's metrics"
            )
        shards = self._shards if path == "/v1/models" else self._holders(path)
        first, *rest = replies = await self._ask_all(shards, request, self._settings.timeout, too_late())
        if first.status != 200 or not rest:
            return first
        parts = [orjson.loads(reply.body) for reply in replies]
        if path != "/v1/models":
            return first._replace(body=orjson.dumps(self._joined(parts)[0]))
        failed = {failure["name"]: failure for part in parts for failure in part["failed"]}
        models = self._joined(model for part in parts for model in part["models"])
        return first._replace(body=orjson.dumps({"models": models, "failed": list(failed.values())}))

    async def _ask_all(self, shards: Iterable[int], request: Request, seconds: float, late: Exception) -> list[Reply]:
        """Refusals come first."""
        try:
            async with asyncio.timeout(seconds):
                replies = await asyncio.gather(*(self._ask(shard, request) for shard in shards))
        except TimeoutError:
            raise late from None
        return sorted(replies, key=lambda reply: reply.status == 200)

    def _holders(self, path: str) -> list[int]:
        """The shards that have what the path names. Any shard can answer a path that names no model."""
        if not (match := _PATH.fullmatch(path)):
            return [0]
        protocol, model, layer, _ = match.groups()
        if (owners := self._owners.get(model)) is None:
            raise unknown_model(model, [name for name, layers in self._owners.items() if layers])
        if layer is not None and owners:
            if layer not in owners:
                raise unknown_layer(model, layer, describe_layers(list(owners)))
            return [owners[layer]]
        shards = sorted({*owners.values()}) or [0]
        if protocol == "v2" and len(shards) > 1:
            raise RequestError("unknown_route", f"model {quoted(model)} is in several shards, so only /v1 serves it")
        return shards

    def _joined(self, parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """One description of each model, from those of the shards that hold some of it."""
        models: dict[str, dict[str, Any]] = {}
        for part in parts:
            model = models.setdefault(part["name"], part | {"layers": []})
            order = list(self._owners[part["name"]])
            model["layers"] = sorted(model["layers"] + part["layers"], key=lambda layer: order.index(layer["name"]))
        return [models[name] for name in self._owners if name in models]


def _request(scope: Scope, body: bytes) -> Request:
    return Request({key: scope[key] for key in ("type", "method", "path", "query_string", "headers")}, body)
