"""The static files: the explorer's, and Swagger UI's, so that /docs needs no internet."""

from collections.abc import Awaitable, Callable
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter, Response

from .dependencies import Current

router = APIRouter(include_in_schema=False)
_EXPLORER, _SWAGGER = files(__package__) / "explorer", files("fastapi_swagger") / "resources"
_INDEX = (_EXPLORER / "index.html").read_text(encoding="utf-8")
_DOCS = (_EXPLORER / "docs.html").read_text(encoding="utf-8")
_MODULES = [file for file in (_EXPLORER / "modules").iterdir() if file.name.endswith(".js")]
_FILES = {
    "/explorer.css": (_EXPLORER / "explorer.css", "text/css"),
    "/explorer.js": (_EXPLORER / "explorer.js", "text/javascript"),
    "/add-slash.js": (_EXPLORER / "add-slash.js", "text/javascript"),
    **{f"/modules/{file.name}": (file, "text/javascript") for file in _MODULES},
    "/docs.js": (_EXPLORER / "docs.js", "text/javascript"),
    "/docs/swagger.js": (_SWAGGER / "swagger-ui-bundle.js", "text/javascript"),
    "/docs/swagger.css": (_SWAGGER / "swagger-ui.css", "text/css"),
    "/docs/favicon.png": (_SWAGGER / "favicon-32x32.png", "image/png"),
}
PAGES = {*_FILES, "/", "/docs"}
_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}


@router.api_route("/", methods=["GET", "HEAD"])
async def explorer(service: Current) -> Response:
    """A proxy sends /prefix and /prefix/ here alike, so only a script in the browser can add the missing slash."""
    root = service.settings.root_path  # The settings allow no character in it that means anything in HTML.
    script = f'<script src="{root}/add-slash.js"></script>' if root else ""
    return Response(_INDEX.replace("<!-- root path -->", script), media_type="text/html", headers=_HEADERS)


@router.api_route("/docs", methods=["GET", "HEAD"])
async def docs(service: Current) -> Response:
    return Response(_DOCS.replace("{root}", service.settings.root_path), media_type="text/html")


def _file_route(file: Traversable, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = file.read_bytes()

    async def send_file() -> Response:
        return Response(content, media_type=media_type, headers=_HEADERS)

    return send_file


for path, (file, media_type) in _FILES.items():
    router.add_api_route(path, _file_route(file, media_type))
