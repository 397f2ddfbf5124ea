"""One address in front of shards. It sends each request to the shard with its layer, and joins their model lists.

How a request reaches a shard, and which replica takes it, is for the engine that runs them.
"""

import asyncio
import re
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

import orjson

from ffnserve_ir.errors import quoted
from ffnserve_ir.selection import describe_layers
from ffnserve_server.core.service import Service
from ffnserve_server.core.settings import Settings
from ffnserve_server.core.ticket import Steps, Ticket
from ffnserve_server.errors import RequestError, layer_required, too_late, unknown_layer, unknown_model
from ffnserve_server.protocols.messages import Body, Head, Reply
from ffnserve_server.protocols.status import JSON_TYPE, OPENAI_PATH
from ffnserve_server.transports.http.app import INFERENCE_ROUTES, PUBLIC
from ffnserve_server.transports.http.gateway import Gateway

from .shards import ShardMap

# It takes a shard's number and a request, and gives that shard's reply in one chunk.
Ask = Callable[[int, Head, bytes], Coroutine[Any, Any, Reply]]

_PATH = re.compile(r"/(v1|v2)/models/([^/]+)(?:/layers/([^/]+))?(/.*)?")
_READY_SECONDS = 4


class _ForwardedCall:
    """The shard decodes the body, so here it is only bytes."""

    is_json = False
    model_name = ""
    timeout: float | None = None

    def __init__(self, send_on: Callable[[bytes], Coroutine[Any, Any, Reply]]) -> None:
        self._send_on = send_on

    def expected_bytes(self, size: int, sample: bytes) -> int:
        return size

    def answer(self, ticket: Ticket, body: Body) -> Steps[Reply]:
        return ticket.wait_for(asyncio.create_task(self._send_on(bytes(body))))


class Front:
    def __init__(self, settings: Settings, shard_map: ShardMap, ask: Ask) -> None:
        self._settings, self._ask = settings, ask
        self._owners, self._shards = shard_map.owners, range(len(shard_map.shards))
        routes = [route._replace(call=self._forward) for route in INFERENCE_ROUTES]
        # This service is never opened. It makes the key, the limits and the deadline hold before anything is sent on,
        # and the gateway keeps no call for it, so each forwarded call has its own request's headers.
        self.gateway = Gateway(Service(settings), routes, self._look_up, PUBLIC)

    def _forward(self, _service: Service, head: Head, model: str, *_: str) -> _ForwardedCall:
        shard, *others = self._shards_for(head.path)
        if others:
            raise layer_required(model, describe_layers(list(self._owners[model])))
        return _ForwardedCall(partial(self._ask, shard, head))

    async def _look_up(self, head: Head, _body: bytes) -> Reply:
        path = head.path
        if path in ("/health/live", "/v2/health/live") and head.method == b"GET":
            return Reply(200, JSON_TYPE, [b'{"live":true}'])
        if path in ("/health/ready", "/v2/health/ready"):
            absent = RequestError("unavailable", "a shard has no replica that answers; try again shortly")
            return (await self._ask_all(self._shards, head, _READY_SECONDS, absent))[0]
        if path in ("/metrics", "/v2/repository/index"):
            raise RequestError(
                "unknown_route", f"a cluster has no route {quoted(path)}; see /v1/models, or Ray's metrics"
            )
        if path == OPENAI_PATH:
            raise RequestError(
                "unknown_route", "a cluster does not embed texts; use ffnserve serve --embeddings-url URL"
            )
        shards = self._shards if path == "/v1/models" else self._shards_for(path)
        first, *rest = replies = await self._ask_all(shards, head, self._settings.timeout, too_late())
        if first.status != 200 or not rest:
            return first
        parts = [orjson.loads(reply.chunks[0]) for reply in replies]
        if path != "/v1/models":
            return first._replace(chunks=[orjson.dumps(self._joined(parts)[0])])
        failed = {failure["name"]: failure for part in parts for failure in part["failed"]}
        models = self._joined(model for part in parts for model in part["models"])
        listing = {"models": models, "failed": list(failed.values()), "watching": False}
        return first._replace(chunks=[orjson.dumps(listing)])

    async def _ask_all(self, shards: Iterable[int], head: Head, seconds: float, late: Exception) -> list[Reply]:
        """Refusals come first."""
        try:
            async with asyncio.timeout(seconds):
                replies = await asyncio.gather(*(self._ask(shard, head, b"") for shard in shards))
        except TimeoutError:
            raise late from None
        return sorted(replies, key=lambda reply: reply.status == 200)

    def _shards_for(self, path: str) -> list[int]:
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
            example = quoted(f"{model}/layers/{next(iter(owners))}")
            message = f"model {quoted(model)} is in several shards, so on /v2 its name must carry the layer: {example}"
            raise RequestError("unknown_route", message)
        return shards

    def _joined(self, parts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """One description of each model, from those of the shards that hold some of it."""
        models: dict[str, dict[str, Any]] = {}
        for part in parts:
            model = models.setdefault(part["name"], part | {"layers": []})
            order = list(self._owners[part["name"]])
            model["layers"] = sorted(model["layers"] + part["layers"], key=lambda layer: order.index(layer["name"]))
        return [models[name] for name in self._owners if name in models]
