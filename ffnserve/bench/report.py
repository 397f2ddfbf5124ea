"""Measures each model of a source, and sets the figures out."""

import os
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

from ffnserve_ir.errors import LoadError
from ffnserve_ir.folder.manifest import read_manifest
from ffnserve_ir.selection import NoChosenLayerError, available_layers, describe_layers
from ffnserve_server.core.entries import model_folders
from ffnserve_server.core.settings import Settings
from ffnserve_server.engine import available_threads

from ..client.local_client import LocalClient
from ..inspecting.memory import Backend, layer_bytes
from ..sources import resolve
from ..terminal import aligned, escaped, size_text
from .machine import describe_machine
from .workload import Shape, Workload

Report = dict[str, Any]


def bench(settings: Settings, tokens: Sequence[int], seconds: float) -> Report:
    """The models of a repository are loaded one at a time."""
    load = os.getloadavg()[0]  # Our own work has yet to add to it.
    (source,), (folder,) = settings.sources, resolve(settings)
    workloads, left_out = [], []
    for path in model_folders(folder):
        try:
            manifest = read_manifest(path)
            chosen = available_layers([layer.name for layer in manifest.layers], settings.layers)
        except NoChosenLayerError as error:
            left_out.append(f"{path.name}: {error}")
            continue
        except LoadError as error:
            raise LoadError(f"{path}: {error}") from error
        layers = [layer for layer in manifest.layers if layer.name in chosen]
        workloads.append(Workload(path, manifest, layers, False, seconds))
    if not workloads:
        raise LoadError("; ".join(left_out) or f"there is no model in {folder}; export one with `ffnserve export`")
    given = Path(source).expanduser()
    if given == folder:
        for each in workloads:
            if "precision" in settings.model_fields_set and each.manifest.precision != settings.precision:
                raise LoadError(
                    f"--precision is {settings.precision}, but {each.folder} is in {each.manifest.precision}; "
                    "leave the flag out, or give the checkpoint"
                )
    threads = settings.threads or available_threads()
    reports = [_ours(each, each.shapes(tokens), settings, threads) for each in workloads]
    # PyTorch comes last, since its threads spin once they have worked.
    is_checkpoint = given != folder and given.suffix.lower() not in (".onnx", ".pt2", ".gguf")
    for workload, report in zip(workloads, reports, strict=True):
        report["pytorch"] = _add_pytorch(workload, report, source if is_checkpoint else None)
    return {"machine": describe_machine(reports[0]["device"], load), "models": reports}


def report_lines(report: Report) -> list[str]:
    lines = aligned(list(report["machine"].items()))
    for model in report["models"]:
        calls = "a call runs them all" if model["whole"] else "a call runs one, and they take turns"
        threads = "TF32" if model["tf32"] else f"threads: {model['threads']}"
        facts = [
            ("model", f"{model['name']}, from {model['source']}"),
            ("layers", f"{model['layers']}, with {size_text(model['weight_bytes'])} of weights; {calls}"),
            ("ffnserve", f"{model['precision']} on {model['device']}, by {model['engine']}; {threads}"),
            ("PyTorch", model["pytorch"]),
        ]
        rows = [["TOKENS", "RUNNER", "MEDIAN MS", "P95 MS", "TOKENS/S", "ERROR", "SPEED-UP"]]
        for result in model["results"]:
            shape, ours, theirs = " x ".join(map(str, result["shape"])), result["ffnserve"], result["pytorch"]
            gain = f"{ours['tokens_per_second'] / theirs['tokens_per_second']:.2f}" if theirs else "-"
            rows.append([shape, "ffnserve", *_cells(ours), gain])
            if theirs:
                rows.append([shape, "PyTorch", *_cells(theirs), ""])
        lines += ["", *aligned(facts), "", *aligned(rows)]
    return lines


def _cells(figures: Report) -> list[str]:
    return "{median_ms:.3f} {p95_ms:.3f} {tokens_per_second:,.0f} {error:.1e}".format(**figures).split()


def _ours(workload: Workload, shapes: Sequence[Shape], settings: Settings, threads: int) -> Report:
    print(f"timing {escaped(workload.folder.name)}", file=sys.stderr, flush=True)
    chosen = settings.model_dump(include={"device", "engine", "tf32", "layers"})
    with LocalClient(workload.folder, threads=threads, **chosen) as client:
        (info,) = client.models()
        workload = workload._replace(tf32=info["tf32"])
        figures = [workload.measure(lambda layer, x: client.transform(info["name"], x, layer), each) for each in shapes]
    backend: Backend = info["engine"] if info["device"] == "cpu" else "cuda"
    return {
        **{key: info[key] for key in ("name", "source", "fingerprint", "precision", "device", "engine", "tf32")},
        "threads": threads,
        "layers": describe_layers([layer.name for layer in workload.layers]),
        "whole": workload.is_whole,
        "weight_bytes": sum(layer_bytes(workload.folder, layer, backend) for layer in workload.layers),
        "results": [
            {"tokens": prod(shape), "shape": shape, "ffnserve": each._asdict(), "pytorch": None}
            for shape, each in zip(shapes, figures, strict=True)
        ],
    }


def _add_pytorch(workload: Workload, report: Report, checkpoint: str | None) -> str:
    """Gives what was timed, or why nothing was. Our own figures stand whatever becomes of these."""
    if not find_spec("torch"):
        return "not timed: torch is not installed"
    print(f"timing {escaped(workload.folder.name)} in PyTorch", file=sys.stderr, flush=True)
    try:
        from .eager import Eager

        eager = Eager(workload._replace(tf32=report["tf32"]), checkpoint, report["device"], report["threads"])
        figures = [eager.workload.measure(eager, result["shape"]) for result in report["results"]]
    except (ValueError, RuntimeError, ImportError, MemoryError) as error:  # PyTorch's lack of memory is a RuntimeError.
        return f"not timed: {' '.join(str(error).split())}"
    for result, each in zip(report["results"], figures, strict=True):
        result["pytorch"] = each._asdict()
    return f"{eager.description}, on layers {describe_layers([layer.name for layer in eager.workload.layers])}"
