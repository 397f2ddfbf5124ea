"""Writes a model folder so that a reader, at any moment, finds one whole model."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError

from ffnserve_ir.folder.files import FILE_PATTERN, content_name
from ffnserve_ir.folder.manifest import MANIFEST, Manifest
from ffnserve_server.engine import Array

from .errors import ExportError


def _ours(name: str) -> bool:
    return bool(re.match(FILE_PATTERN, name))


def _without_group(mode: int) -> int:
    """The group may do only what anyone may."""
    return mode & (0o707 | mode << 3)


class Folder:
    """Files are named by content, so new ones never disturb the old manifest, which is replaced last."""

    def __init__(self, path: Path, force: bool) -> None:
        self.path, self._force = path.expanduser().resolve(), force
        # A whole folder, since a writer such as safetensors puts temporary files of its own beside its target.
        self._scratch = self.path / ".partial"
        self._added: list[Path] = []

    def __enter__(self) -> Self:
        self._made = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.path, os.O_RDONLY)
        try:
            self._claim()
            shutil.rmtree(self._scratch, ignore_errors=True)  # what a killed export left
            self._scratch.mkdir(exist_ok=True)
            self._mode, self._group = self._permissions()
            self._scratch.chmod(0o700)
        except BaseException:
            os.close(self._descriptor)
            raise
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        for path in self._added:
            path.unlink(missing_ok=True)
        if self._made:
            with suppress(OSError):  # Only an empty folder goes.
                self.path.rmdir()
        os.close(self._descriptor)

    def add(self, suffix: str, write: Callable[[Path], object]) -> str:
        partial = self._write(suffix, write)
        target = self.path / content_name(partial)
        if not target.exists():
            self._added.append(target)
        partial.replace(target)
        return target.name

    def add_bytes(self, suffix: str, content: bytes) -> str:
        return self.add(suffix, lambda path: path.write_bytes(content))

    def add_array(self, array: Array) -> str:
        return self.add(".npy", lambda path: np.save(path, array))

    def publish(self, manifest: Manifest) -> None:
        partial = self._write(".json", lambda path: path.write_bytes(manifest.to_json().encode()))
        os.fsync(self._descriptor)
        self._added.clear()
        partial.replace(self.path / MANIFEST)
        os.fsync(self._descriptor)
        keep = manifest.files()
        for path in self.path.iterdir():
            if _ours(path.name) and path.name not in keep:
                path.unlink()

    def _claim(self) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ExportError(f"another export is writing {self.path}; wait for it to end") from None
        if (self.path / MANIFEST).exists():
            if not self._force:
                raise ExportError(f"{self.path} already holds a model; replace it with --force (force=True)")
        elif not all(_ours(path.name) or path.name.startswith(".") for path in self.path.iterdir()):
            raise ExportError(f"{self.path} holds other files; name the model's own folder, as in REPO/NAME")

    def _permissions(self) -> tuple[int, int]:
        """The mode and group of new files: no wider than the umask, the folder, or any file that they replace."""
        fresh = self._scratch.stat()  # It shows the umask, which could otherwise be read only by changing it.
        paths = [path for path in self.path.iterdir() if _ours(path.name) or path.name == MANIFEST]
        replaced = [path.stat() for path in paths if path.exists()]
        mode = 0o666 & fresh.st_mode & self.path.stat().st_mode
        for status in replaced:
            mode &= status.st_mode
        group, *others = {status.st_gid for status in replaced} or {fresh.st_gid}
        return _without_group(mode) if others else mode, group

    def _write(self, suffix: str, write: Callable[[Path], object]) -> Path:
        partial = self._scratch / f"file{suffix}"
        try:
            write(partial)
            with partial.open("rb") as file:
                os.fsync(file.fileno())
        except (OSError, SafetensorError) as error:
            free = shutil.disk_usage(self.path).free
            raise ExportError(
                f"cannot write to {self.path}, whose disk has {free / 1e6:,.0f} MB free: {error}; "
                "make room, or export fewer --layers, or use another --out or XDG_CACHE_HOME"
            ) from error
        with suppress(OSError):  # We may not belong to that group.
            os.chown(partial, -1, self._group)
        # safetensors makes files that only their owner can read, and a container's server is another user.
        partial.chmod(self._mode if partial.stat().st_gid == self._group else _without_group(self._mode))
        return partial
