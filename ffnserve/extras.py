"""Says which extra to install, instead of letting an import fail."""

from importlib.util import find_spec

_MODULES = {
    "cpu": (
        "onnxruntime",
        "fastapi",
        "fastapi_swagger",
        "simdjson",
        "pydantic_settings",
        "uvloop",
        "prometheus_client",
    ),
    "export": ("torch", "onnx", "onnxscript", "safetensors", "huggingface_hub", "gguf"),
    "grpc": ("hpack", "google.protobuf"),
    "otlp": ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http"),
    "ray": ("ray", "aiohttp_cors"),
    "transformers": ("torch", "transformers"),
}


class MissingExtraError(ImportError):
    pass


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # The package that would hold it is missing too.
        return False


def require(job: str, *extras: str) -> None:
    missing = [extra for extra in extras if not all(map(_is_installed, _MODULES[extra]))]
    if missing:
        hint = " (cuda in place of cpu for an NVIDIA GPU)" if "cpu" in missing else ""
        raise MissingExtraError(f'{job} needs more packages: pip install "ffnserve[{",".join(missing)}]"{hint}')
