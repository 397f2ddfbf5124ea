"""List or remove the exports that serve has cached."""

from datetime import datetime

from ..terminal import aligned, escaped, size_text
from .parser import Parser


def run(parser: Parser, arguments: list[str]) -> None:
    actions = "prune removes what serve would not take again, and clear removes all; both keep what is in use"
    parser.add_argument("action", choices=["list", "prune", "clear"], help=actions)
    action = parser.options(arguments).action
    if action == "list":
        _list()
    else:
        _remove(only_stale=action == "prune")


def _list() -> None:
    from ..cache.entries import cache_folder, disk_bytes, read_entries
    from ..cache.locks import claimed
    from ..cache.removal import stale_reasons

    entries = read_entries()
    stale, rows = stale_reasons(entries), [["SOURCE", "LAYERS", "PRECISION", "SIZE", "LAST USED", "STATE", "FOLDER"]]
    for entry in entries:
        with claimed(entry.path) as is_free:
            state = stale.get(entry.path, "ready") if is_free else "in use" if entry.is_whole else "being written"
        source, layers, precision = entry.origin or ("unknown", "-", "-")
        size, used = size_text(disk_bytes([entry.path])), f"{datetime.fromtimestamp(entry.last_used):%Y-%m-%d %H:%M}"
        rows.append([source, layers or "all", precision, size, used, state, entry.path.name])
    if entries:
        print(*aligned(rows), sep="\n")
    print(f"{size_text(disk_bytes(entry.path for entry in entries))} in {cache_folder()}")


def _remove(only_stale: bool) -> None:
    from ..cache.entries import disk_bytes, read_entries
    from ..cache.removal import remove, stale_reasons

    entries = read_entries()
    paths, stale, failures = [entry.path for entry in entries], stale_reasons(entries), []
    before = disk_bytes(paths)
    for entry in entries:
        if only_stale and entry.path not in stale:
            continue
        name = escaped(f"{entry.origin.source} ({entry.path.name})") if entry.origin else entry.path.name
        try:
            reason = f": {stale[entry.path]}" if only_stale else ""
            print(f"removed {name}{reason}" if remove(entry.path) else f"kept {name}: in use")
        except OSError as error:
            failures.append(f"cannot remove {entry.path}: {error.strerror}")
    after = disk_bytes(entry.path for entry in read_entries())
    print(f"freed {size_text(max(before - after, 0))}; {size_text(after)} is left")
    if failures:
        raise OSError(f"{'; '.join(failures)}; check who owns its files")
