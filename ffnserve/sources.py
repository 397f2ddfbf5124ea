"""Turns what `serve` was given into folders of exported models.

Exporting needs torch, which the server must never load, so a child process does it: this file, run as a module.
"""

import fcntl
import hashlib
import json
import logging
import os
import subprocess
import sys
import threading
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import FORMAT_VERSION, MANIFEST
from ffnserve_ir.selection import NoChosenLayerError, available_layers, describe_layers
from ffnserve_server.core.entries import model_folders
from ffnserve_server.core.settings import Settings

from .extras import require
from .redaction import redact_logs
from .terminal import show_warnings_plainly

log = logging.getLogger("ffnserve")

_NO_CHOSEN_LAYER = 3  # This is an exit status of the child.
_EXAMPLES = ("facts", "gmlp", "transformer-base")
# A folder with one of these is a checkpoint, and not a repository that is still empty.
_CHECKPOINT_MARKERS = (
    *("config.json", "cfg.json", "adapter_config.json", "params.npz", "params.safetensors"),
    *("modules.json", "../modules.json"),
)


def resolve(settings: Settings) -> list[Path]:
    if settings.sources:
        return _resolve_each(settings)
    folder = _cache("examples", version("ffnserve"))
    if not all((folder / name / MANIFEST).exists() for name in _EXAMPLES):
        require("making the built-in examples", "export")
        print("Exporting the built-in examples, which is done only once", file=sys.stderr, flush=True)
        _in_child("examples", str(folder))
    return [folder]


def _resolve_each(settings: Settings) -> list[Path]:
    """A checkpoint that has none of the chosen layers is left out, as such a model in a repository is."""
    folders, left_out = [], []
    for source in settings.sources:
        try:
            folders.append(_resolve(source, settings))
        except NoChosenLayerError as error:
            left_out.append(f"{source}: {error}")
    if not folders:
        raise LoadError("; ".join(left_out))
    for reason in left_out:
        log.info("left out by --layers: %s", reason)
    return folders


def _resolve(source: str, settings: Settings) -> Path:
    if "://" in source:  # It may hold a token, so it is not repeated.
        raise LoadError("a URL is not a source; give a folder, a file or a Hugging Face id, such as ORG/MODEL")
    path = Path(source).expanduser()
    if path.is_dir() and (model_folders(path) or not any((path / name).exists() for name in _CHECKPOINT_MARKERS)):
        return path
    if not path.exists() and source.startswith((".", "/", "~")):
        raise LoadError(f"there is no folder or file {source}")
    require(f"{source} is not an exported model, and exporting it", "export")
    return _in_child("checkpoint", source, settings.layers or "", settings.precision)


def _cache(*key: object) -> Path:
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, _readers_digest(), *key]).encode()).hexdigest()[:16]
    return _private(user_cache_path("ffnserve")) / f"{key[0]}-{digest}"


def _private(folder: Path) -> Path:
    """Makes the folder, or closes one that is there to other users. An export holds the source's weights."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        try:
            folder.chmod(0o700)
        except OSError as error:
            raise LoadError(
                f"the cache {folder} is open to other users, and cannot be closed: {error.strerror}; "
                "set XDG_CACHE_HOME to a folder of your own"
            ) from error
    return folder


def _readers_digest() -> str:
    """A digest of the code that reads and exports, so that no export is reused once that code is corrected."""
    digest = hashlib.sha256()
    for package in ("ffnserve_ir", "ffnserve_models", "ffnserve_export"):
        spec = find_spec(package)  # Importing it would import torch.
        assert spec is not None
        for path in sorted(Path(str(spec.origin)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _in_child(*arguments: str) -> Path:
    # Its standard input closes when this process ends, however that happens, and it then stops too.
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout is not None
        lines = child.stdout.read().splitlines()
        if child.wait() == _NO_CHOSEN_LAYER:
            raise NoChosenLayerError(lines[-1])
        if child.returncode:
            raise LoadError(lines[-1] if lines else f"exporting ended with status {child.returncode}")
    return Path(lines[-1])


def _export(job: str, source: str, layers: str = "", precision: str = "") -> Path:
    from ffnserve_export.examples import export_examples
    from ffnserve_export.hard_links import link_duplicates
    from ffnserve_export.sources import open_source

    if job == "examples":
        folder = lock = Path(source)
    else:
        opened = open_source(source)
        lock = _cache("export", opened.revision(), layers, precision)
        folder = lock / opened.name
    (_private(lock) / ".lock").touch(0o600)
    with (lock / ".lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Servers that start together export once.
        if job == "examples":
            export_examples(folder)
        elif not (folder / MANIFEST).exists():
            chosen = describe_layers(available_layers(opened.layers(), layers)) if layers else None
            opened.export(_private(folder), chosen, precision)  # type: ignore[arg-type]
            link_duplicates(folder, lock.parent)
    return folder


if __name__ == "__main__":
    show_warnings_plainly()
    redact_logs()
    threading.Thread(target=lambda: os.read(0, 1) or os._exit(1), daemon=True).start()
    try:
        print(_export(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
    except (ValueError, OSError) as error:
        print(" ".join(str(error).split()))
        sys.exit(_NO_CHOSEN_LAYER if isinstance(error, NoChosenLayerError) else 1)
