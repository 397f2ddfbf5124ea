"""What FastAPI hands to the routes that it runs."""

from typing import Annotated

from fastapi import Depends, Request

from ffnserve_ir.errors import quoted

from ...core.service import Service
from ...errors import RequestError


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _no_options(request: Request) -> None:
    for name in request.query_params:
        raise RequestError("bad_option", f"there is no option {quoted(name)}; this route takes none")


Current = Annotated[Service, Depends(_service)]
NO_OPTIONS = Depends(_no_options)
