"""What a source holds on disk: each name, and the folder that the name means at this moment."""

import os
from pathlib import Path
from typing import NamedTuple

from ffnserve_ir.errors import quoted
from ffnserve_ir.folder.manifest import MANIFEST

Stamp = tuple[int, ...]


class Version(NamedTuple):
    folder: Path  # Its links are resolved, so an alias and its target are one version.
    stamp: Stamp  # This is its manifest's.


class Entry(NamedTuple):
    """A name in a repository, with either a version or a problem that keeps it from having one."""

    path: Path
    version: Version | None
    problem: str | None

    @property
    def name(self) -> str:
        return printable(self.path.name)


def model_folders(source: Path) -> list[Path]:
    """The model at `source` or, if it is a repository, the models in it."""
    return [path for path in _candidates(source) if _has_manifest(path)]


def scan(source: Path) -> list[Entry]:
    """The models of `source`, and its aliases that lead nowhere. Any other file or folder is passed over."""
    try:
        paths = _candidates(source)
    except OSError as error:
        return [Entry(source, None, f"it cannot be listed: {error.strerror}")]
    return [entry_at(path) for path in paths if _has_manifest(path) or _is_dangling(path)]


def entry_at(path: Path) -> Entry:
    if printable(path.name) != path.name:
        return Entry(path, None, "its name is not UTF-8, so no request could name it; rename it")
    try:
        if _is_dangling(path):
            return Entry(path, None, f"it is a link to {quoted(path.readlink())}, which leads to no folder")
        folder = Path(os.path.realpath(path))
        return Entry(path, Version(folder, stamp_of(folder / MANIFEST)), None)
    except OSError as error:
        return Entry(path, None, f"its {MANIFEST} cannot be read: {error.strerror}")


def was_removed(path: Path) -> bool:
    """False if the whole repository is out of reach, as when a volume is lost. That removes no model."""
    try:
        return path.name not in os.listdir(path.parent)  # noqa: PTH208
    except OSError:
        return False


def stamp_of(path: Path) -> Stamp:
    """A value that changes whenever the file does."""
    status = path.stat() if path.name == MANIFEST else path.lstat()
    return status.st_ino, status.st_ctime_ns, status.st_size


def printable(text: str) -> str:
    """Python keeps the bytes of a path that are not UTF-8 as surrogates, which no reply or metric can hold."""
    return text.encode(errors="backslashreplace").decode()


def _candidates(source: Path) -> list[Path]:
    # The functions of os.path, unlike Path's, are false for a folder that we may not enter, such as lost+found.
    if os.path.isfile(source / MANIFEST) or not os.path.isdir(source):  # noqa: PTH112, PTH113
        return [source]
    return sorted(child for child in source.iterdir() if not child.name.startswith("."))


def _has_manifest(path: Path) -> bool:
    return os.path.lexists(path / MANIFEST)


def _is_dangling(path: Path) -> bool:
    return os.path.islink(path) and not os.path.exists(path)  # noqa: PTH110, PTH114
