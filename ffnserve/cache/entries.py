"""The cache's entries. Each is a folder that holds an export, and a record of what it was made from."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path

from ffnserve_ir.errors import LoadError
from ffnserve_ir.selection import describe_layers

EXAMPLES = ("facts", "gmlp", "transformer-base")
EXAMPLES_SOURCE = "the built-in examples"
REMOVED = ".removed"  # An entry takes this suffix before its files go, so that half of one is never served.
ENTRY_NAME = re.compile(rf"(export|examples)-[0-9a-f]{{16}}({re.escape(REMOVED)})?")
_RECORD = ".record.json"


class Origin(NamedTuple):
    """What an export was asked for. A later export with the same origin replaces it."""

    source: str  # An absolute path, or a Hub id as it was written.
    layers: str  # Empty for all.
    precision: str


class Entry(NamedTuple):
    path: Path
    origin: Origin | None
    readers: str | None  # The `readers_digest` that made it. Releases that kept no record have none.
    is_whole: bool
    last_used: float


def cache_folder() -> Path:
    return user_cache_path("ffnserve")


def private(folder: Path) -> Path:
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


def readers_digest() -> str:
    """A digest of the code that reads and exports, so that no export is reused once that code is corrected."""
    digest = hashlib.sha256()
    for package in ("ffnserve_ir", "ffnserve_models", "ffnserve_export"):
        spec = find_spec(package)  # Importing it would import torch.
        assert spec is not None
        for path in sorted(Path(str(spec.origin)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def write_record(entry: Path, origin: Origin) -> None:
    partial = entry / f"{_RECORD}.partial"
    partial.touch(0o600)
    partial.write_text(json.dumps({**origin._asdict(), "readers": readers_digest()}))
    partial.replace(entry / _RECORD)


def read_entries() -> list[Entry]:
    """Most recently used first. A link, or a folder of any other name, is not ours and is passed over."""
    entries = []
    for path in cache_folder().glob("*"):
        with suppress(FileNotFoundError):  # Another process has just removed it.
            if ENTRY_NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
                entries.append(_read_entry(path))
    return sorted(entries, key=lambda entry: entry.last_used, reverse=True)


def origin_by_manifest(entry: Path) -> Origin | None:
    """As much of an origin as an export itself tells: a Hub id or a folder's name, and the layers that it has."""
    if entry.name.startswith("examples"):
        return Origin(EXAMPLES_SOURCE, "", "fp32")
    for path in entry.glob("*/manifest.json"):
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            fields = json.loads(path.read_bytes())
            layers = describe_layers([layer["name"] for layer in fields["layers"]])
            return Origin(re.sub(r"@[0-9a-f]{40}", "", fields["source"]), layers, str(fields["precision"]))
    return None


def disk_bytes(folders: Iterable[Path]) -> int:
    """A file with several hard links counts once."""
    sizes = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(parent, name).lstat()
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _read_entry(path: Path) -> Entry:
    models = len(list(path.glob("*/manifest.json")))
    is_whole = path.suffix != REMOVED and models >= (len(EXAMPLES) if path.name.startswith("examples") else 1)
    try:
        record = json.loads((path / _RECORD).read_bytes())
        origin, readers = Origin(*(str(record[name]) for name in Origin._fields)), record["readers"]
    except (OSError, ValueError, LookupError, TypeError):
        return Entry(path, origin_by_manifest(path), None, is_whole, path.stat().st_mtime)
    return Entry(path, origin, readers, is_whole, path.stat().st_mtime)
