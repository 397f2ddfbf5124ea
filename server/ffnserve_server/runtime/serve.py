"""Opens the sockets and runs the server until it is told to stop."""

from ..core.settings import Settings
from .lifecycle import Resolver
from .logs import configure_logs
from .sockets import open_sockets
from .supervisor import Supervisor
from .worker import Worker


def serve(settings: Settings, resolve: Resolver) -> None:
    configure_logs(settings.log_format)
    shares = settings.shares()
    with open_sockets(settings) as sockets:
        if len(shares) == 1:
            Worker(shares[0], resolve, sockets).serve()
        else:
            Supervisor(settings, resolve, sockets).run()
