"""The calls that describe the server and its models. Each takes a parsed message, and gives its reply's bytes."""

from collections.abc import Callable
from typing import NamedTuple

from ffnserve_ir.errors import quoted

from ...core.service import Service
from ...errors import RequestError
from .. import open_inference_models
from ..open_inference_models import VERSION, NamedModel, split_name
from .messages import TYPE_FP32, Message, serialise

INFERENCE, HEALTH = "inference.GRPCInferenceService", "grpc.health.v1.Health"
SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3


class Query(NamedTuple):
    request: str  # This names the message that it takes.
    answer: Callable[[Service, Message], bytes]
    is_probe: bool = False  # A probe needs no API key.


def _is_ready(service: Service) -> bool:
    try:
        service.check_all_workers_ready()
    except RequestError:
        return False
    return True


def _named(service: Service, request: Message) -> NamedModel:
    name, layer = split_name(request.name)
    return NamedModel.of(service.model(name), name, layer, request.version or VERSION)


def _model_ready(service: Service, request: Message) -> bytes:
    try:
        _named(service, request)
    except RequestError:
        return serialise("Ready", ready=False)
    return serialise("Ready", ready=True)


def _model_config(service: Service, request: Message) -> bytes:
    config = _named(service, request).config()
    for tensor in (*config["input"], *config["output"]):
        tensor["data_type"] = TYPE_FP32
    return serialise("ConfigResponse", config=config)


def _index(service: Service, request: Message) -> bytes:
    return serialise("IndexResponse", models=open_inference_models.repository_index(service, request.ready))


def health(service: Service, request: Message) -> int:
    """The empty name stands for the whole server."""
    if request.service not in ("", INFERENCE):
        return SERVICE_UNKNOWN
    return SERVING if _is_ready(service) else NOT_SERVING


def _check_health(service: Service, request: Message) -> bytes:
    if (status := health(service, request)) == SERVICE_UNKNOWN:
        raise RequestError("unknown_route", f"there is no service {quoted(request.service)}; ask for {INFERENCE}")
    return serialise("HealthResponse", status=status)


QUERIES = {
    f"/{INFERENCE}/ServerLive": Query("Empty", lambda service, _: serialise("Live", live=True), is_probe=True),
    f"/{INFERENCE}/ServerReady": Query(
        "Empty", lambda service, _: serialise("Ready", ready=_is_ready(service)), is_probe=True
    ),
    f"/{INFERENCE}/ServerMetadata": Query(
        "Empty", lambda service, _: serialise("ServerMetadata", **open_inference_models.server_metadata())
    ),
    f"/{INFERENCE}/ModelReady": Query("ModelName", _model_ready),
    f"/{INFERENCE}/ModelMetadata": Query(
        "ModelName", lambda service, request: serialise("ModelMetadata", **_named(service, request).metadata())
    ),
    f"/{INFERENCE}/ModelConfig": Query("ModelName", _model_config),
    f"/{INFERENCE}/RepositoryIndex": Query("IndexRequest", _index),
    f"/{HEALTH}/Check": Query("HealthRequest", _check_health, is_probe=True),
}
