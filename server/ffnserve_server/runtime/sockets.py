"""Takes every address before any model loads, so that one that is in use is reported at once."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ffnserve_ir.errors import LoadError

from ..core.settings import Settings

log = logging.getLogger("ffnserve")
_BACKLOG = 2048


class Sockets(NamedTuple):
    """All the workers of a server share these."""

    http: socket.socket
    metrics: socket.socket | None
    unix: socket.socket | None
    grpc_address: str | None  # Each worker binds this for itself, so that the system spreads connections.


@contextmanager
def open_sockets(settings: Settings) -> Iterator[Sockets]:
    with ExitStack() as stack:
        host, secure = settings.host, "s" if settings.ssl_certfile else ""
        http = stack.enter_context(_listen(host, settings.port, "--port"))
        log.info("listening on http%s://%s", secure, _address(host, http))
        metrics = unix = grpc_address = None
        if settings.metrics_port is not None:
            metrics = stack.enter_context(_listen(host, settings.metrics_port, "--metrics-port"))
            log.info("metrics and probes are on http://%s", _address(host, metrics))
        if settings.grpc_port is not None:
            grpc_address = _address(host, stack.enter_context(_reserve(host, settings.grpc_port, "--grpc-port")))
            log.info("gRPC is on %s", grpc_address)
        if settings.uds is not None:
            unix = stack.enter_context(_listen_on_path(settings.uds))
            log.info("the same-host socket is unix://%s", settings.uds.absolute())
        yield Sockets(http, metrics, unix, grpc_address)


def _address(host: str, bound: socket.socket) -> str:
    return f"{f'[{host}]' if bound.family == socket.AF_INET6 else host}:{bound.getsockname()[1]}"


def _listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise LoadError(f"cannot listen: {error.strerror}; choose another --host or {flag}") from error


def _reserve(host: str, port: int, flag: str) -> socket.socket:
    """Holds a port that the workers may bind, and takes no connection on it.

    Sockets that share a port would also share it with another server's, and so it is first taken without sharing.
    """
    with _listen(host, port, flag) as trial:
        family, address = trial.family, trial.getsockname()
    holder = socket.socket(family)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind(address)
    return holder


@contextmanager
def _listen_on_path(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listening:
        try:
            _remove_if_stale(path)
            listening.bind(str(path))
        except OSError as error:
            raise LoadError(f"cannot listen on {path}: {error.strerror or error}; choose another --uds") from error
        ours = path.stat()
        try:
            listening.listen(_BACKLOG)
            yield listening
        finally:
            with suppress(OSError):
                if os.path.samestat(ours, path.stat()):  # A server that started while we drained may have its own here.
                    path.unlink()


def _remove_if_stale(path: Path) -> None:
    """A server that was killed leaves its socket's file behind."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as caller:
            caller.setblocking(False)
            try:
                caller.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()
    elif os.path.lexists(path):
        raise FileExistsError("something other than a socket is there")
