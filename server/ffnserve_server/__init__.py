"""The server. Its public surface is `ffnserve serve` and the HTTP routes; nothing here is a Python API."""

import os

# onnxruntime reads this once, when it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__: list[str] = []
