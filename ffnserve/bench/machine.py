"""What someone else needs to know of this machine to make use of its figures."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from ffnserve_server.engine import available_threads

from ..terminal import size_text

_PACKAGES = ("ffnserve", "numpy", "llvmlite", "onnxruntime", "onnxruntime-gpu", "cuda-bindings", "torch")


def describe_machine(device: str, load: float) -> dict[str, str]:
    """It has no name of a host or a user, so it can be sent as it is."""
    memory = size_text(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    cpu = _search("/proc/cpuinfo", r"model name\s*: (.+)") or platform.processor() or platform.machine()
    is_busy = load > (os.cpu_count() or 1) / 2
    advice = ", so the machine was busy, which can slow PyTorch's threads a hundredfold" if is_busy else ""
    versions = [f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{name} {version(name)}")
    return {
        "cpu": f"{cpu}, with {available_threads()} cores available and {memory}",
        **({} if device == "cpu" else {"gpu": _describe_gpu(int(device.partition(":")[2]))}),
        "load": f"{load:.2f} at the start{advice}",
        "system": platform.platform(),
        "versions": ", ".join(versions),
    }


def _describe_gpu(index: int) -> str:
    from ffnserve_server.engine.cuda.driver import Card

    card, driver = Card(index), _search("/proc/driver/nvidia/version", r"\s(\d{3}\.[\d.]+)\s") or "unknown"
    major, minor = card.capability
    return f"{card.name}, of compute capability {major}.{minor}, with {size_text(card.memory()[1])} and driver {driver}"


def _search(path: str, pattern: str) -> str | None:
    match = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return match[1] if match else None
