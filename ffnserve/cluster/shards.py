"""Divides the layers of some models among shards, by the size of their weights."""

from dataclasses import dataclass, field
from pathlib import Path

from ffnserve_server.core.repository import model_folders
from ffnserve_server.errors import LoadError, quoted
from ffnserve_server.format.manifest import MANIFEST, read_manifest
from ffnserve_server.format.selection import select_layers


@dataclass
class Shard:
    folders: list[Path] = field(default_factory=list)  # under each of their names
    layers: dict[Path, list[str]] = field(default_factory=dict)  # by folder, with links resolved
    size: int = 0


@dataclass
class Plan:
    shards: list[Shard]
    owners: dict[str, dict[str, int]]  # by model and then layer, in order. A model that cannot be read has no layer.
    fingerprints: dict[str, str]


def divide(source: Path, count: int, selection: str | None = None) -> Plan:
    folders = model_folders(source)
    if not folders:
        raise LoadError(f"{source} is no exported model or repository: it has no {MANIFEST}; see ffnserve export")
    plan = Plan([Shard() for _ in range(count)], {}, {})
    layers, sizes, failures = dict[Path, list[str]](), dict[tuple[Path, tuple[str, ...]], int](), dict[Path, str]()
    for folder in folders:
        target = folder.resolve()
        try:
            manifest = read_manifest(target)
            layers[target] = names = select_layers([layer.name for layer in manifest.layers], selection)
            specs = [layer for layer in manifest.layers if layer.name in names]
            for group in [specs] if manifest.kind == "sequence" else [[spec] for spec in specs]:
                size = sum((target / name).stat().st_size for name in manifest.files(group))
                sizes[target, tuple(spec.name for spec in group)] = size
            plan.fingerprints[folder.name] = manifest.fingerprint
        except (LoadError, OSError) as error:
            failures[target] = f"{quoted(folder.name)}: {error}"
    sizes = {key: size for key, size in sizes.items() if key[0] not in failures}
    if len(sizes) < count:
        problem = f"--shards is {count}, but there are only {len(sizes)} layers or whole gMLP stacks to divide"
        raise LoadError("; ".join([problem, *failures.values()]))
    owner: dict[tuple[Path, str], int] = {}
    for (target, group_names), size in sorted(sizes.items(), key=lambda item: -item[1]):
        number = min(range(count), key=lambda number: plan.shards[number].size)
        plan.shards[number].size += size
        plan.shards[number].layers.setdefault(target, []).extend(group_names)
        owner |= {(target, name): number for name in group_names}
    for folder in folders:
        target = folder.resolve()
        plan.owners[folder.name] = {} if target in failures else {name: owner[target, name] for name in layers[target]}
        # The first shard tries a broken model too, and so reports it as one server would.
        for number in {*plan.owners[folder.name].values()} or {0}:
            plan.shards[number].folders.append(folder)
    return plan
