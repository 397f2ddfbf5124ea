"""The explorer's static files."""

from collections.abc import Awaitable, Callable
from importlib.resources import files

from fastapi import APIRouter, Response

router = APIRouter()
PAGES = {
    "/": ("index.html", "text/html"),
    "/explorer.css": ("explorer.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("explorer", "heat", "vectors")},
}


def _page(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (files(__package__) / "explorer" / name).read_bytes()
    headers = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}

    async def page() -> Response:
        return Response(content, media_type=media_type, headers=headers)

    return page


for path, (name, media_type) in PAGES.items():
    router.add_api_route(path, _page(name, media_type), include_in_schema=False)
