"""The probes, and the metrics."""

from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from ...core.metrics import FAMILIES, Sample, full_name
from .dependencies import Current

router = APIRouter(tags=["monitoring"])
PROBES = {"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready"}


@router.get("/health/live")
@router.get("/v2/health/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/health/ready")
@router.get("/v2/health/ready")
async def ready(service: Current) -> dict[str, bool]:
    service.check_all_workers_ready()
    return {"ready": True}


class _Samples(Collector):
    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def collect(self) -> Iterator[Metric]:
        metrics = {name: Metric(full_name(name), text, kind) for name, (kind, text) in FAMILIES.items()}
        for family, suffix, labels, value in self._samples:
            metrics[family].add_sample(full_name(family) + suffix, labels, value)
        return iter(metrics.values())


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: Current) -> Response:
    return Response(generate_latest(_Samples(service.all_samples())), media_type="text/plain; version=0.0.4")
