"""The settings of a cluster: those of `serve` that a replica can use, and how many replicas there are."""

import os
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from ffnserve_server.core.settings import PROCESS_SETTINGS, Settings

from .shards import Plan, divide

NOT_ON_RAY = {"sources", "precision", "watch", *PROCESS_SETTINGS}


class ClusterSettings(Settings):
    source: Path = Field(description="an exported model or a repository, at the same path on every node")
    address: str | None = Field(None, description="a Ray cluster's, or auto (default: start a local one)")
    shards: PositiveInt = Field(1, description="parts to divide the layers into")
    replicas: PositiveInt = Field(1, description="copies of each shard")
    max_replicas: PositiveInt | None = Field(None, description="let Ray add copies under load, up to this many")
    port: int = Field(8000, ge=1, le=65535, description="port to listen on, on the head node")
    device: str = Field("auto", pattern="^(auto|cpu|cuda)$", description="cpu, cuda, or auto: cuda if Ray has a GPU")
    threads: PositiveInt | None = Field(None, description="CPUs a replica (default: 1, or its share if local)")
    gpus: float | None = Field(None, gt=0, le=1, description="GPUs a replica (default: 1, or its share if local)")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max_replicas and self.max_replicas < self.replicas:
            raise ValueError(f"--max-replicas {self.max_replicas} is less than --replicas {self.replicas}")
        return self

    def plan(self) -> Plan:
        return divide(Path(os.path.abspath(self.source.expanduser())), self.shards, self.layers)  # noqa: PTH100
