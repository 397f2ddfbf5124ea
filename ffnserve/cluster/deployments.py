"""The shards and their front, as deployments. Ray does all the placing, health checking and scaling."""

import logging
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_server.core.service import Service
from ffnserve_server.core.settings import Settings
from ffnserve_server.errors import RequestError
from ffnserve_server.protocols.messages import Head, Reply
from ffnserve_server.runtime.allocator import tune_for_serving
from ffnserve_server.runtime.lifecycle import load
from ffnserve_server.runtime.logs import configure_logs
from ffnserve_server.transports.http.app import create_gateway
from ffnserve_server.transports.http.asgi import as_application

from .front import Front
from .settings import ClusterSettings
from .shards import ShardMap

log = logging.getLogger("ffnserve")
_PROCESS_BYTES = 400 << 20
# The budget of bytes is what refuses work. Ray's own default of 5 requests would leave nothing to batch.
_MAX_REQUESTS = 1024
_REQUESTS_BEFORE_SCALING = 16


class _Shard:
    async def __init__(self, settings: Settings, shard_map: ShardMap, number: int) -> None:  # type: ignore[misc]
        configure_logs("text")
        shard, self._death = shard_map.shards[number], ""
        service = Service(settings)
        selections = {folder: ",".join(layers) for folder, layers in shard.layers.items()}
        await load(service, lambda _: shard.folders, lambda reason: setattr(self, "_death", reason), selections)
        tune_for_serving()
        for name, model in service.repository.models.items():
            if model.manifest.fingerprint != shard_map.fingerprints.get(name):  # or shards would mix two versions
                raise LoadError(f"model {quoted(name)} has changed since it was deployed; deploy it again")
        self._gateway = create_gateway(service)

    async def answer(self, head: Head, body: bytes) -> Reply:
        reply = await self._gateway.answer(head, body)
        return reply._replace(chunks=[b"".join(reply.chunks)])  # Views of memory cannot be pickled.

    async def check_health(self) -> None:
        if self._death:
            raise RuntimeError(self._death)


class _Front:
    def __init__(self, settings: Settings, shard_map: ShardMap, *shards: DeploymentHandle[Any]) -> None:
        configure_logs("text")
        self._calls = [shard.answer for shard in shards]
        self._application = as_application(Front(settings, shard_map, self._ask).gateway)

    def __serve_build_asgi_app__(self) -> Any:
        async def app(scope: Any, receive: Any, send: Any) -> None:
            async def send_without_id(message: Any) -> None:
                if "headers" in message:  # Ray's proxy adds the same one.
                    message["headers"] = [header for header in message["headers"] if header[0] != b"x-request-id"]
                await send(message)

            await self._application(scope, receive, send_without_id)

        return app

    async def _ask(self, shard: int, head: Head, body: bytes) -> Reply:
        try:
            reply: Reply = await self._calls[shard].remote(head, body)
        except (RayError, RayServeException) as error:
            log.warning("shard %d did not answer: %s", shard, type(error).__name__)
            raise RequestError("unavailable", f"a replica of shard {shard} was lost; try again") from None
        return reply


def application(settings: ClusterSettings, shard_map: ShardMap) -> Any:
    has_gpu = ray.is_initialized() and "GPU" in ray.cluster_resources()
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and has_gpu)
    settings = settings.model_copy(
        update={"threads": settings.threads or 1, "device": settings.device if on_gpu else "cpu"}
    )
    options: dict[str, Any] = {
        "max_ongoing_requests": _MAX_REQUESTS,
        "graceful_shutdown_timeout_s": settings.timeout,
        "logging_config": {"enable_access_log": False},
        "max_constructor_retry_count": 3,
    }
    if settings.max_replicas:
        bounds = {"min_replicas": settings.replicas, "max_replicas": settings.max_replicas}
        options["autoscaling_config"] = bounds | {"target_ongoing_requests": _REQUESTS_BEFORE_SCALING}
    else:
        options["num_replicas"] = settings.replicas
    shards = []
    # onnxruntime widens weights that are stored in 16 bits, and our own kernels do not.
    widening = 2 if settings.engine == "onnxruntime" else 1
    for number, shard in enumerate(shard_map.shards):
        needs = {
            "num_cpus": settings.threads,
            "num_gpus": (settings.gpus or 1) if on_gpu else 0,
            "memory": widening * shard.size + _PROCESS_BYTES,
        }
        deployment = serve.deployment(_Shard, name=f"shard-{number}", ray_actor_options=needs, **options)
        shards.append(deployment.bind(settings, shard_map, number))
    needs = {"num_cpus": 0, "memory": _PROCESS_BYTES}
    front = serve.deployment(serve.ingress()(_Front), name="front", ray_actor_options=needs, **options)
    return front.bind(settings, shard_map, *shards)
