"""Serve exported models in shards and replicas, on Ray Serve."""

import os
import secrets

from ..extras import require
from .parser import Parser


def run(parser: Parser, arguments: list[str]) -> None:
    from .flags import CLUSTER

    parser.epilog = "Each option is also a variable: FFNSERVE_SHARDS, FFNSERVE_API_KEY and so on."
    given = parser.flags(CLUSTER, arguments)
    require("a cluster", "cpu", "ray")
    from ..cluster.settings import ClusterSettings

    settings = parser.validated(ClusterSettings, given)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not settings.address:  # Ray reads these on import.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Whatever its name says, this keeps Ray on loopback.
        # All but one port of each replica, which would run anyone's code.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    from ..cluster import command

    command.run(settings)
