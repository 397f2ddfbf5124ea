"""Shards and replicas on Ray Serve. A Serve config file names `ffnserve.cluster:build`."""

from typing import Any

from ..extras import require

__all__ = ["build"]


def build(args: dict[str, Any]) -> Any:
    """The Serve application. `args` are settings of `ffnserve cluster`, such as {"source": "/models", "shards": 2}."""
    require("a cluster", "cpu", "ray")
    from .deployments import application
    from .settings import NOT_ON_RAY, ClusterSettings

    for name in args.keys() & {*NOT_ON_RAY, "address", "host", "port"}:
        raise ValueError(f"{name} is not an argument of the application")
    settings = ClusterSettings(**args, host="0.0.0.0")  # Ray's own config says where it listens.
    return application(settings, settings.shard_map())
