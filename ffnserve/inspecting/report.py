"""The facts of a model folder, and whatever is wrong with it."""

import os
import re
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.files import FILE_PATTERN, content_name
from ffnserve_ir.folder.manifest import MANIFEST, Manifest, read_manifest
from ffnserve_ir.selection import describe_layers
from ffnserve_server.core.entries import scan

from ..terminal import aligned, escaped, size_text
from .graph_text import graph_lines
from .memory import Backend, is_opaque, layer_bytes

Report = dict[str, Any]
_FIELDS = {
    *("source", "kind", "precision", "format_version", "fingerprint"),
    *("min_length", "max_length", "source_layers", "measured_error"),
}
_BACKENDS: dict[Backend, str] = {"kernels": "the CPU kernels", "onnxruntime": "onnxruntime", "cuda": "CUDA"}


def inspect_folder(folder: Path) -> list[Report]:
    """A report for the model at `folder`, or for each one in it."""
    if not folder.is_dir():
        problem = f"{folder} is a file" if folder.exists() else f"there is no folder {folder}"
        raise LoadError(f"{problem}; give a folder that `ffnserve export` wrote, or a repository of them")
    problems = {entry.path: entry.problem for entry in scan(folder)}
    if folder not in problems:  # A server passes over a folder that has lost its manifest, but that is damage too.
        copies = filter(_has_model_files, [folder, *folder.glob("[!.]*/")])
        problems = dict.fromkeys(copies) | problems
    if not problems:
        raise LoadError(
            f"{folder} has no {MANIFEST}, and nor has any folder in it; if it is a checkpoint, "
            "run `ffnserve export` on it first"
        )
    return [
        {"name": path.absolute().name, "folder": str(path), **({"damage": [problem]} if problem else _inspect(path))}
        for path, problem in sorted(problems.items())
    ]


def report_lines(report: Report) -> list[str]:
    rows = []
    if "source" in report:
        error, kind = report["measured_error"], report["kind"].replace("_", "-")
        if report["max_length"]:
            kind += f", of {report['min_length']} to {report['max_length']} tokens"
        rows += [
            ("source", report["source"]),
            ("kind", f"{kind}, pooled" if report.get("pooled") else kind),
            ("layers", f"{report['layers']}, of the source's {report['source_layers']}"),
            ("precision", report["precision"]),
            ("fingerprint", report["fingerprint"]),
            ("on disk", f"{size_text(report['disk_bytes'])}, in format {report['format_version']}"),
            ("error", f"median {error['median']:.1e}, max {error['max']:.1e}, against {error['against']}"),
        ]
        if memory := report["memory_bytes"]:
            rows.append(("weights", ", ".join(f"{size_text(memory[key])} on {_BACKENDS[key]}" for key in memory)))
    rows += [("DAMAGED", problem) for problem in report["damage"]] or [("files", "all are whole")]
    lines = [escaped(report["folder"]), *(f"  {line}" for line in aligned(rows))]
    for group in report.get("groups", ()):
        experts = f", with {group['top_k']} of {group['experts']} experts for each token" if group["experts"] else ""
        lines += ["", f"  layers {group['layers']}, stored in {group['storage']}{experts}"]
        lines += [f"    {escaped(line)}" for line in group["graph"]]
    return lines


def _inspect(folder: Path) -> Report:
    try:
        manifest = read_manifest(folder)
    except LoadError as error:
        return {"damage": [str(error)]}
    files = sorted(manifest.files())
    with ThreadPoolExecutor() as pool:
        damage = list(filter(None, pool.map(partial(_damage_to, folder), files)))
    memory, is_all_opaque = None, all(map(is_opaque, manifest.layers))
    backends = [key for key in _BACKENDS if not (is_all_opaque and key == "kernels")]
    try:
        if not damage:
            memory = {key: sum(layer_bytes(folder, each, key) for each in manifest.layers) for key in backends}
    except ValueError as error:
        damage.append(f"{MANIFEST} does not fit the weights: {error}")
    paths = [folder / name for name in (MANIFEST, *files)]
    return (
        manifest.model_dump(mode="json", include=_FIELDS)
        | {"pooled": manifest.pooled}
        | {
            "layers": describe_layers([layer.name for layer in manifest.layers]),
            "disk_bytes": sum(path.stat().st_size for path in paths if os.path.isfile(path)),  # noqa: PTH113
            "memory_bytes": memory,
            "groups": _groups(manifest),
            "damage": damage,
        }
    )


def _damage_to(folder: Path, name: str) -> str | None:
    try:
        if not (folder / name).is_file():  # Reading a pipe would never end.
            return f"{name} is not a regular file" if (folder / name).exists() else f"{name} is missing"
        return None if content_name(folder / name) == name else f"{name} has been cut or changed"
    except OSError as error:
        return f"{name} cannot be read: {error.strerror}"


def _groups(manifest: Manifest) -> list[Report]:
    """Layers that differ only in their weights are one group."""
    alike = defaultdict(list)
    for layer in manifest.layers:
        alike[layer.storage, tuple(graph_lines(layer.graph))].append(layer)
    return [
        {
            "layers": describe_layers([layer.name for layer in layers]),
            **{name: getattr(layers[0], name) for name in ("d_in", "d_out", "d_hidden", "storage")},
            **{name: getattr(layers[0].mixture, name, None) for name in ("experts", "top_k")},
            "graph": lines,
        }
        for (_, lines), layers in alike.items()
    ]


def _has_model_files(folder: Path) -> bool:
    return any(re.match(FILE_PATTERN, path.name) for path in folder.glob("*"))
