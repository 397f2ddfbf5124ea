"""Turns what `serve` was given into folders of exported models.

Exporting needs torch, which the server must never load, so a child process does it: this file, run as a module.
"""

import hashlib
import json
import logging
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import FORMAT_VERSION, MANIFEST
from ffnserve_ir.selection import NoChosenLayerError, available_layers, describe_layers
from ffnserve_server.core.entries import model_folders
from ffnserve_server.core.settings import Settings

from .cache.entries import EXAMPLES, EXAMPLES_SOURCE, Origin, cache_folder, private, readers_digest, write_record
from .cache.locks import hold, writing
from .cache.removal import remove_replaced
from .extras import require
from .redaction import redact_logs
from .terminal import show_warnings_plainly

log = logging.getLogger("ffnserve")

_NO_CHOSEN_LAYER = 3  # This is an exit status of the child.
_DESCRIPTORS_IN_A_MESSAGE = 250  # Linux takes 253.
# A folder with one of these is a checkpoint, and not a repository that is still empty.
_CHECKPOINT_MARKERS = (
    *("config.json", "cfg.json", "adapter_config.json", "params.npz", "params.safetensors"),
    *("modules.json", "../modules.json"),
)


def resolve(settings: Settings) -> list[Path]:
    """Those that are in the cache stay there for as long as this process or a fork of it lives."""
    if settings.sources:
        return _resolve_each(settings)
    folder = _cache("examples", version("ffnserve"))
    hold(folder)
    if not all((folder / name / MANIFEST).exists() for name in EXAMPLES):
        require("making the built-in examples", "export")
        print("Exporting the built-in examples, which is done only once", file=sys.stderr, flush=True)
        _export_and_hold("examples", str(folder))
    return [folder]


class SharedResolver:
    """`resolve` for a server, whose workers each get a copy. The cache keeps its exports while any of them lives.

    A worker that follows its siblings resolves nothing, and may outlive the one that did. So the locks are sent into a
    socket that all of them have and none reads: a descriptor in transit stays open until the socket's last one closes.
    """

    def __init__(self) -> None:
        self._sender, self._receiver = socket.socketpair()

    def __call__(self, settings: Settings) -> list[Path]:
        folders = resolve(settings)
        locks = _hold_models(folders)
        for start in range(0, len(locks), _DESCRIPTORS_IN_A_MESSAGE):
            self._sender.setblocking(False)
            with suppress(BlockingIOError):  # Hundreds of restarts have filled it with these same locks.
                socket.send_fds(self._sender, [b"."], locks[start : start + _DESCRIPTORS_IN_A_MESSAGE])
        return folders

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()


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
        _hold_models([path])
        return path
    if not path.exists() and source.startswith((".", "/", "~")):
        raise LoadError(f"there is no folder or file {source}")
    require(f"{source} is not an exported model, and exporting it", "export")
    return _export_and_hold("checkpoint", source, settings.layers or "", settings.precision)


def _hold_models(folders: list[Path]) -> list[int]:
    """A folder of the cache may be served by its path, or by a link in a repository."""
    locks = {hold(model) for folder in folders for model in model_folders(folder)}
    return [lock for lock in locks if lock is not None]


def _cache(*key: object) -> Path:
    digest = hashlib.sha256(json.dumps([FORMAT_VERSION, readers_digest(), *key]).encode()).hexdigest()[:16]
    return private(cache_folder()) / f"{key[0]}-{digest}"


def _export_and_hold(*arguments: str) -> Path:
    while True:  # The cache may be cleared between the end of the child's lock and the start of ours.
        hold(folder := _in_child(*arguments))
        if model_folders(folder):
            return folder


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
        folder = entry = Path(source)
        origin = Origin(EXAMPLES_SOURCE, "", "fp32")
    else:
        opened, path = open_source(source), Path(source).expanduser()
        entry = _cache("export", opened.revision(), layers, precision)
        folder = entry / opened.name
        # Links are not resolved: one that is moved to each new checkpoint is one source.
        origin = Origin(os.path.abspath(path) if path.exists() else source, layers, precision)  # noqa: PTH100
    with writing(entry):
        write_record(entry, origin)
        if job == "examples":
            export_examples(folder)
        elif not (folder / MANIFEST).exists():
            chosen = describe_layers(available_layers(opened.layers(), layers)) if layers else None
            opened.export(private(folder), chosen, precision)  # type: ignore[arg-type]
            link_duplicates(folder, entry.parent)
        remove_replaced(entry, origin)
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
