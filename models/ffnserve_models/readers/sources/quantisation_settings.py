"""Where a checkpoint says how it is quantised, and whether transformers understands that."""

from collections.abc import Callable, Mapping
from typing import Any

GPTQ_FILE = "quantize_config.json"
# Older writers leave config.json as it was. Each has a tensor that gives it away, a file of settings, and a method.
SETTINGS_FILES = (
    (".qweight", GPTQ_FILE, "gptq"),
    (".qweight", "quant_config.json", "awq"),
    (".weight_scale", "hf_quant_config.json", "modelopt"),
)


def settings_in(config: Mapping[str, Any]) -> Any:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")


def method_of(settings: Mapping[str, Any]) -> str | None:
    """The older configs of bitsandbytes and ModelOpt name none."""
    if method := settings.get("quant_method"):
        return "modelopt" if method == "modelopt_fp4" else str(method)
    if settings.keys() & {"load_in_4bit", "load_in_8bit"}:
        return "bitsandbytes"
    return "modelopt" if settings.keys() & {"quant_algo", "producer"} else None


def misread_by_transformers(config: Mapping[str, Any], has_file: Callable[[str], bool]) -> str | None:
    """Names a scheme whose scales or codes transformers would pass over, and load a wrong model without an error."""
    if not (settings := settings_in(config)):
        return next((f"settings that are only in {name}" for _, name, _ in SETTINGS_FILES if has_file(name)), None)
    if method_of(settings) == "fp8" and "weight_block_size" not in settings:
        return "AutoFP8"
    return "ModelOpt" if method_of(settings) == "modelopt" else None
