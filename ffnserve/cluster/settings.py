"""The settings of a cluster: those of `serve` that a replica can use, and how many replicas there are."""

import os
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from ffnserve_server.core.settings import PROCESS_SETTINGS, Settings

from .shards import ShardMap, divide

NOT_ON_RAY = {"sources", "precision", "watch", *PROCESS_SETTINGS}


class ClusterSettings(Settings):
    source: Path
    address: str | None = None
    shards: PositiveInt = 1
    replicas: PositiveInt = 1
    max_replicas: PositiveInt | None = None
    port: int = Field(8000, ge=1, le=65535)
    device: str = Field("auto", pattern="^(auto|cpu|cuda)$")
    threads: PositiveInt | None = None
    gpus: float | None = Field(None, gt=0, le=1)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.max_replicas and self.max_replicas < self.replicas:
            raise ValueError(f"--max-replicas {self.max_replicas} is less than --replicas {self.replicas}")
        return self

    def shard_map(self) -> ShardMap:
        return divide(Path(os.path.abspath(self.source.expanduser())), self.shards, self.layers)  # noqa: PTH100
