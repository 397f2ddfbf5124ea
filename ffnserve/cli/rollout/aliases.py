"""Points a name in a repository at a version, so that no reader ever finds the name missing or half made."""

import ctypes
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_ir.folder.manifest import MANIFEST, read_manifest
from ffnserve_server.core.entries import printable

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_name(repository: Path, name: str) -> None:
    if not name or name.startswith(".") or "/" in name or not name.isprintable() or printable(name) != name:
        raise LoadError(f"{quoted(name)} cannot name a model; give a plain name, with no slash or leading dot")
    path = repository / name
    if path.exists() and not path.is_symlink() and not (path / MANIFEST).exists():
        raise LoadError(f"{path} is neither an alias nor a model; move it away, or choose another name")


def point(repository: Path, name: str, version: Path) -> Path | None:
    """Both paths have their links resolved. Gives the folder that the name meant before, where it is now."""
    alias = repository / name
    with _locked(repository):
        if alias.is_symlink() or not alias.exists():
            earlier = alias.resolve() if alias.exists() else None
            _relink(alias, version)
            return earlier
        return alias if alias == version else _replace_folder(alias, version)


def undo(repository: Path, name: str, version: Path, earlier: Path | None) -> None:
    """Takes back `point`, unless the name has been pointed elsewhere since."""
    alias = repository / name
    with _locked(repository):
        if alias.is_symlink() and alias.resolve() == version:
            if earlier:
                _relink(alias, earlier)
            else:
                alias.unlink()


def _replace_folder(folder: Path, version: Path) -> Path:
    """A real folder is kept under a new name, and any alias of it goes on meaning the same version."""
    if version.is_relative_to(folder):
        raise LoadError(f"{version} is inside {folder}, which it would replace; move it beside that folder")
    kept = _name_to_keep(folder)
    link = _hidden_link(kept, version)
    for other in list(folder.parent.iterdir()):
        if other.is_symlink() and _first_step(other) == folder:
            _relink(other, kept)
    if _exchange(link, folder):
        link.rename(kept)
    else:  # A server waits for a name to be missing twice running, so it misses nothing between these two.
        folder.rename(kept)
        link.rename(folder)
    return kept


def _name_to_keep(folder: Path) -> Path:
    label = "old"
    with suppress(LoadError):
        label = read_manifest(folder).fingerprint[:8]
    names = (f"{folder.name}-{label}" + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(path for path in map(folder.with_name, names) if not os.path.lexists(path))


def _first_step(link: Path) -> Path:
    target = link.parent / link.readlink()
    return Path(os.path.realpath(target.parent)) / target.name


def _relink(alias: Path, version: Path) -> None:
    _hidden_link(alias, version).replace(alias)


def _hidden_link(beside: Path, version: Path) -> Path:
    """Makes a relative link, which holds wherever the repository is mounted."""
    link = beside.with_name(f".{beside.name}.next")
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(version, beside.parent))
    return link


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two names in one step, and gives whether the system and the file system could."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and not rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)


@contextmanager
def _locked(repository: Path) -> Iterator[None]:
    descriptor = os.open(repository, os.O_RDONLY)
    try:
        with suppress(OSError):  # NFS cannot lock a folder. Each step is still atomic there.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
