"""Opens the port and runs the server until it is told to stop."""

import logging
import socket

from ..core.service import Resolver, Service
from ..core.settings import Settings
from ..errors import LoadError
from .logs import configure_logs
from .supervisor import Supervisor
from .worker import Worker

log = logging.getLogger("ffnserve")


def serve(settings: Settings, resolve: Resolver) -> None:
    configure_logs(settings.log_format)
    shares = settings.shares()
    with _listen(settings) as listener:
        if len(shares) == 1:
            Worker(Service(shares[0], resolve)).serve_on(listener)
        else:
            Supervisor(settings, resolve, listener).run()


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise LoadError(f"cannot listen: {error.strerror}; choose another --host or --port") from error
    host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
    log.info("listening on http%s://%s:%d", "s" if settings.ssl_certfile else "", host, listener.getsockname()[1])
    return listener
