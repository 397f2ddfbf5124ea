"""Every setting of `ffnserve serve`, declared once. Each is a flag, and a variable named FFNSERVE_<NAME>."""

from typing import Annotated

from pydantic import Field, PositiveInt, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from .manifest import Precision

MIB = 1 << 20


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FFNSERVE_", env_ignore_empty=True, frozen=True)

    sources: Annotated[list[str], NoDecode] = Field(
        [], description="repositories, models, checkpoint folders or Hub ids (default: the built-in examples)"
    )
    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="port to listen on; 0 takes a free one")
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda|cuda:\d+)$", description="auto, cpu, cuda or cuda:N")
    layers: str | None = Field(None, description="serve only these layers, such as 0,3-5")
    precision: Precision = Field("fp32", description="for sources that need exporting: fp32, fp16, bf16 or int8")
    tf32: bool = Field(False, description="let CUDA multiply fp32 in TF32, which is faster and keeps three digits")
    threads: PositiveInt | None = Field(None, description="compute threads in all (default: the cores available)")
    timeout: float = Field(300, gt=0, allow_inf_nan=False, description="seconds that a request may take")
    max_batch_tokens: PositiveInt | None = Field(None, description="tokens in a batch (default: chosen by device)")
    max_body_bytes: PositiveInt = Field(512 * MIB, description="size of a request's body")
    max_json_bytes: PositiveInt = Field(512 * MIB, description="size of the JSON in a body")
    max_reply_bytes: PositiveInt = Field(512 * MIB, description="size of a reply")
    max_pending_bytes: PositiveInt = Field(4096 * MIB, description="all bytes being received, queued or sent")
    max_device_bytes: PositiveInt | None = Field(None, description="each worker's CUDA arena (default: no limit)")

    @field_validator("sources", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object) -> object:
        # Kubernetes sets FFNSERVE_PORT=tcp://... in every pod beside a Service named ffnserve.
        return cls.model_fields["port"].default if str(value).startswith("tcp://") else value
