"""The steps of `ffnserve promote`, in order."""

import os
from pathlib import Path

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.files import ChangedFileError, content_name
from ffnserve_ir.folder.manifest import MANIFEST, Manifest, read_manifest
from ffnserve_server.core.model import Model
from ffnserve_server.engine import available_threads, open_device

from ...client.transports.http import HttpTransport
from . import aliases
from .waiting import NotLoadedError, ServedName


def promote(path: Path, name: str, server: HttpTransport | None, seconds: float) -> None:
    """`path` is REPO/VERSION. With `server`, it returns only when that serves the version under `name`."""
    repository, version = Path(os.path.abspath(path)).parent.resolve(), Path(os.path.realpath(path))  # noqa: PTH100
    if not (version / MANIFEST).exists():
        raise LoadError(f"{path} is not an exported model: it has no {MANIFEST}")
    aliases.check_name(repository, name)
    served = ServedName(server, name) if server else None
    try:
        manifest = _check(version)
    except LoadError as error:
        raise LoadError(f"{path} was not promoted: {error}") from error

    earlier = aliases.point(repository, name, version)
    print(f"{name} is {os.path.relpath(version, repository)}, fingerprint {manifest.fingerprint}", flush=True)
    if earlier and earlier != version:
        print(f"it was {os.path.relpath(earlier, repository)}; promote that to roll back", flush=True)
    if served:
        try:
            served.wait_for(manifest, _layers_in(earlier), seconds)
        except NotLoadedError as error:
            aliases.undo(repository, name, version, earlier)
            raise LoadError(f"{name} was put back as it was, because {error}") from error
        print("the server serves it")


def _layers_in(folder: Path | None) -> list[str]:
    try:
        return [layer.name for layer in read_manifest(folder).layers] if folder else []
    except LoadError:  # A broken version can be replaced too.
        return []


def _check(folder: Path) -> Manifest:
    """Every file must be whole, and every layer must give PyTorch's stored answers. One layer is loaded at a time."""
    manifest = read_manifest(folder)
    for name in sorted(manifest.files()):
        if not (folder / name).is_file() or content_name(folder / name) != name:
            raise ChangedFileError(name)
    if manifest.format_version == 1 and manifest.precision == "bf16":
        return manifest  # Only a GPU can run it, and the GPU is the server's.
    device = open_device("cpu", available_threads())
    for selection in [None] if manifest.kind == "sequence" else [layer.name for layer in manifest.layers]:
        Model(folder, device, selection)
    return manifest
