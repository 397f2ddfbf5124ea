"""Divides the layers of some models among shards, by the size of their weights."""

from dataclasses import dataclass, field
from pathlib import Path

from ffnserve_ir.errors import LoadError, quoted
from ffnserve_ir.folder.manifest import MANIFEST, read_manifest
from ffnserve_ir.selection import available_layers
from ffnserve_server.core.entries import model_folders, scan


@dataclass
class Shard:
    folders: list[Path] = field(default_factory=list)  # under each of their names
    layers: dict[Path, list[str]] = field(default_factory=dict)  # by folder, with links resolved
    size: int = 0


@dataclass
class ShardMap:
    shards: list[Shard]
    owners: dict[str, dict[str, int]]  # by model and then layer, in order. A model that cannot be read has no layer.
    fingerprints: dict[str, str]


def divide(source: Path, count: int, selection: str | None = None) -> ShardMap:
    if not model_folders(source):
        raise LoadError(f"{source} is no exported model or repository: it has no {MANIFEST}; see ffnserve export")
    entries = scan(source)
    targets = {entry.path: entry.version.folder if entry.version else entry.path for entry in entries}
    shard_map = ShardMap([Shard() for _ in range(count)], {}, {})
    layers, sizes, failures = dict[Path, list[str]](), dict[tuple[Path, tuple[str, ...]], int](), dict[Path, str]()
    for entry in entries:
        target = targets[entry.path]
        try:
            if entry.problem:
                raise LoadError(entry.problem)
            manifest = read_manifest(target)
            layers[target] = names = available_layers([layer.name for layer in manifest.layers], selection)
            specs = [layer for layer in manifest.layers if layer.name in names]
            for group in [specs] if manifest.kind == "sequence" else [[spec] for spec in specs]:
                size = sum((target / name).stat().st_size for name in manifest.files(group))
                sizes[target, tuple(spec.name for spec in group)] = size
            shard_map.fingerprints[entry.name] = manifest.fingerprint
        except (LoadError, OSError) as error:
            failures[target] = f"{quoted(entry.name)}: {error}"
    sizes = {key: size for key, size in sizes.items() if key[0] not in failures}
    if len(sizes) < count:
        problem = f"--shards is {count}, but there are only {len(sizes)} layers or whole gMLP stacks to divide"
        raise LoadError("; ".join([problem, *failures.values()]))
    owner: dict[tuple[Path, str], int] = {}
    for (target, group_names), size in sorted(sizes.items(), key=lambda item: -item[1]):
        number = min(range(count), key=lambda number: shard_map.shards[number].size)
        shard_map.shards[number].size += size
        shard_map.shards[number].layers.setdefault(target, []).extend(group_names)
        owner |= {(target, name): number for name in group_names}
    for entry in entries:
        target = targets[entry.path]
        owners = {} if target in failures else {name: owner[target, name] for name in layers[target]}
        shard_map.owners[entry.name] = owners
        # The first shard tries a broken model too, and so reports it as one server would.
        for number in {*owners.values()} or {0}:
            shard_map.shards[number].folders.append(entry.path)
    return shard_map
