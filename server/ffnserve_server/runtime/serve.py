"""Opens the port and runs the server until it is told to stop."""

import logging
import socket

from ..core.settings import Settings, warn_of_empty_variables
from ..errors import LoadError
from .lifecycle import Resolver
from .logs import configure_logs
from .supervisor import Supervisor
from .worker import Worker

log = logging.getLogger("ffnserve")


def serve(settings: Settings, resolve: Resolver) -> None:
    configure_logs(settings.log_format)
    warn_of_empty_variables(settings)
    shares = settings.shares()
    with _listen(settings) as listener:
        if len(shares) == 1:
            Worker(shares[0], resolve).serve_on(listener)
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
