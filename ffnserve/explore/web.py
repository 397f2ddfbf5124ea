"""Serves the page, and passes its questions to an Explorer."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvicorn
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ffnserve_server.errors import RequestError
from ffnserve_server.transports.http.hosts import HostGuard, is_loopback

from ..errors import FfnserveError
from . import questions

if TYPE_CHECKING:
    from .explorer import Answer, Explorer

_PAGE = Path(__file__).parent / "page"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_MAX_BODY_BYTES = 1 << 16
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def web_server(explorer: "Explorer", listening: socket.socket) -> uvicorn.Server:
    """The page's server, whose `run` takes a list with that socket."""
    app = _Site(explorer, HostGuard(checks_host=is_loopback(listening.getsockname()[0]))).app
    return uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none"))


class _Site:
    def __init__(self, explorer: "Explorer", guard: HostGuard) -> None:
        self._explorer, self._guard, self._turn = explorer, guard, asyncio.Lock()
        answers: dict[str, tuple[type[questions.Question], Callable[[Any], Answer]]] = {
            "word": (questions.WordQuestion, explorer.word),
            "prediction": (questions.PushesQuestion, explorer.prediction),
            "pushes": (questions.PushesQuestion, explorer.pushes),
            "attribution-map": (questions.PushesQuestion, explorer.attribution_map),
            "attributions": (questions.AttributionsQuestion, explorer.attributions),
            "effects": (questions.EffectsQuestion, explorer.effects),
            "experts": (questions.ExpertsQuestion, explorer.experts),
            "neuron": (questions.NeuronQuestion, explorer.neuron),
            "outcome": (questions.OutcomeQuestion, explorer.outcome),
        }
        files = {f"/{path.name}": path for path in _PAGE.iterdir() if path.suffix in _MEDIA_TYPES}
        files["/"] = files.pop("/index.html")
        routes = [self._route("GET", "/api/model", self._describe)]
        routes += [self._route("GET", url, partial(_send_file, path)) for url, path in files.items()]
        routes += [self._route("POST", f"/api/{name}", partial(self._answer, *how)) for name, how in answers.items()]
        self.app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    def _route(self, method: str, url: str, respond: Callable[[Request], Awaitable[Response]]) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                self._guard.check(dict(request.headers.raw))
            except RequestError:
                raise HTTPException(
                    403, "This page answers only itself, at localhost. Use --host to share it."
                ) from None
            return await respond(request)

        return Route(url, endpoint, methods=[method])

    async def _describe(self, _: Request) -> Response:
        return JSONResponse(self._explorer.description(), headers=_HEADERS)

    async def _answer(
        self, kind: type[questions.Question], answer: Callable[[Any], "Answer"], request: Request
    ) -> Response:
        # The page names the model that it shows, since another may have been started on this port since.
        if request.query_params.get("model", self._explorer.fingerprint) != self._explorer.fingerprint:
            raise HTTPException(409, "The server now runs another model.")
        try:
            question = kind.model_validate_json(await _json_body(request))
            async with self._turn:
                if await request.is_disconnected():  # The page drops a question as soon as it has a newer one.
                    raise ClientDisconnect
                return JSONResponse(await run_in_threadpool(answer, question), headers=_HEADERS)
        except ClientDisconnect:
            return Response(status_code=204)
        except ValidationError as error:
            raise HTTPException(422, questions.refusal(error)) from None
        except (ValueError, FfnserveError) as error:
            raise HTTPException(422, str(error)) from None


async def _json_body(request: Request) -> bytes:
    # A browser lets no other site post this type without asking first, and nothing here says yes.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the question as application/json.")
    body = b""
    async for piece in request.stream():
        body += piece
        if len(body) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"The question is larger than {_MAX_BODY_BYTES} bytes. Shorten the text.")
    return body


async def _send_file(path: Path, _: Request) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


async def _refusal(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, {**_HEADERS, **(error.headers or {})})
