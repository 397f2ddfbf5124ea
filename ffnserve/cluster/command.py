"""What `ffnserve cluster` does."""

import logging
import math
import signal
import threading

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from ffnserve_ir.errors import LoadError
from ffnserve_server.engine import available_threads
from ffnserve_server.runtime.logs import configure_logs

from .deployments import application
from .settings import ClusterSettings

log = logging.getLogger("ffnserve")
_NAME = "ffnserve"


def run(settings: ClusterSettings) -> None:
    """Deploys on the cluster at `address` and returns, or runs a local one until it is told to stop."""
    configure_logs("text")
    shard_map = settings.shard_map()
    if settings.address:
        ray.init(settings.address, logging_level=logging.WARNING)
    else:
        settings = _start_local(settings)
    stop = threading.Event()
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": settings.host, "port": settings.port})
        serve.run(application(settings, shard_map), name=_NAME)
    except (RuntimeError, RayError, RayServeException) as error:
        raise LoadError(f"Ray could not deploy it: {_cause(error)}") from error
    for number, shard in enumerate(shard_map.shards):
        log.info("shard %d has %d layers, %.0f MB", number, sum(map(len, shard.layers.values())), shard.size / 1e6)
    log.info("listening on http://%s:%d", settings.host, settings.port)
    if not settings.address:
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, lambda *_: stop.set())
    log.info("ready")
    if not settings.address:
        stop.wait()
        serve.shutdown()


def _cause(error: Exception) -> str:
    """Ray's error names the deployment that failed. Its status has the traceback, which ends in the reason."""
    status = serve.status().applications.get(_NAME)
    failed = [each.message for each in status.deployments.values() if each.status == "DEPLOY_FAILED"] if status else []
    return [str(error), *failed][-1].strip().rpartition("\n")[2]


def _start_local(settings: ClusterSettings) -> ClusterSettings:
    """Gives the settings with this machine's cores and GPUs shared out, so that every replica has a place."""
    count = settings.shards * (settings.max_replicas or settings.replicas)
    threads = settings.threads or max(1, available_threads() // count)
    ray.init("local", num_cpus=threads * count, include_dashboard=False, logging_level=logging.WARNING)
    gpus = ray.cluster_resources().get("GPU", 0)
    if settings.device == "cuda" and not gpus:
        raise LoadError("--device is cuda, but Ray finds no GPU on this machine")
    share = 1 / math.ceil(count / gpus) if gpus else None
    return settings.model_copy(update={"threads": threads, "gpus": settings.gpus or share})
