"""Remembers what the Hub said of files that were not downloaded, so that an export offline equals one online."""

import hashlib
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

ABSENT = "absent"


def remember(key: str, answer: str) -> None:
    """`answer` is the file's SHA-256, or ABSENT."""
    with suppress(OSError):  # The cache may be read-only.
        _path(key).parent.mkdir(0o700, parents=True, exist_ok=True)
        _path(key).write_text(answer)


def recall(key: str) -> str:
    try:
        return _path(key).read_text()
    except OSError:
        return ""


def _path(key: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "ffnserve", "files", hashlib.sha256(key.encode()).hexdigest())
