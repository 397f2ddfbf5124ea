"""Serve models over HTTP, gRPC and a same-host socket."""

import os
from contextlib import closing

from ..extras import require
from .parser import Parser


def run(parser: Parser, arguments: list[str]) -> None:
    # NumPy's own pool would add a thread for each of the host's cores. It reads this when it is imported.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from .flags import SERVE

    parser.epilog = "Each setting is also a variable: FFNSERVE_SOURCES (with commas), FFNSERVE_PORT and so on."
    given = parser.flags(SERVE, arguments)
    require("serving", "cpu")
    from ffnserve_server.core.settings import Settings
    from ffnserve_server.runtime.serve import serve

    from ..sources import SharedResolver

    settings = parser.validated(Settings, given)
    if settings.grpc_port is not None:
        require("--grpc-port", "grpc")
    if settings.otlp_endpoint:
        require("--otlp-endpoint", "otlp")
    with closing(SharedResolver()) as resolve:
        serve(settings, resolve)
