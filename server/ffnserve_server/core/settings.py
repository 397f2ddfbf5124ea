"""Every setting of `ffnserve serve`. Each is a variable named FFNSERVE_<NAME>, and a flag in ffnserve/cli/flags.py."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, FilePath, HttpUrl, PositiveInt, SecretStr, ValidationInfo, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict

from ffnserve_ir.selection import parse_selection
from ffnserve_ir.weight_formats import Precision

from ..engine import Engine, available_threads

MIB = 1 << 20
# These settings are for a process that `ffnserve serve` runs, and mean nothing where another program holds the service.
PROCESS_SETTINGS = frozenset(
    (
        *("grpc_port", "metrics_port", "uds", "workers", "ssl_certfile", "ssl_keyfile", "root_path"),
        *("log_format", "access_log", "otlp_endpoint", "embeddings_url", "embeddings_model", "embeddings_api_key"),
    )
)
# An empty variable counts as unset. For these that would remove a guard, and it is usually a secret that went missing.
_GUARDS = ("api_key", "ssl_certfile", "ssl_keyfile", "allowed_hosts", "embeddings_api_key")
_HOST_NAME = re.compile(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*", re.ASCII)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="FFNSERVE_", env_ignore_empty=True, frozen=True, hide_input_in_errors=True
    )

    sources: Annotated[list[str], NoDecode] = []
    host: str = Field("127.0.0.1", min_length=1)
    allowed_hosts: Annotated[list[str], NoDecode] = Field([], min_length=1, validate_default=False)
    port: int = Field(8000, ge=0, le=65535)
    grpc_port: int | None = Field(None, ge=0, le=65535)
    metrics_port: int | None = Field(None, ge=0, le=65535)
    uds: Path | None = None
    device: str = Field("auto", pattern=r"^(auto|cpu|cuda|cuda:\d+(,\d+)*)$")
    layers: str | None = None
    precision: Precision = "fp32"
    engine: Engine = "auto"
    tf32: bool = False
    threads: PositiveInt | None = None
    workers: PositiveInt | None = None
    watch: bool = False
    api_key: SecretStr | None = Field(None, min_length=1)
    ssl_certfile: FilePath | None = None
    ssl_keyfile: FilePath | None = None
    root_path: str = Field("", pattern=r"^(/[\w.~-]+)*$")
    log_format: Literal["text", "json"] = "text"
    access_log: bool = False
    otlp_endpoint: HttpUrl | None = None
    embeddings_url: HttpUrl | None = Field(None, repr=False)
    embeddings_model: str | None = Field(None, min_length=1)
    embeddings_api_key: SecretStr | None = Field(None, min_length=1)
    expert_metrics: bool = False
    timeout: float = Field(300, gt=0, allow_inf_nan=False)
    max_batch_tokens: PositiveInt | None = None
    max_body_bytes: PositiveInt = 512 * MIB
    max_json_bytes: PositiveInt = 512 * MIB
    max_inflated_bytes: PositiveInt = Field(default_factory=lambda given: given.get("max_body_bytes", 1))
    max_reply_bytes: PositiveInt = 512 * MIB
    max_pending_bytes: PositiveInt = 4096 * MIB
    max_device_bytes: PositiveInt | None = None

    @field_validator("sources", "allowed_hosts", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        return [item.strip() for item in value.split(",") if item.strip()] if isinstance(value, str) else value

    @field_validator("allowed_hosts")
    @classmethod
    def _are_names(cls, names: list[str]) -> list[str]:
        if not all(map(_HOST_NAME.fullmatch, names)):
            raise ValueError("write names such as ffn.example.com, *.example.com or *, with no scheme or port")
        return [name.lower() for name in names]

    @field_validator("port", "grpc_port", "metrics_port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object, info: ValidationInfo) -> object:
        # Kubernetes sets FFNSERVE_PORT=tcp://... in every pod beside a Service named ffnserve.
        return cls.model_fields[str(info.field_name)].default if str(value).startswith("tcp://") else value

    @field_validator("uds", mode="before")
    @classmethod
    def _as_a_client_writes_it(cls, value: object) -> object:
        return Path(value.removeprefix("unix://")).expanduser() if isinstance(value, str) else value

    @field_validator("layers")
    @classmethod
    def _is_selection(cls, value: str | None) -> str | None:
        if value is not None:
            parse_selection(value)
        return value

    @field_validator("api_key", "embeddings_api_key", mode="before")
    @classmethod
    def _strip(cls, value: object) -> object:
        return value.strip() if isinstance(value, str) else value  # A secret made from a file ends in a newline.

    @field_validator("embeddings_api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not re.fullmatch(r"[ -~]+", key.get_secret_value()):
            raise ValueError("a key is one line of printable ASCII")
        return key

    @field_validator("root_path", mode="before")
    @classmethod
    def _one_leading_slash(cls, value: object) -> object:
        return f"/{value}".replace("//", "/").rstrip("/")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("--ssl-keyfile needs --ssl-certfile")
        if self.embeddings_model and not self.embeddings_url:
            raise ValueError("--embeddings-model needs --embeddings-url")
        if self.embeddings_api_key and (url := self.embeddings_url) and (url.username or url.password):
            raise ValueError(
                "--embeddings-url has a user or password, and FFNSERVE_EMBEDDINGS_API_KEY is set; keep one"
            )
        if self.workers and self.workers < len(self._devices()):
            raise ValueError(f"--workers {self.workers} would leave some of --device {self.device} unused")
        if self.threads and self.threads < (self.workers or 1):
            raise ValueError(f"--threads is a total, and {self.threads} is too few for {self.workers} workers")
        return self

    @model_validator(mode="after")
    def _no_guard_is_empty(self) -> Self:
        empty = {name.upper() for name, value in os.environ.items() if not value}
        for name in _GUARDS:
            variable = f"FFNSERVE_{name.upper()}"
            if variable in empty and not getattr(self, name) and not isinstance(self, ExplicitSettings):
                raise ValueError(f"{variable} is set but empty; give it a value, or unset it to do without")
        return self

    def shares(self) -> list[Self]:
        """Each worker's own settings: one device, and its part of the totals."""
        devices, threads = self._devices(), self.threads or available_threads()
        count = self.workers or len(devices)
        return [
            self.model_copy(
                update={
                    "device": devices[slot % len(devices)],
                    "workers": count,
                    "threads": max(1, threads // count + (slot < threads % count)),
                    "max_pending_bytes": self.max_pending_bytes // count,
                }
            )
            for slot in range(count)
        ]

    def _devices(self) -> list[str]:
        kind, _, indices = self.device.partition(":")
        return [f"{kind}:{index}" for index in indices.split(",")] if indices else [kind]


class ExplicitSettings(Settings):
    """Settings that read no variables: those that were set for a server must not change another program's answers."""

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: object, **__: object
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)
