"""Opens the port and runs the server until it is told to stop."""

import logging
import socket

from ..errors import LoadError
from ..service import Resolver, Service
from ..settings import Settings
from .worker import Worker

log = logging.getLogger("ffnserve")


def serve(settings: Settings, resolve: Resolver) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    with _listen(settings) as listener:
        Worker(Service(settings, resolve)).serve_on(listener)


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise LoadError(f"cannot listen: {error.strerror}; choose another --host or --port") from error
    host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
    log.info("listening on http://%s:%d", host, listener.getsockname()[1])
    return listener
