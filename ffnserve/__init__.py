"""The client of ffnserve, an inference server for the feed-forward and gMLP blocks of real models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .client.async_client import AsyncClient
    from .client.client import Client
    from .client.local_client import LocalClient
    from .errors import (
        AuthenticationError,
        DeadlineError,
        FfnserveError,
        InvalidRequestError,
        ModelChangedError,
        NotFoundError,
        UnavailableError,
    )
    from .offloading.api import load_offloaded, offload, remote_of

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "Client",
    "DeadlineError",
    "FfnserveError",
    "InvalidRequestError",
    "LocalClient",
    "ModelChangedError",
    "NotFoundError",
    "UnavailableError",
    "load_offloaded",
    "offload",
    "remote_of",
]
_MODULES = {
    "AsyncClient": "client.async_client",
    "Client": "client.client",
    "LocalClient": "client.local_client",
    "load_offloaded": "offloading.api",
    "offload": "offloading.api",
    "remote_of": "offloading.api",
}

if not TYPE_CHECKING:
    # On first use, because the command must set NumPy's thread count before anything imports it.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f".{_MODULES.get(name, 'errors')}", __name__), name)
