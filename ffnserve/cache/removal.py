"""Which entries are of no more use, and how one is removed."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .entries import REMOVED, Entry, Origin, origin_by_manifest, read_entries, readers_digest
from .locks import claimed


def remove(entry: Path) -> bool:
    """False if it is in use, and so stays. A link within it is removed, and not followed."""
    with claimed(entry) as is_free:
        if is_free:
            doomed = entry.with_suffix(REMOVED)
            if doomed != entry and doomed.exists():  # A killed removal left it.
                shutil.rmtree(doomed)
            shutil.rmtree(entry.rename(doomed))
        return is_free


def remove_replaced(new: Path, origin: Origin) -> None:
    """Removes the other exports of this origin that nobody is using."""
    by_manifest = origin_by_manifest(new)
    for entry in read_entries():
        if entry.path != new and entry.origin and entry.origin == (origin if entry.readers else by_manifest):
            with suppress(OSError):  # The new export is good all the same, and `cache prune` will name the fault.
                remove(entry.path)


def stale_reasons(entries: Sequence[Entry]) -> dict[Path, str]:
    """Why `serve` would not take an entry again, for each that it would not. The most recently used must come first."""
    reasons, seen, readers = {}, set[Origin](), readers_digest()
    for path, origin, made_by, is_whole, _ in entries:
        if not is_whole:
            reasons[path] = "unfinished"
        elif origin is None or made_by != readers:
            reasons[path] = "made by another version"
        elif origin in seen:
            reasons[path] = "replaced"
        elif origin.source.startswith("/") and _is_gone(Path(origin.source)):
            reasons[path] = "source is gone"
        else:
            seen.add(origin)
    return reasons


def _is_gone(path: Path) -> bool:
    try:
        return not path.exists()
    except PermissionError:
        return False
